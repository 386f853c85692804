"""The training films, with their labels, box masks and sampling weights."""

import csv
import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from sklearn.linear_model import LogisticRegression

from cxrd_export.loaders.chest_network import IMAGE_SIZE
from cxrd_export.synthetic_images import PixelArray
from cxrd_models.films import read_film, resize_to_square
from cxrd_models.films.geometry import Box, FilmGeometry
from cxrd_models.scoring.observations import NO_FINDING, OBSERVATIONS, PNEUMONIA

Row = Mapping[str, str]
MASK_SIZE = 56

_HELD_OUT_FRACTION = 0.1
_MAX_FILMS_PER_PATIENT_AND_CLASS = 2
_MINED_LABELS_BY_OBSERVATION = {
    "Atelectasis": {"Atelectasis"},
    "Cardiomegaly": {"Cardiomegaly"},
    "Consolidation": {"Consolidation"},
    "Edema": {"Edema"},
    "Lung Lesion": {"Mass", "Nodule"},
    "Pleural Effusion": {"Effusion"},
    "Pleural Other": {"Pleural_Thickening"},
    "Pneumothorax": {"Pneumothorax"},
}
# No film is labelled for these, so their heads learn a constant, which keeps them out of the film's description.
_UNLABELLED_OBSERVATIONS = ("Enlarged Cardiomediastinum", "Fracture", "Support Devices")
_UNLABELLED_PRIOR = 0.03
_RSNA_CLASS_COUNTS = {"opacity": 6012, "other": 11821, "normal": 8851}  # in the challenge's whole training set
_UNREAD_LABEL_WEIGHT = 0.5
# `other` is rare, and is never `reduced`: the `original` films of the other classes must not be outnumbered.
_SAMPLING_WEIGHTS = {
    ("other", "original"): 4.0,
    ("opacity", "original"): 3.0,
    ("opacity", "reduced"): 1.3,
    ("normal", "reduced"): 0.6,
}


@dataclass(frozen=True)
class TrainingFilms:
    """Arrays with one row for each film."""

    pixels: PixelArray
    labels: NDArray[np.float32]  # a probability for each of OBSERVATIONS
    label_weights: NDArray[np.float32]  # 0 where a label is unknown
    masks: NDArray[np.float32]  # from 0 to 1; NaN if nobody has said where the opacities are
    sampling_weights: NDArray[np.float64]
    rsna_classes: NDArray[np.str_]


def read_rows(tables: Sequence[Path]) -> list[Row]:
    """Return the NIH rows of tables with an `rsna_class` column, and the Kermany rows of any table."""
    rows: list[Row] = []
    for table in tables:
        with table.open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                if "rsna_class" in row or row["source"] == "kermany":
                    rows.append(
                        {"rsna_class": "", "origin": "", **row, "file": str(table.absolute().parent / row["file"])}
                    )
    return rows


def is_held_out(row: Row) -> bool:
    """Return whether the film's patient is kept out of training, for fitting thresholds and regions."""
    return int(hashlib.sha256(row["patient_id"].encode()).hexdigest()[:8], 16) / 16**8 < _HELD_OUT_FRACTION


def limit_films_per_patient(rows: Sequence[Row], class_column: str = "rsna_class") -> list[Row]:
    """Return each patient's first two films of each class, so that a long stay does not dominate a measurement."""
    counts: Counter[tuple[str, str]] = Counter()
    kept_rows = []
    for row in rows:
        key = row["patient_id"], row[class_column]
        counts[key] += 1
        if counts[key] <= _MAX_FILMS_PER_PATIENT_AND_CLASS:
            kept_rows.append(row)
    return kept_rows


def list_opacity_boxes(row: Row) -> list[Box]:
    return [tuple(box) for label, *box in json.loads(row.get("boxes") or "[]") if label == "Lung Opacity"]


def load_films(rows: Sequence[Row]) -> TrainingFilms:
    with ProcessPoolExecutor() as pool:
        pixels, masks = zip(*pool.map(_read_pixels_and_mask, rows, chunksize=64), strict=True)
    labels = np.array([[_get_label(row, name) for name in OBSERVATIONS] for row in rows], np.float32)
    label_weights = np.isfinite(labels).astype(np.float32)
    is_unread = np.array([row["source"] == "nih" and not row["rsna_class"] for row in rows])
    labels[is_unread, OBSERVATIONS.index(PNEUMONIA)] = _estimate_opacity_probabilities(rows)[is_unread]
    label_weights[is_unread, OBSERVATIONS.index(PNEUMONIA)] = _UNREAD_LABEL_WEIGHT
    film_counts = Counter((row["patient_id"], row["rsna_class"]) for row in rows)
    sampling_weights = [
        _SAMPLING_WEIGHTS.get((row["rsna_class"], row["origin"]), 1)
        / film_counts[row["patient_id"], row["rsna_class"]] ** 0.3
        for row in rows
    ]
    return TrainingFilms(
        np.stack(pixels),
        np.nan_to_num(labels),
        label_weights,
        np.stack(masks),
        np.array(sampling_weights),
        np.array([row["rsna_class"] for row in rows]),
    )


def _read_pixels_and_mask(row: Row) -> tuple[PixelArray, NDArray[np.float32]]:
    film = read_film(Path(row["file"]))
    pixels = np.asarray(resize_to_square(film.picture, IMAGE_SIZE, Image.Resampling.BICUBIC))
    return pixels, _draw_mask(row, film.geometry)


def _get_label(row: Row, observation: str) -> float:
    """Return the film's label, or NaN if it is unknown. A radiologist's reading outranks a mined label."""
    if observation in _UNLABELLED_OBSERVATIONS:
        return _UNLABELLED_PRIOR
    if observation in (PNEUMONIA, "Lung Opacity"):
        return float(row["pneumonia"] or "nan")
    if row["source"] == "kermany":
        if observation == NO_FINDING:
            return 1 - float(row["pneumonia"])
        return np.nan if row["pneumonia"] == "1" else 0
    mined_labels = set(row["labels"].split("|"))
    if observation == NO_FINDING:
        if row["rsna_class"]:
            return float(row["rsna_class"] == "normal")
        return np.nan if NO_FINDING in mined_labels else 0
    is_mined = bool(mined_labels & _MINED_LABELS_BY_OBSERVATION[observation])
    return np.nan if is_mined and row["rsna_class"] == "normal" else float(is_mined)


def _estimate_opacity_probabilities(rows: Sequence[Row]) -> NDArray[np.float64]:
    """Return the probability that a radiologist would call each film `opacity`, given its mined labels and view."""
    names = sorted({name for row in rows for name in row["labels"].split("|")})
    features = np.array([[row["view"] == "AP", *(name in row["labels"].split("|") for name in names)] for row in rows])
    classes = np.array([row["rsna_class"] for row in rows])
    is_read = classes != ""
    class_counts = Counter(classes[is_read])
    weights = [_RSNA_CLASS_COUNTS[name] / class_counts[name] for name in classes[is_read]]
    model = LogisticRegression(C=0.1).fit(features[is_read], classes[is_read] == "opacity", sample_weight=weights)
    return np.asarray(model.predict_proba(features)[:, 1])


def _draw_mask(row: Row, geometry: FilmGeometry) -> NDArray[np.float32]:
    boxes = [geometry.map_to_picture(box) for box in list_opacity_boxes(row)]
    if row["pneumonia"] != "0" and not boxes:
        return np.full((MASK_SIZE, MASK_SIZE), np.nan, np.float32)
    mask = Image.new("F", (MASK_SIZE, MASK_SIZE))
    for left, top, width, height in np.array(boxes).reshape(-1, 4) * MASK_SIZE:
        corners = (left, top, left + max(width - 1, 0), top + max(height - 1, 0))
        ImageDraw.Draw(mask).rectangle(corners, 0.6)  # a box's corners often lie outside the opacity
        ImageDraw.Draw(mask).ellipse(corners, 1.0)
    return np.asarray(mask)
