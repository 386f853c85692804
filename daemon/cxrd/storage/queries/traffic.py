"""Arrivals and turnaround times, read from the audit events after a given ID."""

from sqlite3 import Connection
from typing import NamedTuple


class Turnaround(NamedTuple):
    """The time from a film's receipt to its study's first report or, with a `destination`, first delivery there."""

    destination: str | None
    is_high_priority: bool
    duration_s: float


def get_last_receipt_times(db: Connection, after_id: int) -> dict[str, float]:
    """Map each sender's name to the time of its latest film or dictation, most recent first."""
    query = """SELECT actor, max(occurred_at) FROM audit_events
               WHERE id > ? AND event_type IN ('received', 'received again') AND actor IS NOT NULL
               GROUP BY actor ORDER BY 2 DESC"""
    return dict(db.execute(query, (after_id,)))


def list_turnarounds(db: Connection, after_id: int) -> list[Turnaround]:
    """Revisions are left out, because they wait for a radiologist and not for cxrd."""
    rows = db.execute(
        """SELECT event.actor, studies.high_priority, max(event.occurred_at - receipt.occurred_at, 0)
           FROM audit_events AS event LEFT JOIN reports ON reports.id = event.report_id
           CROSS JOIN studies ON studies.id = event.study_id
           CROSS JOIN audit_events AS receipt ON receipt.study_id = event.study_id AND receipt.event_type = 'received'
               AND receipt.instance_id = coalesce(reports.instance_id, event.instance_id)
           WHERE event.id > ? AND event.event_type IN ('reported', 'delivered') AND NOT EXISTS (
               SELECT 1 FROM audit_events AS earlier WHERE earlier.study_id = event.study_id AND earlier.id < event.id
                   AND earlier.event_type = event.event_type AND earlier.actor IS event.actor)""",
        (after_id,),
    )
    return [Turnaround(destination, bool(high_priority), duration_s) for destination, high_priority, duration_s in rows]
