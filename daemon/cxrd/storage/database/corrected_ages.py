"""A patient's age after a correction of the birth date. It selects the threshold and calibration of a score."""

from sqlite3 import Connection, Row

from cxrd.storage.database import instances
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.patient_identity import PatientDemographics
from cxrd.storage.database.stored_json import load_analysis
from cxrd_models.dicom.patient_age import compute_age_from_dates
from cxrd_models.results import Population

_SELECT_IMAGES = """
    SELECT instances.id, identifiers, analysis, demographics, study_date
    FROM instances CROSS JOIN studies ON studies.id = study_id
    WHERE identifiers IS NOT NULL AND demographics IS NOT NULL"""


def get_corrected_age(db: Connection, instance_id: int) -> float | None:
    """Return the age in years on the study's date, or None unless a valid birth date has replaced the image's."""
    image = db.execute(f"{_SELECT_IMAGES} AND instances.id = ?", (instance_id,)).fetchone()
    if image is None or _get_birth_date(image) == PatientStudyIdentifiers.from_json(image["identifiers"]).birth_date:
        return None
    return compute_age_from_dates(_get_birth_date(image), image["study_date"])


def requeue_affected_images(db: Connection, study_id: int, previous_birth_date: str) -> None:
    """Score the study's images again if its birth date has changed, unless the patient was and remains an adult."""
    for image in db.execute(f"{_SELECT_IMAGES} AND study_id = ? AND status = 'scored'", (study_id,)).fetchall():
        scored_birth_date = previous_birth_date or PatientStudyIdentifiers.from_json(image["identifiers"]).birth_date
        age = compute_age_from_dates(_get_birth_date(image), image["study_date"])
        if age is None or _get_birth_date(image) == scored_birth_date:
            continue
        if Population.CHILD in (Population.from_age(age), load_analysis(image["analysis"]).population):
            instances.requeue_instance(db, image["id"])


def _get_birth_date(image: Row) -> str:
    return PatientDemographics.from_json(image["demographics"]).birth_date
