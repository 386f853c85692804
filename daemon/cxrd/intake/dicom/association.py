"""Handles each TCP connection to the DICOM listener, from accept to close: access control, TLS and the association."""

import logging
import socket
import ssl
from collections.abc import Callable
from enum import Enum
from typing import Any, cast

from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import A_ASSOCIATE, A_RELEASE
from pynetdicom.presentation import PresentationContext
from pynetdicom.transport import RequestHandler, ThreadedAssociationServer

from cxrd.config import ListenerConfig
from cxrd.intake.dicom.dataset_sink import ScpDulAdapter
from cxrd.net.connection_limiter import ConnectionLimiter
from cxrd.net.pdu import A_ASSOCIATE_RQ, PDU_HEADER, read_at_least
from cxrd.net.pynetdicom_patches import cancel_request_wait, create_acceptor_association, run_association
from cxrd.net.sockets import configure_socket
from cxrd.net.tls import TlsSocket
from cxrd.storage.spool import PartialFile
from cxrd.system.logs import format_error

_log = logging.getLogger(__name__)

_TLS_HANDSHAKE_RECORD_TYPE = 22
_MAX_REQUEST_BYTES = 1 << 20  # 128 contexts with every transfer syntax need a quarter of this


class AssociationRejection(Enum):
    """The result, source and reason of an A-ASSOCIATE-RJ (PS3.8 9.3.4)."""

    CALLING_AE_TITLE_NOT_RECOGNISED = (1, 1, 3)
    CALLED_AE_TITLE_NOT_RECOGNISED = (1, 1, 7)
    LOCAL_LIMIT_EXCEEDED = (2, 3, 2)


class AssociationServer(ThreadedAssociationServer):
    """Accepts connections and never blocks on a peer. StorageListener sets the attributes after its construction.

    It does not use pynetdicom's `ssl_context`, which would run the TLS handshake in the accept loop.
    """

    daemon_threads = True
    request_queue_size = 128
    socket: socket.socket
    config: ListenerConfig
    limiter: ConnectionLimiter
    tls_context: ssl.SSLContext | None
    select_contexts: Callable[[A_ASSOCIATE], list[PresentationContext]]
    create_partial_file: Callable[[], PartialFile]
    close_session: Callable[[Association], None]
    on_iteration: Callable[[], None]

    def verify_request(self, request: Any, client_address: Any) -> bool:
        is_allowed = self.config.is_address_allowed(client_address[0])
        if not is_allowed:
            _log_refused_connection(client_address[0], "no [[listener.senders]] entry has that address")
        return is_allowed

    def process_request(self, request: Any, client_address: Any) -> None:
        if self.tls_context:
            request = self.tls_context.wrap_socket(request, server_side=True, do_handshake_on_connect=False)
        self.limiter.add_pending(request, client_address[0])
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        super().service_actions()
        self.on_iteration()
        self.limiter.close_expired()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Suppress the default traceback, which could hold patient data. ConnectionHandler logs errors."""


class ConnectionHandler(RequestHandler):
    """Serves one connection, in its own thread."""

    server: AssociationServer
    request: socket.socket
    _certificate_names: frozenset[str] = frozenset()

    @property
    def _peer_address(self) -> str:
        return cast(str, self.client_address[0])

    def handle(self) -> None:
        try:
            configure_socket(self.request, self.server.config.idle_timeout_s)
            if self._try_tls_handshake() and (received := self._read_association_request()):
                self._serve_association(received)
        except (ConnectionError, TimeoutError, ssl.SSLEOFError):
            pass  # health checks end this way
        except Exception as error:
            _log.error("the connection from %s failed: %s", self._peer_address, format_error(error))
        finally:
            self.server.limiter.remove_connection(self.request)
            self.request.close()

    def _try_tls_handshake(self) -> bool:
        """Run the TLS handshake, if the listener uses TLS. Return whether the connection may continue."""
        if not isinstance(self.request, TlsSocket):
            return True
        if not socket.socket.recv(self.request, 1, socket.MSG_PEEK):  # a health check
            return False
        try:
            self.request.do_handshake()
        except OSError:
            _log_refused_connection(self._peer_address, f"TLS: {self.request.handshake_error}")
            return False
        self._certificate_names = self.request.get_peer_names()
        return True

    def _read_association_request(self) -> bytearray | None:
        """Return a complete A-ASSOCIATE-RQ and any bytes after it, or None. pynetdicom gets no data before this."""
        buffer = bytearray()
        if not read_at_least(self.request, buffer, PDU_HEADER.size):
            return None
        pdu_type, length = PDU_HEADER.unpack_from(buffer)
        if pdu_type == _TLS_HANDSHAKE_RECORD_TYPE:
            reason = "the peer started a TLS handshake; add [listener.tls], or disable TLS on the peer"
            _log_refused_connection(self._peer_address, reason)
        elif pdu_type == A_ASSOCIATE_RQ and length > _MAX_REQUEST_BYTES:
            reason = f"the association request of {length:,} bytes exceeds {_MAX_REQUEST_BYTES >> 20} MiB"
            _log_refused_connection(self._peer_address, reason)
        elif pdu_type == A_ASSOCIATE_RQ and read_at_least(self.request, buffer, PDU_HEADER.size + length):
            return buffer
        return None

    def _serve_association(self, received: bytearray) -> None:
        association = create_acceptor_association(self)
        # No context is supported until the sender is checked, so an exception in that check fails closed.
        association.acceptor.supported_contexts = []
        adapter = ScpDulAdapter(association, received, self.server.create_partial_file)
        association.bind(evt.EVT_REQUESTED, self._on_request)
        association.bind(evt.EVT_ACSE_SENT, self._on_acse_sent)
        association.bind(evt.EVT_CONN_CLOSE, lambda _: cancel_request_wait(association))
        try:
            run_association(association)
        finally:
            adapter.close()
            self.server.close_session(association)
        if association.requestor.primitive is None:
            _log.warning(
                "could not decode the association request from %s; is an AE title blank or not ASCII?",
                self._peer_address,
            )
        elif not (association.is_released or association.is_rejected):
            error = adapter.read_error
            detail = f": {format_error(error)}" if error and error.strerror else " or timed out"
            _log.warning("the association with %s was aborted%s", format_peer(association), detail)

    def _on_request(self, event: evt.Event) -> None:
        association, config = event.assoc, self.server.config
        request = cast(A_ASSOCIATE, association.requestor.primitive)
        if not config.is_sender_allowed(self._peer_address, request.calling_ae_title, self._certificate_names):
            self._reject_association(association, AssociationRejection.CALLING_AE_TITLE_NOT_RECOGNISED)
        elif request.called_ae_title != config.ae_title:
            self._reject_association(association, AssociationRejection.CALLED_AE_TITLE_NOT_RECOGNISED)
        elif not self.server.limiter.try_activate(self.request):
            self._reject_association(association, AssociationRejection.LOCAL_LIMIT_EXCEEDED)
        else:
            association.acceptor.supported_contexts = self.server.select_contexts(request)

    def _reject_association(self, association: Association, rejection: AssociationRejection) -> None:
        association.acse.send_reject(*rejection.value)
        reason = cast(A_ASSOCIATE, association.acceptor.primitive).reason_str
        if rejection is AssociationRejection.CALLING_AE_TITLE_NOT_RECOGNISED and self._certificate_names:
            reason += f", with a certificate for {', '.join(map(ascii, sorted(self._certificate_names)))}"
        called_ae_title = cast(A_ASSOCIATE, association.requestor.primitive).called_ae_title
        _log.warning("rejected %s calling %s: %s", format_peer(association), called_ae_title, reason)
        association.kill()

    def _on_acse_sent(self, event: evt.Event) -> None:
        """Free the slot and close the session before the sender gets the release response. The threads end later."""
        if isinstance(cast(Any, event).primitive, A_RELEASE):
            self.server.limiter.add_pending(self.request, self._peer_address)
            self.server.close_session(event.assoc)


def format_peer(association: Association) -> str:
    """Return the requestor's AE title and address, for a log line."""
    return f"{cast(A_ASSOCIATE, association.requestor.primitive).calling_ae_title} at {association.requestor.address}"


def _log_refused_connection(address: str, reason: str) -> None:
    _log.warning("refused a connection from %s: %s", address, reason)
