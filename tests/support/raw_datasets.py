"""Data sets parsed from bytes that no DICOM writer has validated."""

import io
import struct

from pydicom.datadict import dictionary_VR
from pydicom.filereader import read_dataset
from pydicom.tag import Tag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32


def make_raw_dataset(*, implicit_vr=False, **attributes):
    """Encode `attributes` in little endian and parse the result.

    A value is bytes, or a list of dicts for a sequence, or None to omit the attribute.
    """
    return read_dataset(io.BytesIO(_encode_attributes(attributes, implicit_vr)), implicit_vr, True)


def _encode_attributes(attributes, implicit_vr):
    keywords = sorted((keyword for keyword, value in attributes.items() if value is not None), key=Tag)
    return b"".join(_encode_element(keyword, attributes[keyword], implicit_vr) for keyword in keywords)


def _encode_element(keyword, value, implicit_vr):
    if isinstance(value, list):
        items = [_encode_attributes(item, implicit_vr) for item in value]
        value = b"".join(struct.pack("<HHI", 0xFFFE, 0xE000, len(item)) + item for item in items)
    value += b" " * (len(value) % 2)
    tag, vr = Tag(keyword), dictionary_VR(keyword)
    if implicit_vr:
        return struct.pack("<HHI", tag.group, tag.element, len(value)) + value
    layout = "<HH2s2xI" if vr in EXPLICIT_VR_LENGTH_32 else "<HH2sH"
    return struct.pack(layout, tag.group, tag.element, vr.encode(), len(value)) + value
