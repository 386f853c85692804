"""Fitting a head that says where a finding is, from a table's boxes, and validating it on other patients."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold

from cxrd_models.adaptation.classifiers import FOLD_COUNT
from cxrd_models.datasets.cohort import Cohort, CohortSample, ProgressTracker
from cxrd_models.datasets.embedding_cache import EmbeddingCache
from cxrd_models.datasets.patches import PatchSample, load_patch_sample
from cxrd_models.results import PRIMARY_FINDING
from cxrd_models.scoring.fitted_parameters import RegionValidation
from cxrd_models.scoring.heads import BoolArray, FloatArray, LinearHead
from cxrd_models.scoring.localisation import is_centred_in_any, locate_boxes

_log = logging.getLogger(__name__)

_MIN_BOXED_PATIENTS = 20
# These limits keep the features of the largest model under 1 GB.
_MAX_POSITIVE_FILMS = 400
_MAX_NEGATIVE_FILMS = 100
_PATCHES_PER_FILM = 64
_FIXED_POINT_GRID_SIZE = 32


def fit_region_heads(
    cohort: Cohort, seen_patient_hashes: set[str], cache: EmbeddingCache, track: ProgressTracker
) -> dict[str, tuple[LinearHead, RegionValidation]]:
    """Fit and cross-validate a head for each finding that has boxes on enough patients.

    The patients in `seen_patient_hashes` are left out, because the image encoder was trained on them.
    """
    seen_patients = cohort.find_shared_patients(seen_patient_hashes)
    samples = [sample for sample in cohort.samples if sample.patient_hash not in seen_patients]
    samples.sort(key=lambda sample: sample.digest)  # a reproducible order that is unrelated to the table's
    results = {}
    for finding in sorted({finding for sample in samples for finding in sample.image.boxes}):
        positives = [sample for sample in samples if finding in sample.image.boxes][:_MAX_POSITIVE_FILMS]
        patient_count = len({sample.patient_hash for sample in positives})
        if patient_count < _MIN_BOXED_PATIENTS:
            _log.info("%s: boxes on %d patients, and regions need %d", finding, patient_count, _MIN_BOXED_PATIENTS)
        elif not cache.encoder.has_patch_features:
            _log.warning(
                "This bundle cannot learn regions. Export it again first: `cxrd export BUNDLE --out NEW`. "
                "A classifier's recipe also needs `feature_map_name`."
            )
            break
        else:
            negatives = [sample for sample in samples if _is_negative(sample, finding)][:_MAX_NEGATIVE_FILMS]
            selected = [*positives, *negatives]
            films = [load_patch_sample(sample, finding, cache) for sample in track(selected, f"Locating {finding}")]
            validation = _cross_validate(films, [sample.patient_hash for sample in selected])
            _log.info(
                "%s: the first region is centred in a box on %.2f of %d films (one fixed point: %.2f): %s",
                finding,
                validation.hit_rate,
                validation.films,
                validation.fixed_point_hit_rate,
                "validated" if validation.is_validated else "not reported",
            )
            results[finding] = _train_head(films), validation
    return results


def _is_negative(sample: CohortSample, finding: str) -> bool:
    label = sample.image.pneumonia if finding == PRIMARY_FINDING else sample.image.observations.get(finding)
    return label is False and finding not in sample.image.boxes


def _cross_validate(films: Sequence[PatchSample], patients: Sequence[str]) -> RegionValidation:
    hits = []
    for train_indices, test_indices in GroupKFold(FOLD_COUNT).split(patients, groups=patients):
        head = _train_head([films[index] for index in train_indices])
        boxed_films = [films[index] for index in test_indices if films[index].boxes]
        hits += [is_centred_in_any(locate_boxes(head, film.features)[0], film.boxes) for film in boxed_films]
    coverage = np.mean([_mark_cells(film, _FIXED_POINT_GRID_SIZE) for film in films if film.boxes], axis=0)
    return RegionValidation(hit_rate=sum(hits) / len(hits), fixed_point_hit_rate=coverage.max(), films=len(hits))


def _train_head(films: Sequence[PatchSample]) -> LinearHead:
    """Fit logistic regression of whether a patch's centre is in a box, on a random sample of each film's patches."""
    rng = np.random.default_rng(0)
    feature_rows, label_rows = [], []
    for film in films:
        indices = rng.permutation(len(film.features))[:_PATCHES_PER_FILM]
        feature_rows.append(film.features[indices])
        label_rows.append(_mark_cells(film, math.isqrt(len(film.features)))[indices])
    features: FloatArray = np.concatenate(feature_rows, dtype=np.float32)
    mean, deviation = features.mean(axis=0), features.std(axis=0).mean() + 1e-9
    regression = LogisticRegression(C=0.01, max_iter=300).fit((features - mean) / deviation, np.concatenate(label_rows))
    weights = regression.coef_[0].astype(np.float64) / deviation
    return LinearHead(weights, float(regression.intercept_[0] - weights @ mean))


def _mark_cells(film: PatchSample, grid_size: int) -> BoolArray:
    """Return whether the centre of each cell of a square grid is in one of the film's boxes, in row-major order."""
    y, x = (np.indices((grid_size, grid_size)).reshape(2, -1) + 0.5) / grid_size
    is_inside = np.zeros(grid_size**2, np.bool_)
    for left, top, width, height in film.boxes:
        is_inside |= (left <= x) & (x <= left + width) & (top <= y) & (y <= top + height)
    return is_inside
