"""The choice of a film's orientation, from Patient Orientation and from its pixels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from cxrd_models.dicom.attributes import get_code_string
from cxrd_models.films.geometry import Landmarks, Orientation
from cxrd_models.films.orientation_model import estimate_rotations

# PS3.3 C.7.6.1.1.1: the patient's direction along a row, then along a column. A frontal film is displayed as L\F.
_ORIENTATION_BY_DIRECTIONS = {
    ("L", "F"): Orientation(0),
    ("H", "L"): Orientation(1),
    ("R", "H"): Orientation(2),
    ("F", "R"): Orientation(3),
    ("R", "F"): Orientation(0, is_flipped=True),
    ("H", "R"): Orientation(1, is_flipped=True),
    ("L", "H"): Orientation(2, is_flipped=True),
    ("F", "L"): Orientation(3, is_flipped=True),
}
_ROTATION_NAMES = {1: "90 degrees counterclockwise", 2: "180 degrees", 3: "90 degrees clockwise"}

# These were chosen on the patients that training holds out.
_MIN_UPRIGHT_LOGIT = 2.0
_MIN_UPRIGHT_LOGIT_MARGIN = 7.0  # over every other rotation
_MAX_UPRIGHT_LOGIT_DEFICIT = 4.0  # If a rotation that is not applied is better by more, laterality is uncertain.
_MAX_MIRRORED_LOGIT = 1.0  # above 0, because few films are mirrored


class OrientedFilm(NamedTuple):
    """The fields of `FilmGeometry` that depend on orientation."""

    orientation: Orientation
    landmarks: Landmarks
    is_laterality_known: bool


def parse_patient_orientation(header: Dataset) -> Orientation | None:
    """Return the orientation that displays the image conventionally, or None unless the header has a frontal one."""
    # Any letters after the first of a value are refinements of its direction.
    row_direction, _, column_direction = get_code_string(header, "PatientOrientation").partition("\\")
    return _ORIENTATION_BY_DIRECTIONS.get((row_direction[:1], column_direction[:1]))


def select_orientation(
    pixel_array: NDArray[np.uint8], header_orientation: Orientation | None, default: Orientation, notes: list[str]
) -> OrientedFilm:
    """Follow `header_orientation`, or else `default`, unless the pixels clearly need another rotation.

    The pixels never cause a flip, because a mirrored film cannot be distinguished from situs inversus.
    """
    estimates = estimate_rotations(pixel_array)
    logits = [estimate.upright_logit for estimate in estimates]
    best_turns = int(np.argmax(logits))
    second_logit, best_logit = sorted(logits)[-2:]
    is_confident = best_logit > max(_MIN_UPRIGHT_LOGIT, second_logit + _MIN_UPRIGHT_LOGIT_MARGIN)

    orientation = header_orientation or default
    is_overridden = is_confident and best_turns != orientation.quarter_turns
    if is_overridden:
        orientation = Orientation(best_turns)
        if header_orientation:
            notes.append("Patient Orientation contradicts the pixels; ignored")
        notes.extend(_describe_orientation(orientation, "its pixels"))
    elif header_orientation:
        notes.extend(_describe_orientation(orientation, "Patient Orientation"))

    upright_logit, mirrored_logit, landmarks = estimates[orientation.quarter_turns]
    if not is_confident:  # The other outputs are meaningful only for an image that is recognised as a frontal chest.
        return OrientedFilm(orientation, Landmarks(), best_logit - upright_logit < _MAX_UPRIGHT_LOGIT_DEFICIT)
    if orientation.is_flipped:
        mirrored_logit, landmarks = -mirrored_logit, landmarks._replace(midline=1 - landmarks.midline)
    is_header_contradicted = is_overridden and header_orientation is not None
    return OrientedFilm(orientation, landmarks, mirrored_logit < _MAX_MIRRORED_LOGIT and not is_header_contradicted)


def _describe_orientation(orientation: Orientation, source: str) -> list[str]:
    """Return the note for `orientation`, or no note if it leaves the image unchanged."""
    operations = [f"rotated {_ROTATION_NAMES[orientation.quarter_turns]}"] if orientation.quarter_turns else []
    if orientation.is_flipped:
        operations.append("flipped left to right")
    return [f"the film was {' and '.join(operations)} for analysis, according to {source}"] if operations else []
