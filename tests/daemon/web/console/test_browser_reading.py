"""Reading and labelling in Chromium, on the real HTTP server with a fake in place of the models."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from pydicom import dcmread
from pydicom.data import get_testdata_file

from cxrd.storage.database.outbox import DeliveryState
from cxrd.storage.spool import Spool
from cxrd.web.console import worklist
from cxrd_models.films import view_film
from cxrd_models.results import PRIMARY_FINDING, Region, Score
from tests.support.browser import POLL_INTERVAL_MS, launch_browser, open_page
from tests.support.dictations import make_text_sr
from tests.support.in_process_service import FAILING_ATTRIBUTES, make_scored_film
from tests.support.requirements import skip_or_fail
from tests.support.web import HTTP_SETTINGS, serve_http

pytestmark = pytest.mark.slow

FINDINGS = "Large effusion and a drain. "
REGION_BOX = (0.25, 0.5, 0.5, 0.25)
IMAGE_KEYWORDS = (
    "Rows",
    "Columns",
    "BitsStored",
    "HighBit",
    "PhotometricInterpretation",
    "WindowCenter",
    "WindowWidth",
)
# Returns the grey levels of the 16 x 16 pixels at the canvas's centre, once pending drawing is done.
READ_CENTRE_SCRIPT = """async (canvas) => {
  await new Promise(requestAnimationFrame);
  const copy = new OffscreenCanvas(16, 16).getContext("2d");
  copy.drawImage(canvas, 8 - (canvas.width >> 1), 8 - (canvas.height >> 1));
  return [...copy.getImageData(0, 0, 16, 16).data].filter((_, index) => index % 4 === 0);
}"""


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def web(tmp_path):
    (user,) = HTTP_SETTINGS["users"]
    with serve_http(tmp_path, http={"users": [user, user | {"name": "bob"}]}) as web:
        yield web


@pytest.fixture
def page(browser, web, browser_errors):
    with open_page(browser, web.url, browser_errors, viewport={"width": 700, "height": 800}) as page:
        yield page


@pytest.fixture
def real_film_path(web):
    """Study 1 is a real 1841 x 1955 MONOCHROME1 film, with one region."""
    path = get_testdata_file("RG1_UNCR.dcm", download=False) or skip_or_fail("pydicom-data is not installed")
    film, source, service = make_scored_film(1), dcmread(path), web.service
    film.update({keyword: source[keyword].value for keyword in (*IMAGE_KEYWORDS, "PixelData")})
    scores = {PRIMARY_FINDING: Score(0.9, 0.5, False, (Region(REGION_BOX, "right", "lower"),))}
    analyse_film = service.worker.analyse_film
    service.worker.analyse_film = lambda path: replace(analyse_film(path), scores=scores)
    service.spool = service.ingestor.spool = Spool(service.database.directory, min_free_mb=0, max_object_mb=10)
    service.receive_objects(film)
    return Path(path)


def read_centre(page):
    return np.reshape(page.locator("canvas").evaluate(READ_CENTRE_SCRIPT), (16, 16))


def get_film_box(page):
    """Return the left, top, width and height of the displayed film, which the regions' overlay shares."""
    page.evaluate("new Promise(requestAnimationFrame)")
    return np.array(
        page.locator("#regions").evaluate(
            "(svg) => ['x', 'y', 'width', 'height'].map((key) => svg.getBoundingClientRect()[key])"
        )
    )


def drag_mouse(page, x, y, button="left"):
    page.mouse.move(300, 300)
    page.mouse.down(button=button)
    page.mouse.move(300 + x, 300 + y)
    page.mouse.up(button=button)


def test_viewer_shows_exact_pixels_and_follows_keyboard_mouse_and_touchpad(page, real_film_path):
    status = page.locator("#film-status")
    page.goto("/console/studies/1")
    expect(status).to_have_text(re.compile(r"1841 . 1955 at 2\d%, window 100%, level 50%"))
    fitted_box = get_film_box(page)
    for control_id in ("agree", "disagree", "next-study", "reset-view"):
        expect(page.locator(f"#{control_id}")).to_be_in_viewport(ratio=1)
    outline = page.locator("#regions rect").evaluate(
        "(rect) => ['x', 'y', 'width', 'height'].map((key) => rect.getBBox()[key])"
    )
    assert outline == pytest.approx(np.multiply(REGION_BOX, [*fitted_box[2:]] * 2), abs=1)

    page.keyboard.press("f")
    frame, (left, top, *size) = page.locator("canvas").bounding_box(), get_film_box(page)
    column, row = (
        round(frame[start] - edge) + int(frame[side]) // 2 - 8
        for start, side, edge in (("x", "width", left), ("y", "height", top))
    )
    expected_pixels = view_film(real_film_path)[row : row + 16, column : column + 16].astype(int)
    assert size == [1841, 1955]
    assert read_centre(page) == pytest.approx(expected_pixels, abs=1)
    page.keyboard.press("i")
    assert read_centre(page) == pytest.approx(255 - expected_pixels, abs=1)
    page.get_by_role("button", name="Invert").click()

    drag_mouse(page, -100, 100, button="right")
    width = np.exp(-0.25)
    assert read_centre(page) == pytest.approx((expected_pixels - 127.5) / width + 127.5 - 255 / 4, abs=2)
    page.keyboard.press("Shift+ArrowRight")
    expect(status).to_contain_text("window 86%")
    page.keyboard.press("w")
    drag_mouse(page, 60, 0)
    expect(status).to_contain_text("window 100%")
    page.keyboard.press("w")
    drag_mouse(page, 30, -20)
    page.keyboard.press("ArrowDown")
    assert get_film_box(page)[:2] == pytest.approx([left + 30, top - 60])

    page.keyboard.press("0")
    assert get_film_box(page) == pytest.approx(fitted_box)
    anchor = fitted_box[:2] + fitted_box[2:] / 4
    page.mouse.move(*anchor)
    page.mouse.wheel(0, -200)
    expect(status).to_contain_text(f"at {fitted_box[2] / 18.41 * np.exp(0.4):.0f}%, window 100%, level 50%")
    page.keyboard.down("Control")  # as a touchpad reports a pinch
    page.mouse.wheel(0, -30)
    page.keyboard.up("Control")
    expect(status).to_contain_text(f"at {fitted_box[2] / 18.41 * np.exp(0.7):.0f}%")
    zoomed_box = get_film_box(page)
    assert zoomed_box[:2] + zoomed_box[2:] / 4 == pytest.approx(anchor, abs=2)

    page.keyboard.press("r")
    expect(page.locator("#regions")).to_be_hidden()
    page.reload()
    expect(page.locator("#show-regions")).to_have_attribute("aria-pressed", "false")


def test_typed_findings_survive_and_never_appear_in_another_study(page, web):
    film = make_scored_film(2)
    web.service.receive_objects(make_scored_film(1), film, make_scored_film(2, ViewPosition="LL"))
    findings_input = page.get_by_label("Findings")
    page.clock.install()
    page.goto("/console/studies/2")
    findings_input.fill(FINDINGS)

    page.get_by_role("link", name="Left lateral").click()
    page.wait_for_url("**/2?film=3")
    expect(page.locator("#draft-result")).to_contain_text(FINDINGS)
    page.locator("#film").click()
    page.keyboard.type("j")
    expect(findings_input).to_have_value(f"{FINDINGS}j")

    page.keyboard.press("Escape")
    page.keyboard.press("j")
    page.wait_for_url("**/studies/1")
    expect(findings_input).to_have_value("")
    page.keyboard.press("k")
    page.wait_for_url("**/studies/2")

    web.service.receive_objects(make_text_sr("Clear.", film, final=True))
    page.clock.run_for(POLL_INTERVAL_MS)
    page.get_by_role("link", name="Show it as it is now").click()
    expect(page.get_by_role("heading", name="What you typed")).to_be_visible()
    expect(findings_input).to_have_value(f"{FINDINGS}j")


def test_shortcuts_label_and_navigate_across_list_pages(page, web, monkeypatch):
    monkeypatch.setattr(worklist, "PAGE_SIZE", 2)
    web.service.receive_objects(*map(make_scored_film, (1, 2, 3)))
    page.goto("/")
    page.keyboard.press("u")
    page.wait_for_url("**/*unlabelled=1")
    for key in "jjj":
        page.keyboard.press(key)
    expect(page.locator("#study-1")).to_be_focused()
    page.keyboard.press("k")
    expect(page.locator("#study-2")).to_be_focused()
    page.keyboard.press("Enter")

    page.wait_for_url("**/studies/2")
    page.keyboard.type("dj")
    page.wait_for_url("**/studies/1")
    expect(page.locator("#list-position")).to_have_text("3 of 3")
    page.evaluate("""() => {
      const press = (key) => document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
      [..."bad"].forEach(press);  // text that is typed without the focus
    }""")
    page.locator("#previous-study").click()
    page.wait_for_url("**/studies/2")
    expect(page.get_by_role("button", pressed=True)).to_contain_text("Disagree")
    page.goto("/?unlabelled=1")
    assert page.locator(".worklist tbody a").all_inner_texts() == ["Phantom, Number3", "Phantom, Number1"]


def test_each_reader_page_shows_both_labels(page, browser, web, browser_errors):
    web.service.receive_objects(make_scored_film(1))
    with open_page(browser, web.url, browser_errors, "bob") as second_page:
        page.clock.install()
        for reader_page in (page, second_page):
            reader_page.goto("/console/studies/1")
        page.keyboard.press("a")
        expect(page.locator("#label-form")).to_contain_text("tester at 127.0.0.1 read no pneumonia")
        second_page.keyboard.press("d")
        expect(second_page.locator("#label-form")).to_contain_text("2 readers disagree")

    page.clock.run_for(POLL_INTERVAL_MS)
    expect(page.locator("#label-form")).to_contain_text("2 readers disagree")
    expect(page.locator("#disagree")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Withdraw label").click()
    expect(page.locator("#label-form li")).to_have_text([re.compile("bob at 127.0.0.1 read pneumonia")])


def test_page_shows_the_outcome_of_a_retry(page, web):
    web.service.receive_objects(make_scored_film(1, **FAILING_ATTRIBUTES))
    web.service.worker.is_repaired = True
    page.clock.install()
    page.goto("/console/studies/1")
    page.get_by_role("button", name="Retry this study").click()
    expect(page.locator("#notices")).to_contain_text("In progress")

    web.service.run_until_idle()
    web.service.deliver_reports(state=DeliveryState.DEAD_LETTERED)
    page.clock.run_for(POLL_INTERVAL_MS)
    expect(page.locator("#scores")).to_contain_text("Pneumonia: absent")
    expect(page.locator("#history")).to_contain_text("text report for pacs: parked")
