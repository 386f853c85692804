"""As much of the DICOM upper layer as C-STORE needs (PS3.8 9.3, PS3.7 9.3.1), on a blocking socket.

pynetdicom polls every association from two threads, which would use more CPU than the daemon under test.
"""

import socket
import struct
from enum import IntEnum

from pydicom.uid import ExplicitVRLittleEndian

_APPLICATION_CONTEXT = b"1.2.840.10008.3.1.1.1"
_IMPLEMENTATION_UID = b"2.25.1"
_MAX_FRAGMENT_BYTES = 8000  # below the daemon's `max_pdu_bytes`, and so that a film takes several PDUs
_ASSOCIATION_HEADER = struct.Struct(">H2x16s16s32x")
_IS_COMMAND, _IS_LAST = 1, 2  # bits of the message control header
_NO_DATA_SET = 0x0101


class PduType(IntEnum):
    ASSOCIATE_REQUEST = 1
    ASSOCIATE_ACCEPT = 2
    ASSOCIATE_REJECT = 3
    DATA = 4
    RELEASE_REQUEST = 5
    RELEASE_RESPONSE = 6
    ABORT = 7


class _Element(IntEnum):
    """Element numbers in the command group."""

    SOP_CLASS_UID = 0x0002
    COMMAND_FIELD = 0x0100
    MESSAGE_ID = 0x0110
    RESPONDED_MESSAGE_ID = 0x0120
    PRIORITY = 0x0700
    DATA_SET_TYPE = 0x0800
    STATUS = 0x0900
    SOP_INSTANCE_UID = 0x1000


class DimseConnection:
    """One association, in either role, with Explicit VR Little Endian. Methods raise OSError once it has ended."""

    def __init__(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._context_ids = {}
        self._request = None

    def request_association(self, calling_ae_title, called_ae_title, sop_class_uids):
        self._context_ids = {uid: 2 * index + 1 for index, uid in enumerate(sop_class_uids)}
        contexts = [
            _encode_item(0x20, bytes([context_id, 0, 0, 0]), _encode_item(0x30, uid.encode()), _encode_syntax())
            for uid, context_id in self._context_ids.items()
        ]
        header = _ASSOCIATION_HEADER.pack(1, called_ae_title.encode().ljust(16), calling_ae_title.encode().ljust(16))
        self.send_pdu(PduType.ASSOCIATE_REQUEST, _encode_association(header, contexts))
        self._receive_pdu(PduType.ASSOCIATE_ACCEPT)

    def send_store_request(self, sop_class_uid, sop_instance_uid, data_set, *, is_truncated=False):
        """Return the status. With `is_truncated`, close the connection after the data set's first fragment."""
        command = {
            _Element.SOP_CLASS_UID: sop_class_uid.encode(),
            _Element.COMMAND_FIELD: 0x0001,
            _Element.MESSAGE_ID: 1,
            _Element.PRIORITY: 0,
            _Element.DATA_SET_TYPE: 0,
            _Element.SOP_INSTANCE_UID: sop_instance_uid.encode(),
        }
        context_id = self._context_ids[sop_class_uid]
        self._send_fragment(context_id, _IS_COMMAND | _IS_LAST, _encode_command(command))
        for offset in range(0, len(data_set), _MAX_FRAGMENT_BYTES):
            is_last = offset + _MAX_FRAGMENT_BYTES >= len(data_set)
            self._send_fragment(context_id, _IS_LAST * is_last, data_set[offset : offset + _MAX_FRAGMENT_BYTES])
            if is_truncated:
                self._connection.shutdown(socket.SHUT_RDWR)
        _, response, _ = self._receive_message(has_data_set=False)
        return int.from_bytes(response[_Element.STATUS], "little")

    def release_association(self):
        self.send_pdu(PduType.RELEASE_REQUEST, bytes(4))
        self._receive_pdu(PduType.RELEASE_RESPONSE)

    def negotiate_association(self, *, is_accepted):
        request = self._receive_pdu(PduType.ASSOCIATE_REQUEST)
        if not is_accepted:
            self.send_pdu(PduType.ASSOCIATE_REJECT, bytes([0, 1, 1, 3]))  # calling AE title not recognised
            raise ConnectionRefusedError
        contexts, offset = [], _ASSOCIATION_HEADER.size
        while offset < len(request):
            item_type, length = struct.unpack_from(">BxH", request, offset)
            item = request[offset + 4 : offset + 4 + length]
            if item_type == 0x20:
                result = 0 if _encode_syntax() in item else 4  # 4: transfer syntaxes not supported
                contexts.append(_encode_item(0x21, bytes([item[0], 0, result, 0]), _encode_syntax()))
            offset += 4 + length
        self.send_pdu(PduType.ASSOCIATE_ACCEPT, _encode_association(request[: _ASSOCIATION_HEADER.size], contexts))

    def receive_store_request(self):
        """Return the SOP Instance UID and the data set of the next request."""
        context_id, command, data_set = self._receive_message(has_data_set=True)
        self._request = context_id, command
        return command[_Element.SOP_INSTANCE_UID].rstrip(b"\0").decode(), data_set

    def send_store_response(self, status):
        context_id, request = self._request
        command = {
            _Element.SOP_CLASS_UID: request[_Element.SOP_CLASS_UID],
            _Element.COMMAND_FIELD: 0x8001,
            _Element.RESPONDED_MESSAGE_ID: request[_Element.MESSAGE_ID],
            _Element.DATA_SET_TYPE: _NO_DATA_SET,
            _Element.STATUS: status,
            _Element.SOP_INSTANCE_UID: request[_Element.SOP_INSTANCE_UID],
        }
        self._send_fragment(context_id, _IS_COMMAND | _IS_LAST, _encode_command(command))

    def send_pdu(self, pdu_type, body):
        self._connection.sendall(struct.pack(">BxI", pdu_type, len(body)) + body)

    def _send_fragment(self, context_id, control_header, fragment):
        self.send_pdu(PduType.DATA, struct.pack(">IBB", len(fragment) + 2, context_id, control_header) + fragment)

    def _receive_pdu(self, expected_type):
        pdu_type, length = struct.unpack(">BxI", self._receive_bytes(6))
        body = self._receive_bytes(length)
        if pdu_type == expected_type:
            return body
        if pdu_type == PduType.RELEASE_REQUEST:
            self.send_pdu(PduType.RELEASE_RESPONSE, bytes(4))
        raise ConnectionAbortedError(f"received PDU type {pdu_type}, expected {expected_type}")

    def _receive_bytes(self, byte_count):
        data = b""
        while len(data) < byte_count:
            if not (chunk := self._connection.recv(byte_count - len(data))):
                raise ConnectionResetError
            data += chunk
        return data

    def _receive_message(self, *, has_data_set):
        """Return the presentation context ID, the command's values by element number, and the data set."""
        command = data_set = b""
        while True:
            body, offset = self._receive_pdu(PduType.DATA), 0
            while offset < len(body):
                length, context_id, control_header = struct.unpack_from(">IBB", body, offset)
                fragment = body[offset + 6 : offset + 4 + length]
                if control_header & _IS_COMMAND:
                    command += fragment
                else:
                    data_set += fragment
                if control_header == (_IS_LAST if has_data_set else _IS_LAST | _IS_COMMAND):
                    return context_id, _decode_command(command), data_set
                offset += 4 + length


def _encode_item(item_type, *parts):
    body = b"".join(parts)
    return struct.pack(">BxH", item_type, len(body)) + body


def _encode_syntax():
    return _encode_item(0x40, ExplicitVRLittleEndian.encode())


def _encode_association(header, contexts):
    maximum_length, implementation = (
        _encode_item(0x51, struct.pack(">I", 16382)),
        _encode_item(0x52, _IMPLEMENTATION_UID),
    )
    user_information = _encode_item(0x50, maximum_length, implementation)
    return b"".join([header, _encode_item(0x10, _APPLICATION_CONTEXT), *contexts, user_information])


def _encode_command(values):
    """`values` maps element numbers, in ascending order, to bytes or to 16-bit integers."""
    body = b""
    for element, value in values.items():
        encoded = value + bytes(len(value) % 2) if isinstance(value, bytes) else value.to_bytes(2, "little")
        body += struct.pack("<HHI", 0, element, len(encoded)) + encoded
    return struct.pack("<HHII", 0, 0, 4, len(body)) + body


def _decode_command(command):
    values, offset = {}, 0
    while offset < len(command):
        element, length = struct.unpack_from("<2xHI", command, offset)
        values[element] = command[offset + 8 : offset + 8 + length]
        offset += 8 + length
    return values
