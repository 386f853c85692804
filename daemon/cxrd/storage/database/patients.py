"""A patient's current identifier and demographics, after merges and updates."""

from collections.abc import Sequence
from sqlite3 import Connection, Row

from cxrd.identifiers import is_placeholder
from cxrd.storage.database import audit_log, corrected_ages, outbox, study_state, worklist_keys
from cxrd.storage.database.audit_log import Actor, AuditEventType
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.name_comparison import has_birth_date_conflict, is_same_name
from cxrd.storage.database.patient_identity import PatientDemographics, PatientIdentity, get_patient_correction


def find_merge(db: Connection, patient: PatientIdentity) -> Row | None:
    """Find the merge that retired `patient`. An ID without an issuer that several merges could mean has none.

    A placeholder ID is never retired, because the next patient who gets it is another person.
    """
    if is_placeholder(patient.patient_id):
        return None
    rows = db.execute("SELECT * FROM patient_merges WHERE patient_id = ?", (patient.patient_id,))
    merges = [row for row in rows if PatientIdentity.from_row(row).is_same_patient(patient)]
    merges = [merge for merge in merges if is_merge_valid(merge, patient)] or merges
    return merges[0] if len(merges) == 1 else None


def is_merge_valid(merge: Row, patient: PatientIdentity) -> bool:
    """Return whether `merge` is known to be about `patient`, and not about the same ID at another hospital."""
    return bool(merge["is_local"]) or PatientIdentity.from_row(merge).has_same_issuer(patient)


def get_surviving_identity(merge: Row) -> PatientIdentity:
    return PatientIdentity.from_row(merge, "surviving_id", "surviving_issuers")


def list_merged_placeholders(db: Connection, patient: PatientIdentity) -> list[PatientIdentity]:
    """List the placeholder IDs that were merged into `patient`. Other people may have had them too."""
    rows = db.execute("SELECT * FROM patient_merges WHERE surviving_id = ?", (patient.patient_id,))
    merges = [row for row in rows if get_surviving_identity(row).is_same_patient(patient)]
    return [PatientIdentity.from_row(merge) for merge in merges if is_placeholder(merge["patient_id"])]


def resolve_identifiers(db: Connection, identifiers: PatientStudyIdentifiers) -> PatientStudyIdentifiers:
    """Return `identifiers` under the surviving patient ID, or unchanged if their patient was never merged."""
    patient = PatientIdentity.from_identifiers(identifiers)
    merge = find_merge(db, patient)
    return (
        get_surviving_identity(merge).apply_to(identifiers) if merge and is_merge_valid(merge, patient) else identifiers
    )


def list_study_rows(db: Connection, patient: PatientIdentity) -> list[Row]:
    """List the studies of `patient`, or none if the ID could denote several people."""
    rows = db.execute("SELECT * FROM studies WHERE patient_id = ?", (patient.patient_id,))
    studies = [row for row in rows if PatientIdentity.from_row(row).is_same_patient(patient)]
    if is_placeholder(patient.patient_id):
        studies = [study for study in studies if study["study_key"] is not None]
        return studies if _count_visits(db, studies) == 1 else []
    issuers = {PatientIdentity.from_row(study).issuer for study in studies}
    return studies if len(issuers - {""}) <= 1 else []


def _count_visits(db: Connection, studies: Sequence[Row]) -> int:
    """Count the distinct combinations of name, birth date and study date among the images of `studies`."""
    query = "SELECT identifiers FROM instances WHERE study_id = ? AND identifiers IS NOT NULL"
    images = [
        PatientStudyIdentifiers.from_json(row[0]) for study in studies for row in db.execute(query, (study["id"],))
    ]
    return len({(image.patient_name, image.birth_date, image.study_date) for image in images})


def get_demographics(db: Connection, study_id: int) -> PatientDemographics | None:
    """Return the values that have corrected those of the study's images, if any have."""
    correction = get_patient_correction(db, study_id)
    return correction.demographics if correction else None


def correct_demographics(db: Connection, study_id: int, demographics: PatientDemographics, actor: Actor) -> bool:
    """Apply the non-empty values of `demographics` to the study. Return False if it has them already."""
    previous = get_demographics(db, study_id) or PatientDemographics()
    corrected = previous.overlay(demographics)
    if corrected == previous:
        return False
    db.execute("UPDATE studies SET demographics = ? WHERE id = ?", (corrected.to_json(), study_id))
    worklist_keys.refresh_name_key(db, study_id)
    study_state.discard_running_tasks(db, study_id)
    if _has_conflict_with_report(db, study_id, previous, corrected):
        replace_queued_reports(db, study_id)
    corrected_ages.requeue_affected_images(db, study_id, previous.birth_date)
    request_matching(db, study_id)
    detail = "the patient's demographics"
    audit_log.record_event(db, AuditEventType.UPDATED, study_id=study_id, actor=actor, detail=detail)
    return True


def _has_conflict_with_report(
    db: Connection, study_id: int, previous: PatientDemographics, corrected: PatientDemographics
) -> bool:
    """Return False for a routine update, which repeats the film's values in the registration system's format."""
    query = "SELECT identifiers FROM instances WHERE id = (SELECT instance_id FROM studies WHERE id = ?)"
    row = db.execute(query, (study_id,)).fetchone()
    if not (row and row["identifiers"]):
        return False
    image = PatientStudyIdentifiers.from_json(row["identifiers"])
    reported = PatientDemographics(image.patient_name, image.birth_date).overlay(previous)
    current = reported.overlay(corrected)
    is_renamed = current.name != reported.name and not is_same_name(current.name, reported.name)
    return is_renamed or has_birth_date_conflict(current.birth_date, reported.birth_date)


def replace_queued_reports(db: Connection, study_id: int) -> None:
    """Have the pipeline replace any undelivered report, after a correction of the study's patient.

    An archive reconciles the objects that it holds when the ADT message reaches it, so a delivered report needs no
    revision. A report that arrived there afterwards would bring the retired ID or name back.
    """
    if outbox.get_undelivered_kinds(db, study_id):
        db.execute("UPDATE studies SET is_identity_outdated = 1 WHERE id = ?", (study_id,))
        study_state.hold_delivery(db, study_id)


def request_matching(db: Connection, study_id: int | None) -> None:
    """Make the pipeline match again each dictation that shares an identifier with an image of the study."""
    for column in ("study_instance_uid", "accession_number"):
        db.execute(
            f"""UPDATE dictations SET match_pending = 1 WHERE NOT match_pending AND content IS NOT NULL
                AND {column} IN (SELECT {column} FROM instances WHERE study_id = ? AND identifiers IS NOT NULL)""",
            (study_id,),
        )


def purge_demographics(db: Connection, received_before: float) -> int:
    """Delete the updates that were received before `received_before`, and return their count."""
    return db.execute("DELETE FROM patient_updates WHERE received_at < ?", (received_before,)).rowcount


def purge_study_demographics(db: Connection, study_id: int) -> None:
    db.execute("UPDATE studies SET demographics = NULL WHERE id = ?", (study_id,))
    query = "DELETE FROM patient_updates WHERE patient_id = (SELECT patient_id FROM studies WHERE id = ?)"
    db.execute(query, (study_id,))
