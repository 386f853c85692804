"""The starter's decisions and regions on films that radiologists read, of patients that it was not trained on."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.film_changes import FILM_CHANGES
from cxrd_export.training.chest.dataset import is_held_out, list_opacity_boxes, read_rows
from cxrd_models.errors import FilmDeclinedError
from cxrd_models.scoring.localisation import is_centred_in_any
from tests.support.images import make_chest_film, save_dataset
from tests.support.requirements import require_shared_path
from tests.support.scorer_bundles import load_analyzer_without_drafter

FILMS_PER_CLASS = 25


@pytest.fixture(scope="module")
def score_film(starter_bundle):
    analyzer = load_analyzer_without_drafter(starter_bundle)
    return lambda path: analyzer.analyse(Path(path)).primary_score


@pytest.fixture(scope="module")
def scored_rows(score_film):
    """Pairs of a table row and its score, for one opacity or one normal film of each of some adults."""
    rows = read_rows([require_shared_path("data/films/nih-val.csv")])
    pairs = []
    for name in ("opacity", "normal"):
        row_by_patient = {
            row["patient_id"]: row
            for row in rows
            if row["rsna_class"] == name and int(row["age"]) >= 18 and not is_held_out(row)
        }
        for row in list(row_by_patient.values())[:FILMS_PER_CLASS]:
            with suppress(FilmDeclinedError):
                pairs.append((row, score_film(row["file"])))
    return pairs


def test_decisions_agree_with_radiologists(scored_rows):
    assert len(scored_rows) >= 2 * FILMS_PER_CLASS - 1
    assert np.mean([score.present == (row["rsna_class"] == "opacity") for row, score in scored_rows]) >= 0.8


def test_first_region_is_centred_in_radiologists_box(scored_rows):
    true_positives = [(row, score) for row, score in scored_rows if score.present and row["rsna_class"] == "opacity"]

    hits = [is_centred_in_any(score.regions[0].box, list_opacity_boxes(row)) for row, score in true_positives]

    assert np.mean(hits) >= 0.75
    assert not any(score.regions for _, score in scored_rows if not score.present)


@pytest.mark.parametrize("change", FILM_CHANGES.values(), ids=FILM_CHANGES)
def test_decision_survives_change_that_keeps_anatomy(scored_rows, score_film, change, tmp_path):
    is_same = []
    for seed, (row, score) in enumerate(scored_rows[::2]):
        change(Image.open(row["file"]).convert("L"), np.random.default_rng(seed)).save(tmp_path / "film.png")
        is_same.append(score_film(tmp_path / "film.png").present == score.present)

    assert np.mean(is_same) >= 0.9


def test_mirrored_film_keeps_side_and_has_mirrored_box(scored_rows, score_film, tmp_path):
    row, _ = max(scored_rows, key=lambda pair: pair[1].value)
    pixels = np.asarray(Image.open(row["file"]).convert("L"))
    films = [
        make_chest_film(pixels=pixels, PatientOrientation=["L", "F"]),
        make_chest_film(pixels=pixels[:, ::-1].copy(), PatientOrientation=["R", "F"]),
    ]

    region, mirrored = (score_film(save_dataset(film, tmp_path / "film.dcm")).regions[0] for film in films)

    left, top, width, height = region.box
    assert mirrored.side == region.side is not None
    assert mirrored.box == pytest.approx((1 - left - width, top, width, height), abs=0.02)
