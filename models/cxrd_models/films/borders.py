"""Detection of collimation and padding: bands of one shade along the edges of an image.

Each side is examined as the top edge of a rotated view, on a sample of its columns. A column's content starts where it
differs from the band's shade for a long run of rows. Text, noise and compression artefacts give only short runs.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cxrd_models.films.grayscale_pipeline import DecodedImage
from cxrd_models.films.pixel_arrays import Mask, RawPixels, Subimage, list_sample_indices

_FloatArray = NDArray[np.float32]

_SAMPLE_COUNT = 128  # along each axis
_MAX_NESTING_DEPTH = 6
_MIN_CONTENT_FRACTION = 0.15  # of each axis; a crop that leaves less is not applied
_MIN_NOTED_AREA_FRACTION = 0.05

# The limits of the tolerance around a band's shade, as fractions of the standard deviation at the centre of the image.
_MIN_TOLERANCE = 0.01
_MAX_TOLERANCE = 0.5
_NOISE_TOLERANCE = 3.5  # times the median difference between neighbours, which is about the noise's standard deviation
_MIN_RUN_SAMPLES = 12
_MIN_CONTENT_COLUMNS = 4

_MIN_STRAIGHT_EDGE_FRACTION = 0.3  # of the columns that have content
_MAX_ANNOTATION_FRACTION = 0.3  # of the area of a band that ends in a straight edge
_MIN_EDGE_STEP = 0.3  # between two rows, as a fraction of the change across the rows nearby
_JPEG_BLOCK_ROWS = 8
_MIN_IRREGULAR_BAND_FRACTION = 0.05  # of the height; a thinner band with no straight edge is air beside the patient


@dataclass(frozen=True)
class _View:
    """A part of an image in some rotation, of which only sampled pixels are mapped to brightness."""

    raw_pixels: RawPixels
    visible_mask: Mask | None
    brightness: _FloatArray

    def crop_view(self, subimage: Subimage) -> "_View":
        visible_mask = None if self.visible_mask is None else self.visible_mask[subimage]
        return _View(self.raw_pixels[subimage], visible_mask, self.brightness)

    def rotate_view(self, quarter_turns: int) -> "_View":
        visible_mask = None if self.visible_mask is None else np.rot90(self.visible_mask, quarter_turns)
        return _View(np.rot90(self.raw_pixels, quarter_turns), visible_mask, self.brightness)

    def sample_pixels(self, rows: slice | NDArray[np.intp], columns: NDArray[np.intp]) -> _FloatArray:
        samples = self.brightness.take(self.raw_pixels[rows, columns])
        return samples if self.visible_mask is None else samples * self.visible_mask[rows, columns]


def find_content(image: DecodedImage, notes: list[str]) -> Subimage:
    """Return the part of `image` that is inside its borders. A note says if they are a substantial part of it."""
    height, width = image.raw_pixels.shape
    preview = image.build_mapping([], np.s_[:: height // 64 + 1, :: width // 64 + 1])
    whole_view = _View(image.raw_pixels, image.visible_mask, np.nan_to_num(preview.brightness.astype(np.float32)))
    top, bottom, left, right = 0, height, 0, width
    # Each pass depends only on what remains, so a film is cropped identically with and without an added border.
    for _ in range(_MAX_NESTING_DEPTH):
        view = whole_view.crop_view(np.s_[top:bottom, left:right])
        contrast = _measure_contrast(view)
        thicknesses = [_measure_top_band(view.rotate_view(turns), contrast) for turns in range(4)]
        top_rows, right_columns, bottom_rows, left_columns = thicknesses
        remaining_height = bottom - top - top_rows - bottom_rows
        remaining_width = right - left - left_columns - right_columns
        if not any(thicknesses) or min(remaining_height / height, remaining_width / width) < _MIN_CONTENT_FRACTION:
            break
        top, bottom, left, right = top + top_rows, bottom - bottom_rows, left + left_columns, right - right_columns
    cropped_fraction = 1 - (bottom - top) * (right - left) / (height * width)
    if cropped_fraction >= _MIN_NOTED_AREA_FRACTION:
        notes.append(f"collimation or padding, {cropped_fraction:.0%} of the image, was cropped for analysis")
    return np.s_[top:bottom, left:right]


def _measure_contrast(view: _View) -> float:
    """Return the standard deviation of the central fifth of each axis, which no border reaches."""
    rows, columns = (list_sample_indices(size, 120)[48:72] for size in view.raw_pixels.shape)
    return float(view.sample_pixels(rows[:, np.newaxis], columns).std(dtype=np.float64))


def _measure_top_band(view: _View, contrast: float) -> int:
    """Return the number of rows in the band at the top of `view`."""
    height, width = view.raw_pixels.shape
    columns = list_sample_indices(width, _SAMPLE_COUNT)
    (first_row,) = view.sample_pixels(np.s_[:1], columns)
    shade = np.sort(first_row)[_SAMPLE_COUNT // 2]
    noise = np.sort(np.abs(np.diff(first_row)))[_SAMPLE_COUNT // 2]
    tolerance = min(max(_NOISE_TOLERANCE * noise, _MIN_TOLERANCE * contrast), _MAX_TOLERANCE * contrast)
    if np.count_nonzero(np.abs(first_row - shade) <= tolerance) <= _SAMPLE_COUNT // 2:
        return 0

    rows = np.arange(_SAMPLE_COUNT) * height // _SAMPLE_COUNT
    deviations = np.abs(view.sample_pixels(rows[:, np.newaxis], columns) - shade)
    differs = deviations > tolerance
    starts_run = _find_run_starts(differs)
    run_counts = np.count_nonzero(starts_run, axis=1)
    first_index = int(np.argmax(run_counts >= _MIN_CONTENT_COLUMNS))

    def sample_nearby_rows(index: int, selected_columns: NDArray[np.intp]) -> tuple[int, _FloatArray]:
        """Return the first of the consecutive rows around `rows[index]`, and their deviations from `shade`."""
        start, stop = rows[max(index - 2, 0)], rows[index + 2] + _JPEG_BLOCK_ROWS
        return int(start), np.abs(view.sample_pixels(np.s_[start:stop], selected_columns) - shade)

    # Text that touches the content starts runs too early, so a straight edge below them takes precedence.
    straight_index = _find_straight_edge(differs, run_counts)
    is_protruding = starts_run & (deviations[: len(starts_run)] > _MAX_TOLERANCE * contrast)
    if straight_index > 1 and _find_run_starts(is_protruding[straight_index - 2]).any():  # solid, so it may be anatomy
        straight_index = 0
    for index in filter(None, (straight_index, first_index)):
        start, nearby_deviations = sample_nearby_rows(index, columns[starts_run[index]])
        profile = np.sort(nearby_deviations, axis=1)[:, run_counts[index] // 3]  # Text does not raise a low quantile.
        if np.diff(profile).max() > _MIN_EDGE_STEP * profile.max():
            return start + _find_first_step(profile)
    is_penumbra = first_index > 0 and straight_index - first_index in (0, 1)  # a straight edge that is not sharp
    if first_index < _MIN_IRREGULAR_BAND_FRACTION * _SAMPLE_COUNT and not is_penumbra:
        return 0
    start, nearby_deviations = sample_nearby_rows(first_index, columns)
    return start + _find_first_step(nearby_deviations.mean(axis=1, dtype=np.float64))


def _find_run_starts(mask: Mask) -> Mask:
    """Return where `_MIN_RUN_SAMPLES` consecutive true values start along the first axis of `mask`."""
    start_count = len(mask) - _MIN_RUN_SAMPLES + 1
    return np.asarray(np.all([mask[offset : offset + start_count] for offset in range(_MIN_RUN_SAMPLES)], axis=0))


def _find_straight_edge(differs: Mask, run_counts: NDArray[np.intp]) -> int:
    """Return the index of the first sampled row at which much of the content starts together, or else 0."""
    increases = run_counts - np.concatenate(
        [run_counts[[0, 0]], run_counts[:-2]]
    )  # Noise can advance a run by one row.
    min_increase = max(_MIN_STRAIGHT_EDGE_FRACTION * run_counts.max(), _MIN_CONTENT_COLUMNS)
    index = int(np.argmax((increases >= min_increase) & (run_counts >= 2 * min_increase)))
    return index if index and differs[: max(index - 1, 1)].mean() <= _MAX_ANNOTATION_FRACTION else 0


def _find_first_step(profile: NDArray[np.floating]) -> int:
    """Return the index after the first large increase in `profile`. JPEG ringing gives only small ones."""
    steps = np.diff(profile)
    return 1 + int(np.argmax(steps >= _MIN_EDGE_STEP * steps.max()))
