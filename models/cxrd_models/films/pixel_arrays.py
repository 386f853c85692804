"""Types, size limits and colour checks for the pixel arrays of every file format."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cxrd_models.errors import FilmDeclinedError

RawPixels = NDArray[np.uint8] | NDArray[np.uint16]
Mask = NDArray[np.bool_]
Subimage = tuple[slice, slice]  # rows and columns

MIN_SIDE_PIXELS = 100
MAX_PIXELS = 80_000_000  # A 35 x 43 cm plate read at 50 micrometres has 60 million.
COLOUR_REASON = "a colour picture, not a film"
_MIN_COLOURED_SPREAD = 48  # A pixel is coloured if its channels differ by this many levels.
_MAX_COLOURED_FRACTION = 0.05  # This allows for coloured annotations.


def check_size(rows: int, columns: int, frame_count: int) -> None:
    """Raise FilmDeclinedError if an image has several frames, or is too small or too large to be a film."""
    if frame_count > 1:
        raise FilmDeclinedError("a multi-frame image, not a single film")
    if min(rows, columns) < MIN_SIDE_PIXELS:
        raise FilmDeclinedError(f"{columns} x {rows} pixels is too small for a film; each side needs {MIN_SIDE_PIXELS}")
    if rows * columns > MAX_PIXELS:
        raise FilmDeclinedError(f"{columns} x {rows} pixels is over the limit of {MAX_PIXELS:,}")


def convert_to_grayscale(*interpretations: Image.Image) -> NDArray[np.uint8]:
    """Return the luminance of the least coloured of `interpretations`, which are one image in different colour spaces.

    Raises FilmDeclinedError if that one is a colour image too.
    """
    candidates = []
    for interpretation in interpretations:
        image = interpretation if interpretation.mode in ("RGB", "RGBA") else interpretation.convert("RGB")
        red, green, blue = (np.asarray(image.getchannel(channel)) for channel in "RGB")
        spreads = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
        if not spreads.any():
            return green
        candidates.append((spreads, image))
    spreads, image = min(candidates, key=lambda candidate: int(candidate[0].sum()))
    if np.count_nonzero(spreads >= _MIN_COLOURED_SPREAD) > _MAX_COLOURED_FRACTION * spreads.size:
        raise FilmDeclinedError(COLOUR_REASON)
    return np.asarray(image.convert("L"))


def list_sample_indices(size: int, sample_count: int) -> NDArray[np.intp]:
    """Return an even number of evenly spaced indices below `size`. A reversed axis gives the same pixels."""
    first_half = (2 * np.arange(sample_count // 2) + 1) * size // (2 * sample_count)
    return np.concatenate([first_half, size - 1 - first_half[::-1]])
