"""Whether a running daemon has pending work, and the status of the last objects that it received."""

from dataclasses import dataclass
from pathlib import Path

from cxrd.storage.database import connect_database


@dataclass(frozen=True)
class Activity:
    """A snapshot of a daemon. It `is_busy` while any instance, dictation, study or report has pending work."""

    instance_count: int
    is_busy: bool
    last_instance_status: str | None
    last_instance_reason: str | None
    dictation_count: int
    last_dictation_reason: str | None


def get_activity(state_directory: Path) -> Activity:
    with connect_database(state_directory) as database, database.transaction() as db:
        row = db.execute(
            """SELECT (SELECT count(*) FROM instances) AS instance_count,
                      EXISTS (SELECT 1 FROM instances WHERE status = 'queued')
                          OR EXISTS (SELECT 1 FROM dictations WHERE match_pending)
                          OR EXISTS (SELECT 1 FROM studies WHERE state != 'up_to_date')
                          OR EXISTS (SELECT 1 FROM outbox WHERE state = 'pending') AS is_busy,
                      (SELECT status FROM instances ORDER BY id DESC) AS last_instance_status,
                      (SELECT reason FROM instances ORDER BY id DESC) AS last_instance_reason,
                      (SELECT count(*) FROM dictations) AS dictation_count,
                      (SELECT reason FROM dictations ORDER BY id DESC) AS last_dictation_reason"""
        ).fetchone()
    return Activity(**row)
