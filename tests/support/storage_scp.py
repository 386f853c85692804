"""Runs cxrd's Storage SCP in the test's process, and builds and exchanges raw PDUs."""

import socket
import ssl
import struct
from contextlib import closing, contextmanager, suppress

import pytest
from pynetdicom import _config, dimse_messages

from cxrd.config import ListenerConfig
from cxrd.intake.dicom.storage_scp import StorageScp
from cxrd.intake.ingest import SpoolingIngestor
from cxrd.pipeline.study_completion import StudyCompletionTracker
from cxrd.storage.spool import Spool
from cxrd.system.loop import WakeupEvent
from tests.support.dicom_peers import open_association
from tests.support.images import make_chest_film, make_chest_pixels

# PDU types, PS3.8 9.3.1
A_ASSOCIATE_RQ, A_ASSOCIATE_AC, A_ASSOCIATE_RJ, P_DATA_TF, A_RELEASE_RQ, A_RELEASE_RP, A_ABORT = range(1, 8)
PDU_HEADER = struct.Struct(">BxL")
SUCCESS_STATUS_ELEMENT = struct.pack("<HHLH", 0x0000, 0x0900, 2, 0x0000)
_SOCKET_TIMEOUT_S = 30


@contextmanager
def restore_pynetdicom():
    """Undo `patch_dataset_files` on exit. It affects the whole process."""
    with pytest.MonkeyPatch.context() as patch:
        for module, name in [
            (_config, "STORE_RECV_CHUNKED_DATASET"),
            (dimse_messages, "NamedTemporaryFile"),
            (dimse_messages, "write_file_meta_info"),
        ]:
            patch.setattr(module, name, getattr(module, name))
        yield


@contextmanager
def run_storage_scp(database, completion_tracker=None, *, min_free_mb=0, max_object_mb=100, **listener_settings):
    """Yield the port of a running StorageScp. No other SCP in this process can store objects meanwhile."""
    spool = Spool(database.directory, min_free_mb=min_free_mb, max_object_mb=max_object_mb)
    completion_tracker = completion_tracker or StudyCompletionTracker(5, WakeupEvent())
    ingestor = SpoolingIngestor(database, completion_tracker, spool, 10_000)
    with restore_pynetdicom(), closing(StorageScp(ListenerConfig(**{"port": 0} | listener_settings), ingestor)) as scp:
        scp.start()
        yield int(scp.address.rpartition(":")[2])


def make_small_film(**attributes):
    return make_chest_film(pixels=make_chest_pixels(size=20), **attributes)


def make_tls_options(context):
    """Return the options with which `open_association` uses the TLS `context`, which may be None."""
    return {"tls_args": (context, "cxrd")} if context else {}


def can_associate(port, context=None, **options):
    with open_association(port, **make_tls_options(context), **options) as association:
        return association.is_established


def connect_socket(port, source="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", port), _SOCKET_TIMEOUT_S, (source, 0))


def exchange_pdu(connection, data):
    """Send `data`, and return the response, whose first byte is its PDU type."""
    connection.sendall(data)
    return connection.recv(1 << 16)


def read_until_closed(connection):
    """Return all remaining data. Raises TimeoutError unless the peer closes the connection."""
    data = b""
    with suppress(ConnectionError, ssl.SSLError):
        while chunk := connection.recv(4096):
            data += chunk
    return data


def encode_pdu(pdu_type, body):
    return PDU_HEADER.pack(pdu_type, len(body)) + body


def encode_item(item_type, *parts):
    return struct.pack(">BxH", item_type, sum(map(len, parts))) + b"".join(parts)


def replace_user_information(pdu, items):
    """Return the A-ASSOCIATE-RQ or A-ASSOCIATE-AC `pdu` with `items` instead of its user information item."""
    user_information_offset = pdu.index(b"\x51\0\0\4") - 4  # the maximum length is its first sub-item
    return encode_pdu(pdu[0], pdu[PDU_HEADER.size : user_information_offset] + items)


def _encode_field(value):
    return struct.pack(">H", len(value)) + value


def _encode_user_information(*sub_items):
    return encode_item(0x50, encode_item(0x51, struct.pack(">L", 16384)), encode_item(0x52, b"2.25.1"), *sub_items)


_CR_CLASS_FIELD = _encode_field(b"1.2.840.10008.5.1.4.1.1.1")
MINIMAL_USER_INFORMATION = _encode_user_information()
# Variants that cxrd must treat like the minimal one. PS3.7 D.3.3 defines the sub-items.
USER_INFORMATION_VARIANTS = {
    "asynchronous operations": _encode_user_information(encode_item(0x53, bytes(4))),
    "both roles": _encode_user_information(encode_item(0x54, _CR_CLASS_FIELD, b"\1\1")),
    "extended negotiation": _encode_user_information(encode_item(0x56, _CR_CLASS_FIELD, b"\2\0\0\0\1\0")),
    "common extended negotiation": _encode_user_information(
        encode_item(0x57, _CR_CLASS_FIELD, _encode_field(b"1.2.840.10008.4.2"), _encode_field(b""))
    ),
    "user and passcode": _encode_user_information(
        encode_item(0x58, b"\2\1", _encode_field(b"user"), _encode_field(b"passcode"))
    ),
    "token": _encode_user_information(encode_item(0x58, b"\5\1", _encode_field(b"token"), _encode_field(b""))),
    "version name padded with NULs": _encode_user_information(encode_item(0x55, b"ROOM\0\0")),
    "long version name in Latin-1": _encode_user_information(encode_item(0x55, b"R\xf6ntgenstation 12.0")),
    "unknown sub-item": _encode_user_information(encode_item(0x7F, b"vendor")),
    "unknown item": MINIMAL_USER_INFORMATION + encode_item(0x7F, b"vendor"),
    "no maximum length": encode_item(0x50, encode_item(0x52, b"2.25.1")),
}
