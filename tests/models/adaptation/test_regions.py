"""Learning regions from boxes, on phantoms whose bright patch is in a different position on each film."""

import csv
import json
from unittest.mock import create_autospec

import numpy as np
import pytest
from PIL import Image

from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import Bundle
from cxrd_models.datasets.labels import read_labelled_images
from cxrd_models.errors import SetupError
from cxrd_models.evaluation.scorer.evaluation import evaluate_bundle_scorer
from cxrd_models.results import Population
from cxrd_models.scoring.encoders import ImageEncoder
from cxrd_models.scoring.localisation import is_centred_in_any
from tests.support.images import make_chest_pixels
from tests.support.scorer_bundles import adapt_bundle, load_scorer

BOXES = [(left, top, 0.25, 0.25) for left in (0.125, 0.625) for top in (0.125, 0.5)]


def get_box(seed):
    return BOXES[seed // 2 % len(BOXES)]


def write_table(directory, seeds, get_labelled_box=get_box, age=40):
    """Write a phantom for each of `seeds`, with a patch on the odd ones, and return the path of their table."""
    with (directory / "films.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "patient_id", "age", "pneumonia", "boxes"])
        for seed in seeds:
            pixels = make_chest_pixels(seed, 128) / 4095 * 0.7
            left, top, width, height = (round(128 * fraction) for fraction in get_box(seed))
            if seed % 2:
                pixels[top : top + height, left : left + width] = 1
            Image.fromarray(np.rint(pixels * 255).astype(np.uint8)).save(directory / f"{seed}.png")
            boxes = json.dumps([["Lung Opacity", *get_labelled_box(seed)]]) if seed % 2 else ""
            writer.writerow([f"{seed}.png", f"p{seed}", age, seed % 2, boxes])
    return directory / "films.csv"


@pytest.fixture(scope="module")
def locating_bundle(tiny_bundle, tmp_path_factory):
    directory = tmp_path_factory.mktemp("regions")
    return adapt_bundle(write_table(directory, range(64)), "probe", tiny_bundle, directory / "bundle")


def test_positive_film_gets_region_with_patient_side_and_negative_gets_none(locating_bundle, tmp_path):
    write_table(tmp_path, [100, 105, 111])
    analyzer = Analyzer(locating_bundle)

    negative, right, left = (analyzer.analyse(tmp_path / f"{seed}.png").primary_score for seed in (100, 105, 111))

    assert negative.regions == ()
    assert is_centred_in_any(right.regions[0].box, [get_box(105)])
    assert is_centred_in_any(left.regions[0].box, [get_box(111)])
    assert (right.regions[0].side, right.regions[0].zone) == ("right", "upper")
    assert (left.regions[0].side, left.regions[0].zone) == ("left", "lower")


def test_evaluation_measures_regions_against_boxes(locating_bundle, tmp_path, monkeypatch):
    def get_half_wrong_box(seed):
        return get_box(seed + 4) if seed < 108 else get_box(seed)

    table_path = write_table(tmp_path, range(100, 116), get_half_wrong_box)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    embed_image = create_autospec(ImageEncoder.embed_image, side_effect=ImageEncoder.embed_image)
    monkeypatch.setattr(ImageEncoder, "embed_image", embed_image)

    result = evaluate_bundle_scorer(table_path, Bundle(locating_bundle), tmp_path / "out")

    regions = result["populations"]["adult"]["regions"]["Pneumonia"]
    assert (regions["true_positives"], regions["centred_in_box"], regions["wrong_side"]) == (8, 0.5, 0.5)
    assert embed_image.call_count == 8  # The 8 boxed films get their embedding with their patch features.
    assert "Centred in a box" in (tmp_path / "out/evaluation.html").read_text()


def test_boxes_unrelated_to_pixels_give_no_regions(tiny_bundle, tmp_path):
    table_path = write_table(tmp_path, range(64), lambda seed: BOXES[seed // 8 % len(BOXES)])

    scorer = load_scorer(adapt_bundle(table_path, "probe", tiny_bundle, tmp_path / "bundle"))

    assert scorer.get_classifier(Population.ADULT).regions["Pneumonia"].films == 32
    assert scorer.get_region_heads(Population.ADULT) == {}


def test_refitting_without_boxes_keeps_regions(locating_bundle, tmp_path):
    table_path = write_table(tmp_path, range(200, 224))

    scorer = load_scorer(adapt_bundle(table_path, "threshold", locating_bundle, tmp_path / "bundle"))

    assert list(scorer.get_region_heads(Population.ADULT)) == ["Pneumonia"]


@pytest.mark.parametrize(("fitted_age", "other_age"), [(3, 12), (12, 3)])
def test_child_is_calibrated_only_in_fitted_age_group(tiny_bundle, tmp_path, fitted_age, other_age):
    table_path = write_table(tmp_path, range(24), age=fitted_age)

    scorer = load_scorer(adapt_bundle(table_path, "probe", tiny_bundle, tmp_path / "bundle"))

    assert scorer.is_calibrated(Population.CHILD, fitted_age)
    assert not scorer.is_calibrated(Population.CHILD, other_age)


@pytest.mark.parametrize("box", [(120, 300, 200, 200), (0.1, 0.2, 0.3), (0.1, 0.2, 0, 0.3), ("0.1", 0.2, 0.3, 0.3)])
def test_invalid_box_is_rejected_with_its_line(tmp_path, box):
    with pytest.raises(SetupError, match=r"line 3.*`boxes` must be JSON"):
        read_labelled_images(write_table(tmp_path, range(2), lambda _: box))
