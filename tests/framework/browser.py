"""Chromium, driven by Playwright."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.framework.waiting import SCALE

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def chromium():
    """It holds this thread's event loop, so no async test can run meanwhile."""
    expect.set_options(timeout=30_000 * SCALE)
    with sync_playwright() as playwright:
        program = shutil.which("chromium")
        assert program, "there is no chromium on PATH: run `python -m tests.prepare`"
        with playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
            yield browser


def sign_in(page, url, key, view="/"):
    page.set_default_timeout(30_000 * SCALE)
    page.goto(f"{url}/ui/#{view}")
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
