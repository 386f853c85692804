"""Test-time augmentation, the paper's view ensemble: the embeddings of a film and of augmented copies are averaged."""

import hashlib
import math
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from cxrd_models.films import resize_to_square
from cxrd_models.scoring.heads import FloatArray, Head, normalise_vectors
from cxrd_models.types import AugmentationMode

AUGMENTATION_COUNT = 64  # including the original
_FILTERED_COUNT = AUGMENTATION_COUNT // 10
_MIN_ADAPTIVE_COUNT = 3
_TRANSFORMS_PER_AUGMENTATION = 2
_IMAGE_SIDE = 512  # A fixed size makes the blur independent of the film's resolution.


def _rotate_image(image: Image.Image, rng: Generator) -> Image.Image:
    return image.rotate(rng.uniform(-10, 10), Image.Resampling.BILINEAR)


def _translate_image(image: Image.Image, rng: Generator) -> Image.Image:
    x_offset, y_offset = np.rint(rng.uniform(-0.1, 0.1, 2) * _IMAGE_SIDE).tolist()
    return image.rotate(0, translate=(x_offset, y_offset))


def _apply_intensity_jitter(image: Image.Image, rng: Generator) -> Image.Image:
    brightened_image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.2))
    return ImageEnhance.Contrast(brightened_image).enhance(rng.uniform(0.8, 1.2))


def _apply_gaussian_blur(image: Image.Image, rng: Generator) -> Image.Image:
    kernel = np.exp(-0.5 * (np.arange(-2, 3) / rng.uniform(0.1, 2)) ** 2)
    return image.filter(ImageFilter.Kernel((5, 5), np.outer(kernel, kernel).ravel().tolist()))


def _apply_autocontrast(image: Image.Image, _rng: Generator) -> Image.Image:
    return ImageOps.autocontrast(image)


# The paper's five transforms. Their order determines the augmentations, and therefore the scores.
_TRANSFORMS = (_rotate_image, _translate_image, _apply_intensity_jitter, _apply_gaussian_blur, _apply_autocontrast)


def make_augmenter(pixel_array: NDArray[np.uint8]) -> Callable[[int], NDArray[np.uint8]]:
    """Return a function from an index to an augmented copy, seeded from the pixels and that index."""
    resized_image = resize_to_square(pixel_array, _IMAGE_SIDE, Image.Resampling.BICUBIC)
    seed = hashlib.sha256(resized_image.tobytes()).digest()

    def augment_image(index: int) -> NDArray[np.uint8]:
        rng = np.random.default_rng([*seed, index])
        image = resized_image
        for transform_index in rng.permutation(len(_TRANSFORMS))[:_TRANSFORMS_PER_AUGMENTATION]:
            image = _TRANSFORMS[transform_index](image, rng)
        return np.asarray(image)

    return augment_image


def pool_embeddings(
    embeddings: Iterable[FloatArray],
    mode: AugmentationMode,
    head: Head,
    logit_threshold: float = 0,
    *,
    normalise: bool = True,
) -> tuple[FloatArray, int]:
    """Return the mean of the embeddings that `mode` selects, at unit length if `normalise`, and the number consumed.

    `filtered` keeps those on which `head` is most confident. `adaptive` stops once the decision of `head` at
    `logit_threshold` is unlikely to change.
    """
    consumed: list[FloatArray] = []
    for embedding in islice(embeddings, 1 if mode == "single" else AUGMENTATION_COUNT):
        consumed.append(embedding)
        if mode == "adaptive" and _is_decision_stable(np.array(consumed), head, logit_threshold, normalise):
            break
    selected = np.array(consumed)
    if mode == "filtered":  # With two classes, the lowest entropy is the largest absolute logit.
        selected = selected[np.argsort(-abs(head.compute_logits(selected)), kind="stable")[:_FILTERED_COUNT]]
    return _compute_mean(selected, normalise), len(consumed)


def _compute_mean(embeddings: FloatArray, normalise: bool) -> FloatArray:
    mean: FloatArray = embeddings.mean(axis=0)
    return normalise_vectors(mean) if normalise else mean


def _is_decision_stable(embeddings: FloatArray, head: Head, logit_threshold: float, normalise: bool) -> bool:
    """Test whether the mean of all augmentations is on the same side of the threshold as that of `embeddings`.

    This is a t-test with a finite population correction.
    """
    count = len(embeddings)
    if count < _MIN_ADAPTIVE_COUNT:
        return False
    margin = head.compute_logits(_compute_mean(embeddings, normalise)[np.newaxis])[0] - logit_threshold
    standard_error = head.compute_logits(embeddings).std(ddof=1) * math.sqrt((1 - count / AUGMENTATION_COUNT) / count)
    critical_value = 2.3 + 9 / (count - 1)  # approximates Student's t at 1%, one-sided
    return bool(abs(margin) > critical_value * standard_error)
