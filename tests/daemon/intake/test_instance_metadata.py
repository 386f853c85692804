import numpy as np
import pytest
from pydicom.uid import DeflatedExplicitVRLittleEndian

from cxrd.intake.instance_metadata import compute_study_key, read_instance_metadata
from cxrd_models.films import read_header
from tests.support.images import make_chest_film, save_dataset


@pytest.mark.parametrize(
    ("first_attributes", "second_attributes", "is_same_study"),
    [
        ({}, {"AccessionNumber": "OTHER", "StudyTime": "1200"}, True),
        ({"PatientName": "Doe^Jane"}, {"PatientName": "DOE^JANE^^^"}, True),
        ({"PatientID": ""}, {"PatientID": None}, True),
        ({}, {"PatientID": "OTHER"}, False),
        ({}, {"IssuerOfPatientID": "ELSEWHERE"}, False),
        ({}, {"StudyInstanceUID": "1.2.4"}, False),
        ({"PatientID": "X1"}, {"PatientID": "X1", "PatientName": "Other^Person"}, False),
        ({"PatientID": "X1"}, {"PatientID": "X1", "PatientBirthDate": "19800101"}, False),
        *[
            ({"PatientID": placeholder}, {"PatientID": placeholder, "AccessionNumber": "OTHER"}, False)
            for placeholder in ("", "0000", "Anonymous", "UNKNOWN", "N/A", "123456")
        ],
    ],
)
def test_study_key_is_equal_only_for_same_study_and_patient(first_attributes, second_attributes, is_same_study):
    first_key, second_key = (
        compute_study_key(make_chest_film(**{"StudyInstanceUID": "1.2.3"} | attributes))
        for attributes in (first_attributes, second_attributes)
    )
    assert (first_key == second_key) is is_same_study


def test_digest_depends_on_data_set_but_not_on_source_ae_title(tmp_path):
    def compute_digest(film):
        path = save_dataset(film, tmp_path / "film")
        return read_instance_metadata(path, read_header(path)).digest

    film = make_chest_film()
    original_digest = compute_digest(film)
    film.file_meta.SourceApplicationEntityTitle = "ROUTER"
    assert compute_digest(film) == original_digest
    film.PixelData = film.PixelData[:-2] + b"\1\1"
    assert compute_digest(film) != original_digest


def test_pixel_digest_of_large_film_depends_on_small_opacity_but_not_on_header(tmp_path):
    def compute_digest(pixels, is_deflated=False, **attributes):
        film = make_chest_film(pixels=pixels, **attributes)
        if is_deflated:
            film.file_meta.TransferSyntaxUID = DeflatedExplicitVRLittleEndian
        path = save_dataset(film, tmp_path / "film")
        return read_instance_metadata(path, read_header(path)).pixel_digest

    pixels = np.full((1500, 2500), 7, dtype=np.uint16)
    original_digest = compute_digest(pixels)
    assert compute_digest(pixels, is_deflated=True, PatientName="Other^Person") == original_digest
    pixels[700:715, 900:915] = 9
    assert compute_digest(pixels) != original_digest
