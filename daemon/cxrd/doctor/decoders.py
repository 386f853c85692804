"""Checks the image decoders, by decoding a small image in each transfer syntax that the listener offers."""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, dcmwrite, uid
from pydicom.encaps import encapsulate

from cxrd.system.checks import CheckResult, CheckStatus
from cxrd_models.dicom.file_reader import DicomFile, open_film
from cxrd_models.films import list_transfer_syntaxes
from cxrd_models.films.pixel_decoding import decode_dicom

_IMAGE_SIZE = 128
_LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_MAX_LOSSY_ERROR_FRACTION = 0.02  # of the range of pixel values
_RLE_HEADER_BYTES = 64
_REINSTALL_HINT = "reinstall cxrd, with the imagecodecs wheel from PyPI"

_Encoder = Callable[[NDArray[Any]], Any]


def _encode_rle(pixels: NDArray[Any]) -> bytes:
    """Encode 16-bit `pixels` as one RLE frame of PS3.5 G: a header, the high bytes and the low bytes."""
    high_bytes, low_bytes = (imagecodecs.packbits_encode(plane.astype("u1").tobytes()) for plane in divmod(pixels, 256))
    header = struct.pack("<3I52x", 2, _RLE_HEADER_BYTES, _RLE_HEADER_BYTES + len(high_bytes))
    return header + high_bytes + low_bytes


# The lambdas look each codec up on use, so a missing codec fails only its own syntaxes.
_ENCODER_BY_SYNTAXES: dict[tuple[uid.UID, ...], _Encoder] = {
    (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian): lambda pixels: pixels.astype("<u2").tobytes(),
    (uid.DeflatedExplicitVRLittleEndian,): lambda pixels: pixels.astype("<u2").tobytes(),
    (uid.ExplicitVRBigEndian,): lambda pixels: pixels.astype(">u2").tobytes(),
    (uid.RLELossless,): _encode_rle,
    (uid.JPEGLosslessSV1, uid.JPEGLossless): lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True),
    _LOSSY_SYNTAXES: lambda pixels: imagecodecs.jpeg8_encode(pixels, 95),
    (uid.JPEGLSLossless, uid.JPEGLSNearLossless): lambda pixels: imagecodecs.jpegls_encode(pixels),
    (uid.JPEG2000Lossless, uid.JPEG2000): lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="J2K"),
    (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K): lambda pixels: imagecodecs.htj2k_encode(pixels),
}
_ENCODER_BY_SYNTAX = {syntax: encoder for syntaxes, encoder in _ENCODER_BY_SYNTAXES.items() for syntax in syntaxes}


def check_decoders() -> Iterator[CheckResult]:
    offered_syntaxes = list_transfer_syntaxes()
    with TemporaryDirectory() as directory:
        image_path = Path(directory, "test.dcm")
        failed_syntaxes = [syntax for syntax in offered_syntaxes if not _can_decode(syntax, image_path)]
    if failed_syntaxes:
        detail = f"a test image does not decode in {_format_names(failed_syntaxes)}; {_REINSTALL_HINT}"
        yield CheckResult(CheckStatus.FAILED, detail)
    else:
        detail = f"a test image decodes in each of the {len(offered_syntaxes)} offered transfer syntaxes"
        yield CheckResult(CheckStatus.OK, detail)

    if missing_syntaxes := [syntax for syntax in _ENCODER_BY_SYNTAX if syntax not in offered_syntaxes]:
        names = _format_names(missing_syntaxes)
        detail = f"a decoder is missing, so the listener does not offer {names}; {_REINSTALL_HINT}"
        yield CheckResult(CheckStatus.WARNING, detail)


def _can_decode(syntax: uid.UID, image_path: Path) -> bool:
    """Write a gradient to `image_path` in `syntax`, and return whether cxrd's reader recovers its pixels."""
    bits_stored = 8 if syntax == uid.JPEGBaseline8Bit else 12
    gradient = np.add.outer(np.arange(_IMAGE_SIZE), np.arange(_IMAGE_SIZE) // 2)
    pixels = (gradient << (bits_stored - 8)).astype("u1" if bits_stored == 8 else "u2")
    encode_pixels = _ENCODER_BY_SYNTAX[syntax]

    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(pixels, "MONOCHROME2", bits_stored)
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.file_meta.TransferSyntaxUID = syntax
    try:
        frame = bytes(encode_pixels(pixels))
        dataset.PixelData = encapsulate([frame]) if syntax.is_encapsulated else frame
        dcmwrite(image_path, dataset, enforce_file_format=True)
        with open_film(image_path) as file:
            decoded = decode_dicom(cast(DicomFile, file), [])
    except OSError:  # The disk is at fault, not the decoder.
        raise
    except Exception:  # The codecs' errors share no base class.
        return False

    tolerance = _MAX_LOSSY_ERROR_FRACTION * (1 << bits_stored) if syntax in _LOSSY_SYNTAXES else 0
    return bool(abs(decoded.value_table[decoded.raw_pixels] - pixels).max() <= tolerance)


def _format_names(syntaxes: list[uid.UID]) -> str:
    return " or ".join(syntax.name for syntax in syntaxes)
