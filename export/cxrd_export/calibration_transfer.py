"""Transfer fitted parameters to a newly exported scorer. A threshold is valid only for the model it was fitted on."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from cxrd_models.bundle.manifest import ScorerSettings
from cxrd_models.errors import ExportError
from cxrd_models.results import Population
from cxrd_models.scoring.fitted_parameters import FIT_DIRECTORY, FittedParameters, compute_basis_digest
from cxrd_models.scoring.heads import FloatArray
from cxrd_models.scoring.scorer import Scorer
from cxrd_models.types import AugmentationMode

log = logging.getLogger(__name__)

_MAX_LOG_ODDS_SHIFT = 0.4  # changes a calibrated probability by at most 0.1


def read_fitted_parameters(directory: str | None) -> FittedParameters | None:
    try:
        return FittedParameters.load(Path(directory)) if directory else None
    except (OSError, ValidationError, ValueError, KeyError) as error:
        raise ExportError(
            f"{directory} is not the `scorer/fit` directory of a bundle: {error}. Correct the recipe's `fit`."
        ) from None


def get_fitted_views(parameters: FittedParameters | None) -> AugmentationMode | None:
    """Return the augmentation mode that the thresholds were fitted with, if there are any."""
    return next(iter(parameters.classifiers.values())).views if parameters and parameters.classifiers else None


def transfer_fitted_parameters(
    parameters: FittedParameters | None,
    scorer_directory: Path,
    settings: ScorerSettings,
    sample_embeddings: FloatArray,
    training_patient_hashes: Collection[str],
) -> None:
    """Write those of `parameters` that are still valid to `scorer_directory`.

    Parameters that were fitted on other weights or prompts are dropped. A population is marked uncalibrated if its
    scores on `sample_embeddings`, the new graph's embeddings of the sample films, differ from those of the old graph.
    """
    basis_digest = compute_basis_digest(scorer_directory, settings)
    if parameters is None or parameters.basis_digest != basis_digest:
        patient_hashes = set(training_patient_hashes)
        if parameters is not None:
            patient_hashes.update(parameters.patient_hashes.get("adapter", ()))
            if parameters.classifiers:
                log.warning(
                    "The recipe's thresholds were fitted on other weights or prompts, or with other keys of a "
                    "classifier, so they are dropped."
                )
        parameters = FittedParameters(basis_digest, sample_embeddings, patient_hashes={"adapter": patient_hashes})

    parameters.save(scorer_directory / FIT_DIRECTORY)  # Scorer loads it
    scorer = Scorer(scorer_directory, settings)
    for population, classifier in parameters.classifiers.items():
        shift = _measure_log_odds_shift(scorer, parameters, population, sample_embeddings)
        if shift > _MAX_LOG_ODDS_SHIFT:
            log.warning(
                "The %s scores are marked uncalibrated: this export shifts their log odds by %.2f (limit %g).",
                population,
                shift,
                _MAX_LOG_ODDS_SHIFT,
            )
            parameters.classifiers[population] = classifier.model_copy(update={"calibrated": False})
        elif classifier.views != settings.views:
            log.warning(
                "The %s scores are marked uncalibrated: the threshold was fitted with views=%s, not views=%s.",
                population,
                classifier.views,
                settings.views,
            )
    replace(parameters, sample_embeddings=sample_embeddings).save(scorer_directory / FIT_DIRECTORY)


def _measure_log_odds_shift(
    scorer: Scorer, parameters: FittedParameters, population: Population, new_embeddings: FloatArray
) -> float:
    """Return the largest change of any reported finding's calibrated log odds on the sample films."""
    calibrated_heads = [(scorer.get_head(population), parameters.classifiers[population].pneumonia)]
    for finding, calibration in scorer.get_validated_calibrations(population).items():
        calibrated_heads.append((scorer.heads.by_observation[finding], calibration))
    shifts = []
    for head, calibration in calibrated_heads:
        logit_changes = head.compute_logits(new_embeddings) - head.compute_logits(parameters.sample_embeddings)
        shifts.append(float(calibration.slope * abs(logit_changes).max()))
    return max(shifts)
