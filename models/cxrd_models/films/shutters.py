"""The Display Shutter module, PS3.3 C.7.6.11. Its coordinates are (row, column) and start at 1."""

import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset

from cxrd_models.dicom.attributes import get_code_string, get_numbers
from cxrd_models.films.pixel_arrays import MIN_SIDE_PIXELS, Mask

_MAX_COORDINATE = 1 << 17  # Outside any image. Clamping to it prevents integer overflow.


def build_shutter_mask(header: Dataset, shape: tuple[int, ...], notes: list[str]) -> Mask | None:
    """Return a mask of the pixels that no shutter hides, or None if the header has no usable shutter."""
    shutter_shapes = set(get_code_string(header, "ShutterShape").split("\\"))
    if "BITMAP" in shutter_shapes:
        notes.append("a bitmap display shutter is not supported; ignored")
    shutter_shapes &= _MASK_BUILDERS.keys()
    if not shutter_shapes:
        return None
    visible_mask = np.ones(shape, np.bool_)
    try:
        for shutter_shape in shutter_shapes:
            visible_mask &= _MASK_BUILDERS[shutter_shape](header, *shape)
    except ValueError:  # the wrong number of coordinates
        visible_mask[:] = False
    if np.count_nonzero(visible_mask) < MIN_SIDE_PIXELS**2:
        notes.append("the display shutter is malformed or hides nearly everything; ignored")
        return None
    return visible_mask


def _get_coordinates(header: Dataset, *keywords: str) -> list[int]:
    numbers = [number for keyword in keywords for number in get_numbers(header, keyword)]
    return [int(min(max(number, -_MAX_COORDINATE), _MAX_COORDINATE)) for number in numbers]


def _build_rectangle_mask(header: Dataset, rows: int, columns: int) -> Mask:
    left, right, upper, lower = _get_coordinates(
        header,
        "ShutterLeftVerticalEdge",
        "ShutterRightVerticalEdge",
        "ShutterUpperHorizontalEdge",
        "ShutterLowerHorizontalEdge",
    )
    mask = np.zeros((rows, columns), np.bool_)
    mask[max(upper - 1, 0) : max(lower, 0), max(left - 1, 0) : max(right, 0)] = True
    return mask


def _build_circle_mask(header: Dataset, rows: int, columns: int) -> Mask:
    row, column, radius = _get_coordinates(header, "CenterOfCircularShutter", "RadiusOfCircularShutter")
    row_offsets, column_offsets = np.ogrid[1 - row : rows + 1 - row, 1 - column : columns + 1 - column]
    return np.asarray(column_offsets**2 <= radius**2 - row_offsets**2)


def _build_polygon_mask(header: Dataset, rows: int, columns: int) -> Mask:
    coordinates = _get_coordinates(header, "VerticesOfThePolygonalShutter")
    if len(coordinates) < 6:
        raise ValueError("a polygonal shutter needs at least 3 vertices")
    mask_image = Image.new("L", (columns, rows))
    points = [(column - 1, row - 1) for row, column in zip(coordinates[::2], coordinates[1::2], strict=True)]
    ImageDraw.Draw(mask_image).polygon(points, fill=1)
    return np.asarray(mask_image).view(np.bool_)


_MASK_BUILDERS = {
    "RECTANGULAR": _build_rectangle_mask,
    "CIRCULAR": _build_circle_mask,
    "POLYGONAL": _build_polygon_mask,
}
