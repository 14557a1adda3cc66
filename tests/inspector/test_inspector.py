import re
import urllib.parse

import httpx2

from cellkeep import connect_blocking
from tests.support.helpers import ROOT

APP = ROOT / "tests/js/app.py"
OUTAGE = ["net::ERR_", "WebSocket connection"]


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).last.click()


def test_chat_approval_client_tool_children_and_every_tab(server_process, tabs, expect, shoot):
    server = server_process(None)
    page = tabs(server.url)
    expect(page.locator("#list")).to_contain_text("No sessions yet")
    shoot(page, "empty")
    press(page, "New")
    page.get_by_label("Session id").fill("support-17")
    page.keyboard.press("Enter")
    log = page.get_by_role("log")
    say(page, 'note "prefers email"; remind me in 3600 seconds')
    expect(page.locator(".why")).to_contain_text("Wakes at")
    say(page, "location")
    page.get_by_label("Result, as JSON or text").fill('{"city": "Oslo"}')
    press(page, "Answer")
    expect(log).to_contain_text('location: {"city":"Oslo"}')
    say(page, "helper, add 2 and 3")
    expect(log).to_contain_text("helper: add: 5")
    say(page, "refund order 7, 2500 cents")
    expect(page.locator(".why")).to_contain_text("Waits for approval of refund")
    expect(page.locator("#list")).to_contain_text("paused")
    shoot(page, "inspector")
    press(page, "Approve")
    expect(log).to_contain_text("refund: 2500 cents returned")
    say(page, "refund order 8")
    press(page, "Deny")
    expect(log).to_contain_text("refund: [denied]")

    with connect_blocking(server.url) as client:
        board = client.session("support-17")
        for value in (330, 324):
            board.add_fact("height", value, author=f"source-{value}")
        board.add_work("call back")
        board.write_document("plan", {"step": 1}, 0)
        board.add_artifact(b"<script>", name="page.html", media_type="text/html")
    for tab, text in [
        ("Timeline", "continued after a wait"),
        ("State", "prefers email"),
        ("Events", "call_answered"),
        ("Alarms", "Ding!"),
        ("Shared", "Contradictions"),
    ]:
        page.get_by_role("link", name=tab).click()
        page.reload()
        expect(page.locator("main")).to_contain_text(text)
        shoot(page, tab.lower())
    with page.expect_download() as download:
        press(page, "Download")
    assert download.value.path().read_bytes() == b"<script>"
    page.get_by_role("link", name="Chat").click()
    page.get_by_role("link", name="Open the sub-agent").click()
    expect(page.locator(".heading")).to_contain_text("child of support-17")


def test_reload_two_tabs_stop_retry_rewind_and_fork(server_process, tabs, expect):
    server = server_process(APP)
    one, two = tabs(f"{server.url}/#/s/s/chat"), tabs(f"{server.url}/#/s/s/chat")
    say(one, "slow")
    expect(two.locator(".preview")).to_have_text("one")
    one.reload()
    expect(one.locator(".preview")).to_have_text("one")
    press(two, "Stop")
    for page in (one, two):
        expect(page.locator("article")).to_contain_text(["slow", "one interrupted"])
        expect(page.locator(".preview")).to_be_empty()
    say(one, "fail")
    expect(one.locator(".why")).to_contain_text("No credit.")
    press(one, "Retry")
    (server.folder / "s.go").touch()
    two.get_by_role("link", name="Timeline").click()
    expect(two.locator("main")).to_contain_text(re.compile("won the retry · No credit"))
    press(one.locator("article").first, "Rewind")
    press(one.get_by_role("dialog"), "Rewind")
    expect(one.locator("article.assistant")).to_have_text(["one two"])
    press(one, "Fork")
    press(one.get_by_role("dialog"), "Fork")
    expect(one.locator("h1")).to_have_text("s-fork")
    expect(one.locator("article")).to_have_count(1)


def test_the_page_carries_on_through_a_kill(server_process, tabs, expect):
    server = server_process(APP)
    page = tabs(f"{server.url}/#/s/s/chat", expecting=OUTAGE)
    say(page, "slow")
    expect(page.locator(".preview")).to_have_text("one")
    server.kill()
    expect(page.locator("#connection")).to_have_text("Reconnecting…")
    (server.folder / "s.go").touch()
    server.start()
    expect(page.locator("article.assistant")).to_have_text(["one two"])
    expect(page.locator("#connection")).to_be_empty()
    assert httpx2.post(f"{server.url}/demo/kill", trust_env=False).status_code == 404


def test_markup_stays_text_and_markdown_is_safe(server_process, tabs, expect):
    markup = "<img src=x onerror=console.error('ran')>"
    reply = f"**bold** {markup} [a](javascript:alert(1)) ![i](https://example.com/i.png)\n\n- item\n\n|a|b|\n|-|-|\n|1|2|\n\n```\n{markup}\n```"
    server = server_process(APP)
    with connect_blocking(server.url) as client:
        session = client.session(markup)
        made = {"id": "c", "name": markup, "arguments": {markup: markup}}
        history = [
            {"text": markup},
            {"role": "assistant", "text": reply, "tool_calls": [made]},
            {"role": "tool", "call_id": "c", "result": markup},
            {"text": "hi"},
        ]
        session.save_state(markup, 0)
        session.execute(history, run_id=markup).result()
        session.add_fact(markup, markup, author=markup)
        session.set_alarm(markup, markup, delay=1000)
    for tab in ("timeline", "state", "events", "alarms", "shared", "chat"):
        page = tabs(f"{server.url}/#/s/{urllib.parse.quote(markup)}/{tab}")
        expect(page.locator(".scroll")).to_contain_text(markup)
        expect(page.locator("#list")).to_contain_text(markup)
        expect(page.locator("main img, #list img")).to_have_count(0)
    message = page.locator("article.assistant").first
    expect(message.locator("p strong, li, td")).to_have_text(["bold", "item", "1", "2"])
    expect(message.get_by_role("link")).to_have_text(["i"])


def test_the_token_prompt_the_keyboard_the_theme_and_a_narrow_screen(
    server_process, tabs, expect, shoot
):
    server = server_process(APP, "--token", "s3cret")
    with connect_blocking(server.url, "s3cret") as client:
        for number in range(60):
            client.session(f"s{number:02}").save_state(number, 0)
    page = tabs(server.url, expecting=["401"])
    for token in ("wrong", "s3cret "):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        if token == "wrong":
            expect(page.get_by_role("dialog")).to_contain_text("not valid")
    press(page, "Older")
    expect(page.locator("#list li")).to_have_count(10)
    page.keyboard.type("/s42")
    expect(page.locator("#list li")).to_have_count(1)
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    say(page, "pay")
    press(page, "Theme")
    page.set_viewport_size({"width": 380, "height": 700})
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 26)")
    expect(page.get_by_role("button", name="Approve")).to_be_in_viewport(ratio=1)
    expect(page.locator("#list")).to_be_hidden()
    assert page.evaluate("() => document.documentElement.scrollWidth") == 380
    assert "s3cret" not in server.log + page.url
    shoot(page, "narrow")


def test_a_long_session_draws_only_its_newest_messages(server_process, tabs, expect):
    server = server_process(APP)
    with connect_blocking(server.url) as client:
        client.session("s").execute([{"text": f"m{number}"} for number in range(4999)]).result()
    page = tabs(f"{server.url}/#/s/s/chat")
    say(page, "add")
    expect(page.locator("article").last).to_have_text("ok: 3")
    expect(page.locator("article").last).to_be_in_viewport()
    assert page.locator("article").count() <= 200
    press(page, "Load earlier messages")
    expect(page.locator("article")).to_have_count(399)


def test_the_tour(server_process, tabs, expect, shoot):
    server = server_process(None)
    page = tabs(f"{server.url}/#/tour", expecting=OUTAGE)
    for name in ("race", "fence", "isolation", "kill", "files"):
        stop = page.locator(f"[data-stop={name}]")
        press(stop, "Run")
        expect(stop.locator(".badge")).to_have_text("held")
    page.set_viewport_size({"width": 1200, "height": 950})
    shoot(page, "tour")
    page.locator("[data-stop=kill]").get_by_role("link").click()
    expect(page.locator("main")).to_contain_text("lost with its process")
    shoot(page, "recovery")
