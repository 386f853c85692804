"""Counts and lists of queued, delivered and blocked work."""

from dataclasses import dataclass
from datetime import datetime
from sqlite3 import Connection

from cxrd.storage.database import instances
from cxrd.storage.database.dictation_status import WARNING_STATUSES, DictationStatus
from cxrd.storage.queries.study_summary import to_local_datetime


@dataclass(frozen=True)
class QueueStatistics:
    """The instances that wait for analysis. High-priority ones came over the network, the backlog from directories."""

    high_priority_count: int
    backlog_count: int
    oldest_at: datetime | None


@dataclass(frozen=True)
class OutboxStatistics:
    """One destination's reports. `dead_lettered_counts` is keyed by the destination's response."""

    pending_count: int
    oldest_at: datetime | None
    dead_lettered_counts: dict[str, int]
    delivered_count: int
    last_delivered_at: datetime | None


@dataclass(frozen=True)
class UnmatchedDictation:
    """A dictation that has no study, for a reason that needs an operator's attention."""

    dictation_id: int
    accession_number: str | None
    patient_id: str | None
    reason: str


@dataclass(frozen=True)
class FailedInputFile:
    """A file in a watched directory that could not be ingested."""

    path: str
    reason: str


def get_queue_statistics(db: Connection) -> QueueStatistics:
    query = "SELECT min(queued_at) FROM instances WHERE status = 'queued' AND path IS NOT NULL"
    (oldest_at,) = db.execute(query).fetchone()
    return QueueStatistics(
        high_priority_count=instances.count_queued(db, high_priority=True),
        backlog_count=instances.count_queued(db, high_priority=False),
        oldest_at=to_local_datetime(oldest_at) if oldest_at else None,
    )


def get_outbox_statistics(db: Connection, destination: str) -> OutboxStatistics:
    source, parameters = "outbox WHERE destination = ?", (destination,)
    query = f"SELECT count(*), min(enqueued_at) FROM {source} AND state = 'pending'"
    pending_count, oldest_at = db.execute(query, parameters).fetchone()
    # Two queries, because max() alone is one index lookup, and beside count() it reads every row.
    (delivered_count,) = db.execute(f"SELECT count(*) FROM {source} AND state = 'delivered'", parameters).fetchone()
    query = f"SELECT max(responded_at) FROM {source} AND state = 'delivered'"
    (last_delivered_at,) = db.execute(query, parameters).fetchone()
    query = f"SELECT detail, count(*) FROM {source} AND state = 'dead_lettered' GROUP BY detail"
    return OutboxStatistics(
        pending_count=pending_count,
        oldest_at=to_local_datetime(oldest_at) if oldest_at else None,
        dead_lettered_counts=dict(db.execute(query, parameters)),
        delivered_count=delivered_count,
        last_delivered_at=to_local_datetime(last_delivered_at) if last_delivered_at else None,
    )


def get_undelivered_destinations(db: Connection) -> set[str]:
    rows = db.execute("SELECT DISTINCT destination FROM outbox WHERE state IN ('pending', 'dead_lettered')")
    return {row["destination"] for row in rows}


def list_unmatched_dictations(db: Connection) -> list[UnmatchedDictation]:
    """List the unmatched dictations that need attention, newest first."""
    status_names = [status.name for status in WARNING_STATUSES | {DictationStatus.UNREADABLE}]
    placeholders = ", ".join("?" for _ in status_names)
    rows = db.execute(
        f"""SELECT id AS dictation_id, accession_number, patient_id, reason
            FROM dictations INDEXED BY dictations_unmatched
            WHERE study_id IS NULL AND digest IS NOT NULL AND status IN ({placeholders}) ORDER BY id DESC""",
        status_names,
    )
    return [UnmatchedDictation(**row) for row in rows]


def count_unmatched_dictations(db: Connection, status: DictationStatus) -> int:
    query = """SELECT count(*) FROM dictations INDEXED BY dictations_unmatched
               WHERE study_id IS NULL AND digest IS NOT NULL AND status = ?"""
    return int(db.execute(query, (status.name,)).fetchone()[0])


def list_failed_input_files(db: Connection) -> list[FailedInputFile]:
    rows = db.execute("SELECT input_path, reason FROM input_files WHERE status = 'failed' ORDER BY rowid DESC")
    return [FailedInputFile(row["input_path"].decode(errors="replace"), row["reason"]) for row in rows]
