"""Accessors for DICOM attribute values. An absent, empty or malformed attribute reads as an empty value.

Importing this module registers two character sets with pydicom, for every data set that the process parses afterwards.
"""

import math
from collections.abc import MutableSequence
from contextlib import suppress
from functools import cache
from typing import Any

from pydicom import Dataset, config
from pydicom.charset import CODES_TO_ENCODINGS, convert_encodings, decode_bytes, default_encoding, python_encoding
from pydicom.datadict import dictionary_VR
from pydicom.tag import BaseTag, Tag
from pydicom.uid import UID
from pydicom.valuerep import DEFAULT_CHARSET_VR, TEXT_VR_DELIMS

from cxrd_models.errors import FilmFailedError

UNDECLARED_CODEC = default_encoding  # Latin-1, which decodes any bytes reversibly

_PADDING = " \0"
_SINGLE_VALUE_VRS = {"LT", "ST", "UT"}  # in these, a backslash is text and not a delimiter

# pydicom lacks Latin-9 and would decode it as Latin-1, which turns "œdema" into "½dema".
python_encoding["ISO_IR 203"] = python_encoding["ISO 2022 IR 203"] = CODES_TO_ENCODINGS[b"\x1b-b"] = "iso8859_15"
# With its own name for this codec, pydicom would leave the escape sequence in the text.
python_encoding["ISO 2022 IR 58"] = CODES_TO_ENCODINGS[b"\x1b$)A"] = "gb2312"


def get_string(dataset: Dataset, keyword: str, *, exact: bool = False) -> str:
    """Return the attribute's values joined by backslashes, or "" if it is absent or is a sequence.

    Padding is stripped from both ends of each value. With `exact`, for identifiers that are copied to an output, only
    the padding at the end of the attribute is stripped. Bytes that are invalid in the character set become U+FFFD.
    If the data set declares no character set, a value is decoded as UTF-8 if it is valid, and otherwise as Latin-1.

    The raw bytes are decoded here, because pydicom's conversion runs validators whose warnings quote the value and
    cannot be disabled for one thread.
    """
    value, vr = _get_stored_value(dataset, keyword)
    if value is None or vr == "SQ":
        return ""
    if isinstance(value, bytes):
        text = _decode_text(dataset, value, vr)
    elif isinstance(value, MutableSequence):
        text = "\\".join(map(str, value))
    else:
        text = str(value)
    if exact:
        return text.rstrip(_PADDING)
    if vr in _SINGLE_VALUE_VRS:
        return text.strip(_PADDING)
    return "\\".join(part.strip(_PADDING) for part in text.split("\\"))


def get_raw_bytes(dataset: Dataset, keyword: str) -> bytes | None:
    """Return a string attribute's bytes without trailing padding, or None if it is absent or already decoded."""
    value, vr = _get_stored_value(dataset, keyword)
    return value.rstrip(_PADDING.encode()) if isinstance(value, bytes) and vr != "SQ" else None


def list_codecs(dataset: Dataset) -> list[str]:
    """Return the Python codecs of Specific Character Set: [UNDECLARED_CODEC] if it is absent, ASCII or unknown."""
    # The original character set of a sequence item is inherited from its parent.
    encodings = dataset.original_character_set or convert_encodings(dataset.get("SpecificCharacterSet"))
    return [encodings] if isinstance(encodings, str) else list(encodings)


def get_code_string(dataset: Dataset, keyword: str) -> str:
    """Return `get_string` in upper case, for comparison with defined terms."""
    return get_string(dataset, keyword).upper()


def get_items(dataset: Dataset, keyword: str, *, strict: bool = False) -> list[Dataset]:
    """Return a sequence's items, or an empty list if the attribute is absent or is not a sequence.

    A sequence that cannot be parsed raises FilmFailedError if `strict`, and otherwise reads as empty.
    """
    _, vr = _get_stored_value(dataset, keyword)
    if vr != "SQ":
        return []
    tag, _ = _lookup_keyword(keyword)
    try:
        items = dataset[tag].value
    except Exception as error:  # pydicom parses a sequence on first access, and raises many exception types.
        if strict:
            reason = f"The {keyword} is damaged ({type(error).__name__}). Export the film again."
            raise FilmFailedError(reason) from None
        return []
    return [item for item in items if isinstance(item, Dataset)] if isinstance(items, MutableSequence) else []


def get_values(dataset: Dataset, keyword: str) -> list[Any]:
    """Return the attribute's values as pydicom converts them."""
    try:
        value = dataset.get(keyword)
    except Exception:  # pydicom converts a value on first access, and raises many exception types.
        return []
    if value is None:
        return []
    return list(value) if isinstance(value, MutableSequence) else [value]


def get_numbers(dataset: Dataset, keyword: str) -> list[float]:
    """Return the attribute's values, or an empty list unless all of them are finite numbers."""
    try:
        numbers = [float(value) for value in get_values(dataset, keyword)]
    except (TypeError, ValueError):
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def get_first_number(dataset: Dataset, keyword: str, default: float) -> float:
    numbers = get_numbers(dataset, keyword)
    return numbers[0] if numbers else default


def get_integer(dataset: Dataset, keyword: str, default: int = 0) -> int:
    return int(get_first_number(dataset, keyword, default))


def get_uid_name(value: str) -> str:
    """Return the standard's name for a UID. An unknown value is not echoed, because callers log the result."""
    name = UID(value, validation_mode=config.IGNORE).name
    return "a private UID" if name == value else name


def get_sop_class_uid(header: Dataset) -> str:
    """Return the SOP Class UID of the data set, or else that of its file meta information."""
    file_meta = getattr(header, "file_meta", header)
    return get_code_string(header, "SOPClassUID") or get_code_string(file_meta, "MediaStorageSOPClassUID")


@cache
def _lookup_keyword(keyword: str) -> tuple[BaseTag, str]:
    return Tag(keyword), dictionary_VR(keyword)


def _get_stored_value(dataset: Dataset, keyword: str) -> tuple[Any, str]:
    """Return the attribute's value and VR without converting it, or (None, "") if it is absent."""
    tag, dictionary_vr = _lookup_keyword(keyword)
    try:
        element = dataset.get_item(tag)
    except Exception:  # pydicom converts an empty element even here, which fails if its VR is invalid.
        return None, ""
    if element is None:
        return None, ""
    return element.value, dictionary_vr if element.VR in (None, "UN") else str(element.VR)


def _decode_text(dataset: Dataset, value: bytes, vr: str) -> str:
    if vr in DEFAULT_CHARSET_VR:  # Specific Character Set does not apply to these (PS3.5 6.1.2.3).
        return value.decode(default_encoding)
    codecs = list_codecs(dataset)
    if codecs == [UNDECLARED_CODEC] and not value.isascii():
        with suppress(UnicodeDecodeError):
            return value.decode()
    try:
        return decode_bytes(value, codecs, TEXT_VR_DELIMS)
    except (LookupError, ValueError):  # pydicom accepts any Python codec as a character set, such as "hex".
        return value.decode("ascii", errors="replace")
