"""Damaged compressed streams must fail, and harmless padding must not."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from cxrd_models.errors import FilmFailedError
from tests.support.images import make_chest_film
from tests.support.pixel_encoding import (
    CODESTREAM_SYNTAXES,
    LOSSY_ENCODERS,
    PIXELS_8_BIT,
    PIXELS_RGB,
    encode_film,
    encode_with_pillow,
    get_frame,
    make_encapsulated_film,
)

END_OF_IMAGE = b"\xff\xd9"


def wrap_jpeg(frame, container, pixels):
    """Return the JPEG stream `frame` as the content of a JPEG file or of a DICOM file."""
    return frame if container == "file" else make_encapsulated_film(frame, uid.JPEGBaseline8Bit, pixels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "syntax", [*CODESTREAM_SYNTAXES, uid.RLELossless, *LOSSY_ENCODERS], ids=lambda syntax: syntax.keyword
)
@pytest.mark.parametrize("terminator", [b"", END_OF_IMAGE], ids=["unterminated", "terminated"])
def test_truncated_stream_fails_inside_complete_file(load_film, syntax, terminator):
    film = encode_film(syntax)
    frame = get_frame(film)
    for tenths in (3, 7, 9):
        film.PixelData = encapsulate([frame[: len(frame) * tenths // 10] + terminator])
        with pytest.raises(FilmFailedError, match="Pixel Data"):
            load_film(film)


@pytest.mark.parametrize("pixels", [PIXELS_8_BIT, PIXELS_RGB], ids=["grey", "RGB"])
@pytest.mark.parametrize("container", ["file", "DICOM"])
def test_jpeg_fails_when_terminated_at_any_restart_marker(load_film, container, pixels):
    frame = encode_with_pillow(pixels, "JPEG", restart_marker_rows=1)
    for marker_code in range(0xD0, 0xD8):
        truncated_frame = frame[: frame.index(bytes([0xFF, marker_code]))] + END_OF_IMAGE
        with pytest.raises(FilmFailedError):
            load_film(wrap_jpeg(truncated_frame, container, pixels))


@pytest.mark.parametrize("pixels", [PIXELS_8_BIT, PIXELS_RGB], ids=["grey", "RGB"])
@pytest.mark.parametrize("container", ["file", "DICOM"])
def test_jpeg_decodes_only_when_every_restart_interval_is_complete(load_pixels, container, pixels):
    def decode_frame(frame):
        return load_pixels(wrap_jpeg(frame, container, pixels))

    frame = encode_with_pillow(pixels, "JPEG", restart_marker_rows=1)
    assert_array_equal(decode_frame(frame), decode_frame(encode_with_pillow(pixels, "JPEG")))
    frame_with_fill_byte = frame.removesuffix(END_OF_IMAGE) + b"\xff" + END_OF_IMAGE
    assert_array_equal(decode_frame(frame_with_fill_byte), decode_frame(frame))
    interval_start, interval_end = frame.index(b"\xff\xd4"), frame.index(b"\xff\xd5")
    for gap_start in (interval_start, (interval_start + interval_end) // 2):
        with pytest.raises(FilmFailedError):
            decode_frame(frame[:gap_start] + frame[interval_end:])


@pytest.mark.slow
def test_jpeg_fails_when_spurious_marker_ends_scan(load_film):
    frame = get_frame(encode_film(uid.JPEGLosslessSV1))
    with pytest.raises(FilmFailedError, match="does not decode"):
        load_film(make_encapsulated_film(frame[:20_000] + b"\xff\xd3" + frame[20_002:], uid.JPEGLosslessSV1))


@pytest.mark.slow
@pytest.mark.parametrize("syntax", [uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit, uid.RLELossless])
def test_stream_fails_when_block_of_bytes_is_zeroed(load_film, syntax):
    film = encode_film(syntax)
    frame = get_frame(film)
    film.PixelData = encapsulate([frame[:2048] + bytes(4096) + frame[2048 + 4096 :]])
    with pytest.raises(FilmFailedError, match="does not decode"):
        load_film(film)


@pytest.mark.slow
@pytest.mark.parametrize("padding", [b"\x5a\x17", b"\xff\xff", bytes(999)], ids=["arbitrary", "fill", "zeros"])
def test_jpeg_tolerates_padding_after_scan(load_pixels, padding):
    film = encode_film(uid.JPEGExtended12Bit)
    expected = load_pixels(film)
    data_before_end, _, _ = get_frame(film).rpartition(END_OF_IMAGE)
    film.PixelData = encapsulate([data_before_end.rstrip(b"\xff") + padding + END_OF_IMAGE])
    assert_array_equal(load_pixels(film), expected)


def test_complete_jpeg_decodes_when_image_ends_in_mid_grey(load_pixels):
    pixels = np.pad(PIXELS_8_BIT, 32, constant_values=128)
    lossless_film = make_encapsulated_film(imagecodecs.jpeg8_encode(pixels, lossless=True), uid.JPEGLosslessSV1, pixels)
    assert_array_equal(load_pixels(lossless_film), load_pixels(make_chest_film(pixels=pixels)))
    for options in ({}, {"restart_marker_rows": 1}, {"progressive": True}):
        frame = encode_with_pillow(pixels, "JPEG", **options)
        decoded_pixels = np.asarray(Image.open(io.BytesIO(frame)))
        assert decoded_pixels[-1, -1] == 128
        assert_array_equal(load_pixels(frame), load_pixels(make_chest_film(pixels=decoded_pixels)))


@pytest.mark.parametrize(
    "frame",
    [
        encode_with_pillow(PIXELS_8_BIT, "JPEG2000", no_jp2=True, tile_size=(128, 128)),
        imagecodecs.htj2k_encode(PIXELS_8_BIT, reversible=True, tilepart=1),
    ],
    ids=["tiles", "parts of one tile"],
)
def test_jpeg_2000_decodes_only_with_every_tile_part(load_pixels, frame):
    expected = load_pixels(make_chest_film(pixels=PIXELS_8_BIT))
    assert_array_equal(load_pixels(make_encapsulated_film(frame, uid.JPEG2000, PIXELS_8_BIT)), expected)
    frame_without_last_part = frame[: frame.rindex(b"\xff\x90\x00\x0a")] + END_OF_IMAGE
    with pytest.raises(FilmFailedError, match="not a whole"):
        load_pixels(make_encapsulated_film(frame_without_last_part, uid.JPEG2000, PIXELS_8_BIT))


def test_png_fails_when_header_declares_more_rows_than_data(load_film):
    png = encode_with_pillow(PIXELS_8_BIT[:150], "PNG")
    ihdr_chunk = png[12:20] + struct.pack(">I", len(PIXELS_8_BIT)) + png[24:29]  # the height is at offset 20
    with pytest.raises(FilmFailedError):
        load_film(png[:12] + ihdr_chunk + struct.pack(">I", zlib.crc32(ihdr_chunk)) + png[33:])


@pytest.mark.parametrize(
    "padding", [b"\0", b"\xff", b" ", bytes(2), bytes(3), bytes(100)], ids=lambda padding: padding[:4].hex()
)
def test_rle_tolerates_padding_after_segment(load_pixels, padding):
    pixels = PIXELS_8_BIT[:, :240]
    segment = b"".join(imagecodecs.packbits_encode(row.tobytes()) for row in pixels)
    if len(segment + padding) % 2:
        segment = b"\x80" + segment  # a no-op, which makes the length even
    rle_header = struct.pack("<2I56x", 1, 64)
    film = make_encapsulated_film(rle_header + segment + padding, uid.RLELossless, pixels)
    assert_array_equal(load_pixels(film), load_pixels(make_chest_film(pixels=pixels)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrong_attributes", [{"Columns": 240}, {"Columns": 242}, {"BitsAllocated": 8, "BitsStored": 8}]
)
def test_rle_fails_when_segments_do_not_match_header(load_film, wrong_attributes):
    film = encode_film(uid.RLELossless)
    film.update(wrong_attributes)
    with pytest.raises(FilmFailedError, match="does not decode"):
        load_film(film)
