"""Recording a received instance, and the corrections that it makes to earlier ones."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from sqlite3 import Connection

from cxrd.storage.database import (
    audit_log,
    copy_order,
    duplicates,
    exclusions,
    instances,
    order_priorities,
    patient_merges,
    patient_updates,
    patients,
    pixel_digests,
    studies,
    study_grouping,
    study_state,
    worklist_keys,
)
from cxrd.storage.database.audit_log import AuditEventType, Sender
from cxrd.storage.database.duplicates import Duplicate, DuplicateAction
from cxrd.storage.database.instances import InstanceMetadata, PatientStudyIdentifiers, RejectionNote
from cxrd.storage.database.patient_identity import PatientDemographics


@dataclass(frozen=True)
class InsertResult:
    """The row of a received instance. If it `is_purged`, it was processed long ago and its file is not needed.

    `corrected_study_ids` are the studies in which it has excluded an image or a dictation.
    """

    instance_id: int
    study_id: int | None
    is_duplicate: bool
    is_purged: bool = False
    conflicting_instance_id: int | None = None
    corrected_study_ids: frozenset[int] = frozenset()


def insert_instance(
    db: Connection, metadata: InstanceMetadata, path: Path, sender: Sender, stat_fingerprint: str | None = None
) -> InsertResult:
    """Record a received instance, and queue it unless its content is already known."""
    if identifiers := metadata.identifiers or metadata.non_image_identifiers:
        patient_merges.confirm_merges_by_instance(db, identifiers, sender)
    duplicate = _resolve_duplicate(db, metadata, sender)
    if duplicate:
        result = InsertResult(
            duplicate.instance_id, duplicate.study_id, is_duplicate=True, is_purged=duplicate.is_purged
        )
    else:
        result = _insert_row(db, metadata, sender)
    event_type = AuditEventType.RECEIVED_AGAIN if duplicate else AuditEventType.RECEIVED
    conflicting_id = result.conflicting_instance_id
    detail = f"it has the SOP Instance UID of film {conflicting_id}" if conflicting_id else None
    audit_log.record_event(db, event_type, instance_id=result.instance_id, actor=sender, detail=detail)
    if not result.is_purged:
        # A duplicate from before database format 3 lacks these.
        db.execute(
            """UPDATE instances SET pixel_digest = coalesce(pixel_digest, ?), derivation_level = ?, view_position = ?
               WHERE id = ?""",
            (metadata.pixel_digest, metadata.derivation_level, metadata.view_position, result.instance_id),
        )
        if duplicate is None or duplicate.is_sent_back:
            _record_as_latest_copy(db, result, metadata, sender)
        study_state.update_priority(db, result.study_id, sender)
        set_path(db, result.instance_id, os.fsencode(path), stat_fingerprint)
        if duplicate:
            instances.retry_if_failed(db, result.instance_id)
    corrected_study_ids = exclusions.refresh_instance(db, result.instance_id)
    if not duplicate:
        pixel_digests.raise_alert_for_purged_original(db, result.instance_id)
    if metadata.rejection_note and result.study_id:
        corrected_study_ids |= _apply_rejection_note(db, result.instance_id, result.study_id, metadata.rejection_note)
    for study_id in corrected_study_ids:
        study_state.update_priority(db, study_id, sender)
    return replace(result, corrected_study_ids=frozenset(corrected_study_ids))


def _resolve_duplicate(db: Connection, metadata: InstanceMetadata, sender: Sender) -> Duplicate | None:
    """Apply the action for a known instance and return it, or return None if `metadata` needs a new row."""
    duplicate = duplicates.find_same_content(db, metadata.digest, sender)
    if duplicate and duplicate.action is DuplicateAction.INSERT_AS_NEW:
        db.execute("UPDATE instances SET digest = NULL WHERE id = ?", (duplicate.instance_id,))
        duplicate = None
    if duplicate is None:
        patient_id = patients.resolve_identifiers(db, metadata.identifiers).patient_id if metadata.identifiers else None
        return duplicates.find_purged_by_uids(db, metadata.sop_instance_uid, metadata.study_instance_uid, patient_id)
    if duplicate.action in (DuplicateAction.DELIVER, DuplicateAction.RESCORE_AND_DELIVER):
        study_state.request_delivery(db, duplicate.study_id)
    if duplicate.action is DuplicateAction.RESCORE_AND_DELIVER:
        instances.requeue_instance(db, duplicate.instance_id)
    if duplicate.action is DuplicateAction.DELIVER_NOT_ANALYSED:
        study_state.request_not_analysed_delivery(db, duplicate.instance_id)
    return duplicate


def _insert_row(db: Connection, metadata: InstanceMetadata, sender: Sender) -> InsertResult:
    now = time.time()
    study_id = _assign_study(db, metadata.study_key, metadata, sender, now) if metadata.study_key else None
    if metadata.identifiers:
        metadata = replace(metadata, identifiers=patients.resolve_identifiers(db, metadata.identifiers))
    query = "SELECT min(id) FROM instances WHERE sop_instance_uid = ? AND digest IS NOT NULL"
    (conflicting_id,) = db.execute(query, (metadata.sop_instance_uid,)).fetchone()
    columns = metadata.to_columns()
    cursor = db.execute(
        """INSERT INTO instances (digest, sop_instance_uid, study_instance_uid, patient_id, accession_number,
                                  identifiers, study_id, conflicting_instance_id, is_frontal, queued_at, queue_position)
           VALUES (:digest, :sop_instance_uid, :study_instance_uid, :patient_id, :accession_number,
                   :identifiers, :study_id, :conflicting_id, :is_frontal, :now, :now)""",
        dict(columns, study_id=study_id, conflicting_id=conflicting_id, is_frontal=metadata.is_frontal, now=now),
    )
    # Copies share the UID of the first known one, also after several compressions.
    db.execute(
        """UPDATE instances SET original_uid = coalesce(
               (SELECT original_uid FROM instances WHERE sop_instance_uid IN (:uid, :predecessor_uid) AND id != :id),
               :predecessor_uid, :uid)
           WHERE id = :id""",
        {"id": cursor.lastrowid, "uid": metadata.sop_instance_uid, "predecessor_uid": metadata.predecessor_uid},
    )
    return InsertResult(cursor.lastrowid or 0, study_id, is_duplicate=False, conflicting_instance_id=conflicting_id)


def _assign_study(db: Connection, study_key: str, metadata: InstanceMetadata, sender: Sender, now: float) -> int:
    sent = metadata.identifiers or metadata.non_image_identifiers or PatientStudyIdentifiers("", "")
    identifiers = patients.resolve_identifiers(db, sent)
    study_id, is_new = study_grouping.find_or_create_study(
        db,
        study_grouping.resolve_study_key(db, study_key, metadata),
        identifiers,
        has_merged_patient=identifiers != sent,
    )
    if is_new or metadata.identifiers:  # a note or a returned report must not move its study up the worklist
        studies.record_receipt(db, study_id, now, identifiers.study_date)
    if is_new:
        patient_updates.apply_earlier_updates(db, study_id, identifiers, sender)
    if metadata.is_frontal:
        study_state.mark_result_expected(db, study_id)
    return study_id


def _record_as_latest_copy(db: Connection, result: InsertResult, metadata: InstanceMetadata, sender: Sender) -> None:
    """Make the instance outrank its earlier copies. A name or birth date that it changes applies to the study."""
    copy_order.assign_arrival_order(db, copy_order.IMAGES, result.instance_id, sender)
    if metadata.identifiers and result.study_id:
        priority = order_priorities.find_priority(db, metadata.identifiers)
        is_stat = priority.is_stat if priority else metadata.is_stat
        worklist_keys.record_image(db, result.study_id, metadata.patient_sex, is_stat=is_stat)
    rows = db.execute(
        """SELECT identifiers FROM instances WHERE sop_instance_uid = ? AND +study_id = ? AND identifiers IS NOT NULL
           ORDER BY arrival_order DESC, id DESC LIMIT 2""",
        (metadata.sop_instance_uid, result.study_id),
    ).fetchall()
    if len(rows) == 2 and result.study_id:
        new, old = (PatientStudyIdentifiers.from_json(row["identifiers"]) for row in rows)
        if (new.patient_name, new.birth_date) != (old.patient_name, old.birth_date):
            demographics = PatientDemographics(new.patient_name, new.birth_date)
            patients.correct_demographics(db, result.study_id, demographics, sender)


def _apply_rejection_note(db: Connection, note_id: int, study_id: int, note: RejectionNote) -> set[int]:
    reason = f"a rejection note, which says that {note.reason}"
    query = "UPDATE instances SET status = 'skipped', reason = ?, bundle_id = NULL WHERE id = ?"
    db.execute(query, (reason, note_id))
    study_state.refresh_state(db, study_id)
    return exclusions.add_rejections(db, study_id, note_id, note.study_uid_by_instance_uid, note.reason)


def set_path(db: Connection, instance_id: int, path: bytes | None, stat_fingerprint: str | None) -> None:
    """Attach an instance to its study at `path`, or detach it. Dictations that it could match are matched again."""
    query = "UPDATE instances SET path = ?, stat_fingerprint = ? WHERE id = ?"
    db.execute(query, (path, stat_fingerprint, instance_id))
    row = db.execute("SELECT study_id, is_absent FROM instances WHERE id = ?", (instance_id,)).fetchone()
    if path and row["is_absent"]:
        db.execute("UPDATE instances SET is_absent = 0 WHERE id = ?", (instance_id,))
        exclusions.refresh_instance(db, instance_id)
    study_state.refresh_state(db, row["study_id"])
    patients.request_matching(db, row["study_id"])
