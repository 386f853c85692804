"""The audit trail: who sent each object, which bundle scored it, and where its reports went.

It holds no patient name and no report text.
"""

import time
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from sqlite3 import Connection, Row

# SQLite uses a partial index only for a query that repeats its condition.
START_EVENTS = "audit_events INDEXED BY audit_events_starts WHERE event_type IN ('started', 'started in shadow mode')"
# The study `:id`, and the studies that it has absorbed, whose events keep their own study ID.
STUDY_AND_ABSORBED_IDS = "(SELECT :id UNION ALL SELECT id FROM studies WHERE merged_into_id = :id)"
_IS_RECEIPT = "event_type IN ('received', 'received again')"


class AuditEventType(StrEnum):
    """The values are stored, and released in the output of `cxrd audit`."""

    STARTED = "started"
    STARTED_IN_SHADOW = "started in shadow mode"
    RECEIVED = "received"
    RECEIVED_AGAIN = "received again"
    CRASHED = "crashed the worker"
    SCORED = "scored"
    SKIPPED = "skipped"
    FAILED = "failed"
    MATCHED = "matched"
    REPORTED = "reported"
    WITHHELD = "withheld"
    DEFERRED = "deferred"
    DELIVERED = "delivered"
    PARKED = "parked"
    RETRIED = "retried"
    DISMISSED = "dismissed"
    LABELLED = "labelled"
    REMOVED = "removed"
    EXCLUDED = "excluded"
    WITHDRAWN = "withdrawn"
    MERGED = "merged"
    UPDATED = "updated"


# Every other event restarts its study's retention period.
_RETENTION_NEUTRAL_EVENTS = (AuditEventType.LABELLED, AuditEventType.REMOVED, AuditEventType.UPDATED)


@dataclass(frozen=True)
class Actor:
    """A sender, a destination or an operator, with its network address or path."""

    name: str
    address: str | None = None

    def __str__(self) -> str:
        return f"{self.name} at {self.address}" if self.address else self.name


@dataclass(frozen=True, repr=False)
class SourceFile:
    """A file in a watched or batch directory. `found_at` is the Unix time at which a scan or an event found it."""

    resolved_path: Path
    stat_fingerprint: str
    found_at: float


@dataclass(frozen=True)
class Sender(Actor):
    """The source of a received object. `high_priority` work goes ahead of a backlog, such as a directory's."""

    high_priority: bool = False
    file: SourceFile | None = None


def record_event(
    db: Connection,
    event_type: AuditEventType,
    *,
    study_id: int | None = None,
    instance_id: int | None = None,
    dictation_id: int | None = None,
    report_id: int | None = None,
    actor: Actor | None = None,
    bundle_id: str | None = None,
    detail: str | None = None,
) -> None:
    """Append an event, in the transaction that makes the change.

    `study_id` defaults to the study of the instance, report or dictation.
    """
    occurred_at = time.time()
    cursor = db.execute(
        """INSERT INTO audit_events (occurred_at, event_type, instance_id, dictation_id, report_id, actor,
                                     actor_address, bundle_id, detail, study_id)
           VALUES (:occurred_at, :event_type, :instance_id, :dictation_id, :report_id, :actor,
                   :actor_address, :bundle_id, :detail,
                   coalesce(:study_id, (SELECT study_id FROM instances WHERE id = :instance_id),
                            (SELECT study_id FROM reports WHERE id = :report_id),
                            (SELECT study_id FROM dictations WHERE id = :dictation_id)))""",
        {
            "occurred_at": occurred_at,
            "event_type": event_type,
            "study_id": study_id,
            "instance_id": instance_id,
            "dictation_id": dictation_id,
            "report_id": report_id,
            "actor": actor.name if actor else None,
            "actor_address": actor.address if actor else None,
            "bundle_id": bundle_id,
            "detail": detail,
        },
    )
    if event_type not in _RETENTION_NEUTRAL_EVENTS:
        query = "UPDATE studies SET last_event_at = ? WHERE id = (SELECT study_id FROM audit_events WHERE id = ?)"
        db.execute(query, (occurred_at, cursor.lastrowid))


def get_latest_id(db: Connection) -> int:
    return int(db.execute("SELECT coalesce(max(id), 0) FROM audit_events").fetchone()[0])


def count_by_type(db: Connection, after_id: int) -> dict[str, int]:
    return dict(db.execute("SELECT event_type, count(*) FROM audit_events WHERE id > ? GROUP BY 1", (after_id,)))


def get_sender_names(db: Connection, study_id: int) -> set[str]:
    """Return the names of the senders of the study's instances."""
    query = f"""SELECT actor FROM audit_events
                WHERE study_id IN {STUDY_AND_ABSORBED_IDS} AND {_IS_RECEIPT} AND instance_id IS NOT NULL"""
    return {row["actor"] for row in db.execute(query, {"id": study_id})}


def list_instance_receipts(db: Connection, instance_id: int) -> list[Row]:
    """List the `actor` and `occurred_at` of each receipt, oldest first."""
    (study_id,) = db.execute("SELECT study_id FROM instances WHERE id = ?", (instance_id,)).fetchone()
    query = f"""SELECT actor, occurred_at FROM audit_events
                WHERE study_id IN {STUDY_AND_ABSORBED_IDS} AND instance_id = :instance_id AND {_IS_RECEIPT}
                ORDER BY +id"""
    return db.execute(query, {"id": study_id, "instance_id": instance_id}).fetchall()


def list_dictation_receipts(db: Connection, dictation_id: int) -> list[Row]:
    query = f"SELECT actor, occurred_at FROM audit_events WHERE dictation_id = ? AND {_IS_RECEIPT} ORDER BY id"
    return db.execute(query, (dictation_id,)).fetchall()


def get_delivery_start_time(db: Connection) -> float | None:
    """Return the time at which shadow mode last ended, or None while it is on."""
    start_time = None
    for row in db.execute(f"SELECT occurred_at, event_type FROM {START_EVENTS} ORDER BY id DESC"):
        if row["event_type"] == AuditEventType.STARTED_IN_SHADOW:
            break
        start_time = row["occurred_at"]
    return start_time
