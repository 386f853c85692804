"""Decoders for compressed pixel data. A stream with missing data raises an error and is never padded."""

import re
import struct
from itertools import cycle, pairwise, takewhile
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from cxrd_models.dicom.codestream import END_OF_IMAGE, Codestream
from cxrd_models.films.parallel import get_thread_count

SampleArray = NDArray[np.unsignedinteger[Any]]

_MARKER_PREFIX = re.compile(rb"\xff(?!\0)\xff*")  # includes any fill bytes, but not the marker's code
_RESTART_CODES = range(0xD0, 0xD8)
_FILLER = b"\xa5" * 8
# Filler for several blocks. Whichever of the eight restart markers a decoder expects, it accepts one of these two.
_TRAILING_FILLER = (_FILLER * 128).join([b"", b"\xff\xd0", b"\xff\xd4", b""])
_BLOCK_SIDE = 8
_MAX_SURPLUS_BLOCKS = 4  # A few extra bytes at the end of a scan can decode to this many.


def decode_jpeg(stream: Codestream) -> SampleArray:
    """Decode a JPEG stream. Raise EOFError if it lacks data, and ValueError if it has too much.

    libjpeg reports neither: it discards surplus data, and fills missing blocks with mid-grey.
    """
    mid_grey = 1 << (stream.precision - 1)
    _, _, samples_per_pixel = stream.shape
    if stream.has_restart_intervals and _is_restart_interval_missing(stream):
        raise EOFError
    if stream.row_count_offset and samples_per_pixel == 1:
        samples = _decode_with_surplus_check(stream, stream.row_count_offset, mid_grey)
    else:
        samples = _decode_with_libjpeg(stream.data, stream)
    may_lack_data = stream.has_restart_intervals or (samples[-1, -1] == mid_grey).all()
    # A complete image may end in mid-grey too, but only a short scan or interval consumes appended bytes.
    if may_lack_data and not np.array_equal(samples, _decode_with_libjpeg(_append_filler(stream), stream)):
        raise EOFError
    return samples


def _is_restart_interval_missing(stream: Codestream) -> bool:
    marker_codes = (stream.data[match.end()] for match in _MARKER_PREFIX.finditer(stream.data, stream.scan_offset))
    restart_codes = takewhile(lambda code: code in _RESTART_CODES, marker_codes)
    return any(actual != expected for actual, expected in zip(restart_codes, cycle(_RESTART_CODES)))


def _decode_with_surplus_check(stream: Codestream, row_count_offset: int, mid_grey: int) -> SampleArray:
    """Decode with one extra row of blocks, and raise ValueError if the stream has data for it.

    Corrupted bytes desynchronise the entropy decoder, which then produces surplus blocks. Trailing zeros are padding.
    """
    row_count, _, _ = stream.shape
    extended_row_count = struct.pack(">H", row_count + _BLOCK_SIDE)
    extended_data = stream.data[:row_count_offset] + extended_row_count + stream.data[row_count_offset + 2 :]
    samples = _decode_with_libjpeg(extended_data, stream)
    data_before_end, _, _ = stream.data.rpartition(END_OF_IMAGE)
    is_zero_padded = data_before_end.endswith((b"\0\0", b"\0\0\xff"))
    if not is_zero_padded and (samples[-1, _MAX_SURPLUS_BLOCKS * _BLOCK_SIDE :] != mid_grey).any():
        raise ValueError("the JPEG scan has more blocks than its frame header declares")
    return samples[:row_count]


def _append_filler(stream: Codestream) -> bytes:
    """Return the stream's data with filler bytes after every scan and restart interval."""
    scans = _MARKER_PREFIX.sub(_FILLER + b"\xff", stream.data[stream.scan_offset :])
    return stream.data[: stream.scan_offset] + scans.replace(END_OF_IMAGE, _TRAILING_FILLER + END_OF_IMAGE, 1)


def _decode_with_libjpeg(data: bytes, stream: Codestream) -> SampleArray:
    _, _, samples_per_pixel = stream.shape
    colour_space = "RGB" if samples_per_pixel == 3 else None  # Equal input and output spaces disable conversion.
    return imagecodecs.jpeg8_decode(data, colorspace=colour_space, outcolorspace=colour_space)


def decode_jpeg_ls(stream: Codestream) -> SampleArray:
    return imagecodecs.jpegls_decode(stream.data)


def decode_jpeg_2000(stream: Codestream) -> SampleArray:
    samples = imagecodecs.jpeg2k_decode(stream.data, numthreads=get_thread_count())
    return samples.view(f"u{samples.itemsize}")


def decode_rle(data: bytes, shape: tuple[int, int, int], bits_allocated: int) -> SampleArray:
    """Decode RLE Lossless (PS3.5 G.2): one PackBits segment per colour, or one each for the high and low bytes."""
    rows, columns, samples_per_pixel = shape
    segment_count, *offsets = struct.unpack_from("<16I", data)
    expected_count = samples_per_pixel * bits_allocated // 8
    if segment_count != expected_count:
        raise ValueError(f"the RLE header declares {segment_count} segments, expected {expected_count}")
    boundaries = [*offsets[:segment_count], len(data)]
    planes = [_decode_rle_segment(data[start:end], rows * columns) for start, end in pairwise(boundaries)]
    if bits_allocated == 8:
        return np.dstack(planes)
    high_bytes, low_bytes = planes
    words = np.left_shift(high_bytes, 8, dtype=np.uint16)
    words |= low_bytes
    return words


def _decode_rle_segment(segment: bytes, pixel_count: int) -> NDArray[np.uint8]:
    """Decode one segment. Trailing zeros are padding and decode to half as many bytes; other surplus data raises."""
    padding_length = len(segment) - len(segment.rstrip(b"\0"))
    capacity = pixel_count + pixel_count % 2 + padding_length // 2
    try:
        plane = imagecodecs.packbits_decode(segment, out=capacity)
    except RuntimeError:  # The byte that pads the segment to an even length may have any value, and start a run.
        plane = imagecodecs.packbits_decode(segment[:-1], out=capacity)
    return np.frombuffer(plane, np.uint8, pixel_count)
