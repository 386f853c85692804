"""Matching a dictation to its study. The result depends on the stored instances, never on the order of arrival."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Literal, NamedTuple

from cxrd.identifiers import is_absent, is_placeholder
from cxrd.storage.database import patients
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.instances import IS_IN_STUDY, PatientStudyIdentifiers
from cxrd.storage.database.name_comparison import has_birth_date_conflict, has_name_conflict
from cxrd.storage.database.patient_identity import PatientDemographics, PatientIdentity

_Column = Literal["study_instance_uid", "accession_number"]


class _Candidate(NamedTuple):
    study_id: int
    identifiers: PatientStudyIdentifiers


def find_study(db: Connection, dictation: PatientStudyIdentifiers) -> int | DictationStatus:
    """Return the ID of the dictation's study, or the status that says why it is unmatched."""
    if not dictation.patient_id:
        return DictationStatus.UNIDENTIFIED
    dictation = patients.resolve_identifiers(db, dictation)
    uid_candidates = _list_candidates(db, "study_instance_uid", dictation)
    for candidate in uid_candidates:
        if candidate.identifiers.study_key == dictation.study_key:  # the same evidence that groups two images
            return candidate.study_id
    if is_absent(dictation.patient_id):
        return DictationStatus.UNIDENTIFIED
    has_accession_number = not is_absent(dictation.accession_number)
    candidates = [] if is_placeholder(dictation.patient_id) else uid_candidates
    if not candidates and has_accession_number:
        candidates = _list_candidates(db, "accession_number", dictation)
    if len({candidate.study_id for candidate in candidates}) > 1:
        return DictationStatus.AMBIGUOUS
    if candidates:
        is_conflicting = _has_conflicting_demographics(db, dictation, candidates)
        return DictationStatus.DEMOGRAPHICS_CONFLICT if is_conflicting else candidates[0].study_id
    if has_accession_number and (study_ids := _list_placeholder_study_ids(db, dictation)):
        return study_ids.pop() if len(study_ids) == 1 else DictationStatus.AMBIGUOUS
    if uid_candidates or not (has_accession_number or dictation.study_instance_uid):
        return DictationStatus.UNIDENTIFIED
    has_conflict = _has_image_with(db, "study_instance_uid", dictation) or (
        has_accession_number and _has_image_with(db, "accession_number", dictation)
    )
    return DictationStatus.IDENTIFIER_CONFLICT if has_conflict else DictationStatus.NO_STUDY


def _list_candidates(db: Connection, column: _Column, dictation: PatientStudyIdentifiers) -> list[_Candidate]:
    """List the images that share `column` and the patient ID with `dictation`, and do not contradict it."""
    rows = db.execute(
        f"""SELECT DISTINCT study_id, identifiers FROM instances
            WHERE {column} = ? AND patient_id = ? AND {IS_IN_STUDY}""",
        (getattr(dictation, column), dictation.patient_id),
    )
    candidates = [_Candidate(row["study_id"], PatientStudyIdentifiers.from_json(row["identifiers"])) for row in rows]
    return [candidate for candidate in candidates if _is_compatible(dictation, candidate.identifiers)]


def _list_placeholder_study_ids(db: Connection, dictation: PatientStudyIdentifiers) -> set[int]:
    """List the studies with the dictation's accession number, under a placeholder ID that its patient has had.

    Names are not compared, because such a study's name is a placeholder too.
    """
    return {
        candidate.study_id
        for placeholder in patients.list_merged_placeholders(db, PatientIdentity.from_identifiers(dictation))
        for candidate in _list_candidates(db, "accession_number", placeholder.apply_to(dictation))
    }


def _has_image_with(db: Connection, column: _Column, dictation: PatientStudyIdentifiers) -> bool:
    """Return whether an image of any patient shares `column` with `dictation`."""
    query = f"SELECT 1 FROM instances WHERE {column} = ? AND identifiers IS NOT NULL AND {IS_IN_STUDY}"
    return db.execute(query, (getattr(dictation, column),)).fetchone() is not None


def _is_compatible(dictation: PatientStudyIdentifiers, image: PatientStudyIdentifiers) -> bool:
    """Return False if an issuer or the accession number is present on both sides and differs."""
    if any(image.issuers.get(attribute, issuer) != issuer for attribute, issuer in dictation.issuers.items()):
        return False
    numbers = {number for number in (dictation.accession_number, image.accession_number) if not is_absent(number)}
    return len(numbers) < 2


def _has_conflicting_demographics(
    db: Connection, dictation: PatientStudyIdentifiers, candidates: Sequence[_Candidate]
) -> bool:
    """Return whether `dictation` contradicts each image's name and birth date, both as sent and as corrected."""
    versions = [PatientDemographics(image.patient_name, image.birth_date) for _, image in candidates]
    if correction := patients.get_demographics(db, candidates[0].study_id):
        versions += [version.overlay(correction) for version in versions]
    return all(
        has_name_conflict(dictation.patient_name, version.name)
        or has_birth_date_conflict(dictation.birth_date, version.birth_date)
        for version in versions
    )
