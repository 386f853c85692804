"""The MLLP server: the address allowlist, TLS, the connection limit, and one thread for each connection."""

import logging
import socket
import socketserver
import threading
from contextlib import suppress
from typing import Any

from cxrd.config import Hl7Config
from cxrd.hl7.mllp import MllpConnection
from cxrd.intake.hl7.handler import Hl7MessageHandler
from cxrd.intake.ingest import SpoolingIngestor
from cxrd.net.connection_limiter import ConnectionLimiter
from cxrd.net.sockets import make_listen_error, shutdown_socket
from cxrd.net.tls import TlsSocket, create_server_context
from cxrd.storage.database.audit_log import Sender
from cxrd.system.logs import format_error

_log = logging.getLogger(__name__)

_BYTES_PER_MB = 1_000_000


class Hl7Server(socketserver.ThreadingTCPServer):
    """Binds its port on construction, and serves after `start`. The accepting thread never blocks on a peer."""

    allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, config: Hl7Config, ingestor: SpoolingIngestor) -> None:
        self._config = config
        self._handler = Hl7MessageHandler(config, ingestor)
        self._tls_context = create_server_context(config)
        # A live feed can be silent for hours, like a dead one, so the limiter evicts instead of refusing a connection.
        self._limiter = ConnectionLimiter(config.max_connections, None, "HL7", evict_idle=True)
        self._is_started = False
        self.address_family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        try:
            super().__init__((config.host, config.port), socketserver.BaseRequestHandler)
        except OSError as error:
            raise make_listen_error(config.host, config.port, "[hl7]", error) from None

    @property
    def address(self) -> str:
        return f"{self._config.host}:{self.server_address[1]}"

    def start(self) -> None:
        self._is_started = True
        threading.Thread(target=self.serve_forever, name="hl7", daemon=True).start()

    def close(self) -> None:
        """Close all connections and join their threads, so that none uses the database afterwards.

        A sender that loses its ACK resends the message, which is idempotent.
        """
        if self._is_started:
            shutdown_socket(self.socket)  # wakes the accepting thread
            self.shutdown()
        self._limiter.close_all()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        is_allowed = self._config.is_address_allowed(client_address[0])
        if not is_allowed:
            _log.warning("refused an HL7 connection from %s: it is not in `addresses`", client_address[0])
        return is_allowed

    def process_request(self, request: Any, client_address: Any) -> None:
        if self._tls_context:
            request = self._tls_context.wrap_socket(request, server_side=True, do_handshake_on_connect=False)
        self._limiter.add_pending(request, client_address[0])
        super().process_request(request, client_address)

    def finish_request(self, request: Any, client_address: Any) -> None:
        sender = Sender("HL7", client_address[0], high_priority=True)
        try:
            with suppress(ConnectionResetError):  # TCP health checks end with a reset
                self._serve_connection(request, sender)
        except TimeoutError:
            timeout_s = self._config.message_timeout_s
            _log.warning("dropped %s: a message took longer than `message_timeout_s`=%g", sender, timeout_s)
        except Exception as error:
            if isinstance(request, TlsSocket) and request.handshake_error:
                _log.warning("dropped %s: TLS: %s", sender, request.handshake_error)
            else:
                _log.warning("dropped %s: %s", sender, format_error(error))
        finally:
            self._limiter.remove_connection(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Log one line in place of the base class's traceback."""
        _log.error("failed to accept the HL7 connection from %s", client_address[0])

    def _serve_connection(self, connection: socket.socket, sender: Sender) -> None:
        config = self._config
        mllp_connection = MllpConnection(connection, config.max_message_mb * _BYTES_PER_MB, config.message_timeout_s)
        if isinstance(connection, TlsSocket):
            connection.settimeout(config.message_timeout_s)
            if not socket.socket.recv(connection, 1, socket.MSG_PEEK):  # a health check, not a failed handshake
                return
            connection.do_handshake()
        while frame := mllp_connection.receive_frame(config.idle_timeout_s):
            if not self._limiter.try_activate(connection):  # it has been evicted
                return
            if ack := self._handler.handle_frame(frame, sender):
                mllp_connection.send_message(ack)
