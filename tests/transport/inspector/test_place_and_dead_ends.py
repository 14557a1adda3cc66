"""The reader keeps their place, and always has a way on."""

import httpx2

from cellkeep import connect_blocking, create_token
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
    say,
)


@in_both_browsers
def test_an_update_a_tab_and_a_reload_keep_the_readers_place(desk, tabs, expect, browser):
    session = desk.client.session(f"place-{browser.browser_type.name}")
    for number in range(20):
        session.execute(f"say reply {number}", agent="desk").result()
    page = tabs(address(desk, session.id))
    page.get_by_label("Search sessions").fill("place")
    reply = page.locator("article.assistant").nth(5)
    expect(reply.locator(".markdown")).to_be_attached()
    reply.get_by_text("Reasoning").click()
    draft = page.get_by_label("Message", exact=True)
    draft.fill("half a thought")

    def check():
        expect(reply.get_by_text("Hmm.")).to_be_in_viewport()
        expect(draft).to_have_value("half a thought")
        expect(page.get_by_label("Search sessions")).to_have_value("place")

    session.execute("hi").result()
    expect(page.locator("article").last).to_contain_text("heard hi")
    expect(draft).to_be_focused()
    check()
    page.reload()
    expect(draft).to_be_focused()
    check()
    go_to(page, "State")
    go_to(page, "Chat")
    check()


def test_the_chat_follows_when_the_heading_grows(desk, tabs, expect):
    session = desk.client.session("follows")
    session.execute([{"text": f"m{number}"} for number in range(30)], agent="desk").result()
    page = tabs(address(desk, "follows"))
    say(page, "slow")
    page.locator(".preview").get_by_text("Reasoning").click()
    session.set_alarm("a", "b", delay=999)
    for number in range(4):
        session.signal(f"a long name for a signal, to fill a line or two of the page, {number}")
    expect(page.locator(".why")).to_contain_text("page, 3")
    let_go(desk, "follows")
    expect(page.locator("article").last.get_by_text("Hmm.")).to_be_visible()
    expect(page.locator("article").last.get_by_text("one two")).to_be_in_viewport(ratio=1)


def test_rewind_and_fork_work_in_a_fork_and_rewound_turns_are_marked(desk, tabs, expect):
    for text in "abc":
        desk.client.session("root").execute(text, agent="desk").result()
    page = tabs(address(desk, "root"), expecting=["400"])
    press(page, "Fork")
    page.get_by_label("Session id").fill("root")
    confirm(page, "Fork")
    expect(page.get_by_role("dialog")).to_contain_text("Choose another id")
    page.get_by_label("Session id").fill("branch")
    confirm(page, "Fork")
    expect(page.locator("h1")).to_have_text("branch")
    press(page.locator("article.user").nth(1), "Fork")
    confirm(page, "Fork")
    expect(page.locator("article")).to_have_count(3)
    say(page, "slow")
    expect(page.locator(".preview")).to_contain_text("one")
    press(page.locator("article").first, "Rewind")
    confirm(page, "Rewind")
    expect(page.locator("article")).to_contain_text(["a", "heard a"])
    expect(page.locator("article")).to_have_count(2)
    go_to(page, "Trace")
    expect(page.locator(".turn-title").last).to_contain_text("slowrewound")


def test_a_deleted_child_and_a_refused_message_say_what_to_do(desk, tabs, expect):
    session = desk.client.session("parent")
    session.execute("delegate", agent="desk").result()
    (child,) = [each.id for each in desk.client.sessions(search="parent").sessions if each.parent]
    desk.client.session(child).delete()
    page = tabs(address(desk, "parent"), expecting=["409"])
    page.get_by_role("link", name="Open the sub-agent").click()
    expect(page.get_by_role("log")).to_contain_text("has been deleted")
    page.get_by_role("log").get_by_role("link", name="parent").click()
    say(page, "slow")
    page.get_by_label("If the session is busy").select_option("reject")
    say(page, "now")
    expect(page.locator(".waiting")).to_contain_text("still working. Wait for it, press Stop")
    press(page, "Stop")
    press(page, "Edit")
    expect(page.get_by_label("Message", exact=True)).to_have_value("now")


def test_a_session_token_opens_its_session_and_only_what_its_scopes_allow(
    server_process, tabs, expect
):
    server = server_process(APP, "--token", "s3cret")
    with connect_blocking(server.url, "s3cret") as client:
        client.session("ada").invoke("shop.sell", {"item": "private"})
        client.session("ada").execute("prices", agent="desk").result()
    page = tabs(server.url, expecting=["401"])
    for token in ("wrong", f" {create_token('s3cret', 'ada', agent='desk', cell='shop')} "):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        if token == "wrong":
            expect(page.get_by_role("dialog")).to_contain_text("not valid")
    expect(page.locator("h1")).to_have_text("ada")
    say(page, "refund")
    expect(page.locator(".asks")).to_contain_text("Your token cannot answer it")
    expect(button(page, "Approve")).to_be_disabled()
    for name in ("Delete", "Fork", "Signal…", "New"):
        expect(button(page, name)).to_have_count(0)
    go_to(page, "Trace")
    expect(page.locator("main")).to_contain_text("Sign in with the admin token")
    go_to(page, "Cell")
    expect(page.locator("main summary")).to_have_text(["shop.sell"])
    expect(page.locator("main")).not_to_contain_text("private")
    page.goto(address(server, "bob"))
    expect(page.locator("main")).to_contain_text("Your token opens only ada")
    press(page, "Sign out")
    page.get_by_label("Token").fill("s3cret")
    page.keyboard.press("Enter")
    expect(page.locator("#list")).to_contain_text("ada")
    assert "s3cret" not in server.log + page.url
    kill = httpx2.post(f"{server.url}/demo/kill", trust_env=False)
    assert kill.status_code == 404


def test_a_token_that_expires_asks_for_another(server_process, tabs, expect):
    server = server_process(APP, "--token", "s3cret")
    page = tabs(server.url, expecting=["401"])
    page.get_by_label("Token").fill(create_token("s3cret", "ada", agent="desk", ttl=3))
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("has expired")


def test_the_tour_takes_its_stops_in_turn_and_keeps_their_evidence(
    server_process, tabs, expect, shoot
):
    page = tabs(f"{server_process(None).url}/#/tour", expecting=OUTAGE)
    for name in ("kill", "race", "fence", "isolation", "files"):
        press(page.locator(f"[data-stop={name}]"), "Run")
    expect(page.locator(".stop .badge")).to_have_text(["held"] * 5, timeout=60_000)
    page.locator("[data-stop=kill]").get_by_role("link").click()
    expect(page.locator("main")).to_contain_text("lost with its process")
    page.go_back()
    page.reload()
    expect(page.locator("[data-stop=kill]")).to_contain_text("kill -9")
    shoot(page, "tour-1200")
    page.set_viewport_size({"width": 390, "height": 760})
    shoot(page, "tour-390")
