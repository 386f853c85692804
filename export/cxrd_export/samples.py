"""Real radiographs on which export validates its graphs and its filter: NEMA's public samples, from pydicom-data."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import dcmread
from pydicom.data import get_testdata_file

from cxrd_models.errors import SetupError
from cxrd_models.films import read_film


def get_sample_film_path() -> Path:
    """Return the path of a full-size chest CR."""
    return _get_sample_path("RG1_UNCR.dcm")


def load_chest_images() -> list[NDArray[np.uint8]]:
    """Return the sample film: unchanged, mirrored and cropped, and at the low resolution of public datasets."""
    image = read_film(get_sample_film_path()).picture
    return [image, image[150:-150, -150:150:-1], image[::8, ::8]]


def load_leg_image() -> NDArray[np.uint8]:
    """Return a CR of a lower leg, converted from 10-bit MONOCHROME1. `read_film` would reject it by its header."""
    return np.asarray(255 - dcmread(_get_sample_path("RG3_UNCR.dcm")).pixel_array // 4, np.uint8)


def _get_sample_path(filename: str) -> Path:
    path = get_testdata_file(filename, download=False)
    if path is None:
        raise SetupError(f"The sample film {filename} is missing. Install cxrd with its `export` extra.")
    return Path(str(path))
