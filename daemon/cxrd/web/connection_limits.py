"""Limits on connections, request bodies and slow clients, which uvicorn does not provide."""

import asyncio
import socket
import time
from collections.abc import Callable
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cxrd.config import HttpConfig
from cxrd.intake.stow_rs.routes import is_stow_rs_path
from cxrd.net.connection_limiter import MAX_PENDING_CONNECTIONS, ConnectionLimiter
from cxrd.net.sockets import make_listen_error, shutdown_socket
from cxrd.worker.request_queue import QueueFullError

_MAX_BODY_BYTES = 128 * 1024  # Twice the longest findings, with every character escaped. STOW-RS has its own limits.
_MIN_BODY_BYTES_PER_S = 10_000
# An evicted connection keeps its file descriptor for a few iterations of the event loop.
MAX_CLOSING_CONNECTIONS = 16

_Endpoints = tuple[object, ...]  # client host, client port, server host, server port


class _TrackedSocket(socket.socket):
    on_close: Callable[[], None]

    def close(self) -> None:
        self.on_close()
        super().close()


class LimitedListenSocket(socket.socket):
    """A listening socket that registers each accepted connection with a ConnectionLimiter.

    A connection is pending from before its TLS handshake, and active only while an authorised request runs on it.
    """

    def __init__(self, config: HttpConfig) -> None:
        super().__init__(socket.AF_INET6 if ":" in config.host else socket.AF_INET)
        self.limiter = ConnectionLimiter(config.max_requests, config.request_timeout_s, "HTTP request")
        self._max_requests = config.max_requests
        self._timeout_s = config.request_timeout_s
        self._max_open_connections = MAX_PENDING_CONNECTIONS + config.max_requests + MAX_CLOSING_CONNECTIONS
        self._open_connections: dict[_Endpoints, _TrackedSocket] = {}
        try:
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.bind((config.host, config.port))
            self.listen()
        except OSError as error:
            self.close()
            raise make_listen_error(config.host, config.port, "[http]", error) from None

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._open_connections) >= self._max_open_connections:
            raise BlockingIOError  # The connection stays in the kernel's backlog.
        accepted_socket, client_address = super().accept()
        connection = _TrackedSocket(fileno=accepted_socket.detach())
        client_host, client_port, *_ = client_address
        server_host, server_port, *_ = connection.getsockname()
        endpoints = (client_host, client_port, server_host, server_port)

        def unregister_connection() -> None:
            self.limiter.remove_connection(connection)
            if self._open_connections.get(endpoints) is connection:
                del self._open_connections[endpoints]

        connection.on_close = unregister_connection
        self._open_connections[endpoints] = connection
        self.limiter.add_pending(connection, client_host)
        return connection, client_address

    async def run_request(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Run an authorised request within `max_requests`, `request_timeout_s` and the limits on its body."""
        connection = self._open_connections.get((*scope["client"], *scope["server"]))
        if connection is None:  # It has been closed.
            return
        if not self.limiter.try_activate(connection):
            raise QueueFullError(f"max_requests={self._max_requests} requests are in progress; retry shortly")
        client_host, _ = scope["client"]
        is_released = False

        def release_slot() -> None:
            nonlocal is_released
            if not is_released and connection.fileno() >= 0:
                self.limiter.add_pending(connection, client_host)
            is_released = True

        async def send_with_timeout(message: Message) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                release_slot()  # Before the send, because the connection's next request can start inside it.
            timer = asyncio.get_running_loop().call_later(self._timeout_s, shutdown_socket, connection)
            try:
                await send(message)
            finally:
                timer.cancel()

        try:
            await app(scope, _LimitedReceive(scope, receive, self._timeout_s), send_with_timeout)
        finally:
            release_slot()


class _LimitedReceive:
    """An ASGI `receive` that raises HTTPException if the body is too large, has stalled, or arrives too slowly."""

    def __init__(self, scope: Scope, receive: Receive, timeout_s: float) -> None:
        self._receive = receive
        self._timeout_s = timeout_s
        self._remaining_s = timeout_s  # Waiting uses it up, and received bytes restore it.
        self._has_size_limit = not is_stow_rs_path(scope["path"])
        self._received_bytes = 0
        self._is_complete = False
        self._check_size(int(Headers(scope=scope).get("content-length", 0)))

    async def __call__(self) -> Message:
        start_time = time.monotonic()
        try:
            async with asyncio.timeout(None if self._is_complete else self._remaining_s):
                message = await self._receive()
        except TimeoutError:
            detail = f"the body arrived too slowly for request_timeout_s={self._timeout_s:g}; send it again"
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        elapsed_s = time.monotonic() - start_time
        chunk_bytes = len(message.get("body", b""))
        self._remaining_s = min(self._timeout_s, self._remaining_s - elapsed_s + chunk_bytes / _MIN_BODY_BYTES_PER_S)
        self._is_complete = not message.get("more_body")
        self._received_bytes += chunk_bytes
        self._check_size(self._received_bytes)
        return message

    def _check_size(self, size_bytes: int) -> None:
        if self._has_size_limit and size_bytes > _MAX_BODY_BYTES:
            raise HTTPException(413, f"the body exceeds {_MAX_BODY_BYTES // 1024} KiB; send only one study's findings")
