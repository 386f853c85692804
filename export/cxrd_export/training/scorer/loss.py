"""The loss that LoRA training minimises. The prompts are frozen, so the adapted model is scored as a zero-shot one."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from cxrd_export.training.scorer.dataset import build_label_matrix
from cxrd_models.datasets.cohort import Cohort
from cxrd_models.results import Population
from cxrd_models.scoring.heads import LinearHead
from cxrd_models.scoring.scorer import Scorer

_OTHER_DISEASE_WEIGHT = 0.5  # such films often resemble pneumonia, and are the likeliest to be mislabelled
_SECONDARY_FINDINGS_WEIGHT = 1.5
_LABEL_SMOOTHING = 0.02
_SHIFT_PENALTY = 0.15
_NEWTON_STEP_COUNT = 20
_DRIFT_WEIGHT = 0.3
_OOD_DRIFT_WEIGHT = 0.025


class AdapterLoss(nn.Module):
    """Cross-entropy on each labelled finding, and a penalty on drift from the base model's embeddings.

    `other_disease_label` is the primary finding's label for a film that has only other findings.
    """

    primary_directions: Tensor  # the zero-shot head of each population
    secondary_directions: Tensor  # the prompt head of each other finding that has a positive label
    trained_subspace: Tensor  # an orthonormal basis for both sets of directions
    ood_directions: Tensor  # those of the out-of-distribution filter

    def __init__(self, scorer: Scorer, cohort: Cohort, other_disease_label: float) -> None:
        super().__init__()
        heads = scorer.prompt_heads
        secondary_findings = [finding for finding in heads.by_observation if _has_positive_label(cohort, finding)]
        primary_weights = [cast(LinearHead, heads.get_zero_shot_head(population)).weights for population in Population]
        secondary_weights = [heads.by_observation[finding].weights for finding in secondary_findings]
        directions = torch.tensor(np.array([*primary_weights, *secondary_weights]))
        self.register_buffer("primary_directions", directions[: len(primary_weights)], persistent=False)
        self.register_buffer("secondary_directions", directions[len(primary_weights) :], persistent=False)
        self.register_buffer("trained_subspace", torch.linalg.qr(directions.T).Q, persistent=False)
        self.register_buffer("ood_directions", torch.tensor(scorer.ood_filter.directions), persistent=False)

        labels = torch.from_numpy(build_label_matrix(cohort, secondary_findings, other_disease_label))
        self._primary_labels, self._secondary_labels = labels[:, 0], labels[:, 1:]
        self._sample_weights = torch.tensor(
            [_OTHER_DISEASE_WEIGHT if sample.image.has_only_other_disease else 1 for sample in cohort.samples]
        )
        # A secondary finding gets its own threshold later, so its logit has an offset, initialised from its prevalence.
        # The primary finding has none: the nearer prompt class must remain a valid decision in an uncalibrated bundle.
        mean_logits = torch.tensor(cohort.embeddings.mean(axis=0)) @ self.secondary_directions.T
        prevalences = self._secondary_labels.nanmean(dim=0).clamp(0.01, 0.99)
        self.offsets = nn.Parameter(prevalences.logit() - mean_logits)

    def compute_label_losses(
        self, embeddings: Tensor, sample_indices: Tensor, population_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each film's loss on the primary finding, and its loss on all findings."""
        primary_labels = self._primary_labels[sample_indices].to(embeddings.device)
        sample_weights = self._sample_weights[sample_indices].to(embeddings.device)
        secondary_labels = self._secondary_labels[sample_indices].to(embeddings.device)

        logits = (embeddings * self.primary_directions[population_indices]).sum(dim=1)
        population_mask = nn.functional.one_hot(population_indices, len(Population)).to(logits)
        smoothed_labels = primary_labels * (1 - 2 * _LABEL_SMOOTHING) + _LABEL_SMOOTHING
        primary_losses = _compute_centred_loss(
            logits[:, None], smoothed_labels[:, None], population_mask * sample_weights[:, None]
        ).sum(dim=1)

        secondary_logits = embeddings @ self.secondary_directions.T + self.offsets
        secondary_losses = _compute_centred_loss(
            secondary_logits, secondary_labels.nan_to_num(), ~secondary_labels.isnan()
        ).sum(dim=1)
        finding_count = max(secondary_labels.shape[1], 1)
        return primary_losses, primary_losses + _SECONDARY_FINDINGS_WEIGHT * secondary_losses / finding_count**0.75

    def compute_drift_penalties(self, embeddings: Tensor, base_embeddings: Tensor) -> Tensor:
        """Penalise drift outside the trained subspace, and along the filter's most relevant directions.

        `base_embeddings` must be of the same augmented images. Any other target would train away image information.
        """
        drift = embeddings - base_embeddings
        orthogonal_drift = drift - drift @ self.trained_subspace @ self.trained_subspace.T
        ood_relevance = (base_embeddings @ self.ood_directions.T / 2).softmax(dim=1)
        ood_penalties = (ood_relevance * (drift @ self.ood_directions.T).square()).sum(dim=1)
        return _DRIFT_WEIGHT * orthogonal_drift.square().sum(dim=1) + _OOD_DRIFT_WEIGHT * ood_penalties


def _has_positive_label(cohort: Cohort, finding: str) -> bool:
    _, labels = cohort.select_labelled(finding)
    return bool(labels.any())


def _compute_centred_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted cross-entropy, after a shift per column has removed most of the batch's common error.

    Chest films have such similar embeddings that the common gradient is several times the discriminative one.
    """
    shift = torch.zeros(weights.shape[1], device=logits.device)
    curvature = weights.sum(dim=0) / 4 + _SHIFT_PENALTY  # an upper bound, so the Newton steps cannot overshoot
    for _ in range(_NEWTON_STEP_COUNT):
        errors = weights * ((logits.detach() + shift).sigmoid() - labels)
        shift -= (errors.sum(dim=0) + _SHIFT_PENALTY * shift) / curvature
    return weights * binary_cross_entropy_with_logits(logits + shift, labels.expand_as(weights), reduction="none")
