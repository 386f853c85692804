"""A DICOM Part 10 writer for data sets that are given as dictionaries keyed by attribute keyword.

It produces the same bytes as `pydicom.dcmwrite`, which a test asserts, and exists for speed. Encoding a study's two SRs
takes 1.4 ms of CPU time here and 28 ms with pydicom 3, even from raw data elements; with five more scored findings,
2 ms and 55 ms. For comparison, `cxrd batch` takes 45 ms for a film with its reports.

Values are not validated. The patient's identity must be copied even if it is malformed, and pydicom's validation
warnings quote the value and cannot be suppressed for a single thread.
"""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeAlias

from pydicom.datadict import dictionary_VR
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from cxrd.implementation import IMPLEMENTATION_CLASS_UID, IMPLEMENTATION_VERSION_NAME
from cxrd.reports.character_sets import UTF_8, CharacterSet
from cxrd_models.errors import FilmFailedError

AttributeValue: TypeAlias = "str | bytes | float | Numbers | Sequence[Attributes]"
Attributes: TypeAlias = Mapping[str, AttributeValue]

CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_NUMBER_FORMATS = {"US": "H", "SL": "l", "FL": "f", "FD": "d"}
_PREAMBLE_AND_PREFIX = bytes(128) + b"DICM"
_ITEM_TAG = b"\xfe\xff\x00\xe0"
_MAX_SHORT_VALUE_BYTES = 0xFFFF


@dataclass(frozen=True)
class Numbers:
    """The values of a binary attribute whose multiplicity is over 1."""

    values: Sequence[float]


class _ElementDefinition(NamedTuple):
    tag_number: int  # the sort key: an int compares faster than a pydicom tag
    encoded_tag: bytes
    vr: str


def encode_file(attributes: Attributes, character_set: CharacterSet = UTF_8) -> bytes:
    """Encode `attributes` as a complete file in Explicit VR Little Endian. A `bytes` value is written as it is.

    Raises:
        FilmFailedError: A value exceeds the length field of its VR.
        UnicodeEncodeError: `character_set` cannot encode a value.
    """
    file_meta = _encode_dataset(
        {
            "FileMetaInformationVersion": b"\0\1",
            "MediaStorageSOPClassUID": attributes["SOPClassUID"],
            "MediaStorageSOPInstanceUID": attributes["SOPInstanceUID"],
            "TransferSyntaxUID": ExplicitVRLittleEndian,
            "ImplementationClassUID": IMPLEMENTATION_CLASS_UID,
            "ImplementationVersionName": IMPLEMENTATION_VERSION_NAME,
        },
        UTF_8,
    )
    group_length = _encode_element("FileMetaInformationGroupLength", struct.pack("<L", len(file_meta)), UTF_8)
    declaration = {"SpecificCharacterSet": character_set.term} if character_set.term else {}
    dataset = _encode_dataset({**attributes, **declaration}, character_set)
    return _PREAMBLE_AND_PREFIX + group_length + file_meta + dataset


def sanitise_text(text: str) -> str:
    """Convert line breaks to CR LF and every other control character, which ST and UT may not hold, to a space."""
    return "\r\n".join(CONTROL_CHARACTERS.sub(" ", line) for line in text.splitlines()).strip()


@cache
def _get_definition(keyword: str) -> _ElementDefinition:
    tag = Tag(keyword)
    # An ambiguous VR such as "OB or OW" gets its first alternative, but a LUT can exceed the length field of US.
    vr = "OW" if keyword == "LUTData" else dictionary_VR(keyword)[:2]
    return _ElementDefinition(int(tag), struct.pack("<HH", tag.group, tag.element), vr)


def _encode_dataset(attributes: Attributes, character_set: CharacterSet) -> bytes:
    keywords = sorted(attributes, key=_get_definition)
    return b"".join([_encode_element(keyword, attributes[keyword], character_set) for keyword in keywords])


def _encode_element(keyword: str, value: AttributeValue, character_set: CharacterSet) -> bytes:
    """Encode one data element (PS3.5 7.1.2)."""
    _, encoded_tag, vr = _get_definition(keyword)
    data = _encode_value(value, vr, character_set)
    if vr in EXPLICIT_VR_LENGTH_32:
        return struct.pack("<4s2s2xL", encoded_tag, vr.encode(), len(data)) + data
    if len(data) > _MAX_SHORT_VALUE_BYTES:
        raise FilmFailedError(f"The film's {keyword} is too long for a report to hold. Correct it and resend.")
    return struct.pack("<4s2sH", encoded_tag, vr.encode(), len(data)) + data


def _encode_value(value: AttributeValue, vr: str, character_set: CharacterSet) -> bytes:
    """Encode a value field. Text is padded to an even length, and sequence items have defined lengths (PS3.5 7.5)."""
    if isinstance(value, str):
        value = character_set.encode_text(value, is_prose=vr in ("ST", "UT"))
    if isinstance(value, bytes):
        return value + (b"\0" if vr in ("UI", "OB") else b" ") if len(value) % 2 else value
    if isinstance(value, float | int):
        value = Numbers([value])
    if isinstance(value, Numbers):
        return struct.pack(f"<{len(value.values)}{_NUMBER_FORMATS[vr]}", *value.values)
    items = [_encode_dataset(item, character_set) for item in value]
    return b"".join([_ITEM_TAG + struct.pack("<L", len(item)) + item for item in items])
