"""Reads and normalises the PDUs of the DICOM upper layer protocol (PS3.8 9.3)."""

import errno
import socket
import struct
import time
from collections.abc import Iterator
from typing import cast

CHUNK_BYTES = 1 << 18  # large enough to amortise a system call, and small enough to stay in the CPU cache
PDU_HEADER = struct.Struct(">BxL")  # type and length
# PDU types
A_ASSOCIATE_RQ = 1
A_ASSOCIATE_AC = 2
P_DATA_TF = 4

_MAX_PDU_BYTES = 1 << 26  # far above the announced maximum length, because some senders ignore that
# The layout of A-ASSOCIATE-RQ and A-ASSOCIATE-AC, PS3.8 9.3.2 and 9.3.3
_AE_TITLES = slice(10, 42)
_FIRST_ITEM_OFFSET = 74
_ITEM_HEADER = struct.Struct(">BxH")  # type and length
_CONTEXT_ITEM_TYPES = (0x10, 0x20, 0x21)  # application context, and requested and accepted presentation context
_USER_INFORMATION_ITEM_TYPE = 0x50
_MAXIMUM_LENGTH_ITEM_TYPE = 0x51
_UNLIMITED_LENGTH_ITEM = _ITEM_HEADER.pack(_MAXIMUM_LENGTH_ITEM_TYPE, 4) + bytes(4)


def read_at_least(connection: socket.socket, buffer: bytearray, size: int) -> bool:
    """Append to `buffer` until it holds at least `size` bytes. Return False if the peer closes the connection first.

    The socket's timeout applies to the whole call, so a peer cannot extend it by sending single bytes.
    """
    if size > _MAX_PDU_BYTES:
        raise OSError(errno.EMSGSIZE, f"a PDU of {size:,} bytes exceeds the limit of {_MAX_PDU_BYTES >> 20} MiB")
    if len(buffer) >= size:
        return True
    deadline = time.monotonic() + cast(float, connection.gettimeout())
    while True:
        # DCMTK writes a PDU in parts and leaves Nagle's algorithm on, so a delayed ACK would cost 40 ms for each.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        chunk = connection.recv(CHUNK_BYTES)
        if not chunk:
            return False
        buffer += chunk
        if len(buffer) >= size:
            return True
        if time.monotonic() > deadline:
            raise TimeoutError


def normalise_associate_pdu(pdu: bytearray) -> bytearray:
    """Return an A-ASSOCIATE-RQ or A-ASSOCIATE-AC with only its contexts and its maximum length.

    pynetdicom aborts on an AE title or version name that is padded with NULs, and on an unknown item, which
    PS3.8 9.3.1 says to skip.
    """
    pdu[_AE_TITLES] = pdu[_AE_TITLES].replace(b"\0", b" ")
    body = pdu[PDU_HEADER.size : _FIRST_ITEM_OFFSET]
    maximum_length_item = _UNLIMITED_LENGTH_ITEM
    for item in _iter_items(pdu, _FIRST_ITEM_OFFSET):
        if item[0] in _CONTEXT_ITEM_TYPES:
            body += item
        elif item[0] == _USER_INFORMATION_ITEM_TYPE:
            maximum_length_item = _find_maximum_length_item(item) or maximum_length_item
    body += _ITEM_HEADER.pack(_USER_INFORMATION_ITEM_TYPE, len(maximum_length_item)) + maximum_length_item
    return bytearray(PDU_HEADER.pack(pdu[0], len(body))) + body


def _find_maximum_length_item(user_information: bytearray) -> bytes | None:
    for item in _iter_items(user_information, _ITEM_HEADER.size):
        if item[0] == _MAXIMUM_LENGTH_ITEM_TYPE:
            return bytes(item)
    return None


def _iter_items(data: bytearray, offset: int) -> Iterator[bytearray]:
    """Yield each item from `offset` on, with its header. The first byte of an item is its type."""
    while offset + _ITEM_HEADER.size <= len(data):
        _, length = _ITEM_HEADER.unpack_from(data, offset)
        end = offset + _ITEM_HEADER.size + length
        yield data[offset:end]
        offset = end
