"""Connections to the HL7 server."""

import socket
import ssl
from contextlib import closing, suppress

import pytest
from pydantic import ValidationError

from cxrd.config import Hl7Config
from cxrd.intake.hl7.server import Hl7Server
from cxrd_models.errors import SetupError
from tests.support.certificates import CertificateAuthority
from tests.support.hl7 import (
    build_frame,
    build_msh,
    build_obx,
    build_oru_message,
    connect_mllp,
    exchange_message,
    read_ack,
)
from tests.support.processes import query_database, wait_until


@pytest.fixture
def start_server(service, cleanup):
    """Return a function that starts a server, and itself returns a function that connects to that server."""

    def start_with_settings(**settings):
        server = cleanup.enter_context(closing(Hl7Server(Hl7Config(port=0, **settings), service.ingestor)))
        server.start()
        return lambda **options: cleanup.enter_context(connect_mllp(server.server_address[1], **options))

    return start_with_settings


def count_dictations(service):
    return len(query_database(service.database.directory, "SELECT 1 FROM dictations"))


def assert_message_is_accepted(connection):
    assert exchange_message(connection, build_oru_message())["MSA.1"] == "AA"


def assert_closed_by_server(connection):
    assert read_ack(connection) is None


def test_pipelined_frames_with_padding_are_acknowledged_in_order(start_server, service):
    connect = start_server()
    connection = connect()
    frames = [build_frame(build_oru_message(header=build_msh(f10=control_id))) for control_id in "ABC"]
    connection.sendall(b"\r\n".join(frames))
    assert [read_ack(connection)["MSA.2"] for _ in frames] == ["A", "B", "C"]
    assert count_dictations(service) == 3


def test_oversized_message_is_rejected_and_connection_stays_open(start_server, service):
    connect = start_server(max_message_mb=1)
    connection = connect()
    message = build_oru_message(build_obx(), build_obx("A" * 3_000_000, f2="ED"), header=build_msh(f10="BIG"))

    ack = exchange_message(connection, message)

    assert (ack["MSA.1"], ack["MSA.2"]) == ("AE", "BIG")
    assert "max_message_mb" in ack["ERR.8"]
    assert count_dictations(service) == 0
    assert_message_is_accepted(connection)


def test_truncated_or_unframed_message_is_not_stored(start_server, service, caplog):
    connect, frame = start_server(), build_frame(build_oru_message())
    for data in (frame[:-1], build_oru_message(), b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n" + frame):
        connection = connect()
        connection.sendall(data)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        assert_closed_by_server(connection)
    assert count_dictations(service) == 0
    assert caplog.text.count("does not speak MLLP") == 2
    assert "inside a message" in caplog.text


def test_connections_without_messages_are_evicted_before_active_one(start_server):
    connect = start_server(max_connections=3)
    active_connection = connect()
    assert_message_is_accepted(active_connection)
    silent_connections = [connect() for _ in range(4)]
    silent_connections[-1].sendall(b"\x0bMSH|")

    assert_message_is_accepted(connect())
    assert_message_is_accepted(active_connection)
    for connection in silent_connections[:3]:
        assert_closed_by_server(connection)


def test_idle_active_connection_is_evicted_at_limit(start_server):
    connect = start_server(max_connections=1)
    idle_connection = connect()
    assert_message_is_accepted(idle_connection)
    assert_message_is_accepted(connect())
    assert_closed_by_server(idle_connection)


def test_idle_and_message_timeouts_close_connection(start_server, caplog):
    connect = start_server(idle_timeout_s=0.05)
    assert_closed_by_server(connect())

    connect = start_server(message_timeout_s=0.05)
    stalled_connection = connect()
    stalled_connection.sendall(b"\x0bMSH|")
    assert_closed_by_server(stalled_connection)
    assert caplog.text.count("message_timeout_s") == 1


def test_config_binds_loopback_unless_addresses_are_listed():
    assert Hl7Config().host == "127.0.0.1"
    with pytest.raises(ValidationError, match="`addresses`"):
        Hl7Config(host="0.0.0.0")


def test_server_accepts_only_listed_addresses(start_server, caplog):
    connect = start_server(addresses=["127.0.0.2", "192.0.2.0/24"])
    assert_closed_by_server(connect())
    assert_message_is_accepted(connect(source_address="127.0.0.2"))
    assert "127.0.0.1: it is not in `addresses`" in caplog.text


def test_port_in_use_raises_setup_error_that_names_table(service):
    with (
        closing(Hl7Server(Hl7Config(port=0), service.ingestor)) as server,
        pytest.raises(SetupError, match=r"cannot listen .*\[hl7\]"),
    ):
        Hl7Server(Hl7Config(port=server.server_address[1]), service.ingestor)


def test_close_ends_open_connections(service, cleanup):
    with closing(Hl7Server(Hl7Config(port=0), service.ingestor)) as server:
        server.start()
        connection = cleanup.enter_context(connect_mllp(server.server_address[1]))
        assert_message_is_accepted(connection)
    assert_closed_by_server(connection)


def test_tls_accepts_only_trusted_certificate(start_server, service, tmp_path, caplog):
    authority = CertificateAuthority(tmp_path)
    connect = start_server(tls=authority.create_credentials("cxrd").to_config())
    connect().sendall(b"\x16")  # a handshake that stalls
    connect().sendall(build_frame(build_oru_message()))

    untrusted_context = CertificateAuthority(tmp_path, "other").create_credentials("stranger").create_context()
    untrusted_context.load_verify_locations(authority.certificate)
    with (
        suppress(ssl.SSLError, ConnectionError),
        untrusted_context.wrap_socket(connect(), server_hostname="cxrd") as connection,
    ):
        assert exchange_message(connection, build_oru_message()) is None

    trusted_context = authority.create_credentials("ris").create_context()
    with trusted_context.wrap_socket(connect(), server_hostname="cxrd") as connection:
        assert_message_is_accepted(connection)
    wait_until(lambda: "does not speak TLS" in caplog.text and "certificate is refused" in caplog.text)
    assert count_dictations(service) == 1
