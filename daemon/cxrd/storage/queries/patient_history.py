"""The other studies of a study's patient."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import NamedTuple

from cxrd.identifiers import is_absent, is_placeholder
from cxrd.storage.database import patients
from cxrd.storage.database.name_comparison import has_birth_date_conflict, has_name_conflict
from cxrd.storage.database.patient_identity import PatientIdentity
from cxrd.storage.queries import worklist
from cxrd.storage.queries.worklist import WorklistRow

_MAX_LISTED_STUDIES = 10


class RelatedStudy(NamedTuple):
    """A study that `has_conflict` has the same patient ID, but another name or birth date."""

    row: WorklistRow
    has_conflict: bool


class RelatedStudies(NamedTuple):
    """The `studies` that are nearest in time, nearest first, of `total_count`."""

    studies: Sequence[RelatedStudy]
    total_count: int


class PatientHistory(NamedTuple):
    earlier: RelatedStudies
    later: RelatedStudies


def find_patient_history(db: Connection, row: WorklistRow) -> PatientHistory | None:
    """Find the studies before and after that of `row`. Return None if its patient ID could denote several people."""
    study_id = row.summary.study_id
    patient = PatientIdentity.from_row(db.execute("SELECT * FROM studies WHERE id = ?", (study_id,)).fetchone())
    if is_placeholder(patient.patient_id) or is_absent(patient.patient_id):
        return None
    studies = [study for study in patients.list_study_rows(db, patient) if study["merged_into_id"] is None]
    study_ids = [study["id"] for study in sorted(studies, key=lambda study: (study["study_date"], study["id"]))]
    if study_id not in study_ids:
        return None
    index = study_ids.index(study_id)
    return PatientHistory(
        _load_studies(db, row, study_ids[:index][::-1]), _load_studies(db, row, study_ids[index + 1 :])
    )


def _load_studies(db: Connection, row: WorklistRow, study_ids: Sequence[int]) -> RelatedStudies:
    other_rows = [worklist.get_row(db, study_id) for study_id in study_ids[:_MAX_LISTED_STUDIES]]
    return RelatedStudies([RelatedStudy(other, _has_conflict(row, other)) for other in other_rows], len(study_ids))


def _has_conflict(row: WorklistRow, other_row: WorklistRow) -> bool:
    first, second = row.identifiers, other_row.identifiers
    if first is None or second is None:
        return False
    return has_name_conflict(first.patient_name, second.patient_name) or has_birth_date_conflict(
        first.birth_date, second.birth_date
    )
