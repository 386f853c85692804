"""The DICOMweb destination, against a scripted HTTP server."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import ValidationError

from cxrd.config import DicomWebDestination
from cxrd.delivery.registry import create_transport
from cxrd.delivery.transport import DeliveryAction, DestinationUnavailableError
from cxrd.storage.database.studies import StoredReport
from cxrd_models.errors import SetupError
from tests.support.certificates import CertificateAuthority
from tests.support.dicom_peers import find_free_port

REPORT = StoredReport("tid2000", "1.2", "1.2.3", b"the report")
FAILED_SOP_SEQUENCE, OTHER_FAILURES_SEQUENCE, REFERENCED_SOP_SEQUENCE = "00081198", "0008119A", "00081199"
ENDLESS_RESPONSE = object()  # the server sends one byte at a time, and never finishes the headers
SENSITIVE_TEXT = "Zqname"


def build_sequence(sequence_tag, uid=REPORT.sop_instance_uid, reason=None):
    item = {"00081155": {"vr": "UI", "Value": [uid]}, "00081197": {"vr": "US", "Value": [reason] if reason else []}}
    return {sequence_tag: {"vr": "SQ", "Value": [item]}}


def build_failure(reason):
    return build_sequence(FAILED_SOP_SEQUENCE, reason=reason)


STORED_BODY = build_sequence(REFERENCED_SOP_SEQUENCE)


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers))
        status, body, headers = self.server.response
        self.send_response(status)
        if body is ENDLESS_RESPONSE:
            with suppress(OSError):
                self.flush_headers()
                while not self.server.stop_event.wait(0.05):
                    self.wfile.write(b"X")
            return
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def start_server(cleanup):
    def start_with_response(status=200, body=STORED_BODY, tls=None, **headers):
        server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests = []
        server.response = (status, body, headers)
        server.stop_event = threading.Event()
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/web"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        cleanup.callback(server.shutdown)
        cleanup.callback(server.stop_event.set)
        return server

    return start_with_response


def make_transport(url, **settings):
    return create_transport(DicomWebDestination(name="pacs", kind="dicomweb", url=url, **settings), "CXRD")


def send_reports(url, report_count=1, **settings):
    return list(make_transport(url, **settings).send_reports([REPORT] * report_count))


@pytest.mark.parametrize(
    ("status", "body", "expected_action"),
    [
        (200, STORED_BODY, DeliveryAction.ACCEPT),
        (200, [STORED_BODY | {FAILED_SOP_SEQUENCE: {"vr": "SQ"}}], DeliveryAction.ACCEPT),
        (202, STORED_BODY, DeliveryAction.ACCEPT),
        (200, build_failure(0x0122), DeliveryAction.DEAD_LETTER),
        (200, STORED_BODY | build_failure(0x0111), DeliveryAction.ACCEPT),
        (409, build_failure(0x0111), DeliveryAction.ACCEPT),
        (409, build_failure(45070), DeliveryAction.ACCEPT),
        (409, build_failure(45071), DeliveryAction.RETRY_LIMITED),
        (409, build_failure(0xB007), DeliveryAction.DEAD_LETTER),
        (409, build_sequence(FAILED_SOP_SEQUENCE, "1.2.4", 0x0111), DeliveryAction.DEAD_LETTER),
        (409, build_failure(0x0111) | build_sequence(OTHER_FAILURES_SEQUENCE, reason=0xA700), DeliveryAction.RETRY),
        (202, build_failure(0xA700), DeliveryAction.RETRY),
        (202, STORED_BODY | build_sequence(OTHER_FAILURES_SEQUENCE, reason=0xC000), DeliveryAction.RETRY_LIMITED),
        (202, build_failure(SENSITIVE_TEXT), DeliveryAction.RETRY_LIMITED),
        (200, build_sequence(REFERENCED_SOP_SEQUENCE, "1.2.4"), DeliveryAction.RETRY_LIMITED),
        (200, f"<html>{SENSITIVE_TEXT}, please log in</html>".encode(), DeliveryAction.RETRY_LIMITED),
        (200, b"", DeliveryAction.RETRY_LIMITED),
        (409, build_failure(0xA700), DeliveryAction.RETRY),
        (409, SENSITIVE_TEXT.encode(), DeliveryAction.DEAD_LETTER),
        (429, b"", DeliveryAction.RETRY),
        (503, STORED_BODY, DeliveryAction.RETRY),
    ],
)
def test_report_is_accepted_only_if_response_lists_it_as_stored(start_server, status, body, expected_action):
    results = send_reports(start_server(status, body).url, report_count=2)
    assert [result.action for result in results] == [expected_action] * 2
    assert not any(SENSITIVE_TEXT in result.detail for result in results)


def test_redirect_and_proxy_variables_are_not_followed(start_server, monkeypatch):
    other_server = start_server()
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, other_server.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server = start_server(307, Location=other_server.url)

    with pytest.raises(DestinationUnavailableError, match="follows no redirect"):
        send_reports(server.url + "/studies/")

    assert [path for path, _ in server.requests] == ["/web/studies"]
    assert other_server.requests == []


def test_closed_port_is_unavailable():
    with pytest.raises(DestinationUnavailableError, match="Connection refused"):
        send_reports(f"http://127.0.0.1:{find_free_port()}")


def test_endless_response_times_out(start_server):
    with pytest.raises(DestinationUnavailableError, match="timeout_s"):
        send_reports(start_server(body=ENDLESS_RESPONSE).url, timeout_s=0.2)


def test_token_file_must_be_private_and_is_read_for_each_request(start_server, tmp_path):
    server, token_path = start_server(), tmp_path / "token"
    token_path.write_text("Zq1\n")
    token_path.chmod(0o644)
    with pytest.raises(SetupError, match="chmod o="):
        make_transport(server.url, token_file=token_path)

    token_path.chmod(0o600)
    results = make_transport(server.url, token_file=token_path).send_reports([REPORT] * 3)
    next(results)
    token_path.write_text("Zq2")
    next(results)
    token_path.write_text("Zq3\nZq4")
    with pytest.raises(DestinationUnavailableError, match="one line") as exception_info:
        next(results)
    assert "Zq" not in str(exception_info.value)
    assert [headers["Authorization"] for _, headers in server.requests] == ["Bearer Zq1", "Bearer Zq2"]


def test_tls_requires_trusted_server_with_host_name_of_url(start_server, tmp_path):
    authority, other_authority = CertificateAuthority(tmp_path), CertificateAuthority(tmp_path, "other")
    server = start_server(tls=authority.create_credentials("pacs").create_context(server=True))
    valid_tls = authority.create_credentials("cxrd").to_config()
    for url, tls, expected_cause in (
        (server.url, valid_tls | {"trusted": other_authority.certificate}, "or its issuer"),
        (server.url.replace("127.0.0.1", "localhost"), valid_tls, "host names in `url`"),
        (server.url, {"trusted": authority.certificate}, "certificate|cannot reach"),
    ):
        with pytest.raises(DestinationUnavailableError, match=expected_cause):
            send_reports(url, tls=tls)
    assert server.requests == []

    results = send_reports(server.url, report_count=2, tls=valid_tls)
    assert [result.action for result in results] == [DeliveryAction.ACCEPT] * 2


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"url": "http://ann:secret@pacs.example/web"}, "no user, password or query"),
        ({"url": "http://pacs.example/web?key=secret"}, "no user, password or query"),
        ({"url": "http://pacs.example:web"}, "must be like"),
        ({"url": "ftp://pacs.example"}, "must be like"),
        ({"url": "https://pacs.example"}, "needs `trusted`"),
        ({"url": "http://pacs.example", "token_file": "token"}, "unencrypted"),
        ({"url": "http://localhost", "user": "ann"}, "password_file"),
    ],
)
def test_config_rejects_invalid_or_insecure_settings(settings, expected_error):
    with pytest.raises(ValidationError, match=expected_error):
        DicomWebDestination(name="pacs", kind="dicomweb", **settings)
