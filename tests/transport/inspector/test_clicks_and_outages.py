"""A press does what the reader meant, once, and what they send arrives in order."""

from cellkeep import connect_blocking
from tests.transport.inspector.conftest import APP
from tests.transport.inspector.pages import (
    OUTAGE,
    address,
    button,
    in_both_browsers,
    let_go,
    press,
    say,
    texts,
)


def pointed_at(target):
    target.click(trial=True)
    box = target.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_second_click_never_lands_on_the_card_that_took_the_place(desk, tabs, expect):
    for id, url in [("twice", address(desk, "twice")), ("twice-2", f"{desk.url}/#/inbox")]:
        session = desk.client.session(id)
        session.execute("refunds", agent="desk").result()
        page, moving = tabs(url), -1 if id == "twice" else 0
        expect(button(page, "Approve")).to_have_count(2)
        place = pointed_at(button(page, "Approve").nth(moving))
        page.mouse.click(*place)
        expect(button(page, "Approve")).to_have_count(1)
        assert pointed_at(button(page, "Approve")) == place
        page.mouse.move(*place)
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        press(page, "Deny")
        expect(button(page, "Deny")).to_have_count(0)
        outcomes = [m.outcome for m in session.messages().messages if m.role == "tool"]
        assert sorted(outcomes) == ["denied", "ok"]


def test_a_button_that_a_live_update_has_just_moved_ignores_the_pointer(desk, tabs, expect):
    session = desk.client.session("moved")
    _, second = session.execute("refunds", agent="desk").result().pending
    page = tabs(address(desk, "moved"))
    place = pointed_at(button(page, "Approve").nth(1))
    # However slow this machine is, the click comes before the button has stood still for long.
    page.evaluate(
        "() => { const set = setTimeout; setTimeout = (f, ms) => ms == 500 || set(f, ms) }"
    )
    session.submit(second.call_id, approved=False)
    expect(button(page, "Approve")).to_have_count(1)
    page.mouse.click(*place)
    button(page, "Deny").press("Enter")
    expect(page.locator("article").last).to_contain_text("denied")
    assert [m.outcome for m in session.messages().messages if m.role == "tool"] == ["denied"] * 2


@in_both_browsers
def test_a_double_click_on_stop_does_not_resume(desk, tabs, expect, browser):
    session = desk.client.session(f"stop-{browser.browser_type.name}")
    session.execute("slow", agent="desk")
    page = tabs(address(desk, session.id))
    page.mouse.dblclick(*pointed_at(button(page, "Stop")), delay=100)
    expect(button(page, "Resume")).to_be_enabled()
    say(page, "hi")
    expect(page.locator("article").last).to_contain_text("heard hi")
    assert [run.entry for run in session.runs().runs] == ["execute", "execute"]


@in_both_browsers
def test_what_is_sent_in_an_outage_is_kept_and_arrives_in_order(server_process, tabs, expect):
    server = server_process(APP)
    with connect_blocking(server.url) as client:
        client.session("asks").execute("refund", agent="desk").result()
        client.session("s").execute("hi", agent="desk").result()
    page, asks = tabs(address(server, "s"), OUTAGE), tabs(address(server, "asks"))
    expect(button(asks, "Deny")).to_be_enabled()
    expect(page.locator("article")).to_have_count(2)
    server.kill()
    press(asks, "Deny")
    expect(button(asks, "Approve")).to_be_disabled()
    expect(asks.locator(".asks")).to_contain_text("Denied, and not sent yet")
    page.bring_to_front()
    for text in "1234":
        say(page, text)
    expect(page.locator(".waiting .plain")).to_have_text(list("1234"))
    expect(page.locator("#connection")).to_contain_text("4 things to send")
    page.goto("about:blank")
    server.start()
    page.goto(address(server, "s"))
    expect(page.locator("article.assistant").last).to_contain_text("heard 4")
    expect(page.locator(".waiting")).to_have_count(0)
    asks.bring_to_front()
    expect(asks.locator("article").last).to_contain_text("denied")
    with connect_blocking(server.url) as client:
        assert texts(client.session("s")) == ["hi", *"1234"]


def test_the_page_carries_on_through_a_kill(server_process, tabs, expect):
    server = server_process(APP)
    page = tabs(address(server, "s"), expecting=OUTAGE)
    page.get_by_label("Agent", exact=True).select_option("desk")
    say(page, "slow")
    expect(page.locator(".preview")).to_contain_text("one")
    server.kill()
    expect(page.locator("#connection")).to_have_text("Reconnecting…")
    let_go(server, "s")
    server.start()
    expect(page.locator("article.assistant .markdown")).to_have_text(["one two"])
    expect(page.locator("#connection")).to_be_empty()
    page.get_by_role("link", name="Trace").last.click()
    expect(page.locator("[data-kind=run]")).to_contain_text(
        ["lost with its process", "recovered after a restart"]
    )
