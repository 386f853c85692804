"""Which images and dictations no longer count, because they were rejected, withdrawn or sent again.

An exclusion is computed from the stored rejections and copies, so a rejection may arrive before its image. Copies of
an image share their `original_uid` and pixels, and the last in `copy_order` is the valid one.
"""

from collections.abc import Iterable, Mapping
from sqlite3 import Connection, Row

from cxrd.identifiers import is_placeholder
from cxrd.storage.database import audit_log, instances, patients, study_state
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.database.instances import Exclusion, PatientStudyIdentifiers
from cxrd.storage.database.patient_identity import PatientIdentity
from cxrd.storage.database.stored_json import load_json
from cxrd.storage.database.study_state import StudyAlert

_MOVED_REASON = "the film was moved to another patient"
_REPLACED_REASON = "the study has a later copy of the film"
_SELECT_IMAGES = """
    SELECT instances.id, study_id, sop_instance_uid, instances.study_instance_uid, identifiers, exclusion, is_absent,
           original_uid, pixel_digest, studies.patient_id, patient_issuers, study_key IS NULL AS is_purged
    FROM instances CROSS JOIN studies ON studies.id = study_id WHERE is_frontal IS NOT NULL"""


def add_rejections(
    db: Connection, study_id: int, note_id: int | None, study_uid_by_instance_uid: Mapping[str, str | None], reason: str
) -> set[int]:
    """Reject instances of the patient of `study_id`, and return the studies that changed.

    `note_id` is the rejection note, or None for an operator's withdrawal.
    """
    db.executemany(
        """INSERT OR IGNORE INTO rejections (sop_instance_uid, study_instance_uid, source_study_id, note_id, reason)
           VALUES (?, ?, ?, ?, ?)""",
        [(*uids, study_id, note_id, reason) for uids in study_uid_by_instance_uid.items()],
    )
    return _refresh_uids(db, study_uid_by_instance_uid)


def refresh_instance(db: Connection, instance_id: int) -> set[int]:
    """Update the exclusions that depend on one image or rejection note, and return the studies that changed."""
    rows = db.execute("SELECT sop_instance_uid FROM rejections WHERE note_id = ?", (instance_id,)).fetchall()
    return _refresh_copies(db, instance_id) | _refresh_uids(db, [row[0] for row in rows])


def refresh_study(db: Connection, study_id: int) -> None:
    for row in db.execute("SELECT id FROM instances WHERE study_id = ?", (study_id,)).fetchall():
        refresh_instance(db, row["id"])


def mark_detached_absent(db: Connection) -> None:
    """Lift the exclusions that rest on a file which is no longer an input of the batch."""
    query = "UPDATE instances SET is_absent = 1 WHERE path IS NULL AND NOT is_absent RETURNING id"
    for row in db.execute(query).fetchall():
        refresh_instance(db, row["id"])


def _refresh_uids(db: Connection, sop_instance_uids: Iterable[str]) -> set[int]:
    changed_study_ids = set()
    for uid in sop_instance_uids:
        for row in db.execute("SELECT id FROM instances WHERE sop_instance_uid = ?", (uid,)).fetchall():
            changed_study_ids |= _refresh_copies(db, row["id"])
        changed_study_ids |= refresh_dictations(db, uid)
    return changed_study_ids


def _list_copies(db: Connection, instance_id: int) -> list[Row]:
    """List the image and its copies, in order of arrival."""
    image = db.execute(f"{_SELECT_IMAGES} AND instances.id = ?", (instance_id,)).fetchone()
    if image is None:
        return []
    query = f"{_SELECT_IMAGES} AND original_uid = ? AND pixel_digest = ? ORDER BY arrival_order, instances.id"
    return db.execute(query, (image["original_uid"], image["pixel_digest"])).fetchall() or [image]


def _refresh_copies(db: Connection, instance_id: int) -> set[int]:
    changed_study_ids = set()
    copies = _list_copies(db, instance_id)
    present_copies = [copy for copy in copies if not copy["is_absent"]]
    latest_id_by_study_and_uid = {(copy["study_id"], copy["sop_instance_uid"]): copy["id"] for copy in present_copies}
    for image in copies:
        exclusion, reason = _find_rejection(db, image, PatientIdentity.from_row(image)) or (None, "")
        if exclusion is None and present_copies:
            if _is_of_other_patient(image, present_copies[-1]):
                exclusion, reason = Exclusion.MOVED, _MOVED_REASON
            elif (
                latest_id_by_study_and_uid.get((image["study_id"], image["sop_instance_uid"]), image["id"])
                != image["id"]
            ):
                exclusion, reason = Exclusion.REPLACED, _REPLACED_REASON
        if _apply_exclusion(db, image, exclusion, reason):
            changed_study_ids.add(image["study_id"])
    return changed_study_ids


def _find_rejection(db: Connection, instance: Row, patient: PatientIdentity) -> tuple[Exclusion, str] | None:
    """Find the first rejection of `instance`. A note of another patient does not apply, since UIDs get reused."""
    rows = db.execute(
        """SELECT note_id, rejections.reason, studies.patient_id, patient_issuers
           FROM rejections CROSS JOIN studies ON studies.id = source_study_id
                LEFT JOIN instances AS note ON note.id = note_id
           WHERE rejections.sop_instance_uid = ? AND rejections.study_instance_uid IS ? AND note.is_absent IS NOT 1
           ORDER BY rejections.rowid""",
        (instance["sop_instance_uid"], instance["study_instance_uid"]),
    )
    for row in rows.fetchall():
        is_anonymous_note = row["note_id"] and row["patient_id"] is None
        if is_anonymous_note or PatientIdentity.from_row(row).is_same_patient(patient):
            return Exclusion.REJECTED if row["note_id"] else Exclusion.WITHDRAWN, row["reason"]
    return None


def _is_of_other_patient(first: Row, second: Row) -> bool:
    """Compare two rows that have a patient ID and issuers. Under a placeholder ID, the demographics decide."""
    patient = PatientIdentity.from_row(first)
    if not patient.is_same_patient(PatientIdentity.from_row(second)):
        return True
    if first["study_id"] == second["study_id"] or not is_placeholder(patient.patient_id):
        return False
    known = [PatientStudyIdentifiers.from_json(row["identifiers"]) for row in (first, second) if row["identifiers"]]
    return len({(identifiers.patient_name, identifiers.birth_date) for identifiers in known}) > 1


def _apply_exclusion(db: Connection, image: Row, exclusion: Exclusion | None, reason: str) -> bool:
    """Set or lift the image's exclusion, and make the pipeline evaluate its study. Return False if it is unchanged."""
    previous = Exclusion(image["exclusion"]) if image["exclusion"] else None
    is_removal = exclusion is not None and exclusion.removes_image
    if exclusion is previous or (image["is_purged"] and not is_removal):  # a purged image cannot be analysed again
        return False
    instance_id, study_id = image["id"], image["study_id"]
    db.execute("UPDATE instances SET exclusion = ? WHERE id = ?", (exclusion, instance_id))
    if is_removal:
        query = "UPDATE instances SET status = 'skipped', reason = ?, bundle_id = NULL, analysis = NULL WHERE id = ?"
        db.execute(query, (reason, instance_id))
        study_state.hold_delivery(db, study_id)
    elif previous and previous.removes_image:
        instances.requeue_instance(db, instance_id)
    if exclusion is Exclusion.MOVED:
        study_state.raise_alert(db, study_id, StudyAlert.MOVED)
    study_state.discard_running_tasks(db, study_id)
    study_state.refresh_state(db, study_id)
    study_state.refresh_result_expected(db, study_id)
    patients.request_matching(db, study_id)
    audit_log.record_event(db, AuditEventType.EXCLUDED, instance_id=instance_id, detail=reason or "it counts again")
    return True


def refresh_dictations(db: Connection, sop_instance_uid: str | None) -> set[int]:
    """Match the SRs with `sop_instance_uid` again. Hold and return the studies that are about to lose one."""
    rows = db.execute(
        """UPDATE dictations SET match_pending = 1 WHERE sop_instance_uid = ? AND content IS NOT NULL
           RETURNING id, study_id""",
        (sop_instance_uid,),
    ).fetchall()
    study_ids = {row["study_id"] for row in rows if row["study_id"] and is_dictation_excluded(db, row["id"])}
    for study_id in study_ids:
        study_state.hold_delivery(db, study_id)
    return study_ids


def is_dictation_excluded(db: Connection, dictation_id: int) -> bool:
    """Return whether a rejection note names the SR, or its findings were sent again under another patient."""
    row = db.execute("SELECT * FROM dictations WHERE id = ?", (dictation_id,)).fetchone()
    patient = _get_dictation_patient(db, row)
    if _find_rejection(db, row, patient):
        return True
    later_copies = db.execute(
        """SELECT * FROM dictations WHERE sop_instance_uid = ? AND (arrival_order, id) > (?, ?) AND is_active
             AND json_extract(content, '$.findings') = ? ORDER BY arrival_order DESC, id DESC LIMIT 1""",
        (row["sop_instance_uid"], row["arrival_order"], dictation_id, load_json(row["content"])["findings"]),
    )
    return any(not patient.is_same_patient(_get_dictation_patient(db, copy)) for copy in later_copies.fetchall())


def _get_dictation_patient(db: Connection, dictation: Row) -> PatientIdentity:
    identifiers = PatientStudyIdentifiers.from_json(dictation["identifiers"])
    return PatientIdentity.from_identifiers(patients.resolve_identifiers(db, identifiers))
