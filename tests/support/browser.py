"""Fixtures that open pages in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

DESKTOP_WIDTH = 1200
PHONE_WIDTH = 390
VIEWPORT_HEIGHT = 844
_DISABLED_FEATURES = (
    # Each context would start renderer processes for the address bar and as a spare, which cost more than its page.
    "PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess",
    # The option replaces Playwright's own list, of which these entries concern local pages or background work.
    "PaintHolding,DestroyProfileOnBrowserClose,AvoidUnnecessaryBeforeUnloadCheckSync,LensOverlay,MediaRouter",
    "OptimizationHints,NetworkTimeServiceQuerying,AimEnabled,PreconnectToSearch,TcpPortRandomizationWin",
)
# Without a GPU, Chromium would emulate one, which is slower than its software compositor.
_CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    f"--disable-features={','.join(_DISABLED_FEATURES)}",
]


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_CHROMIUM_ARGUMENTS)


@pytest.fixture
def visit(browser):
    """A function `visit(path, width, **context_options)` that opens a local file and returns its page.

    The test fails if the page raises or logs an error, or requests any other URL.
    """
    errors = []
    contexts = []

    def open_page(path, width=DESKTOP_WIDTH, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": VIEWPORT_HEIGHT}, **options))
        page = contexts[-1].new_page()
        allowed_url_prefixes = (path.as_uri(), "data:", "blob:")
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(allowed_url_prefixes) or errors.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not errors
