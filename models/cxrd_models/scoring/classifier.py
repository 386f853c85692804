"""A supervised classifier as the scorer. Its embedding is its logit for each of its observations."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cxrd_models.bundle.manifest import ClassifierSettings, ClassifierSignature
from cxrd_models.results import Population
from cxrd_models.runtime import Session
from cxrd_models.scoring.encoders import IMAGE_GRAPH_FILENAME, ImageEncoder
from cxrd_models.scoring.heads import FloatArray, Head, LinearHead
from cxrd_models.scoring.observations import PNEUMONIA
from cxrd_models.scoring.test_time_augmentation import AUGMENTATION_COUNT, make_augmenter
from cxrd_models.types import Device

PIXEL_FILTER_DIRECTORY = "pixel_filter"  # in `scorer`; holds the image encoder whose embedding the filter tests
CLASSIFIER_HEAD_NAME = "classifier"

_MIN_PROBABILITY = 1e-7  # fp32 rounds 1 minus anything smaller to 1, whose logit is infinite
_PROBABILITY_TOLERANCE = 1e-3


def preprocess_image(pixel_array: NDArray[np.uint8], signature: ClassifierSignature) -> NDArray[np.float32]:
    """Return the graph's input: a batch of one resized and normalised image."""
    height, width = signature.input_size
    # Horizontally first, like `resize_to_square`. In one call, Pillow's versions differ in order and rounding.
    resized_rows = Image.fromarray(pixel_array).resize((width, len(pixel_array)), signature.resampling)
    intensities = np.asarray(resized_rows.resize((width, height), signature.resampling)) / 255
    batch = (intensities[np.newaxis, :, :, np.newaxis] - signature.mean) / signature.std
    return np.ascontiguousarray(batch if signature.channels_last else batch.transpose(0, 3, 1, 2), np.float32)


def are_probabilities(outputs: FloatArray, activation: str) -> bool:
    """Return whether each row of `outputs` can be the result of `activation`, which is `sigmoid` or `softmax`."""
    if activation == "softmax" and not np.allclose(outputs.sum(axis=-1), 1, atol=_PROBABILITY_TOLERANCE):
        return False
    return bool((abs(outputs - 0.5) <= 0.5 + _PROBABILITY_TOLERANCE).all())


def convert_to_logits(outputs: FloatArray, signature: ClassifierSignature) -> FloatArray:
    """Return the logit of each observation, or NaN if `outputs`, the graph's for one image, are not of their kind.

    An observation with several labels has the sum of their probabilities under softmax, and the largest under sigmoid.
    """
    is_probability, is_softmax = signature.outputs == "probabilities", signature.activation == "softmax"
    if not (are_probabilities(outputs, signature.activation) if is_probability else np.isfinite(outputs).all()):
        return np.full(len(signature.output_indices), np.nan)
    values = outputs.astype(np.float64)
    if is_probability:
        probabilities = values.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        values = np.log(probabilities if is_softmax else probabilities / (1 - probabilities))

    def compute_logit(indices: list[int]) -> float:
        if is_softmax:
            return float(np.logaddexp.reduce(values[indices]) - np.logaddexp.reduce(np.delete(values, indices)))
        return float(values[indices].max())

    return np.array([compute_logit(indices) for indices in signature.output_indices.values()])


def measure_relative_difference(actual: FloatArray, expected: FloatArray) -> float:
    """Return the largest difference of two arrays of outputs, as a fraction of the largest expected magnitude."""
    return float(abs(actual - expected).max() / abs(expected).max())


class ClassifierGraph:
    """A classifier's graph. It runs one image at a time, because many published graphs have a fixed batch size."""

    def __init__(
        self, scorer_directory: Path, device: Device, signature: ClassifierSignature, cache_dir: Path | None = None
    ) -> None:
        self.signature = signature
        self.session = Session(scorer_directory / IMAGE_GRAPH_FILENAME, device, cache_dir=cache_dir)
        self._binding = self.session.create_binding()

    def compute_outputs(self, pixel_array: NDArray[np.uint8]) -> FloatArray:
        """Return the graph's value for each label."""
        return self._run_graph(pixel_array, self.signature.output_name)[0].ravel()

    def compute_outputs_with_patches(self, pixel_array: NDArray[np.uint8]) -> tuple[FloatArray, FloatArray]:
        """Also return a row of features for each cell of the feature map, in row-major order."""
        assert self.signature.feature_map_name
        outputs, (feature_map,) = self._run_graph(
            pixel_array, self.signature.output_name, self.signature.feature_map_name
        )
        cells = feature_map if self.signature.channels_last else feature_map.transpose(1, 2, 0)
        return outputs.ravel(), cells.reshape(-1, cells.shape[2])

    def _run_graph(self, pixel_array: NDArray[np.uint8], *output_names: str) -> list[FloatArray]:
        inputs = {self.signature.input_name: preprocess_image(pixel_array, self.signature)}
        return self._binding.run(*output_names, **inputs)


class ClassifierEncoder:
    """Has the scoring methods of `ImageEncoder`.

    Each result is the classifier's logits followed by the pixel filter's embedding, so that no caller can obtain a
    score and omit the filter. `split_embedding` separates the two.
    """

    def __init__(self, graph: ClassifierGraph, filter_encoder: ImageEncoder) -> None:
        self._graph = graph
        self._filter_encoder = filter_encoder

    @property
    def has_patch_features(self) -> bool:
        return self._graph.signature.feature_map_name is not None

    def embed_image(self, pixel_array: NDArray[np.uint8]) -> FloatArray:
        return self._join_parts(self._graph.compute_outputs(pixel_array), self._filter_encoder.embed_image(pixel_array))

    def embed_with_patches(self, pixel_array: NDArray[np.uint8]) -> tuple[FloatArray, FloatArray]:
        outputs, patch_features = self._graph.compute_outputs_with_patches(pixel_array)
        return self._join_parts(outputs, self._filter_encoder.embed_image(pixel_array)), patch_features

    def embed_augmentations(self, pixel_array: NDArray[np.uint8], start_index: int = 0) -> Iterator[FloatArray]:
        """The filter tests only the original, so its part of each augmented copy's result is zero."""
        if start_index == 0:
            yield self.embed_image(pixel_array)
        augment_image = make_augmenter(pixel_array)
        padding = np.zeros(self._filter_encoder.embedding_size)
        for index in range(max(start_index, 1), AUGMENTATION_COUNT):
            yield self._join_parts(self._graph.compute_outputs(augment_image(index)), padding)

    def _join_parts(self, outputs: FloatArray, filter_embedding: FloatArray) -> FloatArray:
        return np.concatenate([convert_to_logits(outputs, self._graph.signature), filter_embedding], dtype=np.float32)


Encoder = ImageEncoder | ClassifierEncoder


def split_embedding(embedding: FloatArray, settings: ClassifierSettings) -> Sequence[FloatArray]:
    """Return the logits and the pixel filter's embedding from one result of `ClassifierEncoder`."""
    return np.split(embedding, [len(settings.signature.output_indices)])


class ClassifierHeads:
    """The counterpart of `PromptHeads`. Each head selects one of the classifier's logits."""

    def __init__(self, signature: ClassifierSignature) -> None:
        observations = list(signature.output_indices)
        self.by_observation = dict(zip(observations, map(LinearHead, np.eye(len(observations))), strict=True))
        self.by_name: dict[str, Head] = {CLASSIFIER_HEAD_NAME: self.by_observation.pop(PNEUMONIA)}

    def get_zero_shot_name(self, _population: Population) -> str:
        return CLASSIFIER_HEAD_NAME

    def get_zero_shot_head(self, _population: Population) -> Head:
        return self.by_name[CLASSIFIER_HEAD_NAME]
