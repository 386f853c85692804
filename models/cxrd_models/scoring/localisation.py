"""Where a finding is: boxes from a head that scores each patch of the image encoder's grid."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from cxrd_models.films.geometry import Box
from cxrd_models.scoring.heads import FloatArray, Head, apply_sigmoid

_MAX_REGION_COUNT = 3
_MIN_PEAK_FRACTION = 0.5  # of the strongest region's peak, for a further region
_EXTENT_FRACTION = 0.5  # of a region's peak, for a patch to belong to it


def locate_boxes(head: Head, patch_features: FloatArray) -> list[Box]:
    """Return one or more boxes, as fractions of the encoder's input, with the strongest first."""
    grid_size = math.isqrt(len(patch_features))
    probabilities = apply_sigmoid(head.compute_logits(patch_features)).reshape(grid_size, grid_size)
    remaining = probabilities.copy()
    boxes: list[Box] = []
    while len(boxes) < _MAX_REGION_COUNT and remaining.max() >= _MIN_PEAK_FRACTION * probabilities.max():
        peak_row, peak_column = divmod(int(remaining.argmax()), grid_size)
        level = _EXTENT_FRACTION * remaining.max()
        component = _fill_component(probabilities >= level, peak_row, peak_column)
        if remaining[component].all():  # otherwise it is the slope of a region that is already listed
            boxes.append(_fit_box(probabilities * component))
        remaining[component] = 0
    return boxes


def is_centred_in_any(box: Box, reference_boxes: list[Box]) -> bool:
    left, top, width, height = box
    centre_x, centre_y = left + width / 2, top + height / 2
    return any(x <= centre_x <= x + w and y <= centre_y <= y + h for x, y, w, h in reference_boxes)


def _fill_component(mask: NDArray[np.bool_], row: int, column: int) -> NDArray[np.bool_]:
    """Return the cells of `mask` that are connected by their sides to the given one."""
    component = np.zeros_like(mask)
    pending_cells = [(row, column)]
    while pending_cells:
        row, column = pending_cells.pop()
        if 0 <= row < len(mask) and 0 <= column < len(mask) and mask[row, column] and not component[row, column]:
            component[row, column] = True
            pending_cells += [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
    return component


def _fit_box(weights: FloatArray) -> Box:
    """Return the box that has the same centre and variance as `weights`, so its edges are not bound to the grid."""
    grid_size = len(weights)
    centres = (np.arange(grid_size) + 0.5) / grid_size
    edges = []
    for profile in (weights.sum(axis=0), weights.sum(axis=1)):
        mean = np.average(centres, weights=profile)
        half_length = math.sqrt(3 * np.average((centres - mean) ** 2, weights=profile) + 0.25 / grid_size**2)
        edges.append((max(mean - half_length, 0), min(mean + half_length, 1)))
    left, right, top, bottom = map(float, itertools.chain(*edges))
    return left, top, right - left, bottom - top
