"""Each cause of a failed association request has its own error message."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from cxrd.config import DicomDestination
from cxrd.delivery.dicom.verification_scu import send_echo
from cxrd.delivery.transport import DestinationUnavailableError
from cxrd.net.tls import create_client_context
from tests.support.certificates import CertificateAuthority
from tests.support.dicom_peers import build_destination, find_free_port
from tests.support.processes import TIMEOUT_S

A_ABORT_PDU = b"\7\0\0\0\0\4\0\0\0\0"


def get_echo_error(port, **settings):
    destination = DicomDestination(**build_destination(port, **settings))
    with pytest.raises(DestinationUnavailableError) as exception_info:
        send_echo("CXRD", destination, create_client_context(destination))
    return str(exception_info.value)


def build_rejection_pdu(result, source, reason):
    return b"\3\0\0\0\0\4\0" + bytes([result, source, reason])


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listening_socket:
        yield listening_socket


def test_closed_port_is_reported_as_refused_with_or_without_tls(tmp_path):
    for tls in (None, CertificateAuthority(tmp_path).create_credentials("cxrd").to_config()):
        error = get_echo_error(find_free_port(), tls=tls)
        assert "does not answer: connection refused; check that it is running" in error


def test_connect_timeout_is_reported(server):
    with socket.create_connection(server.getsockname()):  # fills the backlog, so the next SYN is dropped
        error = get_echo_error(server.getsockname()[1], timeout_s=0.1)
    assert "the connection timed out after 0.1 s; check `host` and any firewall" in error


def test_silent_peer_is_reported(server):
    error = get_echo_error(server.getsockname()[1], timeout_s=0.2)
    assert "accepted the connection but sent nothing for 0.2 s" in error


@pytest.mark.parametrize(
    ("error_code", "expected"),
    [(socket.EAI_NONAME, "unknown host; correct `host`"), (socket.EAI_AGAIN, "no name server")],
)
def test_name_resolution_failure_is_reported(monkeypatch, error_code, expected):
    def raise_resolution_error(*_, **__):
        raise socket.gaierror(error_code, "failed")

    monkeypatch.setattr(socket, "getaddrinfo", raise_resolution_error)
    assert expected in get_echo_error(104, host="pacs.example")


def test_malformed_host_name_is_reported_as_unknown():
    assert "unknown host" in get_echo_error(104, host="pacs..example")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (build_rejection_pdu(1, 1, 3), "rejected the association: Calling AE title not recognised; register CXRD"),
        (build_rejection_pdu(1, 1, 7), "rejected the association: Called AE title not recognised; correct `ae_title`"),
        (build_rejection_pdu(2, 3, 2), "rejected the association: Local limit exceeded"),
        (build_rejection_pdu(1, 1, 1), "rejected the association: source 1, reason 1; check `ae_title`"),
        (b"", "then closed it"),
        (A_ABORT_PDU, "then closed it"),
        (b"HTTP/1.1 400 \x1b[31m\r\n\r\n", "then closed it; check that `port` is its DICOM port"),
    ],
)
def test_response_other_than_acceptance_is_reported(server, response, expected):
    with ThreadPoolExecutor(1) as pool:
        error_future = pool.submit(get_echo_error, server.getsockname()[1])
        with server.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(response)
        assert expected in error_future.result(TIMEOUT_S)
