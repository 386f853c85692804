"""Per-pixel operations, run on bands of rows in several threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cxrd_models.environment import get_core_count

_Result = TypeVar("_Result")

_PIXELS_PER_BAND = 1 << 17  # NumPy widens indices to 64 bits. At this size that copy fits in the CPU cache.
_MIN_BANDS_PER_THREAD = 8
_MAX_THREADS = 8
_COLUMNS_PER_TILE = 256


def get_thread_count() -> int:
    return min(get_core_count(), _MAX_THREADS)


def map_row_bands(process_bands: Callable[[list[slice]], _Result], shape: tuple[int, ...]) -> list[_Result]:
    """Split the rows of an image of `shape` into bands, and call `process_bands` once per thread with its bands."""
    row_count, column_count = shape[:2]
    rows_per_band = max(_PIXELS_PER_BAND // column_count, 1)
    bands = [slice(top, top + rows_per_band) for top in range(0, row_count, rows_per_band)]
    thread_count = min(get_thread_count(), len(bands) // _MIN_BANDS_PER_THREAD)
    if thread_count < 2:
        return [process_bands(bands)]
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(process_bands, (bands[index::thread_count] for index in range(thread_count))))


def resize_to_square(pixel_array: NDArray[np.uint8], side: int, resampling: int) -> Image.Image:
    """Resize to `side` x `side`. The result equals that of Pillow's `resize`, which also resizes horizontally first."""
    resized_rows = np.empty((len(pixel_array), side), np.uint8)

    def resize_bands(bands: list[slice]) -> None:
        for band in bands:
            band_image = Image.fromarray(pixel_array[band])
            resized_rows[band] = np.asarray(band_image.resize((side, band_image.height), resampling))

    map_row_bands(resize_bands, pixel_array.shape)
    return Image.fromarray(resized_rows).resize((side, side), resampling)


def make_contiguous(view: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return `view` in row-major order. Copying a rotated view in tiles avoids a cache miss for every pixel."""
    if view.flags.c_contiguous:
        return view
    pixel_array = np.empty(view.shape, np.uint8)

    def copy_bands(bands: list[slice]) -> None:
        for band in bands:
            for left in range(0, view.shape[1], _COLUMNS_PER_TILE):
                tile = np.s_[band, left : left + _COLUMNS_PER_TILE]
                pixel_array[tile] = view[tile]

    map_row_bands(copy_bands, view.shape)
    return pixel_array
