"""Tests of the API in docs/python.md."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image

import cxrd_models
from cxrd_models.errors import FilmDeclinedError, FilmFailedError
from cxrd_models.film_input import read_film_input
from cxrd_models.films import read_film
from cxrd_models.scoring.observations import OBSERVATIONS
from tests.support.images import make_chest_film, save_dataset
from tests.support.labelled_images import make_labelled_pixels
from tests.support.scorer_bundles import load_analyzer_without_drafter

PAGE_PATH = Path(__file__).parents[2] / "docs/python.md"


def test_documented_examples_run(tiny_bundle, tmp_path, monkeypatch, capsys):
    (tmp_path / "bundles").mkdir()
    (tmp_path / "bundles/starter").symlink_to(tiny_bundle)
    save_dataset(make_chest_film(), tmp_path / "film.dcm")
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", PAGE_PATH.read_text(), re.DOTALL)

    exec(compile("\n".join(examples), PAGE_PATH, "exec"), {})

    assert len(examples) == 4
    assert capsys.readouterr().out.startswith("Pneumonia 0.")


def test_raw_scores_are_validated_exactly_where_analysis_reports_them(probe_bundle):
    analyzer, pixel_array = load_analyzer_without_drafter(probe_bundle), make_labelled_pixels(2000, pneumonia=True)

    output = analyzer.compute_raw_output(pixel_array)

    reported = {finding: score.value for finding, score in analyzer.analyse(pixel_array).scores.items() if score}
    assert {finding: score.value for finding, score in output.scores.items() if score.is_validated} == reported
    assert output.scores.keys() == set(OBSERVATIONS)
    assert np.linalg.norm(output.embedding) == pytest.approx(1, abs=1e-4)
    child_scores = analyzer.compute_raw_output(pixel_array, corrected_age=4).scores
    assert not any(score.is_validated for score in child_scores.values())


def test_str_and_dataset_give_same_film_as_path(write_file):
    path = write_file(make_chest_film(PhotometricInterpretation="MONOCHROME1", PatientAge="004Y"))
    expected = read_film(path)
    dataset = pydicom.dcmread(path)
    bare_dataset = pydicom.Dataset(dataset)  # has no file meta information
    original = copy.deepcopy(bare_dataset)

    for film in (read_film(str(path)), *map(read_film_input, (str(path), dataset, bare_dataset))):
        assert np.array_equal(film.picture, expected.picture)
        assert film.age == 4
    assert bare_dataset == original
    assert not hasattr(bare_dataset, "file_meta")


def test_compressed_dataset_is_decoded(write_file):
    path = write_file(make_chest_film())
    dataset = pydicom.dcmread(path)
    dataset.compress(pydicom.uid.RLELossless)
    assert np.array_equal(read_film_input(dataset).picture, read_film(path).picture)


@pytest.mark.parametrize(
    "convert_array",
    [
        np.asfortranarray,
        lambda array: np.dstack([array] * 3),
        lambda array: array[np.newaxis] / 255,
        lambda array: array.astype(np.int16) * 16 - 2000,
        lambda array: array.astype(">u2") * 16,
    ],
)
def test_array_of_any_type_gives_same_film_as_png(write_file, convert_array):
    pixel_array = make_labelled_pixels(0, pneumonia=True)
    expected = read_film(write_file(Image.fromarray(pixel_array))).picture
    actual = read_film_input(convert_array(pixel_array)).picture
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("source", "error_type", "message"),
    [
        (np.zeros((2, 128, 128)), FilmDeclinedError, r"shape \(2, 128, 128\)"),
        (np.zeros((128, 128), bool), FilmDeclinedError, "dtype bool"),
        (np.zeros((8, 8)), FilmDeclinedError, "too small"),
        (np.zeros((128, 128)), FilmDeclinedError, "flat picture"),
        (np.full((128, 128), np.nan), FilmFailedError, "NaN"),
        (pydicom.Dataset(), FilmDeclinedError, "no Pixel Data"),
        (make_chest_film(ViewPosition="LL"), FilmDeclinedError, "not a frontal view"),
        ("missing.dcm", FilmFailedError, "No such file"),
        (b"DICM", TypeError, "not bytes"),
    ],
)
def test_unusable_input_raises_error_with_reason(source, error_type, message):
    with pytest.raises(error_type, match=message):
        read_film_input(source)


def test_unknown_attribute_raises_attribute_error():
    assert not hasattr(cxrd_models, "Analyser")


@pytest.mark.slow
def test_package_import_does_not_load_numpy():
    subprocess.run([sys.executable, "-c", "import sys, cxrd_models; assert 'numpy' not in sys.modules"], check=True)
