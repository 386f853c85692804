"""`cxrd withdraw` and alerts: an operator's part in corrections."""

from sqlite3 import Connection

from cxrd.storage.database import audit_log, exclusions, study_images, study_state
from cxrd.storage.database.audit_log import Actor, AuditEventType, Sender
from cxrd.storage.queries import study_summary
from cxrd.storage.queries.study_summary import StudyFilter
from cxrd_models.errors import CxrdError

MAX_REASON_LENGTH = 200


def withdraw_matching_study(db: Connection, study_filter: StudyFilter, reason: str, actor: Actor) -> int:
    """Withdraw the one study that has films and matches `study_filter`, and return its ID."""
    study_ids = study_summary.find_study_ids(db, study_filter)
    if not study_ids:
        raise CxrdError("no study matches; `cxrd status` lists the recent ones")
    # A study that is withdrawn already still counts. Otherwise a repeated command would withdraw the other one.
    if len(study_ids) > 1:
        raise CxrdError(
            f"studies {', '.join(map(str, study_ids))} match, so nothing was withdrawn; "
            "see `cxrd status ACCESSION`, and add --patient or --study"
        )
    withdraw_study(db, study_ids[0], reason, actor)
    return study_ids[0]


def withdraw_study(db: Connection, study_id: int, reason: str, actor: Actor) -> None:
    """Exclude the study's present images, also if they are sent again. The pipeline then withdraws its reports."""
    reason = " ".join(reason.split())
    if not (0 < len(reason) <= MAX_REASON_LENGTH and reason.isprintable()):
        raise CxrdError(f"the reason must have 1 to {MAX_REASON_LENGTH} printable characters")
    study_uid_by_instance_uid = study_images.get_withdrawable_uids(db, study_id)
    if not study_uid_by_instance_uid:
        raise CxrdError(f"study {study_id} has no film left to withdraw")
    audit_log.record_event(db, AuditEventType.WITHDRAWN, study_id=study_id, actor=actor, detail=reason)
    for changed_id in exclusions.add_rejections(db, study_id, None, study_uid_by_instance_uid, reason):
        study_state.update_priority(db, changed_id, Sender(actor.name, high_priority=True))


def acknowledge_alert(db: Connection, study_id: int, actor: Actor) -> bool:
    """Record that an operator has seen the study's alert. Return False if it has none."""
    if not study_state.clear_alert(db, study_id):
        return False
    audit_log.record_event(db, AuditEventType.DISMISSED, study_id=study_id, actor=actor, detail="its alert was seen")
    return True
