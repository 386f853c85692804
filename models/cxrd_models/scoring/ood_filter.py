"""The out-of-distribution filter. It rejects by pixel content, for images whose header is absent or wrong."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cxrd_models.errors import FilmDeclinedError
from cxrd_models.films import resize_to_square
from cxrd_models.scoring.heads import FloatArray

OOD_FILTER_FILENAME = "gate.npz"
_THUMBNAIL_SIDE = 8


def make_thumbnail(pixel_array: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(resize_to_square(pixel_array, _THUMBNAIL_SIDE, Image.Resampling.BOX))


class OodFilter:
    """Each row of `directions` is a linear head for one class of non-chest image against a frontal chest."""

    def __init__(self, scorer_directory: Path) -> None:
        with np.load(scorer_directory / OOD_FILTER_FILENAME) as arrays:
            self.directions: FloatArray = arrays["directions"]
            self._margin = arrays["margin"]
            self._class_descriptions = arrays["reasons"]
            self._chest_template = arrays["polarity"]

    def measure_image(self, thumbnail: NDArray[np.uint8], embedding: FloatArray) -> tuple[float, float]:
        """Return the highest logit minus the margin, and the thumbnail's correlation (-1 to 1) with a chest's."""
        excess = float(self._compute_excess(embedding).max(initial=-np.inf))
        # A vision-language model embeds a film and its negative similarly, so polarity comes from the pixels.
        centred_thumbnail = thumbnail - thumbnail.mean()
        norm_product = float(np.linalg.norm(centred_thumbnail) * np.linalg.norm(self._chest_template)) or 1
        return excess, float((centred_thumbnail * self._chest_template).sum()) / norm_product

    def check_image(self, thumbnail: NDArray[np.uint8], embedding: FloatArray) -> None:
        """Raise FilmDeclinedError if the image is not a frontal chest, or is inverted."""
        excess, polarity = self.measure_image(thumbnail, embedding)
        if excess > 0:
            description = self._class_descriptions[self._compute_excess(embedding).argmax()]
            raise FilmDeclinedError(f"not a frontal chest: the picture looks like {description}")
        if polarity < 0:
            raise FilmDeclinedError("the picture looks inverted, or upside down; check how the modality sends it")

    def _compute_excess(self, embedding: FloatArray) -> FloatArray:
        return np.asarray(self.directions @ embedding - self._margin)
