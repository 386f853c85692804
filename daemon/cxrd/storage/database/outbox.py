"""Each destination's queue of reports."""

import time
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum
from sqlite3 import Connection

from cxrd.storage.database import audit_log
from cxrd.storage.database.audit_log import Actor, AuditEventType
from cxrd.storage.database.studies import StoredReport

# Selects as `successor` the entries of the revisions after `report`, of its kind and for the destination of `outbox`.
_SUCCESSORS = """SELECT 1 FROM reports AS later CROSS JOIN outbox AS successor ON successor.report_id = later.id
    WHERE later.study_id = report.study_id AND later.kind = report.kind AND later.revision > report.revision
      AND successor.destination = outbox.destination"""
_STUDY_ENTRIES = "reports AS report CROSS JOIN outbox ON report_id = report.id WHERE report.study_id = :study_id"
_IS_UNDELIVERED = "+outbox.state IN ('pending', 'dead_lettered')"
_IS_SENDABLE = "outbox.state = 'pending' AND NOT (SELECT is_delivery_held FROM studies WHERE id = report.study_id)"
_RESCHEDULE = "UPDATE outbox SET state = 'pending', due_at = 0, attempt_count = 0, rejection_count = 0"

_MAX_LOADED_BYTES = 4 << 20  # fifty secondary captures would take 100 MB


class DeliveryState(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    DEAD_LETTERED = "dead_lettered"
    SUPERSEDED = "superseded"
    DISMISSED = "dismissed"

    @property
    def display_name(self) -> str:
        """The released name of the state, as `cxrd status`, the HTTP API and the console show it."""
        return "parked" if self is DeliveryState.DEAD_LETTERED else self.value


_ATTEMPT_EVENT_TYPES = {
    DeliveryState.PENDING: AuditEventType.DEFERRED,
    DeliveryState.DELIVERED: AuditEventType.DELIVERED,
    DeliveryState.DEAD_LETTERED: AuditEventType.PARKED,
}


@dataclass(frozen=True)
class OutboxEntry:
    report_id: int
    study_id: int
    report: StoredReport
    due_at: float
    attempt_count: int
    rejection_count: int


@dataclass(frozen=True)
class UndeliveredReport:
    """A report that is pending or dead-lettered for one destination."""

    destination: str
    report_id: int
    study_id: int
    kind: str
    is_dead_lettered: bool

    def matches_filter(self, study_ids: Collection[int] | None, destination: str | None) -> bool:
        """Return whether the report passes both filters. None matches everything."""
        return (study_ids is None or self.study_id in study_ids) and destination in (None, self.destination)


def enqueue_reports(db: Connection, study_id: int, kinds_by_destination: Mapping[str, Collection[str]]) -> None:
    """Queue the study's latest reports for each destination that lacks them, and retire the ones they replace."""
    db.executemany(
        """INSERT OR IGNORE INTO outbox (destination, report_id, enqueued_at, high_priority)
           SELECT ?, reports.id, ?, high_priority OR studies.revision = corrected_revision
           FROM reports JOIN studies ON studies.id = study_id
           WHERE study_id = ? AND kind = ? AND reports.revision = studies.revision""",
        [
            (destination, time.time(), study_id, kind)
            for destination, kinds in kinds_by_destination.items()
            for kind in kinds
        ],
    )
    corrected_revision = "(SELECT corrected_revision FROM studies WHERE id = :study_id)"
    _supersede_entries(db, f"(report.revision < {corrected_revision} OR EXISTS ({_SUCCESSORS}))", study_id=study_id)


def _supersede_entries(db: Connection, condition: str, **parameters: int | str) -> int:
    """Retire the study's undelivered entries that meet `condition`, and return their count."""
    query = f"""UPDATE outbox SET state = 'superseded'
                WHERE rowid IN (SELECT outbox.rowid FROM {_STUDY_ENTRIES} AND {_IS_UNDELIVERED} AND {condition})"""
    return db.execute(query, parameters).rowcount


def cancel_results(db: Connection, study_id: int, kind: str) -> int:
    """Retire the undelivered reports of `kind`, except withdrawals, and return their count."""
    return _supersede_entries(db, "kind = :kind AND NOT is_withdrawal", study_id=study_id, kind=kind)


def restore_cancelled_results(db: Connection, study_id: int) -> None:
    """Undo `cancel_results` for the latest revision, whose entries nothing else supersedes."""
    db.execute(
        f"""{_RESCHEDULE} WHERE rowid IN (SELECT outbox.rowid FROM {_STUDY_ENTRIES} AND +outbox.state = 'superseded'
                AND revision = (SELECT revision FROM studies WHERE id = :study_id) AND data IS NOT NULL)""",
        {"study_id": study_id},
    )


def get_queued_kinds(db: Connection, study_id: int) -> dict[str, set[str]]:
    """Map each destination for which any report of the study was ever queued to the kinds of those reports."""
    kinds_by_destination: dict[str, set[str]] = {}
    for row in db.execute(f"SELECT destination, kind FROM {_STUDY_ENTRIES}", {"study_id": study_id}):
        kinds_by_destination.setdefault(row["destination"], set()).add(row["kind"])
    return kinds_by_destination


def get_recipients(db: Connection, study_id: int) -> set[str]:
    return set(get_queued_kinds(db, study_id))


def get_undelivered_kinds(db: Connection, study_id: int) -> set[str]:
    query = f"SELECT kind FROM {_STUDY_ENTRIES} AND {_IS_UNDELIVERED}"
    return {row["kind"] for row in db.execute(query, {"study_id": study_id})}


def may_hold_result(db: Connection, study_id: int, kind: str, before_revision: int) -> bool:
    """Return whether a destination may still rely on a report of `kind` from before `before_revision`.

    Any report that was queued counts, because an attempt may have succeeded without being recorded.
    """
    query = f"""SELECT 1 FROM {_STUDY_ENTRIES} AND kind = :kind AND revision < :revision AND NOT is_withdrawal
                AND NOT EXISTS ({_SUCCESSORS} AND (
                    successor.state = 'delivered' AND (later.is_withdrawal OR later.revision >= :revision)
                    OR later.is_withdrawal AND later.revision >= :revision AND successor.state != 'superseded'))"""
    return db.execute(query, {"study_id": study_id, "kind": kind, "revision": before_revision}).fetchone() is not None


def is_sendable(db: Connection, destination: str, report_id: int) -> bool:
    """Return whether `list_pending` would still list the entry."""
    query = f"""SELECT 1 FROM reports AS report CROSS JOIN outbox ON report_id = report.id
                WHERE report.id = ? AND destination = ? AND {_IS_SENDABLE}"""
    return db.execute(query, (report_id, destination)).fetchone() is not None


def list_pending(db: Connection, destination: str, limit: int, *, high_priority: bool) -> list[OutboxEntry]:
    """List pending entries by due time, except those of a study whose correction is being evaluated."""
    rows = db.execute(
        f"""SELECT * FROM outbox INDEXED BY outbox_pending CROSS JOIN reports AS report ON report.id = report_id
            WHERE outbox.destination = :destination AND high_priority = :high_priority AND {_IS_SENDABLE}
            ORDER BY due_at, report_id LIMIT :limit""",
        {"destination": destination, "limit": limit, "high_priority": high_priority},
    )
    entries, loaded_bytes = [], 0
    with closing(rows):
        for row in rows:
            entries.append(
                OutboxEntry(
                    report_id=row["report_id"],
                    study_id=row["study_id"],
                    report=StoredReport.from_row(row),
                    due_at=row["due_at"],
                    attempt_count=row["attempt_count"],
                    rejection_count=row["rejection_count"],
                )
            )
            loaded_bytes += len(row["data"])
            if loaded_bytes > _MAX_LOADED_BYTES:
                break
    return entries


def record_attempt(db: Connection, destination: Actor, entry: OutboxEntry, state: DeliveryState, detail: str) -> None:
    """Store the result of a delivery attempt, with the due time and counts of `entry`."""
    parameters = {**vars(entry), "destination": destination.name, "state": state, "detail": detail, "now": time.time()}
    condition = "destination = :destination AND report_id = :report_id"
    previous_detail = db.execute(f"SELECT detail FROM outbox WHERE {condition}", parameters).fetchone()["detail"]
    # The entry may have been dismissed or superseded during the attempt. Only a delivery overrides that.
    db.execute(
        f"""UPDATE outbox SET state = :state, detail = :detail, due_at = :due_at, attempt_count = :attempt_count,
                              rejection_count = :rejection_count, responded_at = :now
            WHERE {condition} AND (state = 'pending' OR :state = 'delivered')""",
        parameters,
    )
    if state is not DeliveryState.PENDING or detail != previous_detail:  # a long outage would fill the audit trail
        event_type = _ATTEMPT_EVENT_TYPES[state]
        audit_log.record_event(db, event_type, report_id=entry.report_id, actor=destination, detail=detail)


def reschedule_undelivered(db: Connection) -> dict[str, int]:
    """Make every pending and dead-lettered entry due now, and return their count by destination."""
    db.execute(f"{_RESCHEDULE} WHERE state IN ('pending', 'dead_lettered')")
    return dict(db.execute("SELECT destination, count(*) FROM outbox WHERE state = 'pending' GROUP BY destination"))


def list_undelivered(db: Connection) -> list[UndeliveredReport]:
    rows = db.execute(
        """SELECT destination, report_id, study_id, kind, state FROM outbox CROSS JOIN reports ON id = report_id
           WHERE state IN ('pending', 'dead_lettered')"""
    )
    return [
        UndeliveredReport(
            destination=row["destination"],
            report_id=row["report_id"],
            study_id=row["study_id"],
            kind=row["kind"],
            is_dead_lettered=row["state"] == DeliveryState.DEAD_LETTERED,
        )
        for row in rows
    ]


def retry_report(db: Connection, report: UndeliveredReport, actor: Actor) -> None:
    db.execute(f"{_RESCHEDULE} WHERE destination = ? AND report_id = ?", (report.destination, report.report_id))
    if report.is_dead_lettered:
        detail = f"for {report.destination}"
        audit_log.record_event(db, AuditEventType.RETRIED, report_id=report.report_id, actor=actor, detail=detail)


def dismiss_report(db: Connection, report: UndeliveredReport, actor: Actor) -> None:
    query = "UPDATE outbox SET state = 'dismissed' WHERE destination = ? AND report_id = ?"
    db.execute(query, (report.destination, report.report_id))
    detail = f"for {report.destination}"
    audit_log.record_event(db, AuditEventType.DISMISSED, report_id=report.report_id, actor=actor, detail=detail)
