"""Fit the starter's thresholds and regions on patients that it was not trained on."""

import csv
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cxrd_export.export import export_recipe
from cxrd_export.recipe import read_recipe
from cxrd_export.training.chest.dataset import Row, is_held_out, limit_films_per_patient, list_opacity_boxes
from cxrd_models.adaptation.calibration import OperatingPointTarget
from cxrd_models.adaptation.scorer import AdaptationOptions, adapt_scorer
from cxrd_models.bundle.reader import SCORER, Bundle
from cxrd_models.datasets.embedding_cache import hash_patient_id
from cxrd_models.datasets.labels import read_labelled_images
from cxrd_models.results import Population
from cxrd_models.scoring.fitted_parameters import FIT_DIRECTORY

# The mined labels of the findings that also pass validation at a second hospital. The others get no threshold.
_SHIPPED_LABELS = {"Cardiomegaly", "Effusion"}
_ADULT_SENSITIVITY = 0.83


def write_fit(training_rows: Sequence[Row], unseen_rows: Sequence[Row], tower_path: Path, starter: Bundle) -> None:
    """Write the `fit` directory beside the image tower at `tower_path`."""
    recipe = read_recipe("starter")
    scorer_recipe = recipe.scorer.model_copy(update={"image_tower": str(tower_path), "fit": None})
    # The other findings are rarer, and are measured at a second hospital, so they use every unseen patient. Most of
    # their films were not read, so they are fitted first, with a stand-in for pneumonia.
    finding_rows = [_make_finding_row(row) for row in unseen_rows if row["source"] == "nih"]
    held_out_rows = [row for row in unseen_rows if is_held_out(row)]
    pneumonia_rows = [_make_pneumonia_row(row) for row in limit_films_per_patient(held_out_rows) if row["pneumonia"]]
    steps = [
        (limit_films_per_patient(finding_rows, "labels"), AdaptationOptions(population=Population.ADULT)),
        (pneumonia_rows, AdaptationOptions(OperatingPointTarget(_ADULT_SENSITIVITY), Population.ADULT)),
        (pneumonia_rows, AdaptationOptions(population=Population.CHILD)),
    ]
    with tempfile.TemporaryDirectory() as directory:
        bundle = export_recipe(
            recipe.model_copy(update={"scorer": scorer_recipe}),
            Path(directory, "exported"),
            "cpu",
            copy_drafter_from=starter,
            training_patient_hashes={hash_patient_id(row["patient_id"]) for row in training_rows},
        )
        for index, (table_rows, options) in enumerate(steps):
            images = read_labelled_images(_write_table(table_rows, Path(directory, f"{index}.csv")))
            bundle = adapt_scorer(images, "threshold", bundle, Path(directory, str(index)), options)
        # The copies get default permissions: a bundle that is made from a private `fit` is private.
        (tower_path.parent / FIT_DIRECTORY).mkdir(exist_ok=True)
        for path in (bundle.path / SCORER / FIT_DIRECTORY).iterdir():
            shutil.copyfile(path, tower_path.parent / FIT_DIRECTORY / path.name)


def _make_pneumonia_row(row: Row) -> Row:
    cells = {column: row[column] for column in ("file", "patient_id", "age", "pneumonia")}
    return cells | {"boxes": json.dumps(list_opacity_boxes(row))}


def _make_finding_row(row: Row) -> Row:
    # A radiologist's reading outranks a mined label.
    reported_labels = set() if row["rsna_class"] == "normal" else _SHIPPED_LABELS
    labels = {label if label in reported_labels else "Other" for label in row["labels"].split("|")}
    cells = {column: row[column] for column in ("file", "patient_id", "age")}
    return cells | {"pneumonia": row["pneumonia"] or "0", "labels": "|".join(sorted(labels))}


def _write_table(rows: Sequence[Row], path: Path) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0].keys())
        writer.writeheader()
        writer.writerows(rows)
    return path
