"""Authentication, authorisation, cross-origin protection and security headers."""

import logging
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import sync_playwright
from pydantic import ValidationError

from cxrd.config import HttpConfig
from tests.support.in_process_service import make_scored_film
from tests.support.processes import query_database, wait_until
from tests.support.requirements import require_program
from tests.support.web import CREDENTIALS, MULTIPART_HEADERS, build_multipart_body, create_client, post_stow, serve_http

PATHS = ["/", "/console/static/console.css", "/v1/studies/1", "/metrics", "/healthz", "/openapi.json", "/nothing"]
FOLLOWED_LINK_HEADERS = {
    "Sec-Fetch-Site": "cross-site",
    "Sec-Fetch-Mode": "navigate",
    "Sec-Fetch-Dest": "document",
    "Sec-Fetch-User": "?1",
}


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """A server on loopback as `cxrd init` configures it, with one study."""
    with serve_http(tmp_path_factory.mktemp("loopback"), http={"allow_anonymous": True}) as web:
        web.service.receive_objects(make_scored_film(1))
        yield web


@pytest.fixture(scope="module")
def web_without_users(tmp_path_factory):
    with serve_http(tmp_path_factory.mktemp("anonymous"), http={"users": []}) as web:
        web.service.receive_objects(make_scored_film(1))
        yield web


@pytest.fixture(params=[("web", 401), ("web_without_users", 403)], ids=["allow_anonymous", "no users"])
def anonymous_access(request):
    """A server, a client without credentials, and the status code of a request that needs them."""
    fixture_name, status_code = request.param
    web = request.getfixturevalue(fixture_name)
    with create_client(web.url) as client:
        yield web, client, status_code


def test_patient_data_needs_credentials(anonymous_access):
    web, client, expected_status_code = anonymous_access
    identifiers = {"accession_number": "ACC000001", "patient_id": "PHANTOM0001"}
    responses = [
        *map(client.get, ["/", "/?q=ACC000001", "/console/studies/1", "/console/health", "/v1/studies/1"]),
        client.get("/v1/studies", params=identifiers),
        client.post("/v1/draft", json={"findings": "Clear."} | identifiers),
        client.post("/v1/draft", json={"findings": "Clear."} | identifiers | {"patient_id": "ABSENT"}),
        client.post("/console/studies/1/films/1/label", data={"verdict": "agree", "bundle": "first", "called": 0}),
        post_stow(client, make_scored_film(2)),
    ]
    assert [response.status_code for response in responses] == [expected_status_code] * len(responses)
    assert web.service.spooled_patient_numbers == [1]


def test_credentials_are_not_accepted_without_users_and_error_names_fix(web_without_users):
    response = web_without_users.client.get("/v1/studies/1", auth=CREDENTIALS)
    assert response.status_code == 403
    assert "cxrd user NAME" in response.text


def test_text_only_draft_health_and_metrics_need_no_credentials_on_loopback(anonymous_access):
    _, client, _ = anonymous_access
    assert client.post("/v1/draft", json={"findings": "Clear."}).json()["impression"] == "Clear."
    for host in ("127.0.0.1", "LOCALHOST:1", "[::1]:1"):
        for path in ("/healthz", "/metrics", "/openapi.json"):
            assert client.get(path, headers={"Host": host}).status_code == 200


def test_anonymous_request_needs_loopback_host_header(anonymous_access):
    _, client, expected_status_code = anonymous_access
    for host in ("rebound.example:8080", "127.0.0.1.example", "localhost.example", "0.0.0.0:8080"):
        for path in PATHS:
            assert client.get(path, headers={"Host": host}).status_code == expected_status_code


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"},
        FOLLOWED_LINK_HEADERS | {"Sec-Fetch-Dest": "iframe"},
    ],
    ids=str,
)
def test_cross_origin_request_can_neither_read_nor_store(web, headers):
    for path in PATHS:
        assert web.client.get(path, headers=headers).status_code == 403
    assert post_stow(web.client, make_scored_film(2), **headers).status_code == 403
    assert web.service.spooled_patient_numbers == [1]


def test_same_origin_non_browser_and_followed_link_requests_are_allowed(web):
    for headers in ({}, {"Host": "LOCALHOST:1"}, {"Host": "[::1]:1"}, {"Origin": web.url}, FOLLOWED_LINK_HEADERS):
        assert web.client.get("/v1/studies/1", headers=headers).status_code == 200


def test_cross_origin_navigation_is_rejected_for_post(web):
    assert post_stow(web.client, make_scored_film(2), **FOLLOWED_LINK_HEADERS).status_code == 403


def test_every_response_forbids_caching_framing_and_external_assets(web):
    rejection = web.client.get("/", headers={"Origin": "https://other.example"})
    for response in [*map(web.client.get, PATHS), rejection]:
        policy = response.headers["Content-Security-Policy"]
        allowed_sources = set(re.findall(r"(?<=\w) ([^;]+)", policy))
        assert allowed_sources == {"'none'", "'self'"}
        assert "frame-ancestors 'none'" in policy
        assert response.headers["Cache-Control"] == "no-store"
        assert response.headers["Cross-Origin-Resource-Policy"] == "same-origin"


@pytest.mark.slow
def test_chromium_page_on_another_port_can_only_link_to_the_server(web, caplog, cleanup):
    cross_origin_html = f"""
        <iframe src="{web.url}/"></iframe>
        <img src="{web.url}/console/static/icon.svg">
        <script src="{web.url}/v1/studies/1"></script>
        <a href="{web.url}/v1/studies/1">link</a>
        <iframe name="sink"></iframe>
        <form method="post" target="sink" action="{web.url}/v1/draft"></form>
        <script>
          fetch("{web.url}/v1/draft", {{method: "POST", mode: "no-cors", body: "{{}}"}}).catch(() => 0);
          fetch("{web.url}/metrics").catch(() => 0);
          document.forms[0].submit();
        </script>"""
    request_count = 6

    class PageHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{cross_origin_html}".encode())

    def is_every_request_rejected():
        page.title()  # Playwright's synchronous API processes browser events only during a call.
        return caplog.text.count("another web page") >= request_count

    page_server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), PageHandler))
    threading.Thread(target=page_server.serve_forever, daemon=True).start()
    cleanup.callback(page_server.shutdown)
    with sync_playwright() as playwright, caplog.at_level(logging.WARNING, "cxrd"):
        page = playwright.chromium.launch(executable_path=require_program("chromium")).new_page(
            http_credentials=dict(zip(("username", "password"), CREDENTIALS, strict=True))
        )
        page.goto(f"http://127.0.0.1:{page_server.server_port}/")
        wait_until(is_every_request_rejected)
        with page.expect_navigation() as navigation:
            page.click("a")
        assert navigation.value.json()["studies"][0]["patient_id"] == "PHANTOM0001"


def test_config_requires_tls_and_unique_hashed_users_off_loopback(full_user):
    settings = {"host": "192.0.2.1", "users": [full_user.table], "tls": {"certificate": "a", "key": "b"}}
    assert HttpConfig(**settings).user_names == {"ann"}
    for override, expected_error in (
        ({"users": []}, "not a loopback address"),
        ({"allow_anonymous": True}, "remove `allow_anonymous`"),
        ({"tls": None}, "not a loopback address"),
        ({"users": [full_user.table, full_user.table]}, "needs a unique name"),
        ({"users": [full_user.table | {"digest": full_user.password}]}, "never a password"),
    ):
        with pytest.raises(ValidationError, match=expected_error):
            HttpConfig(**settings | override)


def test_user_command_generates_a_new_password_each_time(create_user, full_user):
    assert create_user("ann").password != full_user.password


def test_every_path_requires_permission_when_users_are_configured(secured_web, full_user, metrics_user):
    client = secured_web.client

    def get_status_codes(credentials):
        return [client.get(path, auth=credentials).status_code for path in PATHS]

    assert get_status_codes(None) == [401] * len(PATHS)
    assert get_status_codes(full_user.credentials) == [200, 200, 404, 200, 200, 200, 404]
    assert get_status_codes(metrics_user.credentials) == [403, 403, 403, 200, 200, 200, 403]
    for path in ("/v1/draft", "/dicomweb/studies"):
        assert client.post(path, auth=metrics_user.credentials).status_code == 403
    assert client.get("/", auth=full_user.credentials, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


@pytest.mark.slow
def test_wrong_password_is_rejected_after_delay_and_not_logged(secured_web, metrics_user, caplog):
    start_time = time.monotonic()
    with caplog.at_level(logging.WARNING, "cxrd"):
        response = secured_web.client.get("/healthz", auth=("ann", metrics_user.password))
    assert time.monotonic() - start_time >= 1
    assert response.status_code == 401
    assert response.headers["WWW-Authenticate"].startswith("Basic")
    assert "from 127.0.0.1: the name or password is wrong" in caplog.text
    assert metrics_user.password not in caplog.text


def test_audit_trail_records_authenticated_user(secured_web, full_user):
    body = build_multipart_body(make_scored_film(7))
    response = secured_web.client.post(
        "/dicomweb/studies", content=body, headers=MULTIPART_HEADERS, auth=full_user.credentials
    )
    assert response.status_code == 200
    sql = "SELECT actor, actor_address FROM audit_events WHERE event_type = 'received'"
    assert query_database(secured_web.service.database.directory, sql) == [("ann", "127.0.0.1")]


def test_plain_http_is_not_served_when_tls_is_configured(secured_web, full_user):
    with create_client(secured_web.url.replace("https", "http")) as client, pytest.raises(httpx.TransportError):
        client.get("/healthz", auth=full_user.credentials)
