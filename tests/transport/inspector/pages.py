"""What a person does on the inspector's page."""

import urllib.parse

import pytest

OUTAGE = ["net::ERR_", "WebSocket connection", "establish a connection", "was interrupted"]
in_both_browsers = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)


def address(server, id, *place):
    return "/".join([server.url, "#/s", urllib.parse.quote(id, safe=""), *(place or ["chat"])])


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def press(scope, name):
    button(scope, name).last.click()


def go_to(page, tab):
    page.get_by_label("Views").get_by_role("link", name=tab).click()


def confirm(page, name):
    press(page.get_by_role("dialog"), name)


def span(page, text):
    return page.locator(".waterfall > li").filter(has=page.locator(".name", has_text=text))


def let_go(server, id, what="go"):
    (server.folder / f"{id}.{what}").touch()


def texts(session, role="user"):
    return [message.text for message in session.messages().messages if message.role == role]
