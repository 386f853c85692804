"""Classifier heads. Each maps unit-length embeddings, one per row, to logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating[Any]]
BoolArray = NDArray[np.bool_]

NEIGHBOUR_COUNT = 5
_MAX_VOTE_FRACTION = 0.98  # A fraction of 0 or 1 would have an infinite logit.


def normalise_vectors(vectors: FloatArray) -> FloatArray:
    """Scale to unit length along the last axis."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def apply_sigmoid(logits: FloatArray | float) -> FloatArray:
    return np.asarray(np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64))))


@dataclass(frozen=True)
class LinearHead:
    weights: FloatArray
    bias: float = 0.0

    @classmethod
    def from_prompt_embeddings(cls, negatives: FloatArray, positives: FloatArray, logit_scale: float) -> "LinearHead":
        """Build a prompt ensemble: a softmax over the cosines to the mean prompt embedding of each class."""
        direction = normalise_vectors(positives.mean(axis=0)) - normalise_vectors(negatives.mean(axis=0))
        return cls(direction * logit_scale)

    def compute_logits(self, embeddings: FloatArray) -> FloatArray:
        return embeddings.astype(np.float64) @ self.weights + self.bias


@dataclass(frozen=True)
class KnnHead:
    """Predicts the fraction of positives among the NEIGHBOUR_COUNT nearest of `vectors`."""

    vectors: FloatArray
    labels: BoolArray

    def compute_logits(self, embeddings: FloatArray) -> FloatArray:
        # One row at a time, so that memory is not quadratic in the number of films.
        neighbour_indices = [np.argsort(-(self.vectors @ row), kind="stable")[:NEIGHBOUR_COUNT] for row in embeddings]
        fractions = self.labels[np.array(neighbour_indices)].mean(axis=1)
        fractions = fractions.clip(1 - _MAX_VOTE_FRACTION, _MAX_VOTE_FRACTION)
        return np.asarray(np.log(fractions / (1 - fractions)))


Head = LinearHead | KnnHead
