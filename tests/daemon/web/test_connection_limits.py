"""Limits on connections, request bodies and slow clients."""

import socket
from contextlib import ExitStack

import pytest
from pydantic import ValidationError

from cxrd.config import Config, HttpConfig
from cxrd.net.connection_limiter import MAX_PENDING_CONNECTIONS
from cxrd.web.connection_limits import MAX_CLOSING_CONNECTIONS, LimitedListenSocket
from tests.support.in_process_service import make_scored_film
from tests.support.processes import TIMEOUT_S
from tests.support.web import AUTHORIZATION_LINE, MULTIPART_HEADERS, build_multipart_body, serve_http

STOW_REQUEST_HEADER = (
    "POST /dicomweb/studies HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\nExpect: 100-continue\r\n"
    f"{AUTHORIZATION_LINE}Content-Type: {MULTIPART_HEADERS['Content-Type']}\r\n\r\n"
).encode()


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """A server with a short timeout, which runs one request at a time."""
    with serve_http(tmp_path_factory.mktemp("limits"), http={"request_timeout_s": 1, "max_requests": 1}) as web:
        web.client.headers["Connection"] = "close"  # An idle connection could time out just as it is reused.
        yield web


def open_connection(web, initial_bytes=b""):
    connection = socket.create_connection(("127.0.0.1", web.port), TIMEOUT_S)
    connection.sendall(initial_bytes)
    return connection


def test_idle_connections_are_evicted_and_do_not_block_other_clients(secured_web, full_user):
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(secured_web)) for _ in range(MAX_PENDING_CONNECTIONS + 1)]
        assert connections[0].recv(1) == b""
        assert secured_web.client.get("/healthz", auth=full_user.credentials).status_code == 200


def test_listen_socket_stops_accepting_until_evicted_connections_are_closed():
    max_requests = 1
    max_open_connections = MAX_PENDING_CONNECTIONS + max_requests + MAX_CLOSING_CONNECTIONS
    with LimitedListenSocket(HttpConfig(port=0, max_requests=max_requests)) as listen_socket, ExitStack() as stack:

        def accept_connection():
            stack.enter_context(socket.create_connection(listen_socket.getsockname()))
            connection, _ = listen_socket.accept()
            return stack.enter_context(connection)

        connections = [accept_connection() for _ in range(max_open_connections)]
        with pytest.raises(BlockingIOError):
            accept_connection()
        connections[0].close()
        assert accept_connection()


def test_config_rejects_limits_that_need_too_many_descriptors():
    settings = {"bundle": "/b", "state_dir": "/s", "listener": {"max_associations": 188}, "http": {}}
    assert Config.model_validate(settings).http.max_requests == 32
    with pytest.raises(ValidationError, match="220"):
        Config.model_validate(settings | {"hl7": {}})


@pytest.mark.slow
def test_stalled_clients_are_disconnected_and_leave_no_files(web):
    with open_connection(web) as silent, open_connection(web, b"GET / HTTP/1.1\r\nHo") as partial_header:
        with open_connection(web, STOW_REQUEST_HEADER) as partial_body:
            assert partial_body.recv(99).startswith(b"HTTP/1.1 100")
            partial_body.sendall(build_multipart_body(make_scored_film(1))[:-200])
            response = web.client.get("/healthz")
            assert response.status_code == 503
            assert "max_requests" in response.text
            assert partial_body.recv(999).startswith(b"HTTP/1.1 408")
        assert silent.recv(1) == b""
        assert partial_header.recv(1) == b""
    assert list(web.service.database.directory.glob("spool/*/*")) == []
    assert web.service.spooled_patient_numbers == []
    assert web.client.get("/healthz").status_code == 200


@pytest.mark.slow
def test_body_times_out_when_sent_one_byte_at_a_time(web):
    with open_connection(web, STOW_REQUEST_HEADER) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 100")
        connection.settimeout(0.2)
        response = b""
        for _ in range(100):
            try:
                response = connection.recv(999)
                break
            except TimeoutError:
                connection.sendall(b"x")
        assert response.startswith(b"HTTP/1.1 408")


def test_body_size_limit_applies_without_content_length(web):
    chunks = iter([b" " * 50_000] * 3)
    assert web.client.post("/v1/draft", content=chunks).status_code == 413
