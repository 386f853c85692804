"""`read_film` against pydicom with its usual plugins for each transfer syntax, and against Pillow for PNG and JPEG."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_voi_lut

from benchmarks.targets import require
from benchmarks.timing import measure_medians, print_table
from cxrd_export.samples import get_sample_film_path
from cxrd_models.dicom.file_reader import open_film
from cxrd_models.films import read_film
from cxrd_models.films.pixel_decoding import decode_dicom

ROUND_COUNT = 3


def _encode_jpeg_2000(pixels: np.ndarray, bit_depth: int, **options: int) -> bytes | bytearray:
    return imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", bitspersample=bit_depth, numthreads=2, **options)


# An encoding is a transfer syntax UID, or the name of an image file format.
_ENCODERS: dict[str, Callable[[np.ndarray, int], bytes | bytearray]] = {
    uid.JPEGLosslessSV1: lambda pixels, depth: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=depth),
    uid.HTJ2KLossless: lambda pixels, _: imagecodecs.htj2k_encode(pixels, reversible=True),
    uid.JPEGLSLossless: lambda pixels, _: imagecodecs.jpegls_encode(pixels),
    uid.JPEG2000Lossless: partial(_encode_jpeg_2000, reversible=True),
    uid.JPEG2000: partial(_encode_jpeg_2000, reversible=False, level=50),
    uid.JPEGExtended12Bit: lambda pixels, depth: imagecodecs.jpeg8_encode(pixels, 90, bitspersample=depth),
    uid.JPEGBaseline8Bit: lambda pixels, _: imagecodecs.jpeg8_encode(pixels, 90),
}
_TITLE_BY_ENCODING = {
    uid.ExplicitVRLittleEndian: "Uncompressed",
    uid.RLELossless: "RLE",
    uid.JPEGLosslessSV1: "JPEG Lossless",
    uid.HTJ2KLossless: "HTJ2K, lossless",
    uid.JPEGLSLossless: "JPEG-LS, lossless",
    uid.JPEG2000Lossless: "JPEG 2000, lossless",
    uid.JPEG2000: "JPEG 2000, lossy",
    uid.JPEGExtended12Bit: "JPEG Extended",
    uid.JPEGBaseline8Bit: "JPEG Baseline",
    "PNG": "PNG file",
    "JPEG": "JPEG file",
}
_IMAGE_FILE_FORMATS = ("PNG", "JPEG")
_EIGHT_BIT_ENCODINGS = (uid.JPEGBaseline8Bit, "JPEG")


def run() -> None:
    header = ["Film to pixel array"]
    rows = {encoding: [title] for encoding, title in _TITLE_BY_ENCODING.items()}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "film"
        for pixels in _create_pixel_arrays():
            size = f"{pixels.shape[0]} x {pixels.shape[1]}"
            header += [f"{size}: cxrd (ms)", f"{size}: baseline (ms)", f"{size}: ratio"]
            for encoding, row in rows.items():
                _write_film(path, pixels, encoding)
                _check_decoded_pixels(path, encoding)
                functions = {"cxrd": partial(read_film, path), "baseline": partial(_read_with_baseline, path, encoding)}
                cxrd_s, baseline_s = measure_medians(functions, ROUND_COUNT).values()
                row += [f"{cxrd_s * 1e3:.1f}", f"{baseline_s * 1e3:.1f}", f"{baseline_s / cxrd_s:.1f}x"]
    print_table(header, list(rows.values()))


def _create_pixel_arrays() -> tuple[np.ndarray, np.ndarray]:
    """Return the sample CR with 12 bits at 3000 x 2500, padded by mirroring to keep its noise, and 8 bits at 1024."""
    pixels = 4095 - (dcmread(get_sample_film_path()).pixel_array >> 3)
    large_pixels = np.pad(pixels, [(0, 3000 - pixels.shape[0]), (0, 2500 - pixels.shape[1])], "symmetric")
    small_pixels = np.asarray(Image.fromarray((pixels >> 4).astype(np.uint8)).resize((1024, 1024)))
    return large_pixels, small_pixels


def _write_film(path: Path, pixels: np.ndarray, encoding: str) -> None:
    if encoding in _EIGHT_BIT_ENCODINGS and pixels.itemsize == 2:
        pixels = (pixels >> 4).astype(np.uint8)
    if encoding in _IMAGE_FILE_FORMATS:
        Image.fromarray(pixels).save(path, encoding, quality=90)
        return
    bit_depth = 8 if pixels.itemsize == 1 else 12
    film = dcmread(get_sample_film_path())
    film.set_pixel_data(pixels, "MONOCHROME2", bit_depth)
    film.WindowCenter, film.WindowWidth = 2 ** (bit_depth - 1), 2**bit_depth
    if encoding == uid.RLELossless:
        film.compress(encoding)
    elif encoding in _ENCODERS:
        film.PixelData = encapsulate([bytes(_ENCODERS[encoding](pixels, bit_depth))])
        film.file_meta.TransferSyntaxUID = uid.UID(encoding)
    film.save_as(path)


def _read_with_baseline(path: Path, encoding: str) -> np.ndarray:
    if encoding in _IMAGE_FILE_FORMATS:
        pixels = np.asarray(Image.open(path))
    else:
        film = dcmread(path)
        pixels = apply_voi_lut(film.pixel_array, film)
    black, white = np.percentile(pixels, [0.75, 99.25])
    return np.rint(((pixels - black) * (255 / (white - black))).clip(0, 255)).astype(np.uint8)


def _check_decoded_pixels(path: Path, encoding: str) -> None:
    title = _TITLE_BY_ENCODING[encoding]
    if encoding not in _IMAGE_FILE_FORMATS:
        with open_film(path) as file:
            stored_pixels = decode_dicom(file, [])
        # JPEG allows decoders to round the inverse DCT differently.
        tolerance = 1 if encoding in (uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit) else 0
        difference = np.abs(stored_pixels.value_table[stored_pixels.raw_pixels] - dcmread(path).pixel_array).max()
        require(difference <= tolerance, f"{title}: the stored values differ from pydicom's by {difference}.")
    # The two contrast stretches take their percentiles from slightly different sets of pixels.
    difference = np.abs(read_film(path).picture.astype(np.int16) - _read_with_baseline(path, encoding)).max()
    require(difference <= 3, f"{title}: the normalised pixels differ from the baseline's by {difference}.")
