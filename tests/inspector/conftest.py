import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on the PATH")
    playwright.expect.set_options(timeout=20_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def tabs(browser):
    """Open pages. Any error in their consoles fails the test, bar those that it expects."""
    context, errors, expected = browser.new_context(viewport={"width": 1200, "height": 760}), [], []
    context.on("console", lambda message: message.type == "error" and errors.append(message.text))
    context.on("weberror", lambda error: errors.append(str(error.error)))

    def open_tab(url, expecting=()):
        expected.extend(expecting)
        page = context.new_page()
        page.goto(url)
        return page

    yield open_tab
    found = [error for error in errors if not any(text in error for text in expected)]
    context.close()
    assert found == []


@pytest.fixture
def shoot():
    """Save screenshots to the folder in CELLKEEP_TEST_SCREENSHOTS, if there is one."""
    folder = os.environ.get("CELLKEEP_TEST_SCREENSHOTS")
    return lambda page, name: folder and page.screenshot(path=f"{folder}/{name}.png")
