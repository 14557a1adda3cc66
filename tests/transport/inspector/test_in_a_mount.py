import os
import subprocess
import sys

import pytest

from cellkeep import Access
from tests.support.helpers import ROOT, scripted
from tests.support.mounted import HOSTS, mounted_in_a_thread


@pytest.mark.parametrize("host", HOSTS)
def test_a_user_sees_their_own_session_and_an_admin_sees_all(tabs, expect, tmp_path, host):
    def authenticate(connection, session_id):
        if (user := connection.cookies.get("user")) == "staff":
            return Access(admin=True)
        return Access(subject=user, agent="bot") if session_id == f"{user}-1" else None

    agents = [scripted("It is **done**.")]
    with mounted_in_a_thread(tmp_path, agents, host=host, authenticate=authenticate) as (_, server):
        page = tabs(f"{server.url}/#/s/ann-1", expecting=["401"])
        expect(page.get_by_text("Sign in to this site")).to_be_visible()
        page.context.add_cookies([{"name": "user", "value": "ann", "url": server.url}])
        page.reload()
        page.get_by_role("textbox").fill("hello")
        page.keyboard.press("Enter")
        expect(page.locator("strong", has_text="done")).to_be_visible()
        expect(page.get_by_role("link", name="Inbox")).to_have_count(0)
        page.context.add_cookies([{"name": "user", "value": "staff", "url": server.url}])
        page.goto(server.url)
        page.get_by_text("ann-1").click()
        expect(page.locator("strong", has_text="done")).to_be_visible()
        page.close()


def test_the_saas_example(browser, tabs, expect, shoot, tmp_path):
    pytest.importorskip("uvicorn", reason="needs uvicorn, from the dev extra")
    command, env = (
        [sys.executable, ROOT / "examples/saas/app.py"],
        {**os.environ, "PORT": "0", "MODEL": ""},
    )

    def say(page, text):
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")

    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as app:
        try:
            url = app.stdout.readline().split()[1]
            customer = tabs(url)
            customer.get_by_role("button", name="acme-customer").click()
            say(customer, "I want a refund")
            expect(customer.get_by_role("status")).to_have_text("Waiting for our staff.")
            with browser.new_context() as private_window:
                (staff := private_window.new_page()).goto(url)
                staff.get_by_role("button", name="staff").click()
                staff.get_by_role("button", name="Approve").click()
                expect(customer.locator("li").last).to_contain_text(
                    "went back to acme-customer of acme"
                )
            assert app.stdout.readline().startswith("Webhook: acme-customer:help was told 'About")
            for count in (4, 6):
                say(customer, "hello")
                expect(customer.locator("li")).to_have_count(count)
            say(customer, "hello")
            expect(customer.get_by_role("status")).to_have_text(
                "The budget for this month is spent."
            )
            shoot(customer, "saas")
            customer.get_by_role("button", name="zeta-customer").click()
            expect(customer.get_by_role("heading")).to_have_text("Support for zeta-customer")
            say(customer, "hello")
            expect(customer.locator("li").last).to_contain_text("How can I help?")
            customer.close()
        finally:
            app.terminate()
