"""The full-depth pixels that the console's viewer windows."""

import numpy as np
import pytest

from cxrd_models.films.display import read_windowable_pixels, view_film
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset

NARROW_WINDOW = {"WindowCenter": 2000, "WindowWidth": 1500}


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        NARROW_WINDOW,
        NARROW_WINDOW | {"PhotometricInterpretation": "MONOCHROME1"},
        NARROW_WINDOW | {"VOILUTFunction": "SIGMOID"},
        {"RescaleSlope": -1, "RescaleIntercept": 4095, **NARROW_WINDOW},
    ],
)
def test_own_window_gives_the_viewed_film_and_no_stored_value_is_lost(tmp_path, attributes):
    path = save_dataset(make_chest_film(**attributes), tmp_path / "film.dcm")

    values, black, white = read_windowable_pixels(path)

    windowed = ((values - black) / (white - black)).clip(0, 1) * 255
    assert np.abs(windowed - view_film(path)).max() < 0.52
    assert len(np.unique(values)) == len(np.unique(make_chest_pixels()))


def test_padding_and_shutter_are_black(tmp_path):
    pixels = make_chest_pixels().clip(0, 4000)
    pixels[100] = 4095
    shutter = {
        "ShutterShape": "RECTANGULAR",
        "ShutterLeftVerticalEdge": 1,
        "ShutterRightVerticalEdge": 240,
        "ShutterUpperHorizontalEdge": 11,
        "ShutterLowerHorizontalEdge": 256,
    }
    film = make_chest_film(pixels=pixels, **shutter, **NARROW_WINDOW)
    film.add_new("PixelPaddingValue", "US", 4095)

    values, _, _ = read_windowable_pixels(save_dataset(film, tmp_path / "film.dcm"))

    assert np.flatnonzero(values.max(axis=1) == 0).tolist() == [*range(10), 100]
