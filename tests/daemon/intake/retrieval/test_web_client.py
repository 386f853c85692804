"""`cxrd retrieve` against a scriptable DICOMweb service."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from urllib.parse import parse_qsl, urlsplit

import pytest
from pydicom import Dataset

from tests.support.archives import is_key_match, list_uids, make_study_film
from tests.support.certificates import CertificateAuthority

FILMS = [make_study_film(number, StudyTime=f"{number:02}0000") for number in range(1, 6)]
KEYWORDS = ("StudyInstanceUID", "StudyDate", "StudyTime", "AccessionNumber", "PatientID")
MULTIPART_HEADERS = {"Content-Type": 'multipart/related; type="application/dicom"; boundary="cut-here"'}


class Handler(BaseHTTPRequestHandler):
    """Returns at most 2 matches, and ends each body by closing the connection. It lists no series."""

    def do_GET(self):
        self.server.requests.append(self)
        url = urlsplit(self.path)
        self.study_uid = url.path.partition("/studies/")[2]
        if self.study_uid.endswith("/series"):
            response = 204, {}, b""
        elif self.study_uid:
            response = self.server.change_retrieval(self, 200, MULTIPART_HEADERS, self._encode_study())
        else:
            response = self.server.change_search(self, 200, {}, self._encode_matches(dict(parse_qsl(url.query))))
        status, headers, body = response
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

    def _encode_matches(self, parameters):
        films = [film for film in FILMS if all(is_key_match(k, parameters.get(k, ""), film.get(k)) for k in KEYWORDS)]
        offset = int(parameters["offset"]) if self.server.supports_offset else 0
        matches = [Dataset({film[keyword].tag: film[keyword] for keyword in KEYWORDS}) for film in films[offset:][:2]]
        return json.dumps([match.to_json_dict() for match in matches]).encode()

    def _encode_study(self):
        buffer = BytesIO()
        next(film for film in FILMS if film.StudyInstanceUID == self.study_uid).save_as(
            buffer, enforce_file_format=True
        )
        return b"--cut-here\r\nContent-Type: application/dicom\r\n\r\n%b\r\n--cut-here--\r\n" % buffer.getvalue()


@pytest.fixture
def start_service(cleanup):
    def start_server(tls=None):
        server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.requests, server.supports_offset = [], True
        server.change_search = server.change_retrieval = lambda request, *response: response
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/dicom-web"
        server.table = {"name": "main", "kind": "dicomweb", "url": url}
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cleanup.callback(server.shutdown)
        cleanup.callback(socket.socket.shutdown, server.socket, socket.SHUT_RDWR)  # ends the accept loop's poll
        return server

    return start_server


@pytest.mark.parametrize("supports_offset", [True, False])
def test_search_pages_past_cap(retrieve, start_service, supports_offset):
    service = start_service()
    service.supports_offset = supports_offset
    assert retrieve(service.table) == (0, "", list_uids(*FILMS), [])


@pytest.mark.parametrize(
    ("change_response", "expected_reason", "is_kept"),
    [
        (lambda status, headers, body: (status, headers, body[:-40]), "response ends early", False),
        (lambda status, headers, body: (status, headers, body[:-40] + body[-16:]), "a truncated image", False),
        (lambda status, headers, body: (status, headers | {"Content-Length": 10**6}, body), "ended a response", False),
        (
            lambda status, headers, body: (status, headers, b"--cut-here\r\n<html>\r\n\r\n"),
            "response is malformed",
            False,
        ),
        (lambda status, headers, body: (status, {}, body), "is not multipart", False),
        (lambda status, headers, body: (404, {}, b"PHANTOM"), "HTTP 404", False),
        (lambda status, headers, body: (206, headers, body), "HTTP 206", True),
    ],
)
def test_incomplete_response_is_a_failure(retrieve, start_service, change_response, expected_reason, is_kept):
    service = start_service()
    service.change_retrieval = lambda request, *parts: (
        change_response(*parts) if request.study_uid == "1.2.1" else parts
    )
    result = retrieve(service.table)
    (failure,) = result.failures
    assert expected_reason in failure["reason"]
    assert result.uids == list_uids(*FILMS[0 if is_kept else 1 :])


def test_default_transfer_syntax_is_requested_if_wildcard_is_not_acceptable(retrieve, start_service):
    service = start_service()
    service.change_retrieval = lambda request, *parts: (406, {}, b"") if "*" in request.headers["Accept"] else parts
    assert retrieve(service.table) == (0, "", list_uids(*FILMS), [])


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        ((307, {"Location": "/elsewhere"}, b""), "HTTP 307; cxrd follows no redirect"),
        ((401, {}, b""), "HTTP 401; check the credentials"),
        ((403, {}, b""), "HTTP 403; check the credentials"),
        ((404, {}, b""), "HTTP 404; `url` must be the root"),
        ((200, {}, b"<html>"), "did not answer in DICOM JSON"),
        ((200, {}, b"[1]"), "did not answer in DICOM JSON"),
    ],
)
def test_wrong_service_is_explained_after_one_request(retrieve, start_service, response, expected_message):
    service = start_service()
    service.change_search = lambda *_: response
    assert expected_message in retrieve(service.table).error
    assert len(service.requests) == 1


def test_tls_and_token_are_used_and_proxy_is_not(retrieve, start_service, tmp_path, monkeypatch):
    authority, proxy = CertificateAuthority(tmp_path), start_service()
    credentials = authority.create_credentials("cxrd")
    service = start_service(authority.create_credentials("pacs").create_context(server=True))
    monkeypatch.setenv("https_proxy", proxy.table["url"])
    monkeypatch.setenv("no_proxy", "")
    (tmp_path / "token").touch(mode=0o600)
    (tmp_path / "token").write_text("secret\n")
    table = service.table | {"token_file": "token"}

    other_authority = CertificateAuthority(tmp_path, "other").certificate
    assert (
        "its certificate is refused" in retrieve(table | {"tls": credentials.to_config(trusted=other_authority)}).error
    )
    assert retrieve(table | {"tls": credentials.to_config()}) == (0, "", list_uids(*FILMS), [])
    headers = {(request.headers["Host"], request.headers["Authorization"]) for request in service.requests}
    assert headers == {(f"127.0.0.1:{service.server_port}", "Bearer secret")}
