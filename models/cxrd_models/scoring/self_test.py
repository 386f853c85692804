"""The image encoder's self-test: at load, its graph must reproduce the embeddings that PyTorch gave at export."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cxrd_models.bundle.manifest import Manifest, ScorerSettings
from cxrd_models.errors import BundleError
from cxrd_models.scoring.classifier import (
    PIXEL_FILTER_DIRECTORY,
    ClassifierEncoder,
    ClassifierGraph,
    Encoder,
    measure_relative_difference,
)
from cxrd_models.scoring.encoders import ImageEncoder
from cxrd_models.types import Device

_log = logging.getLogger(__name__)

KNOWN_ANSWERS_FILE = "known_answers.npz"
# These are wider than the limits at export, because other processors round differently.
_MAX_COSINE_DISTANCE = 0.002
_MAX_RELATIVE_DIFFERENCE = 0.01
# The two known images alternate, because a device with stale buffers repeats its previous output.
_IMAGE_ORDER = (0, 1, 0)


def record_known_embeddings(
    scorer_directory: Path, pixel_arrays: NDArray[np.uint8], embeddings: NDArray[np.float32]
) -> None:
    np.savez(scorer_directory / KNOWN_ANSWERS_FILE, pictures=pixel_arrays, embeddings=embeddings)


def load_encoder(scorer_directory: Path, manifest: Manifest, cache_dir: Path | None = None) -> Encoder:
    """Load the image encoder, or the classifier and its pixel filter. Raise BundleError if one fails its self-test."""
    classifier, device = manifest.scorer.classifier, manifest.device
    if classifier is None:
        return _load_image_encoder(scorer_directory, manifest.scorer, device, cache_dir)
    graph = ClassifierGraph(scorer_directory, device, classifier.signature, cache_dir)
    pixel_arrays, expected_outputs = _read_known_answers(scorer_directory)
    outputs = np.stack([graph.compute_outputs(pixel_arrays[index]) for index in _IMAGE_ORDER])
    difference = measure_relative_difference(outputs, expected_outputs[list(_IMAGE_ORDER)])
    check_tolerance("classifier", difference, _MAX_RELATIVE_DIFFERENCE)
    _log.info("The classifier runs on %s, in %s", graph.session.provider, manifest.scorer.precision)
    filter_directory = scorer_directory / PIXEL_FILTER_DIRECTORY
    return ClassifierEncoder(graph, _load_image_encoder(filter_directory, classifier.pixel_filter, device, cache_dir))


def _read_known_answers(scorer_directory: Path) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    with np.load(scorer_directory / KNOWN_ANSWERS_FILE) as known_answers:
        return known_answers["pictures"], known_answers["embeddings"]


def _load_image_encoder(
    scorer_directory: Path, settings: ScorerSettings, device: Device, cache_dir: Path | None
) -> ImageEncoder:
    """Load the image encoder, and test it at each batch size that it will use."""
    encoder = ImageEncoder(scorer_directory, device, settings.image_size, settings.resampling, cache_dir)
    pixel_arrays, expected_embeddings = _read_known_answers(scorer_directory)
    batch_sizes = {1} if settings.views == "single" else {1, encoder.batch_size}
    for batch_size in batch_sizes:
        for first_index in _IMAGE_ORDER:
            indices = (first_index + np.arange(batch_size)) % 2
            cosines = (encoder.embed_batch(pixel_arrays[indices]) * expected_embeddings[indices]).sum(axis=1)
            check_tolerance("image encoder", abs(1 - cosines).max(), _MAX_COSINE_DISTANCE)
    _log.info("The image encoder runs on %s, in %s", encoder.get_session(1).provider, settings.precision)
    return encoder


def check_tolerance(model_name: str, error: float, limit: float) -> None:
    """Raise BundleError if `error` is NaN or exceeds `limit`."""
    if not error <= limit:
        raise BundleError(
            f"The bundle's {model_name} fails its self-test on this machine: the error is {error:.3g}, and the limit "
            f"is {limit}. Export it again here: `cxrd export BUNDLE --out NEW`."
        )
