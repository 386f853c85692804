import pytest

from cxrd_models.dicom.patient_age import get_patient_age
from cxrd_models.results import Population
from tests.support.raw_datasets import make_raw_dataset


@pytest.mark.parametrize(
    ("patient_age", "birth_date", "expected_population"),
    [
        (b"045Y", b"20200101", Population.ADULT),
        (b"017Y", None, Population.CHILD),
        (b"018Y", None, Population.ADULT),
        (b"030M", None, Population.CHILD),
        (b"052W", None, Population.CHILD),
        (b"000D", None, Population.CHILD),
        (b"62", None, Population.ADULT),
        (b"3y", None, Population.CHILD),
        (None, b"20060506", Population.ADULT),
        (None, b"20060507", Population.CHILD),
        (b"", b"2020.01.31", Population.CHILD),
        (b"000Y", b"19700101", Population.ADULT),
        (b"000Y", b"20240101", Population.CHILD),
        (b"000Y", None, None),
        (b"999Y", None, None),
        (b"ADULT", b"00000000", None),
        (None, b"19000101", None),
        (None, b"20250101", None),
        (None, None, None),
    ],
)
def test_patient_age_comes_from_attribute_or_else_dates(patient_age, birth_date, expected_population):
    header = make_raw_dataset(StudyDate=b"20240506", PatientBirthDate=birth_date, PatientAge=patient_age)
    age = get_patient_age(header)
    assert (None if age is None else Population.from_age(age)) is expected_population
