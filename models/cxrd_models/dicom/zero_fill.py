"""Detection of an unfinished copy that set the file's size first, as Windows does. Its remainder reads as zeros."""

from collections.abc import Callable

from pydicom import Dataset

from cxrd_models import MANUFACTURER
from cxrd_models.dicom.attributes import get_integer, get_string

_RangeReader = Callable[[int, int], bytes]  # takes an offset and a length

_COPY_BLOCK_BYTES = 4096  # A file copy advances in multiples of this.
_HARMLESS_FRACTION = 0.02  # of Pixel Data
_MIN_STEP_BYTES = 16
_MIN_STEP_TO_SLOPE_RATIO = 4


def is_zero_filled(header: Dataset, read_range: _RangeReader, file_size: int, offset: int, length: int) -> bool:
    """Return whether the native Pixel Data at `offset` turns to zeros where a copy stopped.

    A black edge can start at a block boundary too. But it follows the outline of the rows above, whereas a copy stops
    in the middle of a row.
    """
    if get_string(header.file_meta, "ImplementationVersionName").startswith(f"{MANUFACTURER}_"):
        return False  # The listener wrote this file from a finished C-STORE.
    zeros_offset = _find_zero_blocks(read_range, file_size)
    if offset + length - zeros_offset <= max(_COPY_BLOCK_BYTES, _HARMLESS_FRACTION * length):
        return False
    row_bytes = max(length // max(get_integer(header, "Rows"), 1), 1)
    complete_row_count, last_extent = divmod(zeros_offset - offset, row_bytes)
    if complete_row_count < 2:
        return True
    if last_extent == 0:
        return False
    earlier_extent, previous_extent = (
        len(read_range(offset + row * row_bytes, row_bytes).rstrip(b"\0"))
        for row in (complete_row_count - 2, complete_row_count - 1)
    )
    edge_slope = max(earlier_extent - previous_extent, 0)  # of a tilted or round collimator
    return previous_extent - last_extent > _MIN_STEP_BYTES + _MIN_STEP_TO_SLOPE_RATIO * edge_slope


def _find_zero_blocks(read_range: _RangeReader, file_size: int) -> int:
    """Return the block boundary at which the file's trailing zeros start, or `file_size` if they start elsewhere."""
    for offset in reversed(range(0, file_size, _COPY_BLOCK_BYTES)):
        if data := read_range(offset, min(_COPY_BLOCK_BYTES, file_size - offset)).rstrip(b"\0"):
            fills_block = len(data) >= _COPY_BLOCK_BYTES - 1  # The last pixel's high byte may be zero.
            return offset + _COPY_BLOCK_BYTES if fills_block else file_size
    return file_size
