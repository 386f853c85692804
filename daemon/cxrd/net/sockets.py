"""Socket operations shared by the listeners and the transports."""

import socket
from contextlib import suppress

from cxrd.system.logs import format_error
from cxrd_models.errors import SetupError


def make_listen_error(host: str, port: int, table: str, error: OSError) -> SetupError:
    """Return the error for a failed bind. `table` is the configuration table that sets the address."""
    return SetupError(f"cannot listen on {host}:{port}: {format_error(error)}; free the address or change {table}")


def configure_socket(connection: socket.socket, timeout_s: float) -> None:
    """Set a timeout and disable Nagle's algorithm.

    pynetdicom sets no timeout on a connected socket, so a peer that stalls inside a PDU would block it for ever.
    """
    connection.settimeout(timeout_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def shutdown_socket(connection: socket.socket) -> None:
    """Shut down `connection` from any thread.

    This bypasses `SSLSocket.shutdown`, which removes the TLS layer first: a concurrent write would be plaintext.
    """
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
