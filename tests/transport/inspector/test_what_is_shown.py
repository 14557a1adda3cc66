"""The page changes no data, and hides nothing that is happening."""

import re

from cellkeep import connect_blocking
from tests.transport.inspector.app import HUGE
from tests.transport.inspector.conftest import APP
from tests.transport.inspector.pages import (
    address,
    button,
    go_to,
    in_both_browsers,
    let_go,
    press,
    say,
    texts,
)

MARKUP = "<img src=x onerror=console.error('ran')>"


def test_markdown_is_commonmark_and_has_a_raw_view(desk, tabs, expect):
    text = "`f(*args, **kwargs)` 2 * 3 * 4\n\n3. a\n   - b\n4. c\n\n|x|y|\n|-|-:|\n|1 \\| 1|2*3*4|"
    desk.client.session("md").execute(f"say {text}", agent="desk").result()
    page = tabs(address(desk, "md"))
    reply = page.locator("article.assistant")
    expect(reply.locator(".markdown > p")).to_have_text("f(*args, **kwargs) 2 * 3 * 4")
    expect(reply.locator("ol[start='3'] > li > ul > li, td em")).to_have_text(["b", "3"])
    expect(reply.locator("td").first).to_have_text("1 | 1")
    press(reply, "Raw")
    expect(reply.locator(".raw")).to_have_js_property("textContent", text)


def test_markup_stays_text_and_nothing_loads_from_elsewhere(desk, tabs, expect):
    links = f"[a](javascript:alert(1)) [b](/demo/kill) ![i]({desk.url}/i.png)"
    session = desk.client.session(MARKUP)
    made = {"id": "c", "name": MARKUP, "arguments": {MARKUP: MARKUP, "onclick": "x"}}
    reply = f"**bold** {MARKUP} {links}\n\n```\n{MARKUP}\n```\n\n{MARKUP}"
    history = [
        {"text": MARKUP},
        {"role": "assistant", "text": reply, "tool_calls": [made]},
        {"role": "tool", "call_id": "c", "result": MARKUP},
        {"text": MARKUP},
    ]
    session.save_state(MARKUP, 0)
    session.execute(history, run_id=MARKUP, agent="desk").result()
    session.add_fact(MARKUP, MARKUP, author=MARKUP)
    session.set_alarm(MARKUP, MARKUP, delay=1000)
    session.set_labels({"owner": MARKUP})
    session.invoke("shop.sell", {"item": MARKUP})
    page, asked = tabs(address(desk, MARKUP)), []
    page.on("request", lambda request: asked.append(request.url))
    for tab in ("Trace", "Cell", "State", "Events", "Alarms", "Shared", "Chat"):
        go_to(page, tab)
        expect(page.locator("main .scroll")).to_contain_text(MARKUP)
        expect(page.locator("#list")).to_contain_text(MARKUP)
        expect(page.locator("main img, #list img")).to_have_count(0)
    formatted = page.locator(".markdown").first
    expect(formatted.locator("strong")).to_have_text("bold")
    expect(formatted.get_by_role("link")).to_have_text(["i"])
    assert not any("i.png" in url for url in asked)


@in_both_browsers
def test_large_integers_are_exact(desk, tabs, expect, browser):
    session = desk.client.session(f"exact-{browser.browser_type.name}")
    session.save_state({"id": HUGE}, 0)
    session.execute("refund", agent="desk").result()
    page = tabs(address(desk, session.id))
    expect(page.locator(".asks")).to_contain_text(str(HUGE))
    press(page, "Deny")
    expect(page.locator(".asks")).to_have_count(0)
    say(page, "locate")
    page.get_by_label("Result, as JSON or text").fill(f'{{"at": {HUGE}')
    press(page, "Answer")
    expect(page.locator(".notices")).to_contain_text("not valid JSON")
    page.get_by_label("Result, as JSON or text").fill(f'{{"at": {HUGE}}}')
    press(page, "Answer")
    expect(page.locator("article").last).to_contain_text(f"ok: {{'at': {HUGE}}}")
    go_to(page, "State")
    expect(page.locator("pre.whole")).to_contain_text(str(HUGE))


def test_alarms_and_shared_state_are_exact_labelled_and_paged(desk, tabs, expect):
    session = desk.client.session("board")
    session.execute("note", agent="desk").result()
    session.set_alarm("digest", "Send the digest", every=5400)
    session.invoke("shop.sell_later")
    for number in range(250):
        session.add_work(f"item-{number}", max_attempts=1)
    for number in range(60):
        session.write_document(f"doc-{number:02}", number, 0)
    claim = session.claim("worker", item_id="item-240").claim
    session.release_claim(claim.item_id, claim.fencing_token, error="The printer jammed.")
    page = tabs(address(desk, "board", "alarms"))
    for text in ("every 1 h 30 min", "Send the digest", 'shop.sell with {"item":"tea"}'):
        expect(page.get_by_role("table")).to_contain_text(text)
    go_to(page, "Shared")
    work, documents = (page.get_by_role("region", name=name) for name in ("Work", "Documents"))
    expect(work).to_contain_text(re.compile("Work \\(250\\).*1 to 50 of 250.*The printer jammed"))
    press(documents, "Next")
    expect(documents).to_contain_text(re.compile("51 to 60 of 60.*doc-59"))
    expect(page.get_by_role("region", name="Facts")).to_contain_text("the agent desk in board")
    expect(page.get_by_role("region", name="Held locks")).to_contain_text("printerthe agent desk")


def test_work_is_shown_as_it_happens_and_failures_stay(desk, tabs, expect):
    session = desk.client.session("busy")
    session.execute("fail", agent="desk").result()
    page = tabs(address(desk, "busy"))
    say(page, "crunch")
    expect(page.locator(".call .badge")).to_have_text("running")
    expect(page.locator(".failure")).to_contain_text("This turn failed: No credit.")
    for text in ("never mind", "go on"):
        say(page, text)
    expect(page.locator(".waiting .badge")).to_have_text(["queued"] * 2)
    button(page, "Withdraw").first.click()
    expect(page.locator(".waiting .plain")).to_have_text(["go on"])
    let_go(desk, "busy")
    expect(page.locator("article").last).to_contain_text("heard go on")
    assert texts(session) == ["fail", "crunch", "go on"]

    desk.client.session("retried").execute("flaky", agent="desk")
    page.goto(address(desk, "retried"))
    expect(page.locator(".why")).to_contain_text("failed 2 times, and is being tried again: 503")


def test_a_sub_agent_and_a_large_result_keep_their_links(server_process, tabs, expect):
    server = server_process(APP, "--limit", "keep_events=100")
    with connect_blocking(server.url) as client:
        session = client.session("s")
        for text in ("delegate", "export"):
            session.execute(text, agent="desk").result()
        for version in range(600):
            session.add_fact("n", version, author="a")
    page = tabs(address(server, "s"))
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the whole result").click()
    assert download.value.path().read_text().count("row") == 100_000
    page.get_by_role("link", name="Open the sub-agent").click()
    expect(page.locator(".heading")).to_contain_text("child of s")


def test_a_long_session_draws_only_its_newest_messages(desk, tabs, expect):
    history = [{"text": f"m{number}"} for number in range(4999)]
    desk.client.session("long").execute(history, agent="desk").result()
    page = tabs(address(desk, "long"))
    expect(page.locator("article").last).to_be_in_viewport()
    expect(page.locator("article")).to_have_count(200)
    press(page, "Load earlier messages")
    expect(page.locator("article")).to_have_count(400)
    expect(page.get_by_text("m4800", exact=True)).to_be_in_viewport()
