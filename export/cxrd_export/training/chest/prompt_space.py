"""The text encoder's space, in which the image tower's embedding must give the right logits under fixed prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from cxrd_export.loaders.chest_network import LOGIT_SCALE
from cxrd_models.results import Population
from cxrd_models.scoring.heads import LinearHead
from cxrd_models.scoring.observations import OBSERVATIONS, PNEUMONIA
from cxrd_models.scoring.ood_filter import OOD_FILTER_FILENAME
from cxrd_models.scoring.prompts import PromptHeads

_MIN_SINGULAR_VALUE = 0.5
_FREE_FEATURE_SCALE = 0.03
_OUTLIER_LOGIT_GAIN = 2  # over the pixel filter's logits, so that they take less of the embedding's length


@dataclass(frozen=True)
class PromptSpace:
    """A basis in which each of the first coordinates moves one logit.

    Prompts' directions are strongly correlated, so training directly in the text encoder's basis converges slowly.
    The coordinates are OBSERVATIONS, then `outlier_reasons`, then free features, which move no logit and serve probes.
    """

    outlier_reasons: list[str]
    directions: NDArray[np.float64]  # maps a unit-length embedding to the logits
    basis: NDArray[np.float64]  # maps coordinates to an embedding
    origin: NDArray[np.float64]  # a unit vector whose logits are all 0

    @classmethod
    def load(cls, scorer_directory: Path) -> "PromptSpace":
        """Return the space of a bundle's prompt ensembles and pixel filter."""
        heads = PromptHeads(scorer_directory, LOGIT_SCALE)
        primary_head = cast(LinearHead, heads.get_zero_shot_head(Population.ADULT))
        named_rows = [(name, heads.by_observation.get(name, primary_head).weights) for name in OBSERVATIONS]
        named_rows += [
            (PNEUMONIA, head.weights) for head in heads.by_prompt_type.values() if isinstance(head, LinearHead)
        ]
        with np.load(scorer_directory / OOD_FILTER_FILENAME) as arrays:
            reasons = arrays["reasons"].tolist()
            named_rows += zip(reasons, _OUTLIER_LOGIT_GAIN * arrays["directions"], strict=True)
        outlier_reasons = list(dict.fromkeys(reasons))
        row_names = [name for name, _ in named_rows]
        rows = np.array([row for _, row in named_rows], np.float64)
        is_row_of_logit = np.equal.outer(row_names, [*OBSERVATIONS, *outlier_reasons])

        left, singular_values, right = np.linalg.svd(rows)
        rank = (singular_values > _MIN_SINGULAR_VALUE).sum()
        logit_basis = (right[:rank].T / singular_values[:rank]) @ left[:, :rank].T @ is_row_of_logit
        null_space = right[len(rows) :]
        basis = np.hstack([logit_basis, _FREE_FEATURE_SCALE * null_space[1:].T])
        return cls(outlier_reasons, rows[is_row_of_logit.argmax(axis=0)], basis, null_space[0])
