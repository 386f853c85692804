"""Every transition of a study's state, priority and delivery request.

    analysis_pending  -> report_pending    the last queued instance gets a result or leaves the study
    report_pending    -> up_to_date        the pipeline commits or keeps a revision
    up_to_date        -> report_pending    a dictation joins, leaves or is retried; an instance is repeated or excluded
    any state         -> analysis_pending  an instance is queued

`cxrd.pipeline.state_machine` decides what happens to a study in `report_pending`.
"""

import time
from enum import Enum, StrEnum
from sqlite3 import Connection
from typing import NamedTuple

from cxrd.storage.database.audit_log import Sender


class StudyState(StrEnum):
    ANALYSIS_PENDING = "analysis_pending"
    REPORT_PENDING = "report_pending"
    UP_TO_DATE = "up_to_date"


class StudyAlert(Enum):
    """A problem that is shown until an operator acknowledges it. The database stores a member's name."""

    MOVED = "a film of this study was moved to another patient; check whether anyone has acted on its report"
    NOT_WITHDRAWN = "no withdrawal could be built for a report of this study; tell its recipients to disregard it"
    POSSIBLY_MOVED = (
        "another patient's film has the UID of this study's, whose pixels retention has removed; "
        "withdraw this result if it is the same film"
    )
    UNCONFIRMED_CHANGE = (
        "an ADT message with this patient ID was not applied, because it may be about another hospital's patient; "
        "if it is not, set `assigning_authority`"
    )


def refresh_state(db: Connection, study_id: int | None) -> None:
    """Recompute the state after the status or path of one of the study's instances was written."""
    query = "SELECT 1 FROM instances WHERE study_id = ? AND status = 'queued' AND path IS NOT NULL"
    has_queued_instance = db.execute(query, (study_id,)).fetchone() is not None
    state = StudyState.ANALYSIS_PENDING if has_queued_instance else StudyState.REPORT_PENDING
    db.execute("UPDATE studies SET state = ? WHERE id = ?", (state, study_id))
    _copy_priority_to_instances(db, study_id)


def invalidate_reports(db: Connection, study_id: int | None) -> None:
    """Make the pipeline evaluate the study again, after a change to its dictations or a correction."""
    discard_running_tasks(db, study_id)
    db.execute("UPDATE studies SET state = 'report_pending' WHERE id = ? AND state = 'up_to_date'", (study_id,))


def discard_running_tasks(db: Connection, study_id: int | None) -> None:
    """Prevent the commit of any task that was planned before now. Its study stays pending, and is planned again."""
    db.execute("UPDATE studies SET input_version = input_version + 1 WHERE id = ?", (study_id,))


def hold_delivery(db: Connection, study_id: int | None) -> None:
    """Send none of the study's queued reports until the pipeline has evaluated a correction."""
    db.execute("UPDATE studies SET is_delivery_held = 1 WHERE id = ?", (study_id,))
    invalidate_reports(db, study_id)


def raise_alert(db: Connection, study_id: int, alert: StudyAlert) -> None:
    db.execute("UPDATE studies SET alert = ? WHERE id = ?", (alert.name, study_id))


def set_unconfirmed_change(db: Connection, study_id: int, *, is_unconfirmed: bool) -> None:
    """Raise or clear that alert for a retained study. Any other alert outranks it."""
    db.execute(
        """UPDATE studies SET alert = iif(:is_unconfirmed, :alert, NULL)
           WHERE id = :id AND study_key IS NOT NULL AND coalesce(alert, :alert) = :alert""",
        {"id": study_id, "is_unconfirmed": is_unconfirmed, "alert": StudyAlert.UNCONFIRMED_CHANGE.name},
    )


def clear_alert(db: Connection, study_id: int) -> bool:
    """Return False if the study has no alert."""
    return db.execute("UPDATE studies SET alert = NULL WHERE id = ? AND alert IS NOT NULL", (study_id,)).rowcount == 1


def clear_instance_paths(db: Connection) -> None:
    """Clear the path of every instance, and make the pipeline evaluate the affected studies again."""
    db.execute(
        """UPDATE studies SET state = 'report_pending'
           WHERE id IN (SELECT study_id FROM instances WHERE path IS NOT NULL)"""
    )
    db.execute("UPDATE instances SET path = NULL WHERE path IS NOT NULL")


class StudyFlags(NamedTuple):
    """The columns of the same names. See schema.sql."""

    input_version: int
    is_delivery_held: bool
    is_revision_required: bool
    is_identity_outdated: bool
    corrected_revision: int
    is_purged: bool


def get_flags(db: Connection, study_id: int) -> StudyFlags:
    row = db.execute("SELECT * FROM studies WHERE id = ?", (study_id,)).fetchone()
    return StudyFlags(
        input_version=row["input_version"],
        is_delivery_held=bool(row["is_delivery_held"]),
        is_revision_required=bool(row["is_revision_required"]),
        is_identity_outdated=bool(row["is_identity_outdated"]),
        corrected_revision=row["corrected_revision"],
        is_purged=row["study_key"] is None,
    )


def mark_up_to_date(db: Connection, study_id: int, input_version: int) -> bool:
    """Record that the reports are current. Return False if an instance or a correction has come in the meantime."""
    cursor = db.execute(
        """UPDATE studies SET state = 'up_to_date', crash_count = 0, queue_position = 0, is_delivery_held = 0
           WHERE id = ? AND state = 'report_pending' AND input_version = ?""",
        (study_id, input_version),
    )
    return cursor.rowcount == 1


def requeue_after_crash(db: Connection, study_id: int) -> int:
    """Move the study behind the queued work, and return how often its jobs have crashed the worker."""
    query = "UPDATE studies SET crash_count = crash_count + 1, queue_position = ? WHERE id = ?"
    db.execute(query, (time.time(), study_id))
    return int(db.execute("SELECT crash_count FROM studies WHERE id = ?", (study_id,)).fetchone()["crash_count"])


def update_priority(db: Connection, study_id: int | None, sender: Sender) -> None:
    """Apply the sender's priority to the study. It stays high until the study is up to date."""
    query = "UPDATE studies SET high_priority = ? OR (high_priority AND state != 'up_to_date') WHERE id = ?"
    db.execute(query, (sender.high_priority, study_id))
    _copy_priority_to_instances(db, study_id)


def _copy_priority_to_instances(db: Connection, study_id: int | None) -> None:
    """Give the queued instances of a high-priority study that priority."""
    db.execute(
        """UPDATE instances SET high_priority = 1
           WHERE study_id = :id AND status = 'queued' AND NOT high_priority
             AND (SELECT high_priority FROM studies WHERE id = :id)""",
        {"id": study_id},
    )


def mark_result_expected(db: Connection, study_id: int | None) -> None:
    """Make the worklist show the study as "not analysed" if it ends without a score."""
    db.execute("UPDATE studies SET result_expected = NOT is_too_old WHERE id = ?", (study_id,))


def refresh_result_expected(db: Connection, study_id: int) -> None:
    db.execute(
        """UPDATE studies SET result_expected = NOT is_too_old AND EXISTS (
               SELECT 1 FROM instances
               WHERE study_id = :id AND exclusion IS NULL AND (is_frontal OR status = 'failed'))
           WHERE id = :id""",
        {"id": study_id},
    )


def request_delivery(db: Connection, study_id: int | None) -> None:
    db.execute("UPDATE studies SET delivery_requested = 1 WHERE id = ?", (study_id,))


def request_not_analysed_delivery(db: Connection, instance_id: int) -> None:
    """Request a "not analysed" report for an unscored image. This never releases another instance's result."""
    db.execute(
        """UPDATE studies SET delivery_requested = 1
           WHERE is_positive IS NULL
             AND id = (SELECT study_id FROM instances WHERE id = ? AND is_frontal IS NOT NULL)""",
        (instance_id,),
    )


def is_delivery_requested(db: Connection, study_id: int) -> bool:
    row = db.execute("SELECT delivery_requested FROM studies WHERE id = ?", (study_id,)).fetchone()
    return bool(row["delivery_requested"])


def clear_delivery_request(db: Connection, study_id: int) -> None:
    db.execute("UPDATE studies SET delivery_requested = 0 WHERE id = ?", (study_id,))
