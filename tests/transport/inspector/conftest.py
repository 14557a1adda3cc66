import contextlib
import os
import shutil

import pytest

from cellkeep import connect_blocking
from tests.support.helpers import ROOT
from tests.support.processes import ServerProcess

APP = ROOT / "tests/transport/inspector/app.py"


@pytest.fixture(scope="module")
def browsers():
    """Gives a function that launches a browser by name, once."""
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    playwright.expect.set_options(timeout=20_000)
    launched = {}

    def launch(name):
        if (path := shutil.which(name) or shutil.which(f"{name}-esr")) is None:
            pytest.skip(f"needs {name} on the PATH")
        # That channel drives a stock Firefox, through WebDriver BiDi.
        how = {"channel": "moz-firefox"} if name == "firefox" else {"args": ["--disable-quic"]}
        if name not in launched:
            launched[name] = getattr(driver, name).launch(executable_path=path, **how)
        return launched[name]

    with playwright.sync_playwright() as driver:
        yield launch
        for each in launched.values():
            each.close()


@pytest.fixture
def browser(request, browsers):
    return browsers(getattr(request, "param", "chromium"))


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def tabs(browser):
    """Open pages. Any error in their consoles fails the test, bar those that it expects."""
    context = browser.new_context(viewport={"width": 1200, "height": 760})
    errors, expected = [], []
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


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """One server for the tests of a module, each of which uses sessions of its own."""
    server = ServerProcess(APP, tmp_path_factory.mktemp("desk"))
    server.start()
    with contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        server.client = stack.enter_context(connect_blocking(server.url))
        yield server


@pytest.fixture
def shoot():
    """Save screenshots to the folder in CELLKEEP_TEST_SCREENSHOTS, if there is one."""
    folder = os.environ.get("CELLKEEP_TEST_SCREENSHOTS")
    return lambda page, name: folder and page.screenshot(path=f"{folder}/{name}.png")
