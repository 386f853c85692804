"""Marker parsing for JPEG, JPEG-LS and JPEG 2000 codestreams, without decoding the pixels."""

import math
import struct
from collections import Counter
from dataclasses import dataclass

END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_RESTART_INTERVAL = 0xDD
_START_OF_JPEG_2000 = b"\xff\x4f\xff\x51"  # SOC, then SIZ
_START_OF_TILE_PART = b"\xff\x90"
_SEQUENTIAL_FRAMES = {0xC0, 0xC1}
_PROGRESSIVE_FRAME = 0xC2
_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}


@dataclass(frozen=True)
class Codestream:
    data: bytes
    shape: tuple[int, int, int]  # rows, columns, samples per pixel
    precision: int
    is_signed: bool = False
    scan_offset: int = 0  # of the entropy-coded data, in a JPEG stream
    row_count_offset: int | None = None  # of the frame header's number of rows, in a sequential DCT stream
    has_restart_intervals: bool = False  # always False for a progressive stream


def parse_jpeg(data: bytes) -> Codestream:
    """Parse a JPEG or JPEG-LS stream. Raise EOFError if it is truncated, which some decoders would not report."""
    frame_offset, offset, has_restart_intervals = None, 2, False
    while True:
        offset = data.find(b"\xff", offset)
        if offset < 0 or offset + 10 > len(data):
            raise EOFError
        marker, length = struct.unpack_from(">BH", data, offset + 1)
        if marker == _START_OF_SCAN:
            break
        if marker in _FRAME_MARKERS:
            frame_offset = offset
        if marker == _RESTART_INTERVAL and any(data[offset + 4 : offset + 6]):
            has_restart_intervals = True
        offset += 1 if marker in (0x00, 0xFF) else 2 + length
    scan_offset = offset + 2 + length
    if data.rfind(END_OF_IMAGE, scan_offset) < 0:
        raise EOFError
    if frame_offset is None:
        raise ValueError("the JPEG stream has no frame header")
    frame_marker, precision, rows, columns, samples = struct.unpack_from(">xBxxBHHB", data, frame_offset)
    return Codestream(
        data,
        (rows, columns, samples),
        precision,
        scan_offset=scan_offset,
        row_count_offset=frame_offset + 5 if frame_marker in _SEQUENTIAL_FRAMES else None,
        has_restart_intervals=has_restart_intervals and frame_marker != _PROGRESSIVE_FRAME,
    )


def parse_jpeg_2000(data: bytes) -> Codestream:
    """Parse a JPEG 2000 stream, dropping any JP2 wrapper (PS3.5 A.4.4 forbids one).

    Raise EOFError, ValueError or struct.error if the stream is truncated.
    """
    data = data[data.index(_START_OF_JPEG_2000) :]
    right, bottom, left, top = struct.unpack_from(">4I", data, 8)
    tile_width, tile_height, tile_left, tile_top, samples, depth = struct.unpack_from(">4IHB", data, 24)
    complete_tile_count = _count_complete_tiles(data)
    if complete_tile_count < math.ceil((right - tile_left) / tile_width) * math.ceil((bottom - tile_top) / tile_height):
        raise EOFError
    return Codestream(data, (bottom - top, right - left, samples), (depth & 0x7F) + 1, is_signed=depth > 0x7F)


def _count_complete_tiles(data: bytes) -> int:
    """Count the tiles that have all their parts. OpenJPEG leaves a missing tile black and blurs an incomplete one."""
    offset = 2
    while not data.startswith(_START_OF_TILE_PART, offset):
        (segment_length,) = struct.unpack_from(">H", data, offset + 2)
        offset += 2 + segment_length
    end_offset = data.rindex(END_OF_IMAGE, offset)
    actual_part_counts: Counter[int] = Counter()
    declared_part_counts: Counter[int] = Counter()
    while data.startswith(_START_OF_TILE_PART, offset):
        tile, part_length, part_count = struct.unpack_from(">HIxB", data, offset + 4)
        offset = offset + part_length if part_length else end_offset
        if offset <= end_offset:
            actual_part_counts[tile] += 1
        declared_part_counts[tile] = max(declared_part_counts[tile], part_count, 1)
    return sum(actual_part_counts[tile] >= part_count for tile, part_count in declared_part_counts.items())
