"""A bundle's accuracy on films that it was not trained on, through the daemon's analysis path.

The starter's pneumonia thresholds and regions are fitted on the held-out patients, so they count only in AUROCs.
"""

import csv
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import matthews_corrcoef, roc_auc_score

from benchmarks.film_changes import FILM_CHANGES, FilmChange
from benchmarks.timing import print_table
from cxrd_export.training.chest.dataset import Row, is_held_out, limit_films_per_patient, list_opacity_boxes
from cxrd_models.analysis import Analyzer
from cxrd_models.errors import FilmDeclinedError
from cxrd_models.results import PRIMARY_FINDING, Score
from cxrd_models.scoring.localisation import is_centred_in_any
from tests.support.requirements import require_shared_path
from tests.support.scorer_bundles import load_analyzer_without_drafter

_ADULT_AGE = 18
_CLASS_FRACTIONS = {"opacity": 0.36, "normal": 0.40, "other": 0.24}
_CHANGED_FILM_COUNT = 200
_MESH_TERMS_BY_FINDING = {
    PRIMARY_FINDING: {"Pneumonia", "Consolidation", "Airspace Disease", "Infiltrate"},
    "Atelectasis": {"Pulmonary Atelectasis"},
    "Cardiomegaly": {"Cardiomegaly"},
    "Consolidation": {"Consolidation"},
    "Edema": {"Pulmonary Edema"},
    "Pleural Effusion": {"Pleural Effusion"},
    "Pneumothorax": {"Pneumothorax"},
}


@dataclass(frozen=True)
class ScoredFilm:
    row: Row
    scores: dict[str, Score]  # of the validated findings; empty if the film was declined

    @property
    def pneumonia(self) -> Score:
        return self.scores[PRIMARY_FINDING]


def run(bundle_directory: Path) -> None:
    analyzer = load_analyzer_without_drafter(bundle_directory)
    read_rows = limit_films_per_patient([row for row in _read_table("films/nih-val.csv") if row["rsna_class"]])
    read_films = _score_films(analyzer, read_rows, "NIH")
    adults = [film for film in read_films if int(film.row["age"]) >= _ADULT_AGE]
    kermany_rows = [row for row in _read_table("films/val.csv") if row["source"] == "kermany"]
    _print_pneumonia(
        {
            "Adults: opacity against normal": [film for film in adults if film.row["rsna_class"] != "other"],
            "Against other abnormal films": [film for film in adults if film.row["rsna_class"] != "normal"],
            "The same, within origin `original`": [
                film for film in adults if film.row["rsna_class"] != "normal" and film.row["origin"] == "original"
            ],
            "Against both": adults,
            **{f"Within {view}": [film for film in adults if film.row["view"] == view] for view in ("PA", "AP")},
            "NIH children": [film for film in read_films if int(film.row["age"]) < _ADULT_AGE],
            "Children aged 1 to 5 (Kermany)": _score_films(analyzer, kermany_rows, "Kermany"),
        },
        adults,
    )
    unfitted_adults = [film for film in adults if not is_held_out(film.row)]
    _print_regions([film for film in unfitted_adults if film.row["rsna_class"] == "opacity" and film.pneumonia.regions])
    _print_stability(analyzer, adults[:: len(adults) // _CHANGED_FILM_COUNT][:_CHANGED_FILM_COUNT])
    open_i_rows = _read_table("paired/images.csv")
    _score_films(analyzer, [row for row in open_i_rows if row["view"] == "lateral"], "Open-i laterals")
    frontals = _score_films(analyzer, [row for row in open_i_rows if row["view"] == "frontal"], "Open-i frontals")
    _print_second_hospital(frontals)
    nih_normals = [film for film in adults if film.row["rsna_class"] == "normal"]
    open_i_normals = [film for film in frontals if film.row["mesh"] == "normal"]
    print(f"\nNormal films with any flag: NIH {_rate_any_flag(nih_normals)}, Open-i {_rate_any_flag(open_i_normals)}")


def _read_table(name: str) -> list[Row]:
    path = require_shared_path(f"data/{name}")
    with path.open() as file:
        return [row | {"file": str(path.parent / row["file"])} for row in csv.DictReader(file)]


def _score_film(analyzer: Analyzer, path: Path, row: Row) -> ScoredFilm:
    try:
        scores = analyzer.analyse(path, float(row["age"]) if "age" in row else None).scores
    except FilmDeclinedError:
        return ScoredFilm(row, {})
    return ScoredFilm(row, {finding: score for finding, score in scores.items() if score})


def _score_films(analyzer: Analyzer, rows: Sequence[Row], name: str) -> list[ScoredFilm]:
    """Return the films that were not declined."""
    films = [film for row in rows if (film := _score_film(analyzer, Path(row["file"]), row)).scores]
    print(f"\n{name}: the filter passed {len(films)} of {len(rows)}")
    return films


def _compute_class_weights(films: Sequence[ScoredFilm]) -> dict[str, float]:
    """Return the weight of a film of each class that gives the classes their `_CLASS_FRACTIONS`."""
    counts = Counter(film.row["rsna_class"] for film in films)
    return {name: fraction * len(films) / counts[name] for name, fraction in _CLASS_FRACTIONS.items()}


def _list_labels_and_weights(
    films: Sequence[ScoredFilm], class_weights: dict[str, float]
) -> tuple[np.ndarray, np.ndarray]:
    labels = np.array([film.row["pneumonia"] == "1" for film in films])
    return labels, np.array([class_weights.get(film.row.get("rsna_class", ""), 1) for film in films])


def _print_pneumonia(films_by_group: dict[str, list[ScoredFilm]], adults: Sequence[ScoredFilm]) -> None:
    class_weights = _compute_class_weights(adults)
    unfitted_class_weights = _compute_class_weights([film for film in adults if not is_held_out(film.row)])
    rows = []
    for group, films in films_by_group.items():
        labels, weights = _list_labels_and_weights(films, class_weights)
        auroc = roc_auc_score(labels, [film.pneumonia.value for film in films], sample_weight=weights)
        unfitted_films = [film for film in films if not is_held_out(film.row)]
        labels, weights = _list_labels_and_weights(unfitted_films, unfitted_class_weights)
        predictions = np.array([film.pneumonia.present for film in unfitted_films])
        metrics = (
            predictions[labels].mean(),
            1 - np.average(predictions[~labels], weights=weights[~labels]),
            matthews_corrcoef(labels, predictions, sample_weight=weights),
        )
        rows.append([group, len(films), f"{auroc:.3f}", len(labels), *(f"{metric:.3f}" for metric in metrics)])
    print_table(["Pneumonia", "Films", "AUROC", "Not held out", "Sensitivity", "Specificity", "MCC"], rows)


def _print_regions(true_positives: Sequence[ScoredFilm]) -> None:
    if not true_positives:
        return
    hits, correct_sides, areas = [], [], []
    for film in true_positives:
        boxes = list_opacity_boxes(film.row)
        region = film.pneumonia.regions[0]
        hits.append(is_centred_in_any(region.box, boxes))
        correct_sides.append(
            region.side in {"right" if left + width / 2 < 0.5 else "left" for left, _, width, _ in boxes}
        )
        areas.append(region.box[2] * region.box[3])
    metrics = (np.mean(hits), np.mean(correct_sides), np.median(areas))
    print_table(
        ["True positives", "First region centred in a box", "Correct side", "Median area"],
        [[len(true_positives), *(f"{metric:.3f}" for metric in metrics)]],
    )


def _print_stability(analyzer: Analyzer, films: Sequence[ScoredFilm]) -> None:
    rows = []
    for name, change in FILM_CHANGES.items():
        pairs = [(film, _score_changed_film(analyzer, film, change, seed)) for seed, film in enumerate(films)]
        same_count = sum(bool(new.scores) and new.pneumonia.present == old.pneumonia.present for old, new in pairs)
        rows.append([name, f"{same_count / len(films):.3f}", sum(not new.scores for _, new in pairs)])
    print_table([f"Change to {len(films)} films", "Same decision", "Declined"], rows)


def _score_changed_film(analyzer: Analyzer, film: ScoredFilm, change: FilmChange, seed: int) -> ScoredFilm:
    with tempfile.NamedTemporaryFile(suffix=".png") as file:
        change(Image.open(film.row["file"]).convert("L"), np.random.default_rng(seed)).save(file.name, compress_level=0)
        return _score_film(analyzer, Path(file.name), film.row)


def _print_second_hospital(films: Sequence[ScoredFilm]) -> None:
    terms_by_film = [{heading.split("/")[0] for heading in film.row["mesh"].split("|")} for film in films]
    is_normal = np.array([terms == {"normal"} for terms in terms_by_film])
    rows = []
    for finding in sorted(films[0].scores.keys() & _MESH_TERMS_BY_FINDING.keys()):
        labels = np.array([bool(terms & _MESH_TERMS_BY_FINDING[finding]) for terms in terms_by_film])
        predictions = np.array([film.scores[finding].present for film in films])
        auroc = roc_auc_score(labels, [film.scores[finding].value for film in films])
        metrics = (auroc, predictions[labels].mean(), predictions[is_normal].mean())
        rows.append([finding, labels.sum(), *(f"{metric:.3f}" for metric in metrics)])
    print_table(["Open-i", "Positives", "AUROC", "Found", "Normal films flagged"], rows)


def _rate_any_flag(films: Sequence[ScoredFilm]) -> str:
    return f"{np.mean([any(score.present for score in film.scores.values()) for film in films]):.3f}"
