"""Calibration, threshold selection and the evaluation metrics, against brute force and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from cxrd_models.adaptation.calibration import OperatingPointTarget, fit_calibration
from cxrd_models.errors import SetupError
from cxrd_models.evaluation.metrics import compute_metrics
from cxrd_models.scoring.heads import apply_sigmoid


@st.composite
def generate_logits_and_labels(draw):
    """Logits take few distinct values, so that ties are common."""
    negatives, positives = (draw(st.lists(st.integers(-4, 4), min_size=2, max_size=25)) for _ in range(2))
    return np.array(negatives + positives, float), np.array([False] * len(negatives) + [True] * len(positives))


def fit_and_predict(logits, labels, target):
    calibration = fit_calibration(logits, labels, target)
    predictions = calibration.calibrate_logits(logits) >= calibration.threshold
    assert np.array_equal(predictions, logits >= calibration.logit_threshold)
    return predictions


@pytest.mark.slow
@given(generate_logits_and_labels(), st.sampled_from([0.3, 0.9, 1]))
def test_threshold_is_tightest_that_meets_target(sample, target_rate):
    logits, labels = sample
    candidates = [logits >= threshold for threshold in [*np.unique(logits), np.inf]]  # by increasing threshold
    sensitive = [predictions for predictions in candidates if predictions[labels].mean() >= target_rate - 1e-9]
    specific = [predictions for predictions in candidates if 1 - predictions[~labels].mean() >= target_rate - 1e-9]
    assert np.array_equal(fit_and_predict(logits, labels, OperatingPointTarget(sensitivity=target_rate)), sensitive[-1])
    assert np.array_equal(fit_and_predict(logits, labels, OperatingPointTarget(specificity=target_rate)), specific[0])


@pytest.mark.slow
@given(generate_logits_and_labels())
def test_threshold_maximises_mcc_by_default(sample):
    logits, labels = sample
    best_mcc = max(metrics.matthews_corrcoef(labels, logits >= threshold) for threshold in np.unique(logits))
    predictions = fit_and_predict(logits, labels, OperatingPointTarget())
    assert metrics.matthews_corrcoef(labels, predictions) == pytest.approx(best_mcc)


def test_calibration_recovers_true_probabilities():
    rng = np.random.default_rng(0)
    logits = rng.normal(30, 5, 5000)
    true_probabilities = apply_sigmoid(0.3 * logits - 10)
    calibration = fit_calibration(logits, rng.random(5000) < true_probabilities, OperatingPointTarget())
    assert abs(calibration.calibrate_logits(logits) - true_probabilities).max() < 0.05


@pytest.mark.parametrize("rates", [{"sensitivity": 90}, {"specificity": 0}, {"sensitivity": 0.9, "specificity": 0.9}])
def test_operating_point_target_rejects_invalid_rates(rates):
    with pytest.raises(SetupError, match=r"such as 0\.9"):
        OperatingPointTarget(**rates)


@pytest.mark.slow
@given(generate_logits_and_labels())
def test_compute_metrics_matches_scikit_learn(sample):
    logits, labels = sample
    predictions = logits > 0
    expected = {
        "auroc": metrics.roc_auc_score(labels, logits),
        "accuracy": metrics.accuracy_score(labels, predictions),
        "tpr": metrics.recall_score(labels, predictions),
        "tnr": metrics.recall_score(~labels, ~predictions),
        "mcc": metrics.matthews_corrcoef(labels, predictions),
        "ppv": metrics.precision_score(labels, predictions) if predictions.any() else None,
        "npv": None if predictions.all() else metrics.precision_score(~labels, ~predictions),
    }
    actual = compute_metrics(labels, logits, predictions)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-4)
