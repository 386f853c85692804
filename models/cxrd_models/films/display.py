"""A DICOM image as a viewer displays it: unfiltered, uncropped and unrotated."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cxrd_models.dicom.file_reader import DicomFile, open_film
from cxrd_models.errors import FilmDeclinedError
from cxrd_models.films.grayscale_pipeline import NO_WINDOW_NOTE, GrayscaleMapping, LookupTable, build_dicom_image
from cxrd_models.films.normalisation import find_contrast_range
from cxrd_models.films.pixel_decoding import decode_dicom

_MAX_VALUE = np.iinfo(np.uint16).max


class WindowablePixels(NamedTuple):
    """Pixels that no window has clipped, with bone bright. The image's own window is from `black` to `white`."""

    values: NDArray[np.uint16]
    black: float
    white: float


def view_film(path: Path) -> NDArray[np.uint8]:
    """Render a DICOM image through its own window. Raises as `read_film` does."""
    mapping, brightness, _ = _decode_for_display(path)
    return mapping.render_pixels(brightness)


def read_windowable_pixels(path: Path) -> WindowablePixels:
    """Render a DICOM image at its full depth. Raises as `read_film` does."""
    mapping, brightness, stored_values = _decode_for_display(path)
    brightness = _extrapolate_clipped_ends(brightness, stored_values)
    used_brightness = brightness[mapping.histogram > 0]
    darkest, brightest = used_brightness.min(initial=0), used_brightness.max(initial=1)
    scale = _MAX_VALUE / (brightest - darkest)
    table = np.rint(np.nan_to_num((brightness - darkest) * scale).clip(0, _MAX_VALUE)).astype(np.uint16)
    values = table[mapping.raw_pixels]
    if mapping.visible_mask is not None:
        values *= mapping.visible_mask
    return WindowablePixels(values, float(-darkest * scale), float((1 - darkest) * scale))


def _decode_for_display(path: Path) -> tuple[GrayscaleMapping, LookupTable, NDArray[np.int64]]:
    """Return the image's mapping, and the display brightness and stored value of each raw pixel value."""
    with open_film(path) as file:
        if not isinstance(file, DicomFile) or "Rows" not in file.header:
            raise FilmDeclinedError("not a DICOM image")
        file.check_complete()
        notes: list[str] = []
        stored = decode_dicom(file, notes)
        mapping = build_dicom_image(file.header, stored, notes).build_mapping(notes)
    black, white = 0.0, 1.0
    if NO_WINDOW_NOTE in notes:  # Without a stretch, 12-bit values declared as 16-bit would be nearly black.
        with suppress(FilmDeclinedError):
            black, white = find_contrast_range(mapping)
    return mapping, (mapping.brightness - black) / (white - black), stored.value_table


def _extrapolate_clipped_ends(brightness: LookupTable, stored_values: NDArray[np.int64]) -> LookupTable:
    """Continue `brightness` at its mean slope where the VOI transform is flat, at the lowest and highest values."""
    order = np.argsort(stored_values)
    order = order[~np.isnan(brightness[order])]
    steps = np.flatnonzero(np.diff(brightness[order]))
    if not len(steps):
        return brightness
    first, last = order[steps[0]], order[steps[-1] + 1]
    lowest, highest = stored_values[first], stored_values[last]
    slope = float(brightness[last] - brightness[first]) / (int(highest - lowest) or 1)
    clipped_distances: NDArray[np.int64] = stored_values - stored_values.clip(lowest, highest)
    return brightness + slope * clipped_distances.astype(np.float64)
