"""How long the inspector takes to open, in a real browser with nothing cached."""

import shutil
import time

from cellkeep import connect_blocking
from tests.bench.rig import fill_with_sessions
from tests.support.helpers import ROOT
from tests.support.processes import ServerProcess

# Playwright's own waits look only twice a second.
_UNTIL_DRAWN = """async (selector) => {
    while (!document.querySelector(selector)) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
}"""


def inspector(rig, scale):
    from playwright.sync_api import sync_playwright

    with rig.folder() as folder, sync_playwright() as driver:
        fill_with_sessions(folder / "data", scale(10_000, 60))
        server = ServerProcess(ROOT / "tests/transport/inspector/app.py", folder)
        server.start()
        try:
            with connect_blocking(server.url) as client:
                for number in range(scale(2500, 2)):
                    said = f"say **Reply {number}** has a list:\n\n- one\n- `two`"
                    client.session("long").execute(said, agent="desk").result()
            server.stop()
            server.start()
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
            last = "article:nth-last-child(2) .markdown strong"
            for measure, place, shown in [
                ("the list, at 10,000 sessions", "", "#list li:nth-child(50)"),
                ("a session of 5,000 messages", "#/s/long/chat", last),
                ("its trace", "#/s/long/trace", ".waterfall"),
            ]:
                for _ in range(scale(5, 1)):
                    seconds = _seconds_until(browser, f"{server.url}/{place}", shown)
                    yield f"The inspector opens {measure}, s", "cellkeep", seconds
                if not place:
                    with connect_blocking(server.url) as client:
                        awake = sum(each.awake for each in client.sessions().sessions)
                    yield "Sessions that its list woke", "cellkeep", awake
        finally:
            server.kill()


def _seconds_until(browser, url, selector):
    with browser.new_context() as context:
        page, began = context.new_page(), time.perf_counter()
        page.goto(url, wait_until="commit")
        page.evaluate(_UNTIL_DRAWN, selector)
        return time.perf_counter() - began
