"""Decides what to request and what to keep. Only a known term excludes anything, never a blank value."""

from enum import Enum, auto
from functools import lru_cache

from pydicom import Dataset

from cxrd.intake.rejection_note import parse_rejection_note
from cxrd.intake.retrieval.archive import Attributes, Study, build_dataset
from cxrd_models.dicom.own_output import is_own_manufacturer, is_own_output
from cxrd_models.films.header_filter import is_sent_as_frontal_chest, may_be_chest_radiograph
from cxrd_models.report_text import is_sr

_DOCUMENT_MODALITIES = frozenset({"SR", "KO"})
_RADIOGRAPH_MODALITIES = frozenset({"CR", "DX"})


class ContentKind(Enum):
    FILM = auto()  # of any view
    DOCUMENT = auto()  # a report, or a rejection note, which keeps `batch` from scoring the films that it names
    OTHER = auto()


def may_have_films(study: Study) -> bool:
    """Some archives list only one of a study's modalities, so SR alone excludes nothing.

    Nor does the description: a study of the abdomen can include an erect chest.
    """
    modalities = _list_modalities(study) - _DOCUMENT_MODALITIES - {"PR"}
    return not modalities or any(_may_be_chest_series(modality, "", "", "") for modality in modalities)


def is_plain_chest_study(study: Study) -> bool:
    """Return whether `study` can be requested whole, without listing its series."""
    modalities = _list_modalities(study) - _DOCUMENT_MODALITIES
    return bool(modalities) and modalities <= _RADIOGRAPH_MODALITIES and _is_chest_description(study.description)


def classify_series(study: Study, series: Attributes) -> ContentKind:
    if is_own_manufacturer(series["Manufacturer"]):
        return ContentKind.OTHER
    if series["Modality"].upper() in _DOCUMENT_MODALITIES:
        return ContentKind.DOCUMENT
    values = (series["Modality"], series["BodyPartExamined"], series["SeriesDescription"], study.description)
    return ContentKind.FILM if _may_be_chest_series(*values) else ContentKind.OTHER


def classify_object(header: Dataset) -> ContentKind:
    """cxrd's own reports are never kept, even if signed: a label mined from one would repeat the model's decision."""
    if is_own_output(header):
        return ContentKind.OTHER
    if is_sr(header) or parse_rejection_note(header):
        return ContentKind.DOCUMENT
    return ContentKind.FILM if may_be_chest_radiograph(header) else ContentKind.OTHER


def _list_modalities(study: Study) -> set[str]:
    return set(study.modalities.upper().split("\\")) - {""}


@lru_cache(maxsize=1024)
def _may_be_chest_series(*values: str) -> bool:
    keywords = ("Modality", "BodyPartExamined", "SeriesDescription", "StudyDescription")
    return may_be_chest_radiograph(build_dataset(dict(zip(keywords, values, strict=True))))


@lru_cache(maxsize=1024)
def _is_chest_description(study_description: str) -> bool:
    return is_sent_as_frontal_chest(build_dataset({"StudyDescription": study_description}))
