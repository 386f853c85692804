"""The columns of `studies` by which the console's worklist searches, ranks and sorts."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from sqlite3 import Connection

from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.name_comparison import list_name_words
from cxrd.storage.database.patient_identity import PatientDemographics, get_patient_correction
from cxrd.storage.database.stored_json import dump_json, load_json
from cxrd_models.labelling import MinedLabel


def record_image(db: Connection, study_id: int, patient_sex: str | None, *, is_stat: bool) -> None:
    """Update the study for its latest image."""
    query = "UPDATE studies SET is_stat = is_stat OR ?, patient_sex = coalesce(?, patient_sex) WHERE id = ?"
    db.execute(query, (is_stat, patient_sex, study_id))
    refresh_name_key(db, study_id)


def find_current_identifiers(db: Connection, study_id: int) -> PatientStudyIdentifiers | None:
    """Find the identifiers of the image that arrived last, with any correction of its demographics."""
    query = """SELECT identifiers FROM instances WHERE study_id = ? AND identifiers IS NOT NULL
               ORDER BY exclusion IS NOT NULL, arrival_order DESC, id DESC"""
    row = db.execute(query, (study_id,)).fetchone()
    if row is None:
        return None
    identifiers = PatientStudyIdentifiers.from_json(row["identifiers"])
    correction = get_patient_correction(db, study_id)
    demographics = correction.demographics if correction else PatientDemographics()
    return replace(
        identifiers,
        patient_name=demographics.name or identifiers.patient_name,
        birth_date=demographics.birth_date or identifiers.birth_date,
    )


def refresh_name_key(db: Connection, study_id: int) -> None:
    identifiers = find_current_identifiers(db, study_id)
    name_key = " ".join(list_name_words(identifiers.patient_name)) if identifiers else ""
    db.execute("UPDATE studies SET name_key = ? WHERE id = ?", (name_key or None, study_id))


def record_critical_findings(db: Connection, study_id: int, findings: Mapping[str, MinedLabel]) -> None:
    text = dump_json({name: asdict(label) for name, label in findings.items()}) if findings else None
    query = "UPDATE studies SET critical_findings = :text WHERE id = :id AND critical_findings IS NOT :text"
    db.execute(query, {"text": text, "id": study_id})


def load_critical_findings(text: str | None) -> dict[str, MinedLabel]:
    """Parse a value of `studies.critical_findings`."""
    return {name: MinedLabel(**label) for name, label in load_json(text).items()} if text else {}
