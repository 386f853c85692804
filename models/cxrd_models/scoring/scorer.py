"""Scores by finding, from the embeddings of a film and its augmentations."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cxrd_models.bundle.manifest import ScorerSettings
from cxrd_models.errors import FilmFailedError, SetupError
from cxrd_models.films.geometry import FilmGeometry
from cxrd_models.results import PRIMARY_FINDING, Population, Score
from cxrd_models.scoring import test_time_augmentation
from cxrd_models.scoring.classifier import PIXEL_FILTER_DIRECTORY, ClassifierHeads, split_embedding
from cxrd_models.scoring.fitted_parameters import (
    FIT_DIRECTORY,
    Calibration,
    FittedParameters,
    PopulationClassifier,
    get_child_age_group,
)
from cxrd_models.scoring.heads import FloatArray, Head, apply_sigmoid
from cxrd_models.scoring.localisation import locate_boxes
from cxrd_models.scoring.observations import OBSERVATIONS, SECONDARY_FINDINGS
from cxrd_models.scoring.ood_filter import OodFilter
from cxrd_models.scoring.prompts import PromptHeads
from cxrd_models.types import AugmentationMode


class Scorer:
    """The scoring steps after the image encoder. It needs no ONNX session, so it also scores cached embeddings."""

    def __init__(self, scorer_directory: Path, settings: ScorerSettings) -> None:
        self.settings = settings
        self.heads: PromptHeads | ClassifierHeads
        if settings.classifier:
            self.heads = ClassifierHeads(settings.classifier.signature)
            self.ood_filter = OodFilter(scorer_directory / PIXEL_FILTER_DIRECTORY)
        else:
            self.heads = PromptHeads(scorer_directory, settings.logit_scale)
            self.ood_filter = OodFilter(scorer_directory)
        self.fitted_parameters = FittedParameters.load(scorer_directory / FIT_DIRECTORY)

    @property
    def prompt_heads(self) -> PromptHeads:
        """`heads`, for a caller that needs prompts. Raises SetupError for a classifier."""
        require_prompts(self.settings, "This operation")
        assert isinstance(self.heads, PromptHeads)
        return self.heads

    def get_classifier(self, population: Population) -> PopulationClassifier:
        """Return the population's fitted classifier, or else the uncalibrated zero-shot one."""
        if classifier := self.fitted_parameters.classifiers.get(population):
            return classifier
        return PopulationClassifier(head=self.heads.get_zero_shot_name(population), views=self.settings.views)

    def get_head(self, population: Population) -> Head:
        """Return the population's head for the primary finding."""
        trained_head = self.fitted_parameters.heads.get(population)
        return trained_head or self.heads.by_name[self.get_classifier(population).head]

    def is_calibrated(self, population: Population, age: float | None = None) -> bool:
        """Return whether the population is calibrated and, for a child of `age`, whether the fit included that age."""
        classifier = self.get_classifier(population)
        if population is Population.CHILD and age is not None and get_child_age_group(age) not in classifier.age_groups:
            return False
        return classifier.calibrated and classifier.views == self.settings.views

    def get_validated_calibrations(self, population: Population) -> dict[str, Calibration]:
        """Return the calibration of each secondary finding that is validated for `population`."""
        calibrations = self.get_classifier(population).observations if self.is_calibrated(population) else {}
        return {
            finding: calibrations[finding]
            for finding in SECONDARY_FINDINGS
            if finding in calibrations and calibrations[finding].is_validated
        }

    def get_region_heads(self, population: Population) -> dict[str, Head]:
        """Return the patch head of each finding whose regions are validated for `population`."""
        return {
            finding: self.fitted_parameters.region_heads[population, finding]
            for finding, validation in self.get_classifier(population).regions.items()
            if validation.is_validated
        }

    def measure_image(self, thumbnail: NDArray[np.uint8], original_embedding: FloatArray) -> tuple[float, float]:
        """Return `OodFilter.measure_image` of the encoder's output for a film."""
        return self.ood_filter.measure_image(thumbnail, self._get_filter_embedding(original_embedding))

    def pool_embeddings(
        self,
        thumbnail: NDArray[np.uint8],
        embeddings: Iterator[FloatArray],
        population: Population,
        mode: AugmentationMode | None = None,
    ) -> tuple[FloatArray, int]:
        """Apply the OOD filter to the first embedding, then consume as many as `mode` needs (default: the bundle's).

        Returns the pooled embedding and the number consumed. Raises FilmDeclinedError or FilmFailedError.
        """
        original_embedding = next(embeddings)
        self.ood_filter.check_image(thumbnail, _validate_embedding(self._get_filter_embedding(original_embedding)))
        mode = mode or self.settings.views
        # `filtered` ranks by the zero-shot head, so that the pooled embedding does not depend on a head fitted to it.
        head = self.heads.get_zero_shot_head(population) if mode == "filtered" else self.get_head(population)
        logit_threshold = self.get_classifier(population).pneumonia.logit_threshold
        return self.pool_for_head(chain([original_embedding], embeddings), mode, head, logit_threshold)

    def pool_for_head(
        self, embeddings: Iterable[FloatArray], mode: AugmentationMode, head: Head, logit_threshold: float = 0
    ) -> tuple[FloatArray, int]:
        """Pool the encoder's outputs for a film that has passed the filter. For a classifier, return mean logits."""
        if classifier := self.settings.classifier:
            embeddings = (_validate_logits(split_embedding(embedding, classifier)[0]) for embedding in embeddings)
        else:
            embeddings = map(_validate_embedding, embeddings)
        return test_time_augmentation.pool_embeddings(embeddings, mode, head, logit_threshold, normalise=not classifier)

    def score_findings(
        self, embedding: FloatArray, population: Population, age: float | None = None
    ) -> dict[str, Score | None]:
        """Score every reportable finding, the primary one first. One that is not validated maps to None."""
        scores: dict[str, Score | None] = {PRIMARY_FINDING: self.score_primary_finding(embedding, population, age)}
        scores |= dict.fromkeys(SECONDARY_FINDINGS)
        if not self.is_calibrated(population, age):
            return scores
        for finding, calibration in self.get_validated_calibrations(population).items():
            head = self.heads.by_observation[finding]
            scores[finding] = _compute_score(embedding, head, calibration, is_calibrated=True)
        return scores

    def score_primary_finding(self, embedding: FloatArray, population: Population, age: float | None = None) -> Score:
        calibration = self.get_classifier(population).pneumonia
        return _compute_score(embedding, self.get_head(population), calibration, self.is_calibrated(population, age))

    def add_regions(
        self,
        scores: Mapping[str, Score | None],
        patch_features: FloatArray,
        population: Population,
        geometry: FilmGeometry,
    ) -> dict[str, Score | None]:
        """Return `scores` with regions for each finding that is present and whose regions are validated."""
        located_scores = dict(scores)
        for finding, head in self.get_region_heads(population).items():
            if (score := scores[finding]) and score.present:
                regions = tuple(geometry.build_region(box) for box in locate_boxes(head, patch_features))
                located_scores[finding] = replace(score, regions=regions)
        return located_scores

    def predict_observations(self, embedding: FloatArray, population: Population) -> dict[str, float]:
        """Return MID-M's probabilities: all 14 from prompts, or those that a classifier has.

        They are uncalibrated, are for the drafter's prompt, and are never reported.
        """
        heads = self.heads.by_observation | {PRIMARY_FINDING: self.heads.get_zero_shot_head(population)}
        batch = embedding[np.newaxis]
        names = [name for name in OBSERVATIONS if name in heads]
        return {name: float(apply_sigmoid(heads[name].compute_logits(batch))[0]) for name in names}

    def _get_filter_embedding(self, embedding: FloatArray) -> FloatArray:
        return split_embedding(embedding, self.settings.classifier)[1] if self.settings.classifier else embedding


def require_prompts(settings: ScorerSettings, operation: str) -> None:
    """Raise SetupError if the scorer is a classifier. `operation` is the subject of the message."""
    if settings.classifier:
        raise SetupError(
            f"{operation} needs a vision-language model and its prompts, and this bundle's scorer, "
            f"{settings.source.name}, is a classifier. Its methods are threshold, probe, auto and finetune."
        )


def _compute_score(embedding: FloatArray, head: Head, calibration: Calibration, is_calibrated: bool) -> Score:
    (value,) = calibration.calibrate_logits(head.compute_logits(embedding[np.newaxis]))
    return Score(float(value), calibration.threshold, is_calibrated)


def _validate_logits(logits: FloatArray) -> FloatArray:
    if not np.isfinite(logits).all():
        raise FilmFailedError("The classifier's outputs are not finite, or are not what its recipe's `outputs` says.")
    return logits


def _validate_embedding(embedding: FloatArray) -> FloatArray:
    # Overflow on the device gives NaN or zeros, and zeros would get a plausible mid-range score.
    if not math.isclose(np.linalg.norm(embedding), 1, abs_tol=0.01):
        raise FilmFailedError("The image encoder gave no usable embedding. Export the bundle in fp32 if it recurs.")
    return embedding
