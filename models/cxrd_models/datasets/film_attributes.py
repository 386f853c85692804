"""A film's value for a name that is either a column of the label table or a DICOM attribute."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from pydicom import Dataset
from pydicom.datadict import dictionary_VR, keyword_dict, keyword_for_tag
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import STR_VR

from cxrd_models.datasets.labels import LabelledImage
from cxrd_models.dicom.attributes import get_items, get_string
from cxrd_models.errors import FilmDeclinedError, FilmFailedError
from cxrd_models.films import read_header

_KEYWORDS_BY_SHORT_NAME = {
    "sex": ("PatientSex",),
    "view": ("ViewPosition", "ViewCodeSequence"),
    "station": ("StationName",),
    "model": ("ManufacturerModelName",),
}
_FILE_META_GROUP = 2
_MAX_VALUE_CHARACTERS = 128


def read_attributes(image: LabelledImage, names: Sequence[str]) -> dict[str, str]:
    """Return the cell in each column of `names`, or else the DICOM attribute of that name, or else "".

    `names` are normalised as column names are: `station_name` or `stationname` for a keyword, `0008_1010` for a tag.
    """
    values = {name: image.get_cell(name) for name in names}
    if missing_names := [name for name in names if not values[name] and _lookup_tags(name)]:
        with suppress(FilmDeclinedError, FilmFailedError):  # Scoring reports these.
            if header := read_header(image.path):
                for name in missing_names:
                    values[name] = next(filter(None, (_read_value(header, tag) for tag in _lookup_tags(name))), "")
    return values


@cache
def _lookup_tags(name: str) -> list[BaseTag]:
    if name in _KEYWORDS_BY_SHORT_NAME:
        return list(map(Tag, _KEYWORDS_BY_SHORT_NAME[name]))
    compact_name = name.replace("_s_", "").replace("_", "")  # "Patient's Size" is PatientSize.
    if re.fullmatch("[0-9a-f]{8}", compact_name):
        return [Tag(int(compact_name, 16))]
    return [Tag(tag) for keyword, tag in keyword_dict.items() if keyword and keyword.lower() == compact_name]


def _read_value(header: Dataset, tag: BaseTag) -> str:
    """Return the attribute as text. A sequence gives the meanings of its codes."""
    dataset = header.file_meta if tag.group == _FILE_META_GROUP else header
    keyword = keyword_for_tag(tag)
    if keyword and keyword_dict.get(keyword) == tag:  # neither private nor of a repeating group
        if items := get_items(dataset, keyword):
            return "\\".join(filter(None, (get_string(item, "CodeMeaning") for item in items)))
        if dictionary_VR(tag) in STR_VR:
            return get_string(dataset, keyword)[:_MAX_VALUE_CHARACTERS]
    try:
        element = dataset[tag]
    except Exception:  # It is absent, or pydicom cannot convert it and raises one of many exception types.
        return ""
    if element.is_empty or element.VR == "SQ":
        return ""
    text = element.value.decode("latin-1") if isinstance(element.value, bytes) else str(element.value)
    return text.strip("\0 ")[:_MAX_VALUE_CHARACTERS]
