"""The papers' metrics, with bootstrap confidence intervals. Results are JSON, rounded to four decimals."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cxrd_models.adaptation.calibration import compute_mcc
from cxrd_models.scoring.heads import BoolArray, FloatArray

METRIC_NAMES = ("auroc", "accuracy", "tpr", "tnr", "mcc", "ppv", "npv")
BOOTSTRAP_RESAMPLE_COUNT = 1000
_MAX_CALIBRATION_BINS = 10
_MIN_FILMS_PER_BIN = 20

Json = dict[str, Any]


class Outcomes(NamedTuple):
    """The arguments of `compute_metrics_with_intervals`, with one row for each film."""

    patients: NDArray[np.str_]
    labels: BoolArray
    scores: FloatArray
    predictions: BoolArray


def compute_metrics(labels: BoolArray, scores: FloatArray, predictions: BoolArray) -> Json:
    """Return the class counts and METRIC_NAMES. A metric that needs an absent class is None."""
    values = _compute_weighted_metrics(labels, _rank_values(scores), predictions, np.ones(len(labels)))
    counts = {"positives": int(labels.sum()), "negatives": int((~labels).sum())}
    return counts | dict(zip(METRIC_NAMES, map(_round_metric, values), strict=True))


def compute_metrics_with_intervals(
    patients: ArrayLike, labels: BoolArray, scores: FloatArray, predictions: BoolArray
) -> Json:
    """Return `compute_metrics`, and the 95% bootstrap interval of each metric under `intervals`."""
    intervals = _compute_intervals(_resample_metrics(patients, labels, scores, predictions))
    return compute_metrics(labels, scores, predictions) | {"intervals": intervals}


def compare_paired_metrics(outcomes: Outcomes, baseline_outcomes: Outcomes) -> Json:
    """Return the metrics of two bundles on the same films, and their difference with its paired 95% interval."""
    metrics, baseline_metrics = compute_metrics(*outcomes[1:]), compute_metrics(*baseline_outcomes[1:])
    difference = {
        name: None
        if None in (metrics[name], baseline_metrics[name])
        else round(metrics[name] - baseline_metrics[name], 4)
        for name in METRIC_NAMES
    }
    # The resamples depend only on the patients, so both bundles get the same ones.
    resampled_differences = _resample_metrics(*outcomes) - _resample_metrics(outcomes.patients, *baseline_outcomes[1:])
    difference_with_intervals = {**difference, "intervals": _compute_intervals(resampled_differences)}
    return {"baseline": baseline_metrics, "bundle": metrics, "difference": difference_with_intervals}


def compute_mean_with_interval(patients: ArrayLike, values: Sequence[float]) -> Json:
    if not values:
        return {"mean": None, "interval": None}
    value_array = np.array(values)
    resampled_means = np.array([np.average(value_array, weights=weights) for weights in _iter_resamples(patients)])
    return {"mean": _round_metric(value_array.mean()), "interval": _compute_interval(resampled_means)}


def compute_ratio(numerator: float, denominator: float) -> float | None:
    return _round_metric(numerator / denominator) if denominator else None


def summarise_flags(flags: Sequence[bool]) -> Json:
    """Return the count and the fraction of `flags` that are true."""
    return {"count": sum(flags), "of": len(flags), "share": compute_ratio(sum(flags), len(flags))}


def compute_f1_by_label(pairs: Sequence[tuple[Collection[str], Collection[str]]], labels: Sequence[str]) -> Json:
    """Return precision, recall and F1 per label, and micro-averaged. A pair is a case's true and predicted labels."""

    def compute_f1(selected_labels: Sequence[str]) -> Json:
        outcomes = [(label in truth, label in prediction) for truth, prediction in pairs for label in selected_labels]
        true_count = sum(is_true for is_true, _ in outcomes)
        predicted_count = sum(is_predicted for _, is_predicted in outcomes)
        true_positive_count = sum(is_true and is_predicted for is_true, is_predicted in outcomes)
        return {
            "support": true_count,
            "precision": compute_ratio(true_positive_count, predicted_count),
            "recall": compute_ratio(true_positive_count, true_count),
            "f1": compute_ratio(2 * true_positive_count, true_count + predicted_count),
        }

    return {"micro": compute_f1(labels), "labels": {label: compute_f1([label]) for label in labels}}


def measure_calibration(labels: BoolArray, scores: FloatArray) -> Json:
    """Return the Brier score, the expected calibration error, and the equal-sized bins of the latter."""
    bin_count = int(np.clip(len(scores) // _MIN_FILMS_PER_BIN, 1, _MAX_CALIBRATION_BINS))
    bins = np.array_split(np.argsort(scores, kind="stable"), bin_count)
    total_error = sum(len(indices) * abs(scores[indices].mean() - labels[indices].mean()) for indices in bins)
    return {
        "brier": _round_metric(((scores - labels) ** 2).mean()),
        "ece": _round_metric(total_error / len(scores)),
        "bins": [
            {
                "films": len(indices),
                "score": _round_metric(scores[indices].mean()),
                "share": _round_metric(labels[indices].mean()),
            }
            for indices in bins
        ],
    }


def _resample_metrics(patients: ArrayLike, labels: BoolArray, scores: FloatArray, predictions: BoolArray) -> FloatArray:
    """Return a row of METRIC_NAMES for each bootstrap resample."""
    ranks = _rank_values(scores)
    return np.array(
        [_compute_weighted_metrics(labels, ranks, predictions, weights) for weights in _iter_resamples(patients)]
    )


def _compute_intervals(resampled_metrics: FloatArray) -> Json:
    return dict(zip(METRIC_NAMES, map(_compute_interval, resampled_metrics.T), strict=True))


def _rank_values(values: ArrayLike) -> NDArray[np.intp]:
    """Return dense ranks from 0. Equal values share a rank."""
    _, ranks = np.unique(values, return_inverse=True)
    return ranks


def _compute_weighted_metrics(
    labels: BoolArray, score_ranks: NDArray[np.intp], predictions: BoolArray, weights: FloatArray
) -> FloatArray:
    """Return METRIC_NAMES with each film counted `weights` times. A metric that needs an absent class is NaN."""
    positives_by_rank = np.bincount(score_ranks, weights * labels)
    negatives_by_rank = np.bincount(score_ranks, weights * ~labels)
    tn, fp, fn, tp = np.bincount(2 * labels + predictions, weights, minlength=4)
    with np.errstate(invalid="ignore"):
        negatives_below_rank = negatives_by_rank.cumsum() - negatives_by_rank / 2  # A tie counts as half.
        auroc = positives_by_rank @ negatives_below_rank / (positives_by_rank.sum() * negatives_by_rank.sum())
        mcc = np.nan if np.isnan(auroc) else compute_mcc(tp, fp, fn, tn)
        accuracy, ppv, npv = (tp + tn) / weights.sum(), tp / (tp + fp), tn / (tn + fn)
        return np.array([auroc, accuracy, tp / (tp + fn), tn / (tn + fp), mcc, ppv, npv])


def _iter_resamples(patients: ArrayLike) -> Iterator[FloatArray]:
    """Yield each case's weight in each bootstrap resample. Patients are resampled, since their cases are correlated."""
    patient_indices = _rank_values(patients)
    patient_count = patient_indices.max(initial=0) + 1
    rng = np.random.default_rng(0)
    for _ in range(BOOTSTRAP_RESAMPLE_COUNT):
        draw_counts = np.bincount(rng.integers(patient_count, size=patient_count), minlength=patient_count)
        yield draw_counts[patient_indices].astype(np.float64)


def _compute_interval(resampled_values: FloatArray) -> list[float | None] | None:
    if not np.isfinite(resampled_values).any():
        return None
    return [_round_metric(bound) for bound in np.nanpercentile(resampled_values, [2.5, 97.5])]


def _round_metric(value: float) -> float | None:
    return None if np.isnan(value) else round(float(value), 4)
