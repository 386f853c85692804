"""Drawing of regions on the reduced film. Lines and text are white on black, to show on both lung and bone."""

from collections.abc import Mapping, Sequence

from PIL import Image
from PIL.ImageDraw import ImageDraw

from cxrd.reports.geometry import ImageSize, Rectangle
from cxrd.reports.secondary_capture.text_layout import load_font
from cxrd_models.results import Region

_BLACK, _WHITE = 0, 255
_LINE_WIDTH = 2
_LABEL_FONT_SIZE, _LABEL_HEIGHT, _LABEL_PADDING = 17, 24, 5


def draw_outlines(film_image: Image.Image, regions_by_finding: Mapping[str, Sequence[Region]]) -> None:
    """Outline each region on `film_image`, which shows the whole stored image, and label it with its finding."""
    canvas, size = ImageDraw(film_image), ImageSize(*film_image.size)
    outlines = [
        (finding.capitalize(), Rectangle.from_region(region, size))
        for finding, regions in regions_by_finding.items()
        for region in regions
    ]
    for _, (left, top, right, bottom) in outlines:
        canvas.rectangle((left - 1, top - 1, right + 1, bottom + 1), outline=_BLACK, width=_LINE_WIDTH + 2)
        canvas.rectangle((left, top, right, bottom), outline=_WHITE, width=_LINE_WIDTH)
    font = load_font(_LABEL_FONT_SIZE)
    label_boxes: list[Rectangle] = []
    for label, outline in outlines:
        box = _find_label_box(outline, font.getlength(label) + 2 * _LABEL_PADDING, size, label_boxes)
        label_boxes.append(box)
        canvas.rectangle(box, _BLACK)
        canvas.text((box.left + _LABEL_PADDING, (box.top + box.bottom) / 2), label, _WHITE, font, "lm")


def _find_label_box(outline: Rectangle, width: float, size: ImageSize, other_labels: Sequence[Rectangle]) -> Rectangle:
    """Return the first position, above, below or inside `outline`, that is in the image and covers no other label."""
    left = max(min(outline.left - 1, size.columns - width), 0)
    tops = (outline.top - _LABEL_HEIGHT - 2, outline.bottom + 2, outline.top + _LINE_WIDTH + 1)
    candidates = [Rectangle(left, top, left + width, top + _LABEL_HEIGHT) for top in tops]
    for box in candidates:
        if box.top >= 0 and box.bottom <= size.rows and not any(_is_overlapping(box, other) for other in other_labels):
            return box
    return candidates[-1]


def _is_overlapping(first: Rectangle, second: Rectangle) -> bool:
    is_overlapping_horizontally = first.left < second.right and second.left < first.right
    return is_overlapping_horizontally and first.top < second.bottom and second.top < first.bottom
