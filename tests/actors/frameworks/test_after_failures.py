"""A message that was refused or redacted does not come back, and any other is not forgotten."""

import json
import re

import pytest

from cellkeep.frameworks import from_langgraph
from cellkeep.testing import open_test_runtime
from tests.actors.frameworks import kinds
from tests.actors.frameworks.conftest import brain
from tests.actors.models.support import file, with_files
from tests.fakes.common import Refusal
from tests.support.helpers import finish

pytest.importorskip("langchain", reason="needs the dev extra")

from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware, before_model
from langchain_core.messages import HumanMessage, RemoveMessage

every_kind = pytest.mark.parametrize("kind", kinds.ALL)
CARD = "4111111111111111"


def refusing(provider, words, status=400):
    def model(request):
        if words in json.dumps(request["messages"]):
            raise Refusal("No.", status=status)
        return brain(request)

    provider.otherwise = model


def last_sent(provider, role="user"):
    return [m["content"] for m in provider.requests[-1]["messages"] if m["role"] == role]


@every_kind
async def test_later_turns_leave_out_a_message_that_the_provider_refused(provider, shop, kind):
    refusing(provider, "rude")
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        session = runtime.session("s")
        texts = ["hello", "rude", "rude again", "sorry", "bye"]
        statuses = [(await finish(session, text)).status for text in texts]
    assert statuses == ["completed", "failed", "failed", "completed", "completed"]
    assert last_sent(provider) == ["hello", "sorry", "bye"]


@every_kind
async def test_a_refused_result_is_left_out_and_its_tool_does_not_run_again(provider, shop, kind):
    refusing(provider, "saw x")
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        session = runtime.session("s")
        statuses = [(await finish(session, text)).status for text in ("call look", "well?", "bye")]
    assert (statuses, shop.ran) == (["failed", "completed", "completed"], ["look"])
    assert last_sent(provider) == ["call look", "well?", "bye"]
    assert "The call ran" in last_sent(provider, "tool")[0]


@every_kind
@pytest.mark.parametrize(("status", "retry"), [(503, False), (401, False), (400, True)])
async def test_a_passing_failure_costs_no_message(provider, shop, kind, status, retry):
    refusing(provider, "", status)
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        session = runtime.session("s")
        assert (await finish(session, "hello")).status == "failed"
        provider.otherwise = brain
        if retry:
            assert (await (await session.retry()).result()).text == "hello 1"
        await finish(session, "again")
    assert last_sent(provider) == ["hello", "again"]


async def test_a_message_that_a_guardrail_blocked_never_reaches_the_model(provider):
    guard = PIIMiddleware("credit_card", strategy="block")
    graph = create_agent(kinds.langchain_model(provider.base), middleware=[guard])
    async with open_test_runtime([from_langgraph(graph)]) as runtime:
        session = runtime.session("s")
        statuses = [(await finish(session, text)).status for text in ("hi", CARD, "bye")]
    assert (statuses, last_sent(provider)) == (["completed", "failed", "completed"], ["hi", "bye"])


@pytest.mark.parametrize("then", ["write", "edit"])
async def test_a_message_that_middleware_replaced_is_not_put_back(provider, then):
    @before_model
    def hide_cards(state, runtime):
        last = state["messages"][-1]
        if (clean := re.sub(r"\d{16}", "[card]", last.text)) != last.text:
            return {"messages": [RemoveMessage(id=last.id), HumanMessage(clean)]}
        return None

    refusing(provider, "", 503)
    graph = create_agent(kinds.langchain_model(provider.base), middleware=[hide_cards])
    async with open_test_runtime([from_langgraph(graph)]) as runtime:
        session = runtime.session("s")
        await finish(session, CARD)
        before = (await session.checkpoints()).checkpoints[-1].id
        await finish(session, "hello?")
        provider.otherwise = brain
        if then == "edit":
            await (await session.resume("hello?", checkpoint_id=before)).result()
        await finish(session, "bye")
    assert last_sent(provider) == ["[card]", "hello?", "bye"]
    assert CARD not in json.dumps(provider.requests)


@every_kind
async def test_a_text_file_is_read_in_its_own_encoding(provider, shop, kind):
    table = file("Müller;5 €".encode("cp1252"), "text/csv; charset=windows-1252", "a.csv")
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        await finish(runtime.session("s"), with_files(table))
    assert "Müller;5 €" in str(last_sent(provider))


@every_kind
@pytest.mark.parametrize("later_turns", [1, 11])
async def test_a_turn_that_was_set_aside_goes_on(provider, shop, kind, later_turns):
    def down_after_the_tool(request):
        if request["messages"][-1]["role"] == "tool":
            raise Refusal("Down.", status=503)
        return brain(request)

    provider.otherwise = down_after_the_tool
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        session = runtime.session("s")
        await finish(session, "call look")
        for _ in range(later_turns):
            assert (await finish(session, "hello", on_busy="enqueue")).status == "completed"
        provider.otherwise = brain
        assert (await (await session.retry()).result()).text == "Got saw x"
        assert shop.ran == ["look"] or later_turns == 1  # This model ignores what lies behind.
        assert (await finish(session, "bye")).status == "completed"


@every_kind
async def test_an_outage_has_one_cause_whatever_the_framework(provider, shop, kind):
    refusing(provider, "hello", status=503)
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        await finish(runtime.session("s"), "hello")
        assert [each.cause for each in (await runtime.failures()).causes] == ["http_error:503"]
