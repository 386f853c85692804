"""Erasing the names and text of finished work. Identifiers, the primary finding's score and the audit trail stay."""

from collections.abc import Iterable
from sqlite3 import Connection

from cxrd.storage.database import audit_log, patients, tombstones
from cxrd.storage.database.audit_log import AuditEventType
from cxrd_models.results import PRIMARY_FINDING

_ERASE_DICTATION = """UPDATE dictations
                      SET digest = NULL, path = NULL, identifiers = NULL, content = NULL, match_pending = 0"""
# The studies that a dictation may join or leave when it is matched.
_STUDIES_AWAITING_MATCH = """
    SELECT study_id FROM dictations INDEXED BY dictations_match_pending WHERE match_pending AND study_id IS NOT NULL
    UNION SELECT image.study_id FROM dictations AS pending INDEXED BY dictations_match_pending
    CROSS JOIN instances AS image
        ON image.study_instance_uid = pending.study_instance_uid OR image.accession_number = pending.accession_number
    WHERE pending.match_pending AND image.study_id IS NOT NULL"""


def list_purgeable_studies(
    db: Connection, last_event_before: float, limit: int, *, suppressed: bool = False
) -> list[int]:
    """List the studies with no pending, failed or undelivered work and no recent event, oldest first."""
    rows = db.execute(
        f"""SELECT id FROM studies INDEXED BY studies_retained
           WHERE study_key IS NOT NULL AND is_suppressed = ? AND last_event_at < ? AND state = 'up_to_date'
             AND NOT EXISTS (SELECT 1 FROM reports CROSS JOIN outbox ON report_id = reports.id
                             WHERE study_id = studies.id AND +outbox.state IN ('pending', 'dead_lettered'))
             AND NOT EXISTS (SELECT 1 FROM instances
                             WHERE study_id = studies.id AND status = 'failed' AND NOT is_dismissed)
             AND NOT EXISTS (SELECT 1 FROM dictations WHERE study_id = studies.id AND status = 'FAILED')
             AND id NOT IN ({_STUDIES_AWAITING_MATCH})
           ORDER BY last_event_at LIMIT ?""",
        (suppressed, last_event_before, limit),
    )
    return [row["id"] for row in rows]


def find_last_downtime(db: Connection) -> tuple[float, float] | None:
    """Return the times of the last work before the daemon's latest start, and of that start."""
    row = db.execute(
        f"""SELECT work.occurred_at, start.occurred_at
            FROM (SELECT id, occurred_at FROM {audit_log.START_EVENTS} ORDER BY id DESC LIMIT 1) AS start
            CROSS JOIN audit_events AS work ON work.id < start.id AND work.event_type NOT IN (?, ?)
            ORDER BY work.id DESC LIMIT 1""",
        (AuditEventType.STARTED, AuditEventType.STARTED_IN_SHADOW),
    ).fetchone()
    return (row[0], row[1]) if row else None


def clamp_future_timestamps(db: Connection, now: float) -> None:
    """Start the retention period at `now` for work that was recorded while the clock was ahead."""
    db.execute("UPDATE studies SET last_event_at = :now WHERE last_event_at > :now", {"now": now})
    for table in ("dictations", "patient_updates"):
        db.execute(f"UPDATE {table} SET received_at = :now WHERE received_at > :now", {"now": now})


def purge_study(db: Connection, study_id: int, reason: str) -> None:
    """Erase the study's names, text and reports, and schedule the deletion of its spool files."""
    tombstones.save_tombstones(db, study_id)
    patients.purge_study_demographics(db, study_id)
    parameters = {"id": study_id, "primary_finding": PRIMARY_FINDING}
    for statement in (
        """INSERT OR IGNORE INTO pending_deletions
           SELECT digest FROM instances WHERE study_id = :id
           UNION SELECT digest FROM dictations WHERE study_id = :id""",
        "UPDATE instances SET path = NULL, identifiers = NULL, analysis = NULL WHERE study_id = :id",
        f"{_ERASE_DICTATION} WHERE study_id = :id",
        "UPDATE reports SET data = NULL WHERE study_id = :id",
        "DELETE FROM report_comparisons WHERE study_id = :id",
        "DELETE FROM study_findings WHERE study_id = :id AND finding != :primary_finding",
        "UPDATE studies SET study_key = NULL, state = 'up_to_date', dictation_key = NULL, draft = NULL WHERE id = :id",
        """UPDATE studies SET patient_sex = NULL, name_key = NULL, critical_findings = NULL,
                              has_positive_finding = coalesce(is_positive, 0) WHERE id = :id""",
    ):
        db.execute(statement, parameters)
    audit_log.record_event(db, AuditEventType.REMOVED, study_id=study_id, detail=reason)


def purge_unmatched_dictations(
    db: Connection, received_before: float, usable_received_before: float, limit: int, reason: str
) -> None:
    """Erase old dictations that have no study.

    One with usable content must also be older than `usable_received_before`, because its images may still arrive.
    """
    rows = db.execute(
        """SELECT id, digest FROM dictations INDEXED BY dictations_unmatched
           WHERE study_id IS NULL AND digest IS NOT NULL AND received_at < ? AND NOT match_pending
             AND (content IS NULL OR received_at < ?) LIMIT ?""",
        (received_before, usable_received_before, limit),
    ).fetchall()
    for row in rows:
        db.execute("INSERT OR IGNORE INTO pending_deletions VALUES (?)", (row["digest"],))
        db.execute(f"{_ERASE_DICTATION} WHERE id = ?", (row["id"],))
        audit_log.record_event(db, AuditEventType.REMOVED, dictation_id=row["id"], detail=reason)


def pop_pending_deletions(db: Connection) -> list[str]:
    """Return and forget the digests of purged work. The caller deletes their files in the same transaction."""
    digests = [row["digest"] for row in db.execute("SELECT digest FROM pending_deletions")]
    db.executemany("DELETE FROM pending_deletions WHERE digest = ?", [(digest,) for digest in digests])
    return digests


def filter_unreferenced(db: Connection, digests: Iterable[str]) -> list[str]:
    """Return the digests whose spool file no instance or dictation needs."""
    query = """SELECT 1 FROM instances WHERE digest = :digest AND path IS NOT NULL
               UNION ALL SELECT 1 FROM dictations WHERE digest = :digest"""
    return [digest for digest in digests if db.execute(query, {"digest": digest}).fetchone() is None]
