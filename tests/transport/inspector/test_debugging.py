"""Finding out why a turn went wrong, and the views of cells and of all sessions."""

import re

from cellkeep import connect_blocking
from tests.transport.inspector.app import HUGE
from tests.transport.inspector.conftest import APP
from tests.transport.inspector.pages import (
    address,
    confirm,
    go_to,
    in_both_browsers,
    let_go,
    press,
    span,
)


@in_both_browsers
def test_a_tool_that_raised_and_what_the_model_was_sent(desk, tabs, expect, browser):
    session = desk.client.session(f"tool-{browser.browser_type.name}")
    session.execute("prices", agent="desk").result()
    session.execute("hi", agent="forgetful").result()
    page = tabs(address(desk, session.id))
    page.get_by_role("link", name="Details").nth(1).click()
    page.reload()
    details = page.locator(".details")
    for text in ("KeyError: 'cake'", "return PRICES[item]", '"item": "cake"'):
        expect(details).to_contain_text(text)
    expect(details).to_contain_text(re.compile(r"Raised at app.py:\d+, in price"))
    span(page, "scripted").last.get_by_role("link").click()
    expect(details).to_contain_text("Be brief.")
    expect(details.locator(".sent > .row strong")).to_have_text(
        ["user", "assistant", "tool", "tool"]
    )
    page.locator(".turn-title").first.click()
    expect(span(page, "forgetful")).to_be_visible()
    span(page, "scripted").get_by_role("link").click()
    expect(details).to_contain_text("1 message of the transcript · 5 left out")
    expect(details.locator("[data-left-out]")).to_have_count(5)


def test_attempts_show_while_they_happen_and_a_cut_off_reply_says_so(desk, tabs, expect):
    session = desk.client.session("model")
    session.execute("long", agent="desk").result()
    page = tabs(address(desk, "model", "trace"))
    expect(span(page, "scripted")).to_contain_text("reached its token limit")
    session.execute("flaky")
    attempts = page.locator("[data-kind=attempt]")
    expect(attempts).to_contain_text(["overloaded (1)", "overloaded (2)", "after a pause of"])
    let_go(desk, "model")
    expect(attempts.locator(".badge")).to_have_text(["error", "error", "ok"])


@in_both_browsers
def test_a_failing_step_a_retry_a_stuck_wait_and_a_signal(desk, tabs, expect, browser):
    session = desk.client.session(f"order-{browser.browser_type.name}")
    session.execute("tea", agent="orders")
    page = tabs(address(desk, session.id, "trace"))
    expect(span(page, "reserve")).to_contain_text("running")
    expect(page.locator(".why")).to_contain_text("Running the step reserve")
    let_go(desk, session.id)
    expect(page.locator("[data-kind=step] .badge")).to_have_text(["ok", "error", "error"])
    expect(span(page, "step charge").last).to_contain_text(re.compile("gateway is down.*in charge"))
    span(page, "reserve").get_by_role("link").click()
    expect(page.locator(".details pre")).to_have_text(["str, str", '{"reserved":"tea"}'])
    let_go(desk, session.id, "paid")
    press(page, "Retry")
    session.signal("shiped")
    expect(page.locator(".why")).to_contain_text("Waits for the signal “shipped”, until")
    expect(page.locator(".why")).to_contain_text("no run has read: “shiped”")
    press(page, "Send it")
    page.get_by_label("Data").fill("post")
    confirm(page, "Send")
    expect(span(page, "the signal shipped").locator(".badge")).to_have_text("ok")
    go_to(page, "Chat")
    expect(page.locator("article").last).to_contain_text("shipped by post")


def test_fork_and_try_again_leaves_the_failure_as_it_is(desk, tabs, expect):
    session = desk.client.session("broke")
    session.execute("fail", agent="desk", context={"page": "/pay"}).result()
    page = tabs(address(desk, "broke"))
    page.get_by_role("link", name="See why").click()
    expect(span(page, "model scripted")).to_contain_text("No credit.")
    let_go(desk, "mended")
    press(page, "Fork and try again")
    page.get_by_label("Session id").fill("mended")
    expect(page.get_by_role("dialog")).to_contain_text("with the same context")
    confirm(page, "Fork")
    expect(page.locator(".turn-title").first).to_contain_text("failcompleteddesk")
    go_to(page, "Chat")
    expect(page.locator("article")).to_contain_text(["fail", "Fine now."])
    assert session.snapshot().message_count == 1


@in_both_browsers
def test_a_cell_s_forms_tables_queries_and_connections(desk, tabs, expect, browser):
    session = desk.client.session(f"shop-{browser.browser_type.name}")
    session.invoke("shop.fill", {"items": ["tea"], "times": 60})
    session.save_state("an event to follow", 0)
    page = tabs(address(desk, session.id, "cell"), expecting=["400", "422"])
    page.get_by_text("shop.sell", exact=True).click()
    form = page.get_by_role("group", name="shop.sell")
    for item, count, said in [
        ("tea", "1,5", "count takes a whole number"),
        ("air", "", "We do not sell air."),
        ("cake", f" {HUGE} ", f"It returned:{HUGE}"),
    ]:
        form.get_by_label("item").fill(item)
        form.get_by_label("count").fill(count)
        form.get_by_label("count").press("Enter")
        expect(form).to_contain_text(said)
    expect(page.locator("[data-anchor=Tables]")).to_contain_text("1 to 50 of 61")
    press(page, "Next")
    expect(page.locator("[data-anchor=Tables] tr").last).to_have_text(f"cake{HUGE}2 bytes: 00ff")
    for sql, said in [
        ("DELETE FROM sales", "only reads"),
        ("SELECT nope FROM sales", "no such column: nope"),
        ("SELECT count(*) AS sold FROM sales;", "sold61"),
    ]:
        page.get_by_label("Query", exact=True).fill(sql)
        press(page, "Run")
        expect(page.locator(".query")).to_contain_text(said)
    for _ in session.events():  # The client closes a socket that nobody uses.
        page.reload()
        expect(page.locator("[data-anchor=Connections] tbody tr")).to_have_count(1)
        break


@in_both_browsers
def test_the_inbox_and_the_list_s_filters_wake_nobody(server_process, tabs, expect):
    server = server_process(APP)
    with connect_blocking(server.url) as client:
        for number in range(55):
            client.session(f"s{number:02}").set_labels({"tier": "pro" if number < 3 else "free"})
        for id in ("s01", "s40"):
            client.session(id).execute("refund", agent="desk").result()
    server.stop()
    server.start()
    page = tabs(f"{server.url}/#/inbox")
    expect(page.locator(".asks")).to_contain_text(["in s01", "in s40"])
    press(page, "Older")
    expect(page.locator("#list li")).to_have_count(5)
    page.get_by_text("Filters").click()
    page.get_by_label("Labels").fill("pro")
    expect(page.locator("#list")).to_contain_text("name=value")
    page.get_by_label("Labels").fill(" tier = pro,")
    expect(page.locator("#list li")).to_have_count(3)
    page.get_by_label("Status").select_option("paused")
    expect(page.locator("#list li")).to_contain_text(["tier=pro"])
    expect(page.locator("#list li")).to_have_count(1)
    with connect_blocking(server.url) as client:
        assert not any(each.awake for each in client.sessions().sessions)
        press(page, "Approve")
        expect(page.locator(".asks")).to_contain_text(["in s01"])
        expect(page.locator(".asks")).to_have_count(1)
        assert client.session("s40").messages().messages[-1].text == f"ok: refunded {HUGE}"
