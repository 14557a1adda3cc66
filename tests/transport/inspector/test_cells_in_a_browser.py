import contextlib
import os
import subprocess
import sys

from tests.actors.cells import bank
from tests.support.helpers import ROOT
from tests.support.processes import cli, free_port
from tests.transport.inspector.pages import OUTAGE


def test_the_chat_room_example(tabs, expect, shoot, tmp_path):
    command, port = [sys.executable, ROOT / "examples/chat_room/room.py"], free_port()
    env = {**os.environ, "SITE_PORT": str(port), "CELLKEEP_PORT": str(free_port())}
    url, said = f"http://127.0.0.1:{port}/?name=", ["first: <b>hello</b>", "second: hi"]

    @contextlib.contextmanager
    def running():
        with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as room:
            try:
                yield room.stdout.readline()
            finally:
                room.kill()

    with running():
        first = tabs(f"{url}first", expecting=["422", *OUTAGE])
        expect(first.locator("#here")).to_have_text("Here: first")
        (box := first.get_by_label("Your line")).fill("<b>hello</b>")
        first.keyboard.press("Enter")
        expect(first.locator("#lines li")).to_have_text(said[:1])
        second = tabs(f"{url}second")
        second.get_by_label("Your line").fill("hi")
        expect(second.locator("#here")).to_have_text("Here: first, second")
        second.get_by_role("button").click()
        for page in (first, second):
            expect(page.locator("#lines li")).to_have_text(said)
        shoot(first, "chat-room")
        second.close()
        expect(first.locator("#here")).to_have_text("Here: first")
        first.get_by_role("button").click()
        expect(first.locator("output")).to_have_text("A line has 1 to 500 characters.")
    box.fill("anyone?")
    box.press("Enter")
    box.press("Enter")
    box.press_sequentially("half a li")
    expect(first.locator("#unsent")).to_contain_text("anyone?")
    with running():
        expect(first.locator("#unsent li")).to_have_count(0)
        expect(first.locator("#lines li")).to_have_text([*said, "first: anyone?"])
        expect(first.locator("#here")).to_have_text("Here: first")
        expect(box).to_have_value("half a li")
        first.close()


def test_the_inspector_shows_an_app_with_no_agent(tabs, expect, server_process):
    server = server_process(ROOT / bank.__file__)
    cli("invoke", "savings", "account.deposit", '{"cents": 1}', "--url", server.url)
    page = tabs(server.url)
    page.get_by_text("savings").click()
    expect(page.get_by_text("This app has no agent")).to_be_visible()
