"""Encodes and decodes the command sets that a C-GET repeats for every study (PS3.7 6.3.1, 9.3.1 and 9.3.3).

pynetdicom builds a pydicom data set for each and encodes it twice, which costs more than checking a small film.
"""

import struct
from collections.abc import Mapping

from pynetdicom.dimse_primitives import C_GET, C_STORE

_ELEMENT_HEADER = struct.Struct("<HHL")
# Element numbers in group 0000, PS3.7 E.1
_GROUP_LENGTH = 0x0000
_AFFECTED_SOP_CLASS_UID = 0x0002
_COMMAND_FIELD = 0x0100
_MESSAGE_ID = 0x0110
_MESSAGE_ID_BEING_RESPONDED_TO = 0x0120
_PRIORITY = 0x0700
_DATA_SET_TYPE = 0x0800
_STATUS = 0x0900
_AFFECTED_SOP_INSTANCE_UID = 0x1000
_GET_RESPONSE_KEYWORDS = {
    _MESSAGE_ID_BEING_RESPONDED_TO: "MessageIDBeingRespondedTo",
    _STATUS: "Status",
    0x1020: "NumberOfRemainingSuboperations",
    0x1021: "NumberOfCompletedSuboperations",
    0x1022: "NumberOfFailedSuboperations",
    0x1023: "NumberOfWarningSuboperations",
}
_C_STORE_RSP, _C_GET_RQ, _C_GET_RSP = 0x8001, 0x0010, 0x8010
_HAS_DATA_SET, _NO_DATA_SET = 0x0001, 0x0101


def encode_get_request(request: C_GET) -> bytes:
    return _encode_elements(
        {
            _AFFECTED_SOP_CLASS_UID: request.AffectedSOPClassUID,
            _COMMAND_FIELD: _C_GET_RQ,
            _MESSAGE_ID: request.MessageID,
            _PRIORITY: request.Priority,
            _DATA_SET_TYPE: _HAS_DATA_SET,
        }
    )


def encode_store_response(response: C_STORE) -> bytes:
    """Encode a response that has none of the optional fields of a failure."""
    return _encode_elements(
        {
            _AFFECTED_SOP_CLASS_UID: response.AffectedSOPClassUID,
            _COMMAND_FIELD: _C_STORE_RSP,
            _MESSAGE_ID_BEING_RESPONDED_TO: response.MessageIDBeingRespondedTo,
            _DATA_SET_TYPE: _NO_DATA_SET,
            _STATUS: response.Status,
            _AFFECTED_SOP_INSTANCE_UID: response.AffectedSOPInstanceUID,
        }
    )


def decode_get_response(command_set: bytes) -> C_GET | None:
    """Return the status and counts of a well-formed C-GET response without a data set, or None for anything else."""
    numbers, offset = {}, 0
    while offset + _ELEMENT_HEADER.size <= len(command_set):
        group, element, length = _ELEMENT_HEADER.unpack_from(command_set, offset)
        offset += _ELEMENT_HEADER.size + length
        if group == 0 and length == 2:
            numbers[element] = int.from_bytes(command_set[offset - length : offset], "little")
    message_type = (numbers.get(_COMMAND_FIELD), numbers.get(_DATA_SET_TYPE))
    if offset != len(command_set) or message_type != (_C_GET_RSP, _NO_DATA_SET):
        return None
    response = C_GET()
    for element, keyword in _GET_RESPONSE_KEYWORDS.items():
        setattr(response, keyword, numbers.get(element))
    return response


def _encode_elements(value_by_element: Mapping[int, int | str | None]) -> bytes:
    """Encode each integer as a US and each string as a UI, after the group's length. None omits an element."""
    body = b""
    for element, value in value_by_element.items():
        if value is not None:
            data = struct.pack("<H", value) if isinstance(value, int) else value.encode("latin-1")
            data += b"\0" * (len(data) % 2)
            body += _ELEMENT_HEADER.pack(0, element, len(data)) + data
    return _ELEMENT_HEADER.pack(0, _GROUP_LENGTH, 4) + struct.pack("<L", len(body)) + body
