"""Conversion of a region's fractional box to pixel coordinates."""

from typing import NamedTuple, Self

from pydicom import Dataset

from cxrd.reports.part10 import Numbers
from cxrd_models.dicom.attributes import get_integer, get_numbers
from cxrd_models.errors import FilmFailedError
from cxrd_models.results import Region

_MAX_PIXEL_ASPECT_RATIO = 4  # a larger ratio is treated as a header error


class ImageSize(NamedTuple):
    columns: int
    rows: int

    @classmethod
    def from_dataset(cls, film: Dataset) -> Self:
        """Read Columns and Rows. A missing or invalid value is 0."""
        return cls(max(get_integer(film, "Columns"), 0), max(get_integer(film, "Rows"), 0))


class Rectangle(NamedTuple):
    """The edges of a box, where (0, 0) is the top left corner of the first pixel."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_region(cls, region: Region, size: ImageSize) -> Self:
        """Scale the box of `region` to `size`, and clip it. Raises FilmFailedError if nothing of it is left."""
        left, top, width, height = map(float, region.box)
        right, bottom = min(left + width, 1) * size.columns, min(top + height, 1) * size.rows
        rectangle = cls(max(left, 0) * size.columns, max(top, 0) * size.rows, right, bottom)
        if not (rectangle.left < rectangle.right and rectangle.top < rectangle.bottom):
            raise FilmFailedError("A region has no area inside the film's Rows and Columns. Check the bundle.")
        return rectangle

    def to_polyline(self) -> Numbers:
        """Return the column and row of each corner. The first is repeated, which closes the outline."""
        left, top, right, bottom = self
        return Numbers([left, top, right, top, right, bottom, left, bottom, left, top])


def get_pixel_aspect_ratio(film: Dataset) -> float:
    """Return a pixel's height divided by its width, from the first attribute that has a plausible value."""
    for keyword in ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio"):
        spacing = get_numbers(film, keyword)
        if len(spacing) == 2 and 0 < max(spacing) <= _MAX_PIXEL_ASPECT_RATIO * min(spacing):
            return spacing[0] / spacing[1]
    return 1
