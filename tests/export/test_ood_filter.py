"""The starter bundle's pixel filter, with real weights, on images that it was not trained on."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom.data import get_testdata_file

from cxrd_export.export import export_bundle
from cxrd_export.samples import get_sample_film_path
from cxrd_export.synthetic_images import NON_RADIOGRAPH_GENERATORS
from cxrd_models.dicom.file_reader import open_film
from cxrd_models.errors import ExportError, FilmDeclinedError, FilmFailedError
from cxrd_models.films import read_film
from cxrd_models.films.pixel_decoding import decode_dicom
from tests.support.images import make_chest_film, save_dataset
from tests.support.requirements import require_shared_path
from tests.support.scorer_bundles import load_analyzer_without_drafter
from tests.support.weights import write_recipe

SCORED = "scored"


@pytest.fixture(scope="module")
def analyse_file(starter_bundle):
    """A function that returns SCORED, or the reason why a file was not scored."""
    analyzer = load_analyzer_without_drafter(starter_bundle)

    def analyse_path(path):
        try:
            analyzer.analyse(path)
        except (FilmDeclinedError, FilmFailedError) as error:
            return str(error)
        return SCORED

    return analyse_path


@pytest.fixture
def analyse_pixels(analyse_file, tmp_path):
    """The same for a pixel array, which gets the header of a PA chest film."""
    return lambda pixels: analyse_file(save_dataset(make_chest_film(pixels=pixels), tmp_path / "film.dcm"))


def read_view_images(pattern):
    return [read_film(path).picture for path in sorted(require_shared_path("data/views").glob(pattern))]


def test_filter_accepts_frontals_from_other_hospitals(analyse_pixels):
    assert [analyse_pixels(image) for image in read_view_images("frontal_*")] == [SCORED] * 20


def test_filter_rejects_laterals(analyse_pixels):
    results = [analyse_pixels(image) for image in read_view_images("lateral_*")]

    assert [result.endswith("a lateral view") for result in results] == [True] * 16


def test_filter_rejects_inverted_frontals(analyse_pixels):
    results = [analyse_pixels(255 - image) for image in read_view_images("frontal_*")]

    assert SCORED not in results
    assert sum("inverted" in result for result in results) >= 15


def test_only_frontal_chests_are_scored_among_real_files(analyse_file):
    with require_shared_path("data/dicom/files.csv").open() as file:
        kind_by_filename = {row["file"]: row["kind"] for row in csv.DictReader(file)}
    frontal_filenames = {filename for filename, kind in kind_by_filename.items() if kind == "frontal_chest"}

    scored_filenames = {
        filename
        for filename in kind_by_filename
        if analyse_file(require_shared_path(f"data/dicom/{filename}")) == SCORED
    }

    assert scored_filenames == frontal_filenames | {"udacity_test4.dcm"}


@pytest.mark.parametrize(
    "name",
    ["wg04_RG2_JPLL", "wg04_RG3_RLE", "wg04_CT1_JPLL", "highdicom_dx_image", "offis_vlut_04", "MR2_UNCR", "693_UNCR"],
)
def test_filter_rejects_other_image_with_chest_header(analyse_pixels, name):
    is_pydicom_sample = name.endswith("UNCR")
    path = get_testdata_file(f"{name}.dcm") if is_pydicom_sample else require_shared_path(f"data/dicom/{name}.dcm")
    with open_film(Path(path)) as file:
        stored_pixels = decode_dicom(file, [])
    values = stored_pixels.value_table[stored_pixels.raw_pixels]
    pixels = np.interp(values, [values.min(), values.max()], [0, 255]).astype(np.uint8)
    if file.header.PhotometricInterpretation == "MONOCHROME1":
        pixels = 255 - pixels

    assert analyse_pixels(pixels).startswith("not a frontal chest")


@pytest.mark.parametrize("draw_image", NON_RADIOGRAPH_GENERATORS.values())
def test_filter_rejects_text_patterns_and_noise(analyse_pixels, draw_image):
    assert SCORED not in [analyse_pixels(draw_image(np.random.default_rng(seed))) for seed in range(100, 104)]


def test_filter_rejects_blank_images(analyse_pixels):
    ramp = np.asarray(Image.linear_gradient("L"))
    noise = np.random.default_rng(0).normal(2000, 8, (512, 512)).astype(np.uint16)

    assert SCORED not in [analyse_pixels(image) for image in (np.zeros_like(ramp), ramp, ramp.T.copy(), noise)]


@pytest.mark.parametrize("written_fraction", [0.1, 0.5, 0.9])
def test_partially_written_preallocated_file_is_not_scored(analyse_file, tmp_path, written_fraction):
    content = get_sample_film_path().read_bytes()
    written_bytes = int(len(content) * written_fraction) // 65536 * 65536
    (tmp_path / "partial.dcm").write_bytes(content[:written_bytes].ljust(len(content), b"\0"))

    assert "ends early" in analyse_file(tmp_path / "partial.dcm")


def test_export_rejects_weights_on_which_filter_fails(tiny_weights, tmp_path):
    recipe = write_recipe(
        tmp_path / "recipe.toml", {"source": tiny_weights / "siglip", "gate": True}, {"source": tiny_weights / "t5"}
    )

    with pytest.raises(ExportError, match=r"the pixel filter (rejects|accepts) .*gate = false"):
        export_bundle(recipe, tmp_path / "bundle")
