"""Complete films whose trailing zeros start at a 4 KiB boundary of the file, as those of an unfinished copy do."""

from io import BytesIO

import numpy as np

from tests.support.images import make_chest_film, make_chest_pixels

_ROWS, _COLUMNS = np.ogrid[:256, :240]
# The mask of each kind of collimation's black pixels.
BLACK_EDGES = {
    "bottom": np.broadcast_to(_ROWS >= 200, (256, 240)),
    "bottom and sides": (_ROWS >= 200) | (abs(_COLUMNS - 120) > 90),
    "tilted": _ROWS >= 200 - _COLUMNS / 40,
    "round": np.hypot(_ROWS - 100, _COLUMNS - 120) > 100.5,
}


def make_film_with_aligned_black_edge(edge="bottom"):
    pixels = np.where(BLACK_EDGES[edge], 0, make_chest_pixels() | 0x101).astype(np.uint16)
    film, buffer = make_chest_film(pixels=pixels, ImageComments="xx"), BytesIO()
    film.save_as(buffer, enforce_file_format=True)
    film.ImageComments += "x" * (-len(buffer.getvalue().rstrip(b"\0")) % 4096)
    return film
