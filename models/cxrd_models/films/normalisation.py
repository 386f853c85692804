"""The linear contrast stretch that every film gets, whatever its format, bit depth or window."""

import numpy as np
from numpy.typing import NDArray

from cxrd_models.errors import FilmDeclinedError
from cxrd_models.films.grayscale_pipeline import GrayscaleMapping, LookupTable

# Black is the mean of the pixels between these quantiles from the dark end, and white likewise from the bright end.
# A side marker or label is too small to affect it. A mean, unlike one quantile, is insensitive to the bit depth.
_TAIL_START = 0.005
_TAIL_END = 0.01
_MIN_GREY_LEVELS = 16


def normalise_contrast(mapping: GrayscaleMapping) -> NDArray[np.uint8]:
    """Render `mapping` stretched to 0-255. Raise FilmDeclinedError if the image is blank or has too few levels."""
    black, white = find_contrast_range(mapping)
    return mapping.render_pixels((mapping.brightness - black) / (white - black))


def find_contrast_range(mapping: GrayscaleMapping) -> tuple[float, float]:
    """Return the brightness values that the stretch maps to black and white. Raises as `normalise_contrast` does."""
    used_values = np.flatnonzero(mapping.histogram)
    if not len(used_values):
        raise FilmDeclinedError("a blank picture: all of it is padding or transparent")
    levels, level_indices = np.unique(mapping.brightness[used_values], return_inverse=True)
    fractions = np.bincount(level_indices, mapping.histogram[used_values]) / mapping.histogram.sum()
    black = _compute_tail_mean(levels, fractions)
    white = _compute_tail_mean(levels[::-1], fractions[::-1])
    if np.count_nonzero((levels >= black) & (levels <= white)) < _MIN_GREY_LEVELS:
        raise FilmDeclinedError(f"a flat picture, with fewer than {_MIN_GREY_LEVELS} grey levels")
    return black, white


def _compute_tail_mean(levels: LookupTable, fractions: LookupTable) -> float:
    weights = np.diff(fractions.cumsum().clip(_TAIL_START, _TAIL_END), prepend=_TAIL_START)
    return float(np.average(levels, weights=weights))
