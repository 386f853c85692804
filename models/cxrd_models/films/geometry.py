"""The mapping between `Film.picture` and the image as it is stored, and the anatomical location of a box."""

from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from cxrd_models.films.pixel_arrays import Subimage
from cxrd_models.results import Region, Side, Zone

Box = tuple[float, float, float, float]  # left, top, width and height, as fractions of an image
_Scalar = TypeVar("_Scalar", bound=np.generic)

_ZONES: tuple[Zone, ...] = ("upper", "middle", "lower")
_MIN_MIDLINE_DISTANCE = 0.05  # from a box's centre, as a fraction of the picture's width
_MAX_CONTRALATERAL_FRACTION = 0.2  # of a box's width


class Orientation(NamedTuple):
    """A counterclockwise rotation by `quarter_turns` times 90 degrees, then a left-right flip if `is_flipped`."""

    quarter_turns: int = 0
    is_flipped: bool = False

    def get_inverse(self) -> Self:
        return self if self.is_flipped else type(self)(-self.quarter_turns % 4)

    def transform_array(self, array: NDArray[_Scalar]) -> NDArray[_Scalar]:
        """Return a view of `array` in this orientation."""
        rotated_array = np.rot90(array, self.quarter_turns)
        return rotated_array[:, ::-1] if self.is_flipped else rotated_array

    def transform_box(self, box: Box) -> Box:
        left, top, width, height = box
        for _ in range(self.quarter_turns):
            left, top, width, height = top, 1 - left - width, height, width
        return (1 - left - width if self.is_flipped else left), top, width, height


class Landmarks(NamedTuple):
    """Anatomical positions, as fractions of `Film.picture`. The defaults are those of an average adult film."""

    midline: float = 0.5  # from the left edge
    lung_apex: float = 0.12  # from the top edge
    lung_base: float = 0.74  # from the top edge


@dataclass(frozen=True)
class FilmGeometry:
    """`Film.picture` is the part `crop_box` of the stored image, transformed by `orientation`."""

    crop_box: Box = (0.0, 0.0, 1.0, 1.0)
    orientation: Orientation = Orientation()  # noqa: RUF009 (immutable)
    landmarks: Landmarks = Landmarks()  # noqa: RUF009 (immutable)
    is_laterality_known: bool = True  # whether the patient's right is known to be on the left of `Film.picture`

    def map_to_stored(self, picture_box: Box) -> Box:
        """Convert fractions of `Film.picture` to fractions of the stored image."""
        crop_left, crop_top, crop_width, crop_height = self.crop_box
        left, top, width, height = self.orientation.get_inverse().transform_box(picture_box)
        return _clip_box(
            (crop_left + left * crop_width, crop_top + top * crop_height, width * crop_width, height * crop_height)
        )

    def map_to_picture(self, stored_box: Box) -> Box:
        """Convert fractions of the stored image to fractions of `Film.picture`. What was cropped off is clipped."""
        crop_left, crop_top, crop_width, crop_height = self.crop_box
        left, top, width, height = stored_box
        box = (left - crop_left) / crop_width, (top - crop_top) / crop_height, width / crop_width, height / crop_height
        return _clip_box(self.orientation.transform_box(box))

    def get_side(self, picture_box: Box) -> Side | None:
        """Return the patient's side, or None if laterality is unknown or the box is near or across the midline."""
        left, _, width, _ = picture_box
        centre_offset = left + width / 2 - self.landmarks.midline
        min_offset = max(_MIN_MIDLINE_DISTANCE, (0.5 - _MAX_CONTRALATERAL_FRACTION) * width)
        if not self.is_laterality_known or abs(centre_offset) < min_offset:
            return None
        return "right" if centre_offset < 0 else "left"

    def get_zone(self, picture_box: Box) -> Zone:
        """Return the third of the lungs' height that contains the centre of the box, or else the nearest third."""
        _, top, _, height = picture_box
        _, apex, base = self.landmarks
        zone_index = int((top + height / 2 - apex) / (base - apex) * len(_ZONES))
        return _ZONES[min(max(zone_index, 0), len(_ZONES) - 1)]

    def build_region(self, picture_box: Box) -> Region:
        """Return the region of a box of `Film.picture`, in the coordinates of the stored image."""
        return Region(self.map_to_stored(picture_box), self.get_side(picture_box), self.get_zone(picture_box))


def convert_to_box(subimage: Subimage, shape: tuple[int, ...]) -> Box:
    """Return `subimage`, whose slices have explicit bounds, as fractions of an image of `shape`."""
    (rows, columns), (height, width) = subimage, shape
    return (
        columns.start / width,
        rows.start / height,
        (columns.stop - columns.start) / width,
        (rows.stop - rows.start) / height,
    )


def _clip_box(box: Box) -> Box:
    left, top, width, height = map(float, box)
    left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in (left, top, left + width, top + height))
    return left, top, right - left, bottom - top
