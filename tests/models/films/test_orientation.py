"""A film gives the same picture in any orientation, and a side is named only if it is certain."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from cxrd_models.films import read_film
from cxrd_models.films.geometry import Orientation
from tests.support.images import make_chest_film
from tests.support.labelled_images import make_labelled_pixels
from tests.support.requirements import require_shared_path

RIGHT_LUNG_BOX = 0.15, 0.3, 0.2, 0.2
NOISE = np.random.default_rng(0).integers(256, size=(120, 100), dtype=np.uint8)
# How an L\F image is stored with each Patient Orientation: the direction along a row, then along a column.
STORAGE_TRANSFORMS = {
    "L\\F": lambda pixels: pixels,
    "R\\F": lambda pixels: pixels[:, ::-1],
    "L\\H": lambda pixels: pixels[::-1],
    "R\\H": lambda pixels: pixels[::-1, ::-1],
    "F\\L": lambda pixels: pixels.T,
    "H\\L": lambda pixels: pixels.T[:, ::-1],
    "F\\R": lambda pixels: pixels.T[::-1],
    "H\\R": lambda pixels: pixels.T[::-1, ::-1],
    "RP\\FL": lambda pixels: pixels[:, ::-1],
}


@pytest.fixture
def load_dicom(load_film):
    """Return a function that reads 8-bit pixels with a Patient Orientation, and a window that causes no note."""
    return lambda pixels, directions=None: load_film(
        make_chest_film(pixels=pixels.copy(), PatientOrientation=directions, WindowCenter=128, WindowWidth=256)
    )


@pytest.mark.parametrize("directions", STORAGE_TRANSFORMS)
def test_patient_orientation_is_applied_and_keeps_true_side(load_dicom, chest_pixels, directions):
    film, expected = load_dicom(STORAGE_TRANSFORMS[directions](chest_pixels), directions), load_dicom(chest_pixels)

    assert_array_equal(film.picture, expected.picture)
    assert film.picture.flags.c_contiguous
    assert film.geometry.landmarks == pytest.approx(expected.geometry.landmarks, abs=1e-5)
    assert film.geometry.get_side(RIGHT_LUNG_BOX) == expected.geometry.get_side(RIGHT_LUNG_BOX) == "right"
    assert [note.endswith("according to Patient Orientation") for note in film.notes] == [True] * (directions != "L\\F")


@pytest.mark.parametrize("directions", STORAGE_TRANSFORMS)
def test_unrecognised_image_follows_patient_orientation(load_dicom, directions):
    film = load_dicom(STORAGE_TRANSFORMS[directions](NOISE), directions)
    assert_array_equal(film.picture, load_dicom(NOISE).picture)


@pytest.mark.parametrize("directions", [None, "", "L", "L\\R", "P\\L"])
@pytest.mark.parametrize(
    ("quarter_turns", "rotation"), [(1, "90 degrees clockwise"), (2, "180 degrees"), (3, "90 degrees counterclockwise")]
)
def test_rotation_is_recognised_without_usable_header(load_dicom, chest_pixels, directions, quarter_turns, rotation):
    film = load_dicom(np.rot90(chest_pixels, quarter_turns), directions)

    assert_array_equal(film.picture, load_dicom(chest_pixels).picture)
    assert film.notes == (f"the film was rotated {rotation} for analysis, according to its pixels",)
    assert film.geometry.get_side(RIGHT_LUNG_BOX) == "right"


@pytest.mark.parametrize(("quarter_turns", "directions"), [(2, "L\\F"), (1, "L\\F"), (0, "L\\H"), (0, "F\\R")])
def test_pixels_override_wrong_header_and_no_side_is_named(load_dicom, chest_pixels, quarter_turns, directions):
    film = load_dicom(np.rot90(chest_pixels, quarter_turns), directions)

    assert_array_equal(film.picture, load_dicom(chest_pixels).picture)
    assert film.notes[0] == "Patient Orientation contradicts the pixels; ignored"
    assert film.geometry.get_side(RIGHT_LUNG_BOX) is None


@pytest.mark.parametrize(("is_stored_mirrored", "directions"), [(True, None), (True, "L\\F"), (False, "R\\F")])
def test_no_side_is_named_if_heart_is_on_left_of_picture(load_dicom, chest_pixels, is_stored_mirrored, directions):
    film = load_dicom(chest_pixels[:, ::-1] if is_stored_mirrored else chest_pixels, directions)

    assert_array_equal(film.picture, load_dicom(chest_pixels).picture[:, ::-1])
    assert film.geometry.get_side(RIGHT_LUNG_BOX) is None


@pytest.mark.parametrize("quarter_turns", range(4))
def test_negative_is_rotated_upright_for_polarity_check(load_dicom, chest_pixels, quarter_turns):
    film = load_dicom(np.rot90(255 - chest_pixels, quarter_turns))
    assert film.geometry.orientation == Orientation(-quarter_turns % 4)


def test_landmarks_follow_anatomy_of_off_centre_film(load_dicom, chest_pixels):
    rows, columns = chest_pixels.shape
    expected = np.multiply(load_dicom(chest_pixels).geometry.landmarks, (columns, rows, rows)) - (40, 0, 0)

    landmarks = load_dicom(chest_pixels[:-30, 40:]).geometry.landmarks

    assert np.multiply(landmarks, (columns - 40, rows - 30, rows - 30)) == pytest.approx(expected, abs=10)


@pytest.mark.parametrize("seed", range(8))
def test_phantom_is_unchanged_and_has_conventional_sides(load_film, seed):
    geometry = load_film(Image.fromarray(make_labelled_pixels(seed, seed % 2, seed // 4))).geometry
    assert (geometry.crop_box, geometry.orientation) == ((0, 0, 1, 1), Orientation())
    assert geometry.get_side(RIGHT_LUNG_BOX) == "right"


@pytest.mark.slow
def test_rotation_does_not_change_real_films(load_film, validation_films):
    for index, pixels in enumerate(validation_films):
        expected = load_film(Image.fromarray(pixels))
        assert expected.geometry.orientation == Orientation()
        assert_array_equal(load_film(Image.fromarray(np.rot90(pixels, 1 + index % 3))).picture, expected.picture)


@pytest.mark.slow
def test_laterals_are_not_rotated():
    paths = require_shared_path("data/views").glob("lateral_*")
    assert [read_film(path).geometry.orientation for path in paths] == [Orientation()] * 16
