import subprocess
import sys

from tests.actors.cells import bank
from tests.support.helpers import ROOT
from tests.support.processes import cli


def test_the_chat_room_example(tabs, expect, shoot, tmp_path):
    command = [sys.executable, ROOT / "examples/chat_room/room.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as room:
        try:
            url = room.stdout.readline().split()[1].removesuffix("you")
            first = tabs(f"{url}first", expecting=["422"])
            expect(first.locator("#here")).to_have_text("Here: first")
            first.get_by_label("Your line").fill("<b>hello</b>")
            first.keyboard.press("Enter")
            expect(first.locator("li")).to_have_text(["first: <b>hello</b>"])
            second = tabs(f"{url}second")
            second.get_by_label("Your line").fill("hi")
            expect(second.locator("#here")).to_have_text("Here: first, second")
            second.get_by_role("button").click()
            for page in (first, second):
                expect(page.locator("li")).to_have_text(["first: <b>hello</b>", "second: hi"])
            shoot(first, "chat-room")
            second.close()
            expect(first.locator("#here")).to_have_text("Here: first")
            first.get_by_role("button").click()
            expect(first.locator("output")).to_have_text("A line has 1 to 500 characters.")
            first.close()
        finally:
            room.terminate()


def test_the_inspector_shows_an_app_with_no_agent(tabs, expect, server_process):
    server = server_process(ROOT / bank.__file__)
    cli("invoke", "savings", "account.deposit", '{"cents": 1}', "--url", server.url)
    page = tabs(server.url)
    page.get_by_text("savings").click()
    expect(page.get_by_text("This app has no agent")).to_be_visible()
