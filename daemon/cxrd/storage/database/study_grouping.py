"""Which study an instance belongs to: the one with its patient ID, issuer and Study Instance UID.

A placeholder ID identifies nobody, so its instances are grouped by `study_key`, which covers more attributes.
"""

from sqlite3 import Connection, Row

from cxrd.identifiers import is_absent, is_placeholder
from cxrd.storage.database import audit_log, study_state, worklist_keys
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.database.instances import InstanceMetadata, PatientStudyIdentifiers
from cxrd.storage.database.patient_identity import PatientIdentity


def resolve_study_key(db: Connection, study_key: str, metadata: InstanceMetadata) -> str:
    """Return the key of the study that has `study_key` after a correction, or else `study_key`.

    Under a placeholder ID, a corrected name changes the key. An image that is sent again with all its identifiers
    stays in its study, and so does each later instance that has its new key.
    """
    sent = metadata.identifiers or metadata.non_image_identifiers
    if not (sent and is_placeholder(sent.patient_id)) or is_absent(sent.patient_id) or is_absent(sent.accession_number):
        return study_key
    rows = db.execute(
        """SELECT studies.* FROM instances CROSS JOIN studies ON studies.id = study_id
           WHERE instances.study_instance_uid = :study_instance_uid AND instances.patient_id = :patient_id
             AND +instances.accession_number = :accession_number AND study_key IS NOT NULL
             AND (json_extract(identifiers, '$.study_key') = :study_key
                  OR +sop_instance_uid = :sop_instance_uid AND pixel_digest = :pixel_digest)
           ORDER BY study_key = :study_key DESC, instances.id""",
        {**vars(sent), "sop_instance_uid": metadata.sop_instance_uid, "pixel_digest": metadata.pixel_digest},
    ).fetchall()
    issuer = PatientIdentity.from_identifiers(sent).issuer
    return next((row["study_key"] for row in rows if PatientIdentity.from_row(row).issuer == issuer), study_key)


def find_or_create_study(
    db: Connection, study_key: str, identifiers: PatientStudyIdentifiers, *, has_merged_patient: bool
) -> tuple[int, bool]:
    """Return the ID of the study, and whether it is new. `identifiers` must have the surviving patient ID."""
    patient, study_instance_uid = PatientIdentity.from_identifiers(identifiers), identifiers.study_instance_uid or None
    keyed = db.execute("SELECT * FROM studies WHERE study_key = ?", (study_key,)).fetchone()
    existing = keyed or next(iter(_list_studies(db, patient, study_instance_uid)), None)
    if existing:
        study_id = existing["id"]
    else:
        study_id = db.execute("INSERT INTO studies (study_key) VALUES (?)", (study_key,)).lastrowid
    db.execute(
        """UPDATE studies SET patient_id = coalesce(patient_id, ?),
                              patient_issuers = iif(patient_id IS NULL, ?, patient_issuers),
                              accession_number = coalesce(accession_number, ?), study_instance_uid = ?,
                              has_merged_patient = has_merged_patient OR ?
           WHERE id = ?""",
        (*patient.to_columns(), identifiers.accession_number or None, study_instance_uid, has_merged_patient, study_id),
    )
    return (combine_with_duplicates(db, study_id), False) if existing else (study_id, True)


def _list_studies(db: Connection, patient: PatientIdentity, study_instance_uid: str | None) -> list[Row]:
    if is_placeholder(patient.patient_id):
        return []
    query = "SELECT * FROM studies WHERE patient_id = ? AND study_instance_uid = ? AND study_key IS NOT NULL"
    rows = db.execute(query, (patient.patient_id, study_instance_uid))
    return [row for row in rows if PatientIdentity.from_row(row).issuer == patient.issuer]


def combine_with_duplicates(db: Connection, study_id: int) -> int:
    """Combine the studies that have the identifiers of `study_id`, and return the ID of the one that remains.

    Duplicates follow from a patient merge, and from database format 2, which split a study by name and birth date.
    """
    study = db.execute("SELECT * FROM studies WHERE id = ?", (study_id,)).fetchone()
    duplicates = _list_studies(db, PatientIdentity.from_row(study), study["study_instance_uid"])
    if len(duplicates) < 2:
        return study_id
    # The longest history stays last, so that the next report has a higher Instance Number than every earlier one.
    survivor, *others = sorted(duplicates, key=lambda row: (-row["revision"], row["id"]))
    for other in others:
        _merge_study(db, survivor["id"], other)
    return int(survivor["id"])


def _merge_study(db: Connection, survivor_id: int, other: Row) -> None:
    """Move everything of `other` to the survivor. Its revisions become the survivor's first ones."""
    parameters = {**dict(other), "survivor_id": survivor_id}
    for statement in (
        # Negative numbers keep (study_id, revision, kind) unique while the rows are renumbered.
        "UPDATE reports SET revision = -revision - :revision WHERE study_id = :survivor_id",
        "UPDATE reports SET study_id = :survivor_id, revision = -revision WHERE study_id = :id",
        "UPDATE reports SET revision = -revision WHERE study_id = :survivor_id",
        "UPDATE instances SET study_id = :survivor_id WHERE study_id = :id",
        "UPDATE dictations SET study_id = :survivor_id WHERE study_id = :id",
        "DELETE FROM study_findings WHERE study_id = :id",
        """UPDATE studies SET
               revision = revision + :revision,
               corrected_revision = iif(corrected_revision, corrected_revision + :revision, :corrected_revision),
               is_revision_required = is_revision_required OR :revision AND coalesce(is_positive, :is_positive) NOTNULL,
               has_merged_patient = has_merged_patient OR :has_merged_patient,
               delivery_requested = delivery_requested OR :delivery_requested,
               result_expected = result_expected OR :result_expected,
               high_priority = high_priority OR :high_priority,
               is_stat = is_stat OR :is_stat,
               patient_sex = coalesce(patient_sex, :patient_sex),
               is_too_old = is_too_old AND :is_too_old,
               received_at = max(received_at, :received_at),
               accession_number = coalesce(accession_number, :accession_number),
               demographics = coalesce(demographics, :demographics),
               alert = coalesce(alert, :alert)
           WHERE id = :survivor_id""",
        """UPDATE studies SET merged_into_id = :survivor_id, study_key = NULL, state = 'up_to_date', revision = 0,
                              instance_id = NULL, dictation_id = NULL, dictation_key = NULL, draft = NULL,
                              is_positive = NULL, demographics = NULL, withdrawal = NULL, alert = NULL,
                              is_delivery_held = 0, patient_sex = NULL, name_key = NULL, critical_findings = NULL
           WHERE id = :id OR merged_into_id = :id""",
    ):
        db.execute(statement, parameters)
    worklist_keys.refresh_name_key(db, survivor_id)
    study_state.refresh_state(db, survivor_id)
    study_state.hold_delivery(db, survivor_id)
    detail = f"study {other['id']} is now part of this study"
    audit_log.record_event(db, AuditEventType.MERGED, study_id=survivor_id, detail=detail)
