"""The database updates that the daemon makes at startup."""

import logging
import math
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from sqlite3 import Connection

from cxrd.config import Config
from cxrd.implementation import VERSION
from cxrd.pipeline.routing import Router
from cxrd.storage.database import Database, audit_log, component_errors, input_files, outbox
from cxrd.storage.database.audit_log import Actor, AuditEventType
from cxrd.storage.queries import study_summary
from cxrd.storage.spool import Spool
from cxrd_models.errors import SetupError
from cxrd_models.results import Provenance

_log = logging.getLogger(__name__)


def record_loading(database: Database, spool: Spool) -> None:
    """Check that the spool belongs to the database, and record that the bundle is loading, which may take minutes."""
    with _begin_startup_transaction(database) as db:
        if study_summary.find_last_start_event(db) is None and any(spool.iter_digests(math.inf)):
            raise SetupError(
                f"{database.directory} has files in its spool, but no database that references them; "
                "restore ledger.sqlite, or move the spool directory away"
            )
        component_errors.clear_errors(db)
        component_errors.record_error(db, component_errors.STARTUP_COMPONENT, "it is loading its bundle")


def recover_on_startup(
    config: Config, database: Database, router: Router, listener: Actor, provenance: Provenance
) -> None:
    """Record the start, apply any change of the configuration, and make every undelivered report due."""
    event_type = AuditEventType.STARTED if router.is_delivery_enabled else AuditEventType.STARTED_IN_SHADOW
    kinds_by_destination = {destination.name: destination.report_kinds for destination in config.destinations}
    with _begin_startup_transaction(database) as db:
        detail = f"cxrd {VERSION} with {provenance.recipe}"
        audit_log.record_event(db, event_type, actor=listener, bundle_id=provenance.bundle_id, detail=detail)
        component_errors.clear_errors(db)
        input_files.delete_unwatched(db, [str(watch.path) for watch in config.watch])
        _requeue_changed_report_kinds(db, kinds_by_destination)
        pending_counts = outbox.reschedule_undelivered(db)
    for name, count in pending_counts.items():
        if name not in kinds_by_destination:
            _log.warning("%d reports wait for the destination %s, which is no longer configured", count, name)
        else:
            _log.info(
                "destination %s: %d reports to send%s", name, count, " after shadow mode" if config.shadow else ""
            )
    if not kinds_by_destination and not config.shadow:
        _log.warning("there are no [[destinations]], so reports stay in the database, as in shadow mode")


def _requeue_changed_report_kinds(db: Connection, kinds_by_destination: Mapping[str, frozenset[str]]) -> None:
    """Replace undelivered reports of a kind that their destination no longer accepts with the kinds that it does."""
    obsolete_reports = [
        report
        for report in outbox.list_undelivered(db)
        if report.destination in kinds_by_destination and report.kind not in kinds_by_destination[report.destination]
    ]
    for report in obsolete_reports:
        outbox.dismiss_report(db, report, Actor("the configuration"))
        outbox.enqueue_reports(db, report.study_id, {report.destination: kinds_by_destination[report.destination]})
    if obsolete_reports:
        _log.warning("dismissed %d reports of kinds that their destinations no longer accept", len(obsolete_reports))


@contextmanager
def _begin_startup_transaction(database: Database) -> Iterator[Connection]:
    try:
        with database.transaction() as db:
            yield db
    except sqlite3.Error as error:
        raise SetupError(f"cannot write to the database in {database.directory}: {error}") from None
