"""Conversion of a DICOM, PNG or JPEG file to the 8-bit image that is the model's input."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cxrd_models.dicom.file_reader import DicomFile, check_complete, open_film, read_header
from cxrd_models.dicom.patient_age import get_patient_age
from cxrd_models.films.borders import find_content
from cxrd_models.films.display import view_film
from cxrd_models.films.geometry import Box, FilmGeometry, Orientation, convert_to_box
from cxrd_models.films.grayscale_pipeline import build_dicom_image
from cxrd_models.films.header_filter import check_header
from cxrd_models.films.normalisation import normalise_contrast
from cxrd_models.films.orientation import parse_patient_orientation, select_orientation
from cxrd_models.films.parallel import make_contiguous, resize_to_square
from cxrd_models.films.pixel_arrays import check_size
from cxrd_models.films.pixel_decoding import decode_dicom, list_transfer_syntaxes
from cxrd_models.films.png_jpeg import decode_png_or_jpeg

__all__ = [
    "Box",
    "Film",
    "FilmGeometry",
    "check_complete",
    "list_transfer_syntaxes",
    "read_film",
    "read_header",
    "resize_to_square",
    "view_film",
]


@dataclass(frozen=True)
class Film:
    """A decoded radiograph."""

    picture: NDArray[np.uint8]  # grayscale, at full resolution, without borders, upright, and with bone bright
    notes: tuple[str, ...]  # one for each header value that was missing or had to be ignored, and for each correction
    age: float | None  # in years
    geometry: FilmGeometry  # relates `picture` to the stored image and to the patient


def read_film(path: Path) -> Film:
    """Filter by header, decode, crop borders, apply the grayscale pipeline, normalise the contrast and orient.

    Raises FilmDeclinedError, FilmFailedError or FilmIncompleteError.
    """
    notes: list[str] = []
    with open_film(path) as file:
        if isinstance(file, DicomFile):
            check_header(file.header)
            file.check_complete()
            image = build_dicom_image(file.header, decode_dicom(file, notes), notes)
            header_orientation, default_orientation = parse_patient_orientation(file.header), Orientation()
            age = get_patient_age(file.header)
        else:
            image, default_orientation = decode_png_or_jpeg(file)
            header_orientation, age = None, None
        content = find_content(image, notes)
        pixel_array = normalise_contrast(image.build_mapping(notes, content))
        check_size(pixel_array.shape[0], pixel_array.shape[1], frame_count=1)
    crop_box = convert_to_box(content, image.raw_pixels.shape)
    geometry = FilmGeometry(crop_box, *select_orientation(pixel_array, header_orientation, default_orientation, notes))
    return Film(make_contiguous(geometry.orientation.transform_array(pixel_array)), tuple(notes), age, geometry)
