import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)

_NO_WEBGL_AND_NO_CALLS_HOME = [
    *("--disable-gpu", "--disable-3d-apis", "--disable-quic", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, so it must not outlast the tests that use it."""
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if found is None:
        required = os.environ.get("DASKTRAIN_REQUIRE_SYSTEM_TESTS") == "1"
        (pytest.fail if required else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=_NO_WEBGL_AND_NO_CALLS_HOME)


@pytest.fixture
def show(browser):
    """Opens a report offline and has every plot drawn. Any complaint or request fails the test."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 900})
    context.set_default_timeout(60_000)
    problems = []

    def opened(path, viewport=None):
        page = context.new_page()
        if viewport:
            page.set_viewport_size(viewport)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url == path.as_uri() or problems.append(sent.url))
        page.goto(path.as_uri())
        assert not problems
        for plot in page.locator(".plot").all():
            plot.evaluate("plot => plot.scrollIntoView()")
            plot.locator(".cartesianlayer").wait_for(state="attached")
        return page

    yield opened
    context.close()
    assert not problems
