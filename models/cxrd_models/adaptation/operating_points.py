"""Fitting one population's classifier: the primary finding's head and threshold, and the other thresholds."""

import logging
from dataclasses import dataclass
from typing import get_args

import numpy as np
from sklearn.metrics import roc_auc_score

from cxrd_models.adaptation.calibration import OperatingPointTarget, fit_calibration
from cxrd_models.adaptation.classifiers import (
    FOLD_COUNT,
    HeadTrainer,
    build_trainers,
    make_constant_trainer,
    predict_out_of_fold,
)
from cxrd_models.datasets.cohort import Cohort
from cxrd_models.results import Population
from cxrd_models.scoring.fitted_parameters import Calibration, ChildAgeGroup, PopulationClassifier, get_child_age_group
from cxrd_models.scoring.heads import BoolArray, FloatArray, Head
from cxrd_models.scoring.observations import NO_FINDING
from cxrd_models.scoring.scorer import Scorer

_log = logging.getLogger(__name__)

MIN_FILMS_PER_CLASS = 10  # from at least FOLD_COUNT patients
_MIN_VALIDATION_PATIENTS_PER_CLASS = 20
_MIN_AUROC_GAIN = 0.01
_ZERO_SHOT_METHOD = "zero-shot"


@dataclass(frozen=True)
class FitResult:
    classifier: PopulationClassifier
    trained_head: Head | None  # None for a prompt type, which needs no file
    head_patient_hashes: set[str]
    threshold_patient_hashes: set[str]


def has_enough_samples(cohort: Cohort) -> bool:
    """Return whether each class has enough films and patients to cross-validate."""
    patients_by_class = (cohort.patients[cohort.labels], cohort.patients[~cohort.labels])
    return all(
        len(patients) >= MIN_FILMS_PER_CLASS and len(set(patients)) >= FOLD_COUNT for patients in patients_by_class
    )


def fit_classifier(
    cohort: Cohort, population: Population, scorer: Scorer, method: str, target: OperatingPointTarget
) -> FitResult:
    """Fit the classifier of `population` by `method`: `threshold`, `prompts`, `probe`, `knn` or `auto`."""
    previous_classifier = scorer.get_classifier(population)
    trainers = build_trainers(scorer.heads)
    head_name, head = previous_classifier.head, scorer.get_head(population)
    patient_hashes = scorer.fitted_parameters.patient_hashes
    head_hashes = patient_hashes.get(f"head {population}", set()) if method == "threshold" else set()
    adapter_hashes = patient_hashes.get("adapter", set())

    # A head's logits are optimistic on its training films. If too few others remain, it is cross-validated instead.
    calibration_mask = _find_unseen_samples(cohort, adapter_hashes | head_hashes)
    needs_cross_validation = calibration_mask is None
    if calibration_mask is None:
        calibration_mask = _find_unseen_samples(cohort, adapter_hashes)
    is_unseen_by_encoder = calibration_mask is not None
    if calibration_mask is None:
        _log.warning(
            "%s: the image encoder was trained on nearly all of these patients, so its scores stay marked "
            "uncalibrated. Provide films of other patients to calibrate it.",
            population,
        )
        calibration_mask = np.ones(len(cohort), np.bool_)

    if method == "auto":
        head_name, head = scorer.heads.get_zero_shot_name(population), scorer.heads.get_zero_shot_head(population)
        method = _select_method(cohort, calibration_mask, population, head, trainers)
    if method in trainers:
        head_name, head = trainers[method](cohort)
        head_hashes = cohort.patient_hashes
        needs_cross_validation = True
    is_trained_head = head_name not in scorer.heads.by_name
    if is_trained_head and needs_cross_validation:
        logits, _ = predict_out_of_fold(cohort, trainers[head_name])
    else:
        logits = head.compute_logits(cohort.embeddings)

    calibration_cohort = cohort.select_indices(np.flatnonzero(calibration_mask))
    primary_calibration = _calibrate_primary_finding(
        logits[calibration_mask], calibration_cohort.labels, f"{population}: {head_name}", target
    )
    observation_calibrations: dict[str, Calibration] = {}
    if is_unseen_by_encoder:
        if scorer.is_calibrated(population):
            # An observation that this table does not label keeps its threshold, which is independent of the head.
            observation_calibrations |= previous_classifier.observations
        observation_calibrations |= _calibrate_observations(calibration_cohort, population, scorer)
    classifier = PopulationClassifier(
        head=head_name,
        views=scorer.settings.views,
        calibrated=is_unseen_by_encoder and primary_calibration is not None,
        pneumonia=primary_calibration or Calibration(),
        observations=observation_calibrations,
        regions=previous_classifier.regions,
        age_groups=_list_covered_age_groups(calibration_cohort) if population is Population.CHILD else (),
    )
    return FitResult(classifier, head if is_trained_head else None, head_hashes, calibration_cohort.patient_hashes)


def _list_covered_age_groups(cohort: Cohort) -> tuple[ChildAgeGroup, ...]:
    """Return the age groups that have enough films of each class. A child in any other is marked uncalibrated."""
    age_groups = np.array([get_child_age_group(sample.age or 0) for sample in cohort.samples])
    covered_groups = []
    for group in get_args(ChildAgeGroup):
        if has_enough_samples(cohort.select_indices(np.flatnonzero(age_groups == group))):
            covered_groups.append(group)
        else:
            _log.warning("child: too few films of age %s, so scores at that age are marked uncalibrated", group)
    return tuple(covered_groups)


def _find_unseen_samples(cohort: Cohort, seen_hashes: set[str]) -> BoolArray | None:
    """Return a mask of the samples whose patients are not in `seen_hashes`, or None if there are too few."""
    seen_patients = cohort.find_shared_patients(seen_hashes)
    is_unseen = np.array([patient not in seen_patients for patient in cohort.patients])
    return is_unseen if has_enough_samples(cohort.select_indices(np.flatnonzero(is_unseen))) else None


def _calibrate_primary_finding(
    logits: FloatArray, labels: BoolArray, log_prefix: str, target: OperatingPointTarget
) -> Calibration | None:
    """Fit and log the calibration. Return None if the head is no better than chance."""
    calibration = fit_calibration(logits, labels, target)
    if calibration.auroc <= 0.5:
        _log.warning(
            "%s is no better than chance (AUROC %.3f), so it gets no threshold. Try `--method probe`.",
            log_prefix,
            calibration.auroc,
        )
        return None
    predictions = calibration.calibrate_logits(logits) >= calibration.threshold
    _log.info(
        "%s, AUROC %.3f, threshold %.4f, sensitivity %.2f, specificity %.2f on %d positive and %d negative films",
        log_prefix,
        calibration.auroc,
        calibration.threshold,
        predictions[labels].mean(),
        1 - predictions[~labels].mean(),
        calibration.positives,
        calibration.negatives,
    )
    return calibration


def _select_method(
    cohort: Cohort, test_mask: BoolArray, population: Population, zero_shot_head: Head, trainers: dict[str, HeadTrainer]
) -> str:
    """Return the method with the best cross-validated AUROC, or zero-shot if the gain is within one standard error."""
    candidates = {_ZERO_SHOT_METHOD: make_constant_trainer(zero_shot_head), **trainers}
    aurocs = {method: _compute_fold_aurocs(cohort, test_mask, trainer) for method, trainer in candidates.items()}
    summary = ", ".join(f"{method} {fold_aurocs.mean():.3f}" for method, fold_aurocs in aurocs.items())
    _log.info("%s: cross-validated AUROC: %s", population, summary)
    best_method = max(aurocs, key=lambda method: aurocs[method].mean())
    gains = aurocs[best_method] - aurocs[_ZERO_SHOT_METHOD]
    standard_error = gains.std() / np.sqrt(max(len(gains) - 1, 1))
    return best_method if gains.mean() > max(_MIN_AUROC_GAIN, standard_error) else _ZERO_SHOT_METHOD


def _compute_fold_aurocs(cohort: Cohort, test_mask: BoolArray, train_head: HeadTrainer) -> FloatArray:
    """Return the AUROC on the `test_mask` samples of each fold that has both classes, or [0.5] if none has."""
    logits, fold_indices = predict_out_of_fold(cohort, train_head)
    aurocs = []
    for fold_index in range(FOLD_COUNT):
        fold_mask = test_mask & (fold_indices == fold_index)
        if len(set(cohort.labels[fold_mask])) == 2:
            aurocs.append(roc_auc_score(cohort.labels[fold_mask], logits[fold_mask]))
    return np.array(aurocs or [0.5])


def _calibrate_observations(cohort: Cohort, population: Population, scorer: Scorer) -> dict[str, Calibration]:
    """Calibrate each observation other than the primary finding that has enough labelled patients."""
    calibrations = {}
    for observation, head in scorer.heads.by_observation.items():
        labelled_cohort, labels = cohort.select_labelled(observation)
        patients = labelled_cohort.patients
        if min(len(set(patients[labels])), len(set(patients[~labels]))) < _MIN_VALIDATION_PATIENTS_PER_CLASS:
            continue
        calibration = fit_calibration(head.compute_logits(labelled_cohort.embeddings), labels, OperatingPointTarget())
        calibrations[observation] = calibration
        status = "validated" if observation != NO_FINDING and calibration.is_validated else "not reported"
        _log.info(
            "%s: %s, AUROC %.3f on %d positives: %s", population, observation, calibration.auroc, labels.sum(), status
        )
    return calibrations
