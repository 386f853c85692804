"""Debian's Chromium, for the console's tests."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import TIMEOUT_S
from tests.support.requirements import require_program
from tests.support.web import CREDENTIALS

POLL_INTERVAL_MS = 10_000  # the longest of any page
_CHROMIUM_FLAGS = [
    "--no-sandbox",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def launch_browser():
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"), args=_CHROMIUM_FLAGS)


@contextmanager
def open_page(browser, base_url, errors, user_name=CREDENTIALS[0], **context_options):
    """Yield a page that may send requests only to `base_url`. Its messages, exceptions and dialogs go to `errors`."""
    request_urls = []
    credentials = {"username": user_name, "password": CREDENTIALS[1]}
    with browser.new_context(base_url=base_url, http_credentials=credentials, **context_options) as context:
        page = context.new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog))
        context.on("request", lambda request: request_urls.append(request.url))
        yield page
    assert [url for url in request_urls if not url.startswith(f"{base_url}/")] == []
