"""The admin commands and the retention query, with the database of a day and of a busy year."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from pydicom.uid import ComprehensiveSRStorage

from benchmarks.timing import format_duration, measure_medians, print_table
from cxrd.config import load_config
from cxrd.pipeline.routing import Router
from cxrd.storage.database import (
    Database,
    audit_log,
    instance_insertion,
    instances,
    open_database_exclusive,
    outbox,
    purge,
    studies,
    study_state,
)
from cxrd.storage.database.audit_log import Actor, AuditEventType, Sender
from cxrd.storage.database.instances import InstanceMetadata, PatientStudyIdentifiers
from cxrd.storage.database.outbox import DeliveryState
from cxrd.storage.database.studies import Revision, RevisionInputs, StoredReport
from cxrd_models.results import Analysis
from tests.daemon.reports.cases import make_analysis
from tests.support.dicom_peers import build_destination
from tests.support.processes import format_toml

STUDY_COUNTS = (100, 100_000)
RETAINED_STUDY_COUNT = 10_000  # older studies are past retention
ROUND_COUNT = 3
_COMMANDS = ["status", "status --json", "status ACC50", "status --troubled", "retry ACC50", "audit"]
_BUNDLE_ID = "0" * 64
_REPORT_KINDS = ("tid1500", "tid2000")
_REPORT_BYTES = 6000  # the size of a real SR
_SENDER = Sender("ROOM1", "192.0.2.21", high_priority=True)
_DESTINATION = Actor("pacs", "PACS")


def run() -> None:
    columns = [_measure_operations(study_count) for study_count in STUDY_COUNTS]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    header = ["With one report in ten parked", *(f"{study_count:,} studies" for study_count in STUDY_COUNTS)]
    print_table(header, rows)


def populate_database(database: Database, router: Router, study_count: int) -> None:
    """Insert reported studies with a synthetic result, through the daemon's own queries."""
    analysis = make_analysis(bundle_id=_BUNDLE_ID)
    with database.transaction(durable=False) as db:
        audit_log.record_event(db, AuditEventType.STARTED)
        for index in range(study_count):
            study_id = _insert_reported_study(db, index, analysis)
            router.enqueue_reports(db, study_id)
            for entry in outbox.list_pending(db, _DESTINATION.name, len(_REPORT_KINDS), high_priority=True):
                state = DeliveryState.DEAD_LETTERED if entry.report_id % 10 == 0 else DeliveryState.DELIVERED
                outbox.record_attempt(db, _DESTINATION, entry, state, "status")
            # Every fifth study has a dead-lettered report, so retention keeps it.
            expired_study_id = study_id - RETAINED_STUDY_COUNT
            if expired_study_id > 0 and expired_study_id % 5 != 0:
                purge.purge_study(db, expired_study_id, "keep_days is 30")


def _insert_reported_study(db: Connection, index: int, analysis: Analysis) -> int:
    uid, digest = f"2.25.{10**38 + index}", f"{index:064x}"
    metadata = InstanceMetadata(digest, digest, uid, uid, PatientStudyIdentifiers(f"P{index}", f"ACC{index}"))
    inserted = instance_insertion.insert_instance(db, metadata, Path(digest), _SENDER)
    assert inserted.study_id is not None
    instances.record_analysis(db, inserted.instance_id, analysis)
    study_state.mark_up_to_date(db, inserted.study_id, study_state.get_flags(db, inserted.study_id).input_version)
    reports = [StoredReport(kind, str(ComprehensiveSRStorage), uid, bytes(_REPORT_BYTES)) for kind in _REPORT_KINDS]
    revision = Revision(1, RevisionInputs(inserted.instance_id, _BUNDLE_ID))
    studies.add_revision(db, inserted.study_id, revision, analysis, reports)
    return inserted.study_id


def _measure_operations(study_count: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as directory, open_database_exclusive(Path(directory, "state")) as database:
        config_path = Path(directory, "cxrd.toml")
        settings = {"bundle": "none", "state_dir": "state", "destinations": [build_destination(104)]}
        config_path.write_text(format_toml(settings))
        populate_database(database, Router(load_config(config_path).destinations), study_count)

        def run_command(command: str) -> None:
            arguments = [sys.executable, "-m", "cxrd", *command.split(), "--config", str(config_path)]
            subprocess.run(arguments, stdout=subprocess.DEVNULL, check=True)

        def run_retention_query() -> None:
            with database.transaction() as db:
                purge.list_purgeable_studies(db, time.time(), study_count)

        with database.transaction() as db:
            sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            (size_bytes,) = db.execute(sql).fetchone()
        functions: dict[str, Callable[[], None]] = {
            f"`cxrd {command}`": partial(run_command, command) for command in _COMMANDS
        }
        functions["Retention's slowest query"] = run_retention_query
        medians_s = measure_medians(functions, ROUND_COUNT)
    cells = {name: format_duration(median_s) for name, median_s in medians_s.items()}
    return cells | {"Database size": f"{size_bytes / 1e6:,.1f} MB"}
