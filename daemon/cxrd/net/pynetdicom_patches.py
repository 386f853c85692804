"""Every use of pynetdicom's private members and internal objects. No other module may touch them.

tests/daemon/net/test_pynetdicom_patches.py checks each member against the installed version of pynetdicom.
"""

import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from typing import Any, Protocol, cast

from pydicom.dataset import FileMetaDataset
from pynetdicom import _config, dimse_messages
from pynetdicom.ae import ApplicationEntity
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import C_GET, C_STORE
from pynetdicom.dul import DULServiceProvider
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.transport import RequestHandler, ThreadedAssociationServer

from cxrd.implementation import IMPLEMENTATION_CLASS_UID, IMPLEMENTATION_VERSION_NAME
from cxrd.net.command_sets import decode_get_response, encode_get_request, encode_store_response
from cxrd.net.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RQ, CHUNK_BYTES, normalise_associate_pdu, read_at_least
from cxrd.net.sockets import shutdown_socket
from cxrd.net.tls import TlsSocket

_TIMER_POLL_INTERVAL_S = 0.01
# States and events of the upper layer state machine, PS3.8 9.2.1 and 9.2.3
_STATE_ESTABLISHED = "Sta6"
_STATE_AWAITING_CLOSE = "Sta13"
_EVENT_CONNECTION_CLOSED = "Evt17"
# The message control headers of a last fragment, and the length and context ID before one (PS3.8 E.2 and 9.3.5.1)
_WHOLE_COMMAND, _WHOLE_DATA_SET = b"\x03", b"\x02"
_PDV_PREFIX_BYTES = 5


class DatasetFile(Protocol):
    """Receives a C-STORE data set. It must also have the members of a NamedTemporaryFile that pynetdicom uses."""

    def write_file_meta(self, file_meta: FileMetaDataset) -> None: ...


def create_application_entity(ae_title: str, timeout_s: float) -> ApplicationEntity:
    """Return an application entity with cxrd's implementation identification, and `timeout_s` for every timeout."""
    _config.LOG_HANDLER_LEVEL = "none"  # the standard handlers format every PDU for a log that is discarded
    _config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
    entity = ApplicationEntity(ae_title)
    entity.implementation_class_uid = IMPLEMENTATION_CLASS_UID
    entity.implementation_version_name = IMPLEMENTATION_VERSION_NAME
    entity.connection_timeout = entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = timeout_s
    return entity


def create_acceptor_association(handler: RequestHandler) -> Association:
    """Return an association for the connection of `handler`, without starting it."""
    return handler._create_association()


def run_association(association: Association) -> None:
    """Start an acceptor's association, and block until both of its threads have ended."""
    association.start()
    association.join()
    association.dul.kill_dul()
    association.dul.join()


def cancel_request_wait(association: Association) -> None:
    """Wake an acceptor that is still waiting for its A-ASSOCIATE-RQ after the connection has closed."""
    if association.requestor.primitive is None:
        association.dul.to_user_queue.put(cast(Any, None))


def disable_scp_reactor(association: Association) -> None:
    """Prevent a requestor's thread from serving requests, of which the peer sends none.

    Each send would wait for that thread to pause, and occasionally the thread would consume the response.
    """
    cast(Any, association)._run_reactor = lambda: None
    association._is_paused = True


def assume_scp_role(association: Association) -> None:
    """Let a requestor serve the C-STORE requests of a C-GET, whether or not the peer has confirmed that role."""
    for context in association.accepted_contexts:
        context._as_scp = True


def use_command_set_codec(association: Association) -> None:
    """Make a C-GET requestor use `cxrd.net.command_sets` for each message that it supports and that needs one PDU."""
    dimse = cast(Any, association.dimse)
    original_send, original_receive = dimse.send_msg, dimse.receive_primitive

    def send_message(primitive: object, context_id: int) -> None:
        values = []
        if isinstance(primitive, C_STORE):
            values = [_WHOLE_COMMAND + encode_store_response(primitive)]
        elif isinstance(primitive, C_GET) and primitive.Identifier:
            values = [_WHOLE_COMMAND + encode_get_request(primitive), _WHOLE_DATA_SET + primitive.Identifier.getvalue()]
        if not values or 0 < dimse.maximum_pdu_size < max(map(len, values)) + _PDV_PREFIX_BYTES:
            original_send(primitive, context_id)
            return
        for value in values:
            data = P_DATA()
            data.presentation_data_value_list.append((context_id, value))
            association.dul.send_pdu(data)

    def receive_data(data: P_DATA) -> None:
        if dimse.message is None and len(data.presentation_data_value_list) == 1:
            ((context_id, value),) = data.presentation_data_value_list
            if value.startswith(_WHOLE_COMMAND) and (response := decode_get_response(value[1:])):
                dimse.msg_queue.put((context_id, response))
                return
        original_receive(data)

    dimse.send_msg, dimse.receive_primitive = send_message, receive_data


def get_connection(association: Association) -> socket.socket:
    """Return the socket of a connected association."""
    return cast(socket.socket, cast(Any, association.dul).socket.socket)


def shutdown_server(server: ThreadedAssociationServer) -> None:
    """Stop and close a running server that was created with `make_server`."""
    server.ae._servers.append(server)  # `shutdown` removes it from this list, which only `start_server` fills
    server.shutdown()


def abort_associations() -> None:
    """Close every DICOM connection of this process, including those still connecting, whose threads delay its exit."""
    for thread in threading.enumerate():
        if isinstance(thread, DULServiceProvider):
            thread.kill_dul()
            if thread.socket and (connection := thread.socket.socket):
                shutdown_socket(connection)


def patch_dataset_files() -> None:
    """Make pynetdicom write each received data set to a file from `DulAdapter.set_dataset_file_factory`.

    This affects the whole process. pynetdicom's temporary file would be in /tmp, and on a full disk the association
    would be aborted instead of receiving status A700.
    """

    def create_file(**_: object) -> DatasetFile:
        dul = cast(Any, threading.current_thread())  # messages are decoded in the association's DUL thread
        return cast(DatasetFile, dul.create_dataset_file())

    def write_file_meta(file: DatasetFile, file_meta: FileMetaDataset) -> None:
        file.write_file_meta(file_meta)

    _config.STORE_RECV_CHUNKED_DATASET = True
    cast(Any, dimse_messages).NamedTemporaryFile = create_file
    cast(Any, dimse_messages).write_file_meta_info = write_file_meta


def get_dataset_file(event: Event) -> DatasetFile | None:
    """Return the file that received the data set of a C-STORE request, or None if the request has no data set."""
    return cast(DatasetFile | None, event.request._dataset_file)


class DulAdapter:
    """Replaces the reads and the polling of an association's DUL thread, which reads 4 KB at a time and sleeps.

    Close it after the association has ended. `read_error` is the error that ended reading, which pynetdicom only logs.
    `buffer` holds the bytes that were received from `connection` and not yet consumed.
    """

    def __init__(self, association: Association) -> None:
        self.read_error: OSError | None = None
        self.connection = get_connection(association)
        self.buffer = bytearray()
        self._dimse = association.dimse
        self._wakeup_file = FileIO(os.eventfd(0), "r+")
        self._dul = dul = cast(Any, association.dul)
        self._original_poll = dul._is_transport_event
        self._original_send = dul.send_pdu
        self._original_decode = dul._decode_pdu
        dul._is_transport_event = self._poll_transport
        dul.send_pdu = self._send_pdu
        dul._decode_pdu = self._decode_normalised_pdu
        dul.socket.recv = self._read_bytes
        dul._run_loop_delay = 0

    def close(self) -> None:
        self._wakeup_file.close()

    def set_dataset_file_factory(self, factory: Callable[[], DatasetFile]) -> None:
        """Set the function that creates a file for each data set. It requires `patch_dataset_files`."""
        self._dul.create_dataset_file = factory

    def get_current_dataset_file(self) -> DatasetFile | None:
        """Return the file of the message that is being received, if it has one."""
        message = self._dimse.message
        return cast(DatasetFile | None, message._data_set_file) if message else None

    def get_buffered_message_bytes(self) -> int:
        """Return how much of the message that is being received pynetdicom holds in memory."""
        message = cast(Any, self._dimse.message)
        return int(message.encoded_command_set.tell() + message.data_set.tell()) if message else 0

    def has_queued_request(self) -> bool:
        """Return whether the association is established and a complete request is waiting to be served."""
        return not self._dimse.msg_queue.empty() and self._dul.state_machine.current_state == _STATE_ESTABLISHED

    def restart_idle_timer(self) -> None:
        self._dul._idle_timer.restart()

    def should_pause_reading(self) -> bool:
        """Return whether the peer's next PDU must stay unread for now. For subclasses to override."""
        return False

    def prepare_read(self) -> None:
        """Run before each read. An OSError closes the connection. For subclasses to override."""

    def _decode_normalised_pdu(self, pdu: bytearray) -> object:
        is_associate_pdu = pdu[0] in (A_ASSOCIATE_RQ, A_ASSOCIATE_AC)
        return self._original_decode(normalise_associate_pdu(pdu) if is_associate_pdu else pdu)

    def _send_pdu(self, primitive: object) -> None:
        self._original_send(primitive)
        with suppress(ValueError):  # the adapter is closed
            self._wakeup_file.write((1).to_bytes(8, "little"))

    def _poll_transport(self) -> bool:
        """Read the peer's next PDU if it arrives before there is something to send. Return whether there was input."""
        if not self._dul.event_queue.empty():
            return False
        if self.should_pause_reading():
            self._wait_for_activity()
            return False
        if self.buffer:
            self._dul._read_pdu_data()
            return True
        if self._dul.state_machine.current_state != _STATE_AWAITING_CLOSE:  # where pynetdicom closes the connection
            self._wait_for_activity(self.connection)
            if isinstance(self.connection, TlsSocket):
                return self._poll_tls(self.connection)
        return bool(self._original_poll())

    def _wait_for_activity(self, *connections: socket.socket) -> None:
        """Block until one of `connections` is readable, there is a PDU to send, or the timers must be checked."""
        with suppress(OSError, ValueError):  # the socket is closed, which pynetdicom detects next
            watched: list[socket.socket | FileIO] = [*connections, self._wakeup_file]
            readable, _, _ = select.select(watched, [], [], _TIMER_POLL_INTERVAL_S)
            if self._wakeup_file in readable:
                self._wakeup_file.read(8)

    def _poll_tls(self, connection: TlsSocket) -> bool:
        """Poll without blocking: a readable TLS socket may hold no PDU, and waiting for one would delay sending.

        CHUNK_BYTES exceeds a TLS record, so no data remains in OpenSSL's buffer, where `select` cannot detect it.
        """
        try:
            chunk = connection.read_available(CHUNK_BYTES)
        except OSError as error:
            self.read_error = error
            chunk = b""
        if chunk is None:
            return False
        if chunk:
            self.buffer += chunk
            self._dul._read_pdu_data()
        else:
            self._dul.event_queue.put(_EVENT_CONNECTION_CLOSED)
        return True

    def _read_bytes(self, size: int) -> bytearray:
        """Return `size` bytes, or fewer if the peer has closed the connection."""
        try:
            self.prepare_read()
            read_at_least(self.connection, self.buffer, size)
        except OSError as error:
            self.read_error = error
            raise
        data = self.buffer[:size]
        del self.buffer[:size]
        return data
