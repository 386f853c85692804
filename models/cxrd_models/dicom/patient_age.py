"""The patient's age on the date of the study."""

import re
from datetime import date

from pydicom import Dataset

from cxrd_models.dicom.attributes import get_code_string

MAX_AGE_YEARS = 120  # A greater age means that the age or birth date is a placeholder.
_YEARS_PER_UNIT = {"D": 1 / 365.25, "W": 7 / 365.25, "M": 1 / 12, "Y": 1, "": 1}


def parse_age(value: str) -> float | None:
    """Convert an Age String such as 006M, or a bare number of years, to years. Return None if it is neither."""
    if match := re.fullmatch(r"([0-9]+(?:[.,][0-9]+)?) ?([DWMY]?)", value.upper()):
        number, unit = match.groups()
        return float(number.replace(",", ".")) * _YEARS_PER_UNIT[unit]
    return None


def get_patient_age(header: Dataset) -> float | None:
    """Return the age in years from Patient's Age, or else from the birth and study dates, or else None.

    An age of 000Y is ignored, because anonymisers write it.
    """
    age_string = get_code_string(header, "PatientAge")
    age = parse_age(age_string)
    if age is not None and age <= MAX_AGE_YEARS and (age > 0 or age_string[-1] in "DWM"):
        return age
    study_dates = (get_code_string(header, keyword) for keyword in ("StudyDate", "AcquisitionDate", "ContentDate"))
    return compute_age_from_dates(
        get_code_string(header, "PatientBirthDate"), next(filter(_parse_date, study_dates), "")
    )


def compute_age_from_dates(birth_date_text: str, study_date_text: str) -> int | None:
    """Return the age in whole years, or None if a date is invalid or the age is implausible."""
    birth_date, study_date = _parse_date(birth_date_text), _parse_date(study_date_text)
    if not birth_date or not study_date or birth_date > study_date:
        return None
    years = study_date.year - birth_date.year
    if (study_date.month, study_date.day) < (birth_date.month, birth_date.day):
        years -= 1
    return years if years <= MAX_AGE_YEARS else None


def _parse_date(text: str) -> date | None:
    try:
        return date.fromisoformat(re.sub(r"[-./]", "", text))
    except ValueError:
        return None
