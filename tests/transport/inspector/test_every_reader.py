"""Every view on a phone and a desktop, in light and dark, and by keyboard alone."""

import itertools

import pytest

from tests.support.helpers import ROOT
from tests.transport.inspector.pages import address, button, let_go

AXE = ROOT / "tests/js/node_modules/axe-core/axe.min.js"
VIOLATIONS = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter(({impact}) => ["serious", "critical"].includes(impact))
    .map(({id, nodes}) => `${id}: ${nodes[0].html.slice(0, 200)}`)"""
CUT_OFF = """() => [...document.querySelectorAll("#app *:not(.unseen, .skip, .wide, .wide *, input)")]
    .filter((each) => each.clientWidth && each.scrollWidth > each.clientWidth + 4
        || each.getBoundingClientRect().right > innerWidth + 1)
    .map((each) => each.outerHTML.slice(0, 100))"""


def every_view(desk):
    """Each view's name, its address, and a text that shows that it has loaded."""
    session = desk.client.session("support-17")
    session.set_labels({"owner": "ada", "tier": "pro"})
    session.save_state({"customer": "Ada", "orders": [1, 2]}, 0)
    session.invoke("shop.fill", {"items": ["tea", "a long name of a cake " * 5], "times": 60})
    session.set_alarm("digest", "Send the digest", every=5400)
    session.add_work("call back", {"phone": "555"})
    let_go(desk, "support-17")
    table = "say # Plan\n\n1. Look\n2. `pay()`\n\n|item|price|\n|-|-:|\n|tea|3|"
    for text in ("note", table, "delegate", "flaky"):
        flaky = session.execute(text, agent="desk").result()
    failed = session.execute("prices").result()
    call_id = session.messages().messages[-4].tool_calls[1].id
    session.execute("refunds").result()
    let_go(desk, "order-9")
    desk.client.session("order-9").execute("tea", agent="orders").result()
    place = ("support-17", "trace")
    return [
        ("list", desk.url, "order-9"),
        ("inbox", f"{desk.url}/#/inbox", "needs approval"),
        ("chat", address(desk, "support-17"), "needs approval"),
        ("trace-tool", address(desk, *place, failed.turn_id, f"call-{call_id}"), "Raised at"),
        ("trace-model", address(desk, *place, flaky.turn_id, "model-0"), "Messages sent"),
        ("trace-steps", address(desk, "order-9", "trace"), "tried again"),
        ("cell", address(desk, "support-17", "cell"), "1 to 50"),
        ("state", address(desk, "support-17", "state"), "customer"),
        ("shared", address(desk, "support-17", "shared"), "call back"),
        ("alarms", address(desk, "support-17", "alarms"), "Send the digest"),
        ("events", address(desk, "support-17", "events"), "call_pending"),
    ]


def test_every_view_fits_and_has_no_serious_violation(desk, tabs, expect, shoot):
    if not AXE.exists():
        pytest.skip("needs axe-core, from `npm install --prefix tests/js`")
    page, found = tabs(desk.url), {}
    page.evaluate(AXE.read_text())
    for name, url, text in every_view(desk):
        page.evaluate("(hash) => (location.hash = hash)", url.partition("#")[2])
        expect(page.locator("#app")).to_contain_text(text)
        if name == "cell":
            page.get_by_text("shop.sell", exact=True).click()
        for width, theme in itertools.product((390, 1200), ("dark", "light")):
            page.set_viewport_size({"width": width, "height": 760})
            page.evaluate("(theme) => (document.documentElement.dataset.theme = theme)", theme)
            found[name, width, theme] = page.evaluate(VIOLATIONS) + page.evaluate(CUT_OFF)
            shoot(page, f"{name}-{width}-{theme}")
    assert {view: faults for view, faults in found.items() if faults} == {}


def test_the_keyboard_alone_reaches_a_session_its_tabs_and_an_approval(desk, tabs, expect):
    for number in range(45):
        desk.client.session(f"key-{number}").save_state(number, 0)
    desk.client.session("key-7").execute("refund", agent="desk").result()
    page = tabs(desk.url)
    page.set_viewport_size({"width": 390, "height": 700})
    expect(page.locator("#list li").first).to_contain_text("key-7")

    def tab_to(target, most, key="Tab"):
        expect(target).to_be_visible()
        for _ in range(most):
            page.keyboard.press(key)
            if target.evaluate("(element) => element === document.activeElement"):
                return page.keyboard.press("Enter")
        pytest.fail(f"{most} presses did not reach {target}")

    page.keyboard.type("/key-")
    tab_to(page.locator("#list li a").first, 1, "ArrowDown")
    tab_to(button(page, "Approve"), 22)
    expect(page.locator("article").last).to_contain_text("ok: refunded")
    page.set_viewport_size({"width": 1200, "height": 700})
    page.locator(".brand").focus()
    tab_to(page.get_by_label("Views").get_by_role("link", name="Trace"), 12)
    tab_to(page.locator("[data-kind=tool] a.span"), 14)
    expect(page.locator(".details")).to_contain_text("refunded")
    expect(page.locator("[data-kind=tool] .time")).to_contain_text("s")
