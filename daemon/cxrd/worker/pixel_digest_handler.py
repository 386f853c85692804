"""Finds out, in the worker process, which images are copies of one exposure."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid

from cxrd_models.dicom.attributes import get_string
from cxrd_models.dicom.file_reader import DicomFile, open_film
from cxrd_models.errors import FilmDeclinedError, FilmFailedError
from cxrd_models.films.pixel_decoding import decode_dicom

_LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)
_TILE_SIDE_PIXELS = 12
_TILES_PER_SIDE = 8
_MIN_TEXTURED_TILES = 16
# Lossy copies of 256-pixel films stay above this at JPEG quality 50. Two exposures stay under half of it.
_MIN_COPY_SIMILARITY = 0.5


class _DecodedImage(NamedTuple):
    digest: str
    texture: NDArray[np.float32]
    is_lossy: bool


def compute_decoded_digests(paths: Sequence[Path]) -> list[str]:
    """Return a digest of each image that is equal for its copies in `paths`, or "" if it does not decode."""
    images = [_decode_image(path) for path in paths]
    digests = [image.digest if image else "" for image in images]
    for index, image in enumerate(images):
        for other_index, other in enumerate(images[:index]):
            if image and other and _is_lossy_copy(image, other):
                digests = [digests[index] if digest == digests[other_index] else digest for digest in digests]
    return digests


def _is_lossy_copy(first: _DecodedImage, second: _DecodedImage) -> bool:
    is_lossy = first.is_lossy or second.is_lossy
    return is_lossy and compute_similarity(first.texture, second.texture) >= _MIN_COPY_SIMILARITY


def _decode_image(path: Path) -> _DecodedImage | None:
    try:
        with open_film(path) as file:
            if not isinstance(file, DicomFile):
                return None
            pixels, is_lossy = decode_dicom(file, []), _is_lossy(file.header)
    except (FilmDeclinedError, FilmFailedError):
        return None
    values = pixels.value_table.astype(np.int32)[pixels.raw_pixels]
    return _DecodedImage(blake3(values.tobytes()).hexdigest(), extract_texture(values), is_lossy)


def _is_lossy(header: Dataset) -> bool:
    """Lossy Image Compression outlasts decompression, but some encoders do not set it."""
    syntax = get_string(header.file_meta, "TransferSyntaxUID")
    return get_string(header, "LossyImageCompression") == "01" or syntax in _LOSSY_SYNTAXES


def extract_texture(values: NDArray[np.int32]) -> NDArray[np.float32]:
    """Return the Laplacian of the reduced image, as one row for each tile. It omits the shape that all chests share."""
    side = _TILE_SIDE_PIXELS * _TILES_PER_SIDE + 2
    reduced = np.asarray(Image.fromarray(values.astype(np.float32)).resize((side, side), Image.Resampling.BOX))
    neighbours = reduced[:-2, 1:-1] + reduced[2:, 1:-1] + reduced[1:-1, :-2] + reduced[1:-1, 2:]
    laplacian: NDArray[np.float32] = 4 * reduced[1:-1, 1:-1] - neighbours
    tiles = laplacian.reshape(_TILES_PER_SIDE, _TILE_SIDE_PIXELS, _TILES_PER_SIDE, _TILE_SIDE_PIXELS)
    return tiles.swapaxes(1, 2).reshape(_TILES_PER_SIDE**2, -1)


def compute_similarity(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    """Return the median cosine similarity of two textures' tiles, from 0 to 1.

    The median ignores the borders and labels that one room's films share. Scale and sign are ignored too, because an
    encoder may apply the window, reduce the bit depth or invert the image.
    """
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    is_textured = norms > 0
    if np.count_nonzero(is_textured) < _MIN_TEXTURED_TILES:
        return 0.0
    return abs(float(np.median((first * second).sum(axis=1)[is_textured] / norms[is_textured])))
