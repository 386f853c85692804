"""Boxes between `Film.picture` and the stored image, and their side and zone."""

import numpy as np
import pytest
from PIL import Image

from cxrd_models.films import FilmGeometry
from cxrd_models.films.geometry import Landmarks, Orientation
from cxrd_models.results import Region
from tests.support.images import make_chest_film


def compute_bounding_box(mask):
    (top, bottom), (left, right) = ((indices.min(), indices.max() + 1) for indices in np.nonzero(mask))
    height, width = mask.shape
    return left / width, top / height, (right - left) / width, (bottom - top) / height


@pytest.mark.parametrize("seed", range(24))
def test_box_maps_to_same_stored_pixels_after_any_rotation_flip_and_border(load_film, chest_pixels, seed):
    rng = np.random.default_rng(seed)
    pixels = chest_pixels.astype(np.uint16) * 8 + 500
    top, left, height, width = *rng.integers(20, 190, 2), *rng.integers(3, 12, 2)
    pixels[top : top + height, left : left + width] = 4095  # a marker, too small to affect the contrast stretch
    directions = ["L", "F"]
    if seed % 2:
        pixels, directions = pixels[:, ::-1], ["R", "F"]
    for _ in range(seed // 2 % 4):
        pixels, directions = np.rot90(pixels), [directions[1], dict(zip("LRHF", "RLFH", strict=True))[directions[0]]]
    pixels = np.pad(pixels, rng.integers(0, 90, (2, 2)), constant_values=rng.integers(4000))

    film = load_film(make_chest_film(pixels=pixels, PatientOrientation=directions))

    rows, columns = chest_pixels.shape
    picture_box = left / columns, top / rows, width / columns, height / rows
    stored_box = compute_bounding_box(pixels == 4095)
    assert (film.picture[top : top + height, left : left + width] == 255).all()
    assert film.geometry.map_to_stored(picture_box) == pytest.approx(stored_box)
    assert film.geometry.map_to_picture(stored_box) == pytest.approx(picture_box)


def test_stored_box_of_exif_rotated_file_refers_to_pixel_matrix(load_film, chest_pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    geometry = load_film(Image.fromarray(np.rot90(chest_pixels)), exif=exif).geometry
    assert geometry.map_to_stored((0, 0, 0.2, 0.1)) == pytest.approx((0, 0.8, 0.1, 0.2))


def test_stored_box_is_clipped_to_picture():
    geometry = FilmGeometry(crop_box=(0.2, 0.2, 0.5, 0.5))
    assert geometry.map_to_picture((0.1, 0.6, 0.2, 0.4)) == pytest.approx((0, 0.8, 0.2, 0.2))
    assert geometry.map_to_picture((0, 0.3, 0.1, 0.1))[2] == 0


@pytest.mark.parametrize(
    ("left", "width", "expected"),
    [
        (0.45, 0.15, "right"),  # past the centre of the image, but not past the midline
        (0.3, 0.33, "right"),
        (0.65, 0.2, "left"),
        (0.61, 0.04, None),
        (0.3, 0.45, None),
    ],
)
def test_side_is_relative_to_midline(left, width, expected):
    assert FilmGeometry(landmarks=Landmarks(midline=0.6)).get_side((left, 0.3, width, 0.2)) == expected


@pytest.mark.parametrize(
    ("centre", "expected"), [(0.05, "upper"), (0.39, "upper"), (0.41, "middle"), (0.61, "lower"), (0.95, "lower")]
)
def test_zone_is_third_of_lung_height(centre, expected):
    geometry = FilmGeometry(landmarks=Landmarks(lung_apex=0.2, lung_base=0.8))
    assert geometry.get_zone((0.1, centre - 0.05, 0.2, 0.1)) == expected


def test_region_has_stored_box_and_anatomical_side_and_zone():
    box = 0.125, 0.625, 0.25, 0.125
    assert FilmGeometry(orientation=Orientation(2)).build_region(box) == Region(
        (0.625, 0.25, 0.25, 0.125), "right", "lower"
    )
    assert FilmGeometry(is_laterality_known=False).build_region(box) == Region(box, None, "lower")
