"""Platt scaling of logits, and the choice of a decision threshold."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve

from cxrd_models.errors import SetupError
from cxrd_models.scoring.fitted_parameters import Calibration
from cxrd_models.scoring.heads import BoolArray, FloatArray

_RATE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class OperatingPointTarget:
    """A minimum sensitivity or a minimum specificity. With neither, the threshold maximises MCC."""

    sensitivity: float | None = None
    specificity: float | None = None

    def __post_init__(self) -> None:
        targets = [value for value in (self.sensitivity, self.specificity) if value is not None]
        if len(targets) > 1 or not all(0 < value <= 1 for value in targets):
            raise SetupError("Give a sensitivity or a specificity, not both, as a fraction in (0, 1] such as 0.9.")


def compute_mcc(tp: FloatArray, fp: FloatArray, fn: FloatArray, tn: FloatArray) -> FloatArray:
    """Return the Matthews correlation coefficient, or 0 where a row or column of the confusion matrix is empty."""
    denominator = np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    return np.asarray((tp * tn - fp * fn) / np.maximum(denominator, 1))


def fit_calibration(logits: FloatArray, labels: BoolArray, target: OperatingPointTarget) -> Calibration:
    """Fit Platt scaling to `logits`, and choose the threshold that meets `target`."""
    mean, deviation = logits.mean(), max(logits.std(), 1e-6)
    regression = LogisticRegression(C=10).fit(((logits - mean) / deviation)[:, np.newaxis], labels)
    # A head that is no better than chance gets nearly constant scores, never reversed ones.
    slope = max(regression.coef_[0, 0], 0.01) / deviation
    scaling = Calibration(slope=slope, intercept=regression.intercept_[0] - slope * mean)
    logit_threshold = _select_logit_threshold(logits, labels, target, margin=deviation / 10)
    (threshold,) = scaling.calibrate_logits(np.array([logit_threshold]))
    return Calibration(
        slope=scaling.slope,
        intercept=scaling.intercept,
        threshold=np.clip(threshold, 1e-12, 1 - 1e-12),
        auroc=roc_auc_score(labels, logits),
        positives=int(labels.sum()),
        negatives=int((~labels).sum()),
    )


def _select_logit_threshold(
    logits: FloatArray, labels: BoolArray, target: OperatingPointTarget, margin: float
) -> float:
    """Return the threshold for `target`. Beyond the highest or lowest logit, it lies half of `margin` from it."""
    # The curve's first point has an infinite threshold, and is dropped. The other thresholds are the distinct logits.
    fpr, tpr, candidates = (values[1:] for values in roc_curve(labels, logits, drop_intermediate=False))
    if target.sensitivity is not None:
        index = np.argmax(tpr >= target.sensitivity - _RATE_TOLERANCE)
    elif target.specificity is not None:
        index = np.count_nonzero(1 - fpr >= target.specificity - _RATE_TOLERANCE) - 1  # -1: no film is positive
    else:
        positives, negatives = int(labels.sum()), int((~labels).sum())
        index = compute_mcc(tpr * positives, fpr * negatives, (1 - tpr) * positives, (1 - fpr) * negatives).argmax()
    # Halfway to the next film, so that rounding on another processor does not change a decision.
    padded_candidates = np.array([candidates[0] + margin, *candidates, candidates[-1] - margin])
    return float(padded_candidates[index + 1 : index + 3].mean())
