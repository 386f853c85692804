"""Updates of demographics by ADT, which may arrive before their studies and out of order."""

import time
from dataclasses import replace
from datetime import datetime
from sqlite3 import Connection, Row

from cxrd.identifiers import is_absent, is_placeholder
from cxrd.storage.database import study_state
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.patient_evidence import PatientEvidence, PatientUpdate, is_about_patient, load_study_evidence
from cxrd.storage.database.patient_identity import PatientDemographics, PatientIdentity
from cxrd.storage.database.patients import correct_demographics, list_study_rows, request_matching, resolve_identifiers


def update_patient(
    db: Connection,
    identifiers: PatientStudyIdentifiers,
    sex: str,
    actor: Actor,
    occurred_at: float,
    *,
    is_local: bool = False,
) -> int:
    """Record an update of demographics, and return the number of studies that it changed.

    `occurred_at` is the sender's time. It orders a patient's updates, whatever their order of arrival. Unless the ID
    `is_local`, it may be another hospital's.
    """
    demographics = PatientDemographics(identifiers.patient_name, identifiers.birth_date, sex)
    if is_absent(identifiers.patient_id) or demographics == PatientDemographics():
        return 0
    patient = PatientIdentity.from_identifiers(resolve_identifiers(db, identifiers))
    message = PatientEvidence(patient, [demographics])
    if not is_placeholder(patient.patient_id):  # the next patient with that ID must not inherit the values
        db.execute(
            """INSERT INTO patient_updates (patient_id, patient_issuers, demographics, occurred_at, received_at,
                                            is_local)
               VALUES (?, ?, ?, ?, ?, ?)""",
            (*patient.to_columns(), demographics.to_json(), occurred_at, time.time(), is_local),
        )
        demographics = demographics.overlay(_combine_updates(db, message, since=occurred_at))
    study_count = 0
    for study in list_study_rows(db, patient):
        if study["study_key"] is None:
            continue
        if is_local or is_about_patient(message, load_study_evidence(db, study)):
            study_count += correct_demographics(db, study["id"], demographics, actor)
        else:
            study_state.set_unconfirmed_change(db, study["id"], is_unconfirmed=True)
            request_matching(db, study["id"])  # a held dictation may confirm it
    return study_count


def apply_earlier_updates(db: Connection, study_id: int, identifiers: PatientStudyIdentifiers, actor: Actor) -> None:
    """Apply the updates that arrived before a new study, except those that are older than its Study Date."""
    study = db.execute("SELECT * FROM studies WHERE id = ?", (study_id,)).fetchone()
    demographics = _combine_updates(db, PatientEvidence.from_identifiers(identifiers), _get_start_time(study))
    correct_demographics(db, study_id, demographics, actor)


def confirm_updates_by_dictation(db: Connection, dictation: PatientStudyIdentifiers, actor: Actor) -> None:
    """Apply the updates that agree with a dictation to the study that has its patient ID and accession number."""
    evidence = PatientEvidence.from_identifiers(resolve_identifiers(db, dictation))
    for study in list_study_rows(db, evidence.identity):
        if is_dictated_study(study, dictation):
            for update in list_updates(db, evidence.identity, _get_start_time(study)):
                if update.evidence.has_same_demographics(evidence):
                    correct_demographics(db, study["id"], update.demographics, actor)
                    study_state.set_unconfirmed_change(db, study["id"], is_unconfirmed=False)


def is_dictated_study(study: Row, dictation: PatientStudyIdentifiers) -> bool:
    """Return whether a retained study has the dictation's accession number or Study Instance UID."""
    has_number = not is_absent(dictation.accession_number) and study["accession_number"] == dictation.accession_number
    return study["study_key"] is not None and (
        has_number or study["study_instance_uid"] == dictation.study_instance_uid
    )


def _get_start_time(study: Row) -> float:
    return max(datetime.fromisoformat(study["study_date"]), datetime(1971, 1, 1)).timestamp()  # noqa: DTZ001 (local)


def list_updates(db: Connection, patient: PatientIdentity, since: float = 0) -> list[PatientUpdate]:
    """List the stored updates that may be about `patient`, oldest first."""
    query = "SELECT * FROM patient_updates WHERE patient_id = ? AND occurred_at >= ? ORDER BY occurred_at, id"
    updates = [
        PatientUpdate(
            PatientIdentity.from_row(row), PatientDemographics.from_json(row["demographics"]), row["is_local"]
        )
        for row in db.execute(query, (patient.patient_id, since))
    ]
    return [update for update in updates if update.identity.is_same_patient(patient)]


def _combine_updates(db: Connection, patient: PatientEvidence, since: float) -> PatientDemographics:
    combined = PatientDemographics()
    for update in list_updates(db, patient.identity, since):
        if update.is_local or is_about_patient(
            update.evidence, replace(patient, versions=[*patient.versions, combined])
        ):
            combined = combined.overlay(update.demographics)
    return combined
