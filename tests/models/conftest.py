import itertools
import shutil

import pytest
from PIL import Image

from cxrd_models.films import read_film
from tests.support.images import save_dataset
from tests.support.labelled_images import write_labelled_images


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes a data set, a Pillow image or bytes to a new file without an extension."""
    paths = (tmp_path / f"IM{number}" for number in itertools.count())

    def write_content(content, image_format="PNG", **save_options):
        path = next(paths)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif isinstance(content, Image.Image):
            content.save(path, image_format, **save_options)
        else:
            save_dataset(content, path)
        return path

    return write_content


@pytest.fixture
def load_film(write_file):
    """Return a function that passes its arguments to `write_file`, and reads the file with `read_film`."""
    return lambda content, **save_options: read_film(write_file(content, **save_options))


@pytest.fixture
def load_pixels(load_film):
    """Like `load_film`, but the function returns only `Film.picture`."""
    return lambda content, **save_options: load_film(content, **save_options).picture


@pytest.fixture(scope="session")
def training_table(tmp_path_factory):
    return write_labelled_images(tmp_path_factory.mktemp("training"), range(160))


@pytest.fixture(scope="session")
def held_out_table(tmp_path_factory):
    """A label table that shares no patient with `training_table`."""
    return write_labelled_images(tmp_path_factory.mktemp("held_out"), range(1000, 1064))


@pytest.fixture
def bundle_copy(tiny_bundle, tmp_path):
    """A copy of the tiny bundle that the test may edit."""
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


@pytest.fixture(scope="session")
def probe_bundle(training_table, tiny_bundle, tmp_path_factory):
    """The tiny bundle, adapted to `training_table` with a linear probe for adults."""
    from tests.support.scorer_bundles import adapt_bundle  # imports scikit-learn, which is slow

    return adapt_bundle(training_table, "probe", tiny_bundle, tmp_path_factory.mktemp("probe") / "bundle")
