import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom.data import get_testdata_file

from cxrd_models.films import read_film
from tests.support.requirements import require_shared_path


@pytest.fixture(scope="session")
def chest_pixels():
    """A real upright adult chest film in 8 bits, reduced to 237 rows and 223 columns."""
    pixels = read_film(Path(get_testdata_file("RG1_UNCR.dcm"))).picture
    return np.array(Image.fromarray(pixels).reduce(8))[4:-4, 4:-4].copy()  # without the collimator's white penumbra


@pytest.fixture(scope="session")
def validation_films():
    """Real upright films of adults and children on which the orientation network was not trained."""
    table_path = require_shared_path("data/films/val.csv")
    with table_path.open() as file:
        rows = list(csv.DictReader(file))[::45]
    return [np.asarray(Image.open(table_path.parent / row["file"]).convert("L")) for row in rows]
