"""The connection limits of the DICOM, HTTP and HL7 listeners."""

import logging
import math
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass

from cxrd.net.sockets import shutdown_socket

_log = logging.getLogger(__name__)

MAX_PENDING_CONNECTIONS = 128  # with 200 associations, descriptors stay under the 1,024 that `select` supports


@dataclass(frozen=True)
class _PendingConnection:
    address: str
    deadline: float


class ConnectionLimiter:
    """Tracks the connections of one listener. All methods are thread-safe.

    A connection is pending until the listener accepts a request from it, and then active. A pending connection does
    not count towards `max_active`, expires after `timeout_s` unless that is None, and can be evicted by a newer one.
    `request_name` names the expected request in log lines.

    With `evict_idle`, `max_active` limits pending and active connections together, and a new connection replaces an
    existing one. This suits HL7, where live and dead feeds alike stay connected and silent for hours.
    """

    def __init__(
        self, max_active: int, timeout_s: float | None, request_name: str = "association", *, evict_idle: bool = False
    ) -> None:
        self._max_active = max_active
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._request_name = request_name
        self._evict_idle = evict_idle
        self._lock = threading.Lock()
        self._pending: dict[socket.socket, _PendingConnection] = {}  # oldest first
        self._active: dict[socket.socket, None] = {}  # an ordered set, least recently activated first

    def add_pending(self, connection: socket.socket, address: str) -> None:
        """Register `connection`, which is new or has completed its request, and start its timeout."""
        with self._lock:
            self._active.pop(connection, None)
            if self._evict_idle and len(self._pending) + len(self._active) >= self._max_active:
                self._evict_least_active(address)
            elif len(self._pending) >= MAX_PENDING_CONNECTIONS:
                self._evict_pending()
            self._pending[connection] = _PendingConnection(address, deadline=time.monotonic() + self._timeout_s)

    def try_activate(self, connection: socket.socket) -> bool:
        """Mark `connection` as the most recently active one.

        Return False if `max_active` connections are already active or, with `evict_idle`, if it has been evicted.
        """
        with self._lock:
            if self._evict_idle:
                is_allowed = connection in self._pending or connection in self._active
            else:
                is_allowed = len(self._active) < self._max_active
            if is_allowed:
                self._unregister_connection(connection)
                self._active[connection] = None
            return is_allowed

    def remove_connection(self, connection: socket.socket) -> None:
        with self._lock:
            self._unregister_connection(connection)

    def close_expired(self) -> None:
        """Shut down the pending connections whose timeout has passed."""
        now = time.monotonic()
        with self._lock:
            expired = [connection for connection, pending in self._pending.items() if pending.deadline <= now]
            for connection in expired:
                self._close_pending(connection, f"no {self._request_name} within request_timeout_s={self._timeout_s:g}")

    def close_all(self) -> None:
        """Shut down every connection. Each stays registered until its handler removes it."""
        with self._lock:
            for connection in [*self._pending, *self._active]:
                shutdown_socket(connection)

    def _unregister_connection(self, connection: socket.socket) -> None:
        self._pending.pop(connection, None)
        self._active.pop(connection, None)

    def _evict_least_active(self, new_address: str) -> None:
        """Evict the oldest pending connection or, if there is none, the least recently active one."""
        evicted = next(iter(self._pending or self._active))
        self._unregister_connection(evicted)
        _log.warning(
            "dropped the least recently active %s connection for one from %s: `max_connections` is %d",
            self._request_name,
            new_address,
            self._max_active,
        )
        shutdown_socket(evicted)

    def _evict_pending(self) -> None:
        """Evict the oldest pending connection of the address with the most, so one host cannot starve the others."""
        count_by_address = Counter(pending.address for pending in self._pending.values())
        evicted = max(self._pending, key=lambda candidate: count_by_address[self._pending[candidate].address])
        self._close_pending(evicted, f"the limit of {MAX_PENDING_CONNECTIONS} pending connections was reached")

    def _close_pending(self, connection: socket.socket, reason: str) -> None:
        pending = self._pending.pop(connection)
        _log.warning("dropped a connection from %s: %s", pending.address, reason)
        shutdown_socket(connection)
