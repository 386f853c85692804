"""Decoding of DICOM Pixel Data to stored values. Each transfer syntax has exactly one decoder."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.pixels.decoders.base import get_decoder

from cxrd_models.dicom.attributes import get_code_string, get_integer, get_uid_name
from cxrd_models.dicom.codestream import Codestream, parse_jpeg, parse_jpeg_2000
from cxrd_models.dicom.file_reader import ITEM_TAG, DicomFile
from cxrd_models.errors import FilmDeclinedError, FilmFailedError
from cxrd_models.films import codecs
from cxrd_models.films.pixel_arrays import COLOUR_REASON, RawPixels, check_size, convert_to_grayscale

# The imagecodecs codec of each syntax, or "" if it is native. The order is that of preference: lossless, by speed.
_LOSSLESS_CODECS = {
    uid.ExplicitVRLittleEndian: "",
    uid.ImplicitVRLittleEndian: "",
    uid.RLELossless: "PACKBITS",
    uid.JPEGLosslessSV1: "JPEG8",
    uid.JPEGLossless: "JPEG8",
    uid.HTJ2KLossless: "JPEG2K",
    uid.HTJ2KLosslessRPCL: "JPEG2K",
    uid.JPEGLSLossless: "JPEGLS",
    uid.JPEG2000Lossless: "JPEG2K",
    uid.ExplicitVRBigEndian: "",
    uid.DeflatedExplicitVRLittleEndian: "",
}
_LOSSY_CODECS = {
    uid.JPEGLSNearLossless: "JPEGLS",
    uid.HTJ2K: "JPEG2K",
    uid.JPEG2000: "JPEG2K",
    uid.JPEGExtended12Bit: "JPEG8",
    uid.JPEGBaseline8Bit: "JPEG8",
}
_CODECS = _LOSSLESS_CODECS | _LOSSY_CODECS
_CODESTREAM_PARSERS = {"JPEG8": parse_jpeg, "JPEGLS": parse_jpeg, "JPEG2K": parse_jpeg_2000}
_CODESTREAM_DECODERS = {"JPEG8": codecs.decode_jpeg, "JPEGLS": codecs.decode_jpeg_ls, "JPEG2K": codecs.decode_jpeg_2000}
_RESEND_HINT = "export the film again, uncompressed"


@dataclass(frozen=True)
class StoredPixels:
    """`raw_pixels` holds unsigned bit patterns, and `value_table[pattern]` is the stored value of a pattern.

    `value_table` covers the declared range and every pattern in the image, which may be less than the dtype's range.
    """

    raw_pixels: RawPixels
    value_table: NDArray[np.int64]


class _PixelFormat(NamedTuple):
    """Attributes of the Image Pixel module."""

    rows: int
    columns: int
    samples_per_pixel: int
    bits_allocated: int
    bits_stored: int
    photometric_interpretation: str

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.samples_per_pixel


def list_transfer_syntaxes() -> tuple[uid.UID, ...]:
    """List the transfer syntaxes that this installation can decode, lossless first."""
    return tuple(syntax for syntax, codec in _CODECS.items() if not codec or getattr(imagecodecs, codec).available)


def decode_dicom(file: DicomFile, notes: list[str]) -> StoredPixels:
    """Decode the file's Pixel Data. A header value that has to be overridden is added to `notes`."""
    element = file.get_pixel_element()
    pixel_format = _read_pixel_format(file.header)
    syntax = _get_transfer_syntax(file.header)
    data = file.read_pixel_data()
    if element.is_encapsulated != syntax.is_encapsulated or data.startswith(ITEM_TAG):
        raise FilmFailedError(f"Pixel Data is not encoded as the transfer syntax says; {_RESEND_HINT}")
    stream = _parse_codestream(data, syntax, pixel_format) if _CODECS[syntax] in _CODESTREAM_PARSERS else None
    if syntax.is_encapsulated:
        raw_pixels = _decompress_pixels(stream or data, syntax, pixel_format)
    else:
        raw_pixels = _unpack_native_pixels(_strip_padding(data, pixel_format), file, syntax, pixel_format)
    if pixel_format.samples_per_pixel == 3:
        return StoredPixels(_convert_colour_pixels(raw_pixels, pixel_format, stream), np.arange(256))
    value_table = _build_value_table(raw_pixels, file.header, pixel_format.bits_stored, stream, syntax, notes)
    return StoredPixels(raw_pixels, value_table)


def _read_pixel_format(header: Dataset) -> _PixelFormat:
    """Read the pixel format, and raise FilmFailedError or FilmDeclinedError if it is unsupported."""
    rows, columns = get_integer(header, "Rows"), get_integer(header, "Columns")
    samples_per_pixel = get_integer(header, "SamplesPerPixel", 1)
    bits_allocated = get_integer(header, "BitsAllocated")
    bits_stored = get_integer(header, "BitsStored", bits_allocated)
    photometric = get_code_string(header, "PhotometricInterpretation")
    if min(rows, columns, samples_per_pixel) < 1:
        raise FilmFailedError(f"Rows, Columns or Samples per Pixel is missing or zero; {_RESEND_HINT}")
    check_size(rows, columns, get_integer(header, "NumberOfFrames", 1))
    is_8_bit_colour = samples_per_pixel == 3 and bits_allocated == 8
    if photometric == "PALETTE COLOR" or not (samples_per_pixel == 1 or is_8_bit_colour):
        raise FilmDeclinedError(COLOUR_REASON)
    if bits_allocated not in (8, 16) or not 1 <= bits_stored <= bits_allocated:
        raise FilmFailedError(
            f"{bits_stored} bits stored in {bits_allocated} is not supported; export the film in 8 or 16 bits"
        )
    if samples_per_pixel == 1 and photometric not in ("MONOCHROME1", "MONOCHROME2"):
        raise FilmFailedError(f"Photometric Interpretation does not say which way up the grey scale is; {_RESEND_HINT}")
    return _PixelFormat(rows, columns, samples_per_pixel, bits_allocated, bits_stored, photometric)


def _get_transfer_syntax(header: Dataset) -> uid.UID:
    declared_uid = get_code_string(header.file_meta, "TransferSyntaxUID")
    for syntax in list_transfer_syntaxes():
        if syntax == declared_uid:
            return syntax
    raise FilmFailedError(f"no decoder for the transfer syntax, {get_uid_name(declared_uid)}; {_RESEND_HINT}")


def _strip_padding(data: bytes, pixel_format: _PixelFormat) -> bytes:
    rows, columns, samples_per_pixel = pixel_format.shape
    if pixel_format.photometric_interpretation == "YBR_FULL_422":
        samples_per_pixel = 2
    bytes_per_pixel = samples_per_pixel * pixel_format.bits_allocated // 8
    expected_length = rows * columns * bytes_per_pixel
    # A surplus of a full row or column means that the dimensions are wrong, and the image would be sheared.
    if not 0 <= len(data) - expected_length < min(rows, columns) * bytes_per_pixel:
        raise FilmFailedError(
            f"Pixel Data has {len(data):,} bytes where the header needs {expected_length:,}; {_RESEND_HINT}"
        )
    return data[: expected_length + expected_length % 2]


def _parse_codestream(data: bytes, syntax: uid.UID, pixel_format: _PixelFormat) -> Codestream:
    try:
        stream = _CODESTREAM_PARSERS[_CODECS[syntax]](data)
    except (EOFError, ValueError, struct.error):
        raise FilmFailedError(f"Pixel Data is not a whole {syntax.name} stream; {_RESEND_HINT}") from None
    if stream.shape != pixel_format.shape or stream.precision > 16:
        raise FilmFailedError(f"the compressed picture's size or depth is not the header's; {_RESEND_HINT}")
    return stream


def _decompress_pixels(source: Codestream | bytes, syntax: uid.UID, pixel_format: _PixelFormat) -> RawPixels:
    """Decode a parsed codestream, or the bytes of an RLE frame."""
    try:
        if isinstance(source, Codestream):
            samples = _CODESTREAM_DECODERS[_CODECS[syntax]](source)
        else:
            samples = codecs.decode_rle(source, pixel_format.shape, pixel_format.bits_allocated)
        if pixel_format.samples_per_pixel == 1:
            return samples.reshape(pixel_format.rows, pixel_format.columns)
        return samples.reshape(pixel_format.shape)
    except (EOFError, RuntimeError, ValueError, struct.error):
        raise FilmFailedError(f"Pixel Data does not decode as {syntax.name}; {_RESEND_HINT}") from None


def _unpack_native_pixels(data: bytes, file: DicomFile, syntax: uid.UID, pixel_format: _PixelFormat) -> RawPixels:
    """Return the bit patterns as unsigned integers. The value table accounts for the sign and for unused bits."""
    options: dict[str, Any] = {
        "rows": pixel_format.rows,
        "columns": pixel_format.columns,
        "samples_per_pixel": pixel_format.samples_per_pixel,
        "number_of_frames": 1,
        "bits_allocated": pixel_format.bits_allocated,
        "bits_stored": pixel_format.bits_allocated,
        "pixel_representation": 0,
        "photometric_interpretation": pixel_format.photometric_interpretation,
        "planar_configuration": get_integer(file.header, "PlanarConfiguration"),
        "pixel_keyword": "PixelData",
        "pixel_vr": file.get_pixel_element().vr,
        "view_only": syntax.is_little_endian,
    }
    raw_pixels, _ = get_decoder(syntax).as_array(data, raw=True, **options)
    return raw_pixels.astype(raw_pixels.dtype.newbyteorder("="), copy=False)


def _convert_colour_pixels(
    raw_pixels: RawPixels, pixel_format: _PixelFormat, stream: Codestream | None
) -> NDArray[np.uint8]:
    if raw_pixels.itemsize > 1:
        raise FilmDeclinedError(COLOUR_REASON)
    if stream:
        # The header, the codestream and the decoder often disagree. A film is grey only in the right colour space.
        modes = ["RGB", "YCbCr"]
    else:
        modes = ["YCbCr" if pixel_format.photometric_interpretation in ("YBR_FULL", "YBR_FULL_422") else "RGB"]
    size = pixel_format.columns, pixel_format.rows
    return convert_to_grayscale(*(Image.frombytes(mode, size, raw_pixels.tobytes()) for mode in modes))


def _build_value_table(
    raw_pixels: RawPixels,
    header: Dataset,
    bits_stored: int,
    stream: Codestream | None,
    syntax: uid.UID,
    notes: list[str],
) -> NDArray[np.int64]:
    """Return the stored value of each bit pattern, from Bits Stored, High Bit and Pixel Representation."""
    word_bits = 8 * raw_pixels.itemsize
    is_signed = get_integer(header, "PixelRepresentation") == 1
    if stream and stream.is_signed:
        value_table = _decode_twos_complement(np.arange(1 << word_bits), word_bits)
        minimum = -(1 << (bits_stored - 1)) if is_signed else 0
        return _clip_to_declared_range(raw_pixels, value_table, minimum, bits_stored, syntax)
    shift = get_integer(header, "HighBit") + 1 - bits_stored
    if stream or not 0 < shift <= word_bits - bits_stored:
        shift = 0
    if stream:
        bits_stored = min(bits_stored, stream.precision)
    # For a 12-bit film, this is 16 times shorter than a table of all 16-bit patterns, and later steps are faster.
    pattern_count = max(1 << (bits_stored + shift), int(raw_pixels.max()) + 1)
    value_table = np.arange(pattern_count) >> shift
    if stream and not is_signed:
        return _clip_to_declared_range(raw_pixels, value_table, 0, bits_stored, syntax)
    unsigned_table = value_table & ((1 << bits_stored) - 1)
    if not is_signed:
        return unsigned_table
    signed_table = _decode_twos_complement(unsigned_table, bits_stored)
    max_wraparounds = 2 * _count_wraparounds(raw_pixels, unsigned_table) + raw_pixels.size / 20_000
    if _count_wraparounds(raw_pixels, signed_table) > max_wraparounds:
        notes.append("Pixel Representation says signed, but the values wrap around; read as unsigned")
        return unsigned_table
    return signed_table


def _decode_twos_complement(patterns: NDArray[np.int64], bit_count: int) -> NDArray[np.int64]:
    sign_bits = patterns >> (bit_count - 1)
    return patterns - (sign_bits << bit_count)


def _count_wraparounds(raw_pixels: RawPixels, value_table: NDArray[np.int64]) -> int:
    """Count adjacent pixels, in every 16th row, at opposite ends of the value range. Anatomy has no such steps."""
    steps = np.abs(np.diff(value_table[raw_pixels[::16]]))
    return int(np.count_nonzero(steps > 0.9 * np.ptp(value_table)))


def _clip_to_declared_range(
    raw_pixels: RawPixels, value_table: NDArray[np.int64], minimum: int, bits_stored: int, syntax: uid.UID
) -> NDArray[np.int64]:
    """Clip `value_table` to the range of `bits_stored`. Raise FilmFailedError if a pixel is too far outside it."""
    maximum = minimum + (1 << bits_stored) - 1
    tolerance = (1 << bits_stored) // 8 if syntax in _LOSSY_CODECS else 0  # Lossy compression rings at sharp edges.
    pixel_values = raw_pixels.view(f"i{raw_pixels.itemsize}") if value_table.min() < 0 else raw_pixels
    if int(pixel_values.min()) < minimum - tolerance or int(pixel_values.max()) > maximum + tolerance:
        raise FilmFailedError(f"pixel values lie outside Bits Stored and Pixel Representation; {_RESEND_HINT}")
    return value_table.clip(minimum, maximum)
