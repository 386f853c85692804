"""What it means when an instance that the database already knows is received again."""

from dataclasses import dataclass
from enum import Enum, auto
from sqlite3 import Connection

from cxrd.storage.database import audit_log, copy_order, outbox, studies
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.instances import Exclusion


class DuplicateAction(Enum):
    IGNORE = auto()
    INSERT_AS_NEW = auto()
    DELIVER = auto()
    RESCORE_AND_DELIVER = auto()
    DELIVER_NOT_ANALYSED = auto()


@dataclass(frozen=True)
class Duplicate:
    """If it `is_sent_back`, it becomes the latest copy of its image again."""

    instance_id: int
    study_id: int | None
    is_purged: bool
    action: DuplicateAction
    is_sent_back: bool = False


def find_same_content(db: Connection, digest: str, sender: Sender) -> Duplicate | None:
    """Find the instance with `digest`, and decide what receiving it again from `sender` should do.

    A repeat is a request for the study's undelivered reports. The exception is a directory that has sent the study
    before, which may only have been remounted.
    """
    row = db.execute(
        """SELECT instances.id, study_id, status = 'scored' AS is_scored, revision, exclusion,
                  study_id IS NOT NULL AND study_key IS NULL AS is_purged
           FROM instances LEFT JOIN studies ON studies.id = study_id WHERE digest = ?""",
        (digest,),
    ).fetchone()
    if row is None:
        return None
    study_id = row["study_id"]
    is_request = sender.high_priority or (
        study_id is not None and sender.name not in audit_log.get_sender_names(db, study_id)
    )
    is_reversible = row["exclusion"] not in (Exclusion.REJECTED, Exclusion.WITHDRAWN)
    is_sent_back = is_reversible and copy_order.is_sent_back(db, copy_order.IMAGES, row["id"], sender)
    if row["exclusion"]:
        action = DuplicateAction.INSERT_AS_NEW if is_sent_back and row["is_purged"] else DuplicateAction.IGNORE
    elif not is_request:
        action = DuplicateAction.IGNORE
    elif row["is_purged"]:
        was_delivered = row["is_scored"] and studies.has_delivered_report(db, study_id)
        action = DuplicateAction.IGNORE if was_delivered else DuplicateAction.INSERT_AS_NEW
    elif not row["is_scored"]:
        action = DuplicateAction.DELIVER_NOT_ANALYSED
    elif row["revision"] and not outbox.get_recipients(db, study_id):
        action = DuplicateAction.RESCORE_AND_DELIVER  # the first report to be sent must come from the current bundle
    else:
        action = DuplicateAction.DELIVER
    return Duplicate(row["id"], study_id, bool(row["is_purged"]), action, is_sent_back)


def find_purged_by_uids(
    db: Connection, sop_instance_uid: str | None, study_instance_uid: str | None, patient_id: str | None
) -> Duplicate | None:
    """Find a delivered and purged instance whose digest differs: a PACS may transcode it or edit its header."""
    rows = db.execute(
        """SELECT instances.id, study_id FROM instances CROSS JOIN studies ON studies.id = study_id
           WHERE sop_instance_uid = ? AND +instances.study_instance_uid = ? AND instances.patient_id = ?
             AND status = 'scored' AND study_key IS NULL""",
        (sop_instance_uid, study_instance_uid, patient_id),
    )
    for row in rows.fetchall():
        if studies.has_delivered_report(db, row["study_id"]):
            return Duplicate(row["id"], row["study_id"], is_purged=True, action=DuplicateAction.IGNORE)
    return None
