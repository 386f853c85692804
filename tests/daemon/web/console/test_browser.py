"""The real daemon's console in Debian's Chromium, with Orthanc as the PACS."""

import re
import warnings
from contextlib import closing
from io import BytesIO
from urllib.parse import parse_qs

import pytest
from playwright.sync_api import expect
from pydicom import dcmread, uid

from cxrd.reports import report_text
from tests.support.browser import POLL_INTERVAL_MS, launch_browser, open_page
from tests.support.dicom_peers import build_destination, send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film
from tests.support.orthanc import Orthanc, isolate_network
from tests.support.processes import Daemon, query_database
from tests.support.web import CREDENTIALS, HTTP_SETTINGS, create_client

MARKUP = "\"'></textarea><img src=/x class=injected><script>alert(1)</script>{{7*7}}"
HOSTILE_ATTRIBUTES = {
    "SpecificCharacterSet": "ISO_IR 192",
    "PatientName": f"{MARKUP}^\u202eright to left{'W' * 300}".replace("=", " "),
    "PatientID": MARKUP,
    "AccessionNumber": f"&q=#%{MARKUP}",
}
HOSTILE_FINDINGS = f"There is a small left pleural effusion {MARKUP}. The heart is normal in size."
PAGE_PATHS = ["/", "/console/agreement", "/console/health", "/console/draft", "/console/studies/1/revisions/2"]
PAGE_PATHS += [f"/console/studies/{study_id}" for study_id in range(1, 5)]
# Returns the elements whose WCAG contrast ratio against their background is below 4.5.
FIND_LOW_CONTRAST_SCRIPT = """() => {
  const parseColour = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linearise = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const getOffsetLuminance = (rgb) =>
    [0.2126, 0.7152, 0.0722].reduce((sum, weight, index) => sum + weight * linearise(rgb[index] / 255), 0.05);
  const getBackground = (element) => {
    const rgba = parseColour(getComputedStyle(element).backgroundColor);
    return rgba[3] === 0 ? getBackground(element.parentElement) : rgba;
  };
  const getContrast = (element) =>
    getOffsetLuminance(parseColour(getComputedStyle(element).color)) / getOffsetLuminance(getBackground(element));
  return [...document.querySelectorAll("body *:not(svg, svg *)")]
    .filter((element) => getContrast(element) < 4.5)
    .map((element) => element.outerHTML);
}"""


def get_next_study_id(daemon):
    return query_database(daemon.state_directory, "SELECT max(id) + 1 FROM studies")[0][0]


def make_damaged_film(seed):
    film = make_chest_film(seed)
    film.compress(uid.RLELossless)
    film.PixelData = film.PixelData[:90].ljust(len(film.PixelData), b"Z")
    return film


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    """The daemon and the browser must start after this, in its network namespace."""
    with isolate_network(), closing(Orthanc(tmp_path_factory.mktemp("pacs") / "orthanc")) as orthanc:
        orthanc.wait_until_ready()
        yield orthanc


@pytest.fixture(scope="module")
def daemon(tiny_bundle, orthanc, tmp_path_factory):
    """Study 1 has hostile text, 2 is ordinary, 3 is a lateral and 4 is damaged. One hostile dictation is unmatched."""
    directory = tmp_path_factory.mktemp("console")
    http = HTTP_SETTINGS | {"viewer_url": f"http://127.0.0.1:{orthanc.http_port}/view?study={{study_instance_uid}}"}
    with warnings.catch_warnings(action="ignore"):
        daemon = Daemon(directory, tiny_bundle, http=http, destinations=[build_destination(orthanc.port)])
        try:
            hostile_film = make_chest_film(1, **HOSTILE_ATTRIBUTES)
            lateral_film = make_chest_film(3, ViewPosition="LL")
            send_instances(daemon.port, hostile_film, make_chest_film(2), lateral_film, make_damaged_film(4))
            daemon.wait_for_log("study 1 reported")
            send_instances(
                daemon.port,
                make_text_sr(HOSTILE_FINDINGS, hostile_film),
                make_text_sr(HOSTILE_FINDINGS, hostile_film, PatientID=f"2{MARKUP}"),
            )
            daemon.wait_for_log("revision 2")
            daemon.wait_for_log("study 4 reported as not analysed")
            yield daemon
        finally:
            daemon.kill()


@pytest.fixture(scope="module")
def browser(orthanc):
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, daemon, browser_errors):
    with open_page(browser, "http://" + daemon.wait_for_log(r"HTTP is served on (\S+)")[0], browser_errors) as page:
        yield page


def test_every_page_has_enough_contrast_and_fits_the_viewport(page):
    for path in PAGE_PATHS:
        assert page.goto(path).ok
        assert page.locator(".injected, body script").count() == 0
        assert page.evaluate(FIND_LOW_CONTRAST_SCRIPT) == []
        assert "\u202e" not in page.content()
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
        for width in (320, 900, 1600):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, path


def test_markup_in_identifiers_and_findings_is_shown_as_text(page):
    page.set_viewport_size({"width": 1600, "height": 800})
    page.goto("/")
    page.get_by_role("searchbox").fill(HOSTILE_ATTRIBUTES["AccessionNumber"])
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="belong to no study")).to_be_visible()
    assert page.locator(".injected").count() == 0

    page.locator("#study-1").click()
    expect(page).to_have_title("Study 1 · cxrd")
    expect(page.locator(".patient-header")).to_contain_text(MARKUP)
    expect(page.locator("blockquote")).to_contain_text(MARKUP)
    with page.expect_request("/console/draft") as draft_request:
        page.get_by_label("Findings").fill(HOSTILE_FINDINGS)
    assert parse_qs(draft_request.value.post_data)["study"] == ["1"]
    expect(page.locator("#draft-result")).to_contain_text(MARKUP)
    expect(page.locator("#draft-result .notice")).to_be_in_viewport()
    assert page.locator(".injected").count() == 0

    page.goto("/console/health")
    expect(page.get_by_role("region", name="Held dictations")).to_contain_text(f"2{MARKUP}")


def test_keyboard_navigates_and_labels_without_losing_typed_findings(page, daemon):
    page.goto("/")
    study_urls = page.locator(".worklist tbody a").evaluate_all("(links) => links.map((link) => link.href)")
    for key in ("j", "ArrowDown", "k", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url(study_urls[0])
    page.keyboard.press("j")
    page.wait_for_url(study_urls[1])
    page.keyboard.press("/")
    page.keyboard.type("acc000002\n")
    page.wait_for_url("/console/studies/2")

    page.get_by_label("Findings").press_sequentially("jk/")
    page.locator("#agree").focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", pressed=True)).to_contain_text("Disagree")
    expect(page.locator("#disagree")).to_be_focused()
    expect(page.get_by_label("Findings")).to_have_value("jk/")
    labels = query_database(daemon.state_directory, "SELECT instance_id, agrees, reader FROM labels")
    assert labels == [(2, 0, f"{CREDENTIALS[0]} at 127.0.0.1")]

    page.get_by_role("button", name="Withdraw label").click()
    expect(page.get_by_role("button", pressed=True)).to_have_count(0)


def test_draft_editor_discards_outdated_response_and_stores_nothing(page, daemon):
    paused_routes = []
    page.goto("/console/draft")
    page.route("/console/draft", lambda route: paused_routes.append(route))
    findings_input = page.get_by_label("Findings")
    draft_result = page.locator("#draft-result")

    with page.expect_request("/console/draft"):
        findings_input.fill("Moderate cardiomegaly.")
    findings_input.fill("Zqmarked large right pneumothorax.")
    with page.expect_request("/console/draft") as second_request:
        paused_routes[0].continue_()
    assert parse_qs(second_request.value.post_data) == {"findings": ["Zqmarked large right pneumothorax."]}
    assert draft_result.text_content() == ""
    paused_routes[1].continue_()
    expect(draft_result).to_contain_text(re.compile("pneumothorax.*Evidence.*AI draft, not reviewed", re.S))

    page.unroute("/console/draft")
    findings_input.fill("Effusion. " * 1001)
    expect(draft_result).to_contain_text(re.compile("No draft: .*10,000"))
    database_bytes = b"".join(path.read_bytes() for path in daemon.state_directory.glob("ledger.*"))
    assert b"Zqmarked" not in database_bytes + daemon.log.encode()


def test_polling_refreshes_worklist_but_only_shows_banner_on_study_page(page, daemon, browser_errors):
    film, study_id = make_chest_film(5), get_next_study_id(daemon)
    page.clock.install()
    page.goto("/")
    page.locator("#study-2").focus()
    send_instances(daemon.port, film)
    daemon.wait_for_log(f"study {study_id} reported")
    page.clock.run_for(POLL_INTERVAL_MS)
    expect(page.locator(f"#study-{study_id}")).to_be_visible()
    expect(page.locator("#study-2")).to_be_focused()

    page.get_by_text("PHANTOM0005").click()
    page.wait_for_url(f"/console/studies/{study_id}")
    send_instances(daemon.port, make_text_sr("Moderate cardiomegaly.", film))
    daemon.wait_for_log(f"study {study_id} reported", count=2)
    page.clock.run_for(POLL_INTERVAL_MS)
    expect(page.get_by_role("status")).to_contain_text("This study has changed", use_inner_text=True)
    expect(page.locator("#draft h2")).to_contain_text("revision 1")

    page.context.set_offline(True)
    page.clock.run_for(POLL_INTERVAL_MS)
    expect(page.get_by_role("status")).to_contain_text("may be out of date", use_inner_text=True)
    page.locator("#agree").click()
    expect(page.get_by_role("alert")).to_contain_text("may not have been saved")
    browser_errors[:] = [error for error in browser_errors if "ERR_INTERNET_DISCONNECTED" not in str(error)]


def test_retried_report_is_shown_as_delivered_and_worded_as_in_the_pacs(page, daemon, orthanc):
    film, study_id = make_chest_film(6), get_next_study_id(daemon)
    with create_client(f"http://127.0.0.1:{orthanc.http_port}") as client:
        modality = client.get("/modalities/cxrd/configuration").json()
        client.delete("/modalities/cxrd").raise_for_status()  # Orthanc now rejects the daemon
        send_instances(daemon.port, film)
        daemon.wait_for_log(f"study {study_id} reported")
        page.goto(f"/console/studies/{study_id}")
        page.get_by_role("button", name="Retry this study").click()
        expect(page.locator("#history")).to_contain_text("text report for pacs: waiting")
        page.get_by_text("Audit trail").click()

        client.put("/modalities/cxrd", json=modality).raise_for_status()
        page.request.post("/console/retry", form={"study": study_id})
        expect(page.locator("#history")).to_contain_text("text report for pacs: delivered")
        expect(page.locator("#audit-trail")).to_have_attribute("open", "")
        query = {"Level": "Instance", "Query": {"StudyInstanceUID": film.StudyInstanceUID, "SeriesNumber": "9002"}}
        (instance_id,) = client.post("/tools/find", json=query).json()
        text = report_text(dcmread(BytesIO(client.get(f"/instances/{instance_id}/file").content)))

    assert not re.search("LoRA|zero-shot|[0-9a-f]{64}", text)
    decision, score = re.search(r"(Pneumonia: \w+)\. (Score .*? threshold [\d.]+)", text).groups()
    expect(page.locator("#scores h2")).to_contain_text(decision)
    expect(page.locator("#scores")).to_contain_text(score)
    impression = page.get_by_role("button", name="Copy impression").get_attribute("data-copy-text")
    assert f"Impression: {impression}\n" in text
    assert "assessed" not in impression.lower()
    assert page.get_by_role("link", name="Open in PACS").get_attribute("href").endswith(f"={film.StudyInstanceUID}")


def test_retry_button_makes_daemon_analyse_failed_film_again(page, daemon):
    page.goto("/console/health")
    page.get_by_role("button", name="Retry all").click()
    expect(page.locator("main")).to_contain_text("1 film and 0 dictations.")
    daemon.wait_for_log("film 4 failed", count=2)
