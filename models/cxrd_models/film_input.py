"""Read a film from a path, a pydicom Dataset or an array. All three pass through the same decoder and filters."""

import copy
import os
import tempfile
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, dcmwrite, uid

from cxrd_models.errors import FilmDeclinedError, FilmFailedError
from cxrd_models.films import Film, read_film
from cxrd_models.films.pixel_arrays import check_size

FilmInput = str | os.PathLike[str] | Dataset | NDArray[Any]

_CHANNEL_COUNTS = (3, 4)


def read_film_input(source: FilmInput) -> Film:
    """Raises as `read_film` does, and TypeError for another type of `source`."""
    if isinstance(source, str | os.PathLike):
        return read_film(Path(source))
    with tempfile.TemporaryFile() as file:  # It has no name, so a crash leaves no patient data behind.
        if isinstance(source, Dataset):
            _write_dataset(file, source)
        elif isinstance(source, np.ndarray):
            file.write(imagecodecs.png_encode(_convert_to_png_samples(source), level=0))
        else:
            raise TypeError(f"A film is a path, a pydicom Dataset or a NumPy array, not {type(source).__name__}.")
        file.flush()
        return read_film(Path(f"/proc/self/fd/{file.fileno()}"))


def _write_dataset(file: IO[bytes], dataset: Dataset) -> None:
    if "PixelData" not in dataset:
        raise FilmDeclinedError("the Dataset has no Pixel Data; read the image without `stop_before_pixels`")
    dataset = copy.copy(dataset)
    dataset.preamble = bytes(128)
    dataset.file_meta = copy.deepcopy(getattr(dataset, "file_meta", FileMetaDataset()))
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_big_endian = dataset.original_encoding[1] is False
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian if is_big_endian else uid.ExplicitVRLittleEndian
    try:
        dcmwrite(file, dataset)
    except Exception as error:  # pydicom raises many types, and its messages may quote the header.
        raise FilmFailedError(f"pydicom cannot encode the Dataset ({type(error).__name__})") from None


def _convert_to_png_samples(pixel_array: NDArray[Any]) -> NDArray[np.uint8] | NDArray[np.uint16]:
    """Return 8-bit and 16-bit unsigned values as they are, and scale any others to 16 bits."""
    shape, pixel_array = pixel_array.shape, np.asarray(pixel_array).squeeze()
    is_image = pixel_array.ndim == 2 or (pixel_array.ndim == 3 and pixel_array.shape[2] in _CHANNEL_COUNTS)
    if not is_image or pixel_array.dtype.kind not in "uif":
        raise FilmDeclinedError(
            f"the array has shape {shape} and dtype {pixel_array.dtype}; "
            "pass one image of numbers, as rows x columns, or rows x columns x RGB"
        )
    check_size(pixel_array.shape[0], pixel_array.shape[1], frame_count=1)
    if pixel_array.dtype in (np.uint8, np.uint16):
        return np.ascontiguousarray(pixel_array)
    if not np.isfinite(pixel_array).all():
        raise FilmFailedError("the array has NaN or infinite values")
    values = pixel_array.astype(np.float64) - float(pixel_array.min())
    scale = np.iinfo(np.uint16).max / (values.max() or 1)
    return np.ascontiguousarray(np.rint(values * scale), np.uint16)
