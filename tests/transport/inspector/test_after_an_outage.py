"""The views of failures and usage, and what the page must say truly."""

import re

import pytest

from cellkeep import connect_blocking, create_token
from tests.support.processes import wait_for
from tests.transport.inspector.conftest import APP
from tests.transport.inspector.pages import (
    OUTAGE,
    address,
    button,
    confirm,
    go_to,
    in_both_browsers,
    let_go,
    press,
    span,
    texts,
)

# Each of its model calls spends 1,000 tokens.
SPENDING = """
from cellkeep import Agent, Budget, tool
from cellkeep.testing import ScriptedModel, call

@tool(approval=True)
def pay() -> str:
    return "paid"

def model(*steps):
    made = ScriptedModel(*([lambda _, reply: reply.usage(900, 100), step] for step in steps))
    made.name = "ours"
    return made

budget = Budget(cost=9, per="session", prices={"ours": (1, 1)})
helper = Agent("helper", model(call("pay"), "helped"), tools=[pay])
lead = Agent("lead", model(call("helper", input="go"), "done"), tools=[helper.as_tool()], middleware=[budget])
"""
GRAPH = """
from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, MessagesState, StateGraph
from cellkeep.frameworks import from_langgraph

def answer(state):
    found = ("user", "A passage that only the model sees.")
    return {"messages": FakeListChatModel(responses=["Hi."]).invoke([*state["messages"], found])}

graph = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")
bot = from_langgraph(graph.compile(), name="bot")
"""


def spans_of(page, session_id, turn_id):
    ask = """async ([id, turn_id]) => (await fetch(`v1/sessions/${id}/_trace`,
        { method: "POST", body: JSON.stringify({ turn_id }) })).json()"""
    return page.evaluate(ask, [session_id, turn_id])["spans"]


def test_all_failures_of_a_cause_are_retried(server_process, tabs, expect, shoot):
    server = server_process(APP)
    with connect_blocking(server.url) as client:
        for id, caller in [("a", "ada"), ("a", "bo"), ("b", "cy")]:
            client.session(id, caller=caller).execute("fail", agent="desk").result()
        page = tabs(server.url)
        page.get_by_role("link", name="Failures").click()
        expect(page.locator("main")).to_contain_text("3 failures")
        page.locator("main summary").click()
        expect(page.locator("main tbody tr")).to_contain_text(["ada", "bo", "cy"])
        shoot(page, "failures")
        for id in "ab":
            let_go(server, id)
        press(page, "Retry all…")
        confirm(page, "Retry all")
        expect(page.locator(".notices")).to_contain_text("Retried 3")
        expect(page.locator("main")).to_contain_text("Nothing has failed.")
        wait_for(lambda: texts(client.session("a"), "assistant") == ["Fine now."] * 2)


def test_a_failure_that_was_sent_again_is_retried_only_after_a_warning(
    server_process, tabs, expect
):
    server = server_process(APP)
    with connect_blocking(server.url) as client:
        for id in "ab":
            client.session(id).execute("fail", agent="desk").result()
            let_go(server, id)
            client.session(id).execute("fail", agent="desk", on_busy="enqueue").result()
        page = tabs(f"{server.url}/#/failures")
        press(page, "Retry all…")
        confirm(page, "Retry all")
        expect(page.locator(".notices")).to_contain_text("left 2")
        page.locator("main summary").click()
        expect(page.locator("main tbody tr")).to_contain_text(["sent it again"] * 2)
        for left, (label, answer) in enumerate([("Drop…", "Drop"), ("Retry", "Retry anyway")]):
            press(page.locator("main tbody tr").first, label)
            confirm(page, answer)
            expect(page.locator("main tbody tr")).to_have_count(1 - left)
        wait_for(lambda: [len(texts(client.session(id), "assistant")) for id in "ab"] == [1, 2])


def test_usage_is_drawn_and_a_trace_has_the_whole_total(server_process, tabs, expect, shoot):
    server = server_process(SPENDING)
    with connect_blocking(server.url) as client:
        (session := client.session("s")).set_labels({"tenant": "<acme>"})
        (turn := session.execute("go", agent="lead")).result()
        page = tabs(address(server, "s"))
        page.get_by_label("Reason (optional)").fill("Within <policy>.")
        press(page, "Approve")
        expect(page.locator("article").last).to_contain_text("done")
        go_to(page, "Trace")
        expect(page.locator(".turn-title")).to_contain_text("3,600 in, 400 tokens out")
        expect(span(page, "approval of pay")).to_contain_text("because: Within <policy>.")
        expect(span(page, "sub-agent helper")).to_contain_text("of waiting for answers")
        found = {each["kind"]: each for each in spans_of(page, "s", turn.id)}
        waited = found["wait"]["ended_at"] - found["wait"]["started_at"]
        assert found["sub-agent"]["facts"]["waited"] == pytest.approx(waited)
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("figure", name="Tokens").get_by_role("img").last).to_be_visible()
    expect(page.get_by_role("figure", name="Cost")).to_contain_text("at most $0.00")
    page.get_by_label("Group by").select_option("label")
    page.get_by_label("Label's name").fill("tenant")
    expect(page.locator("main td")).to_have_text(["<acme>", "4", "3,600", "0", "400", "$0.0040"])
    shoot(page, "usage")


def test_no_wait_for_an_answer_counts_as_a_tool_s_time(desk, tabs, expect):
    turn = desk.client.session("apart").execute("refunds", agent="desk")
    turn.result()
    page = tabs(address(desk, "apart"))
    button(page, "Approve").first.click()
    expect(button(page, "Deny")).to_have_count(1)
    press(page, "Deny")
    expect(page.locator("article").last).to_contain_text("denied")
    spans = spans_of(page, "apart", turn.id)
    answered = max(each["ended_at"] for each in spans if each["kind"] == "wait")
    assert [each["started_at"] >= answered for each in spans if each["kind"] == "tool"] == [
        True
    ] * 2


def test_a_trace_shows_what_a_graph_sent(server_process, tabs, expect):
    pytest.importorskip("langgraph", reason="needs langgraph")
    with connect_blocking((server := server_process(GRAPH)).url) as client:
        client.session("s").execute("Hello").result()
    page = tabs(address(server, "s", "trace"))
    span(page, "model").locator("a").first.click()
    expect(page.locator(".details")).to_contain_text("2 messages from the framework")
    expect(page.locator(".sent pre")).to_have_text(["Hello", "A passage that only the model sees."])


def test_a_trace_shows_the_data_of_a_signal_that_was_read(desk, tabs, expect):
    let_go(desk, "read"), let_go(desk, "read", "paid")
    turn = (session := desk.client.session("read")).execute("tea", agent="orders")
    session.signal("shipped", {"carrier": "a boat"})
    turn.result()
    page = tabs(address(desk, "read", "trace"))
    page.locator("[data-kind=signal] a").click()
    expect(page.locator(".details")).to_contain_text('{"carrier":"a boat"}')


def test_a_rewind_comes_before_what_is_queued_and_says_so(desk, tabs, expect):
    (session := desk.client.session("queue")).execute("slow", agent="desk")
    queued = session.execute("later", on_busy="enqueue")
    page = tabs(address(desk, "queue"))
    press(page, "Rewind")
    expect(page.get_by_role("dialog")).to_contain_text("1 message will stay in the queue")
    confirm(page, "Rewind")
    expect(page.locator(".notices")).to_contain_text("1 message stayed in the queue")
    assert (texts(session), len(session.snapshot().queued)) == (["slow"], 1)
    let_go(desk, "queue")
    queued.result()
    assert texts(session, "assistant") == ["one two", "heard later"]


def test_the_page_of_a_live_trace_stays(server_process, tabs, expect):
    server = server_process("""
from cellkeep import Agent
async def count(ctx, input):
    for number in range(int(input)):
        await ctx.step(f"step {number}", int)
    await ctx.wait_for("go")
bot = Agent("bot", run=count)
""")
    with connect_blocking(server.url) as client:
        turn = (session := client.session("s")).execute("450")
        page = tabs(address(server, "s", "trace"))
        expect(pager := page.locator(".pager").first).to_contain_text("1 to 200 of 452")
        for name, first in [("Next", 201), ("Next", 401), ("Previous", 201)]:
            press(pager, name)
            expect(pager).to_contain_text(f"{first} to")
        for count in (1, 0):
            span(page, "step 300").locator("a").click()
            expect(page.locator(".details")).to_have_count(count)
        session.signal("go")
        turn.result()
        session.execute("1")
        expect(page.locator(".turn")).to_have_count(2)
        expect(pager).to_contain_text("201 to 400")
        page.reload()
        expect(pager).to_contain_text("201 to 400")


def test_without_the_server_no_button_pretends_and_no_rows_are_stale(server_process, tabs, expect):
    server = server_process(APP)
    with connect_blocking(server.url) as client:
        client.session("s").invoke("shop.sell", {"item": "tea"})
    page = tabs(address(server, "s", "cell"), expecting=OUTAGE)
    page.get_by_label("Query", exact=True).fill("SELECT 'first answer'")
    press(page, "Run")
    expect(page.locator(".query")).to_contain_text("1 row")
    press(page, "Delete")
    server.kill()
    expect(page.locator("#connection")).to_contain_text("Reconnecting")
    confirm(page, "Delete")
    expect(page.get_by_role("dialog")).to_contain_text("does not answer")
    confirm(page, "Cancel")
    for name in ("Delete", "New"):
        expect(button(page, name)).to_be_disabled()
    press(page, "Run")
    expect(page.locator(".query")).to_contain_text("does not answer")
    expect(page.locator(".query table")).to_have_count(0)
    page.get_by_label("Search sessions").fill("other")
    expect(page.locator("#list li")).to_have_count(0)
    server.start()
    expect(button(page, "Delete")).to_be_enabled()


def test_the_inbox_s_count_and_a_lock_s_end_are_true(server_process, tabs, expect):
    with connect_blocking((server := server_process(APP)).url) as client:
        asked = [
            client.session(f"s{n}").execute("refunds", agent="desk").result() for n in range(27)
        ]
        page = tabs(f"{server.url}/#/inbox")
        press(page, "Next")
        expect(page.locator(".pager")).to_contain_text("Page 2: 4 of 54")
        client.session("s0").submit(asked[0].pending[0].call_id, approved=True)
        expect(page.locator(".pager")).to_contain_text("Page 2: 4 of 53")
        expect(page.locator(".top .badge")).to_have_text("53")
        lease = (board := client.session("board")).acquire_lock("printer", "me", ttl=600)
        page.goto(address(server, "board", "shared"))
        before = (until := page.locator("[data-heading=Until]")).inner_text()
        board.renew_lock("printer", lease.fencing_token, ttl=3000)
        expect(until).not_to_have_text(before)


def test_signing_out_drops_drafts_and_a_phone_fits_the_top_bar(server_process, tabs, expect):
    server = server_process(APP, "--token", token := "t" * 32)
    page = tabs(address(server, "s"))
    page.set_viewport_size({"width": 320, "height": 640})
    for _ in range(2):
        page.get_by_label("Token").fill(token)
        confirm(page, "Sign in")
        expect(box := page.get_by_label("Message", exact=True)).to_have_value("")
        assert page.locator(".top").evaluate("top => top.scrollWidth") <= 320
        expect(button(page, "Theme")).to_be_in_viewport(ratio=1)
        box.fill("a secret")
        press(page, "Sign out")
        expect(page.get_by_label("Token")).to_be_visible()
        assert "secret" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_only_a_token_that_may_approve_is_told_the_reason(server_process):
    server = server_process(APP, "--token", admin := "t" * 32)
    with connect_blocking(server.url, token=admin) as client:
        (asked,) = client.session("s").execute("refund", agent="desk").result().pending
        client.session("s").submit(asked.call_id, approved=True, reason="A known complainer.")
    for scopes, reason in [(["read"], None), (["read", "approve"], "A known complainer.")]:
        token = create_token(admin, "s", agent="desk", scopes=scopes)
        with connect_blocking(server.url, token=token) as client:
            events = client.session("s").read_events().events
        assert [event.reason for event in events if event.type == "call_answered"] == [reason]


@pytest.mark.parametrize(
    ("value", "typed"),
    [("Acme, Inc.", "firm=Acme, Inc., tier = pro,"), ("a, b=c", 'firm="a, b=c"')],
)
def test_filters_take_commas_and_are_in_the_address(desk, tabs, expect, value, typed):
    desk.client.session(id := f"of {len(value)}").set_labels({"firm": value, "tier": "pro"})
    desk.client.session("of none").set_labels({"firm": "Acme", "tier": "pro"})
    page = tabs(desk.url)
    page.get_by_text("Filters").click()
    page.get_by_label("Labels").fill(typed)
    expect(page.locator("#list li strong")).to_have_text([id])
    page.locator("#list li a").click()
    expect(page).to_have_url(re.compile(r"\?labels=firm.*#/s/"))
    expect(tabs(page.url).locator("#list li strong")).to_have_text([id])


@in_both_browsers
def test_the_keyboard_keeps_its_place_after_an_action(desk, tabs, expect, browser):
    session = desk.client.session(id := f"keys-{browser.browser_type.name}")
    session.execute("refund", agent="desk").result()
    session.set_alarm("later", "hello", delay=999)
    page = tabs(address(desk, id))
    button(page, "Approve").press("Enter")
    expect(button(page, "Approve")).to_have_count(0)
    expect(page.locator("main:focus-within")).to_have_count(1)
    go_to(page, "Alarms")
    button(page, "Cancel…").press("Enter")
    button(page, "Cancel it").press("Enter")
    expect(page.get_by_text("No alarms are set.")).to_be_visible()
    expect(page.get_by_role("group", name="Alarms")).to_be_focused()
    page.set_viewport_size({"width": 320, "height": 640})
    page.get_by_role("link", name="cellkeep").press("Enter")
    page.locator("#list li a").first.press("Enter")
    expect(page.locator("main")).to_be_focused()
