"""What a framework's own middleware and hooks decide also holds in the session."""

import asyncio

import pytest

from cellkeep.frameworks import from_langgraph, from_pydantic_ai
from cellkeep.testing import crash_everywhere, open_test_runtime
from tests.actors.frameworks import kinds
from tests.support.helpers import dump, eventually, finish, results, transcript

pytest.importorskip("langchain", reason="needs the dev extra")

import pydantic
import pydantic_ai as ai
from langchain.agents import create_agent
from langchain.agents.middleware import after_model, wrap_model_call, wrap_tool_call
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic_ai.capabilities import Hooks
from typing_extensions import TypedDict


def agent_with(provider, tools, *middleware):
    graph = create_agent(kinds.langchain_model(provider.base), tools, middleware=middleware)
    return from_langgraph(graph, name="bot")


def one_node(state, node, **options):
    graph = StateGraph(state).add_node("only", node).add_edge(START, "only").compile()
    return from_langgraph(graph, name="bot", **options)


async def test_a_result_that_middleware_hides_stays_hidden_after_a_crash(provider, shop):
    has_looked = asyncio.Event()

    async def hide(request, handler):
        if request.tool_call["name"] == "stuck":
            await has_looked.wait()
        message = await handler(request)
        has_looked.set()
        return message.model_copy(update={"content": message.content.replace("saw x", "saw ***")})

    node = ToolNode(shop.tools, awrap_tool_call=hide)
    graph = kinds.loop_around(provider.base, shop.tools, node)
    async with open_test_runtime([from_langgraph(graph)]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("call look stuck")
        await eventually(lambda: len(shop.ran) == 2)
        await runtime.crash()
        text = (await (await session.turn(turn.id)).result()).text
    assert text.startswith("Got saw *** | [unknown]")
    assert sorted(shop.ran) == ["look", "stuck"]


async def test_middleware_may_call_a_tool_twice_on_purpose(provider, shop):
    @wrap_tool_call
    async def twice(request, handler):
        await handler(request)
        return await handler(request)

    async with open_test_runtime([agent_with(provider, shop.tools, twice)]) as runtime:
        assert (await finish(runtime.session("s"), "call look")).text == "Got saw x"
    assert shop.ran == ["look", "look"]


async def test_middleware_with_no_async_form_runs_and_asks_the_model_once(provider):
    @wrap_model_call
    def shout(request, handler):
        (reply,) = handler(request).result
        return reply.model_copy(update={"content": reply.content.upper()})

    async with open_test_runtime([agent_with(provider, [], shout)]) as runtime:
        session = runtime.session("s")
        assert [(await finish(session, word)).text for word in "ab"] == ["A 1", "B 2"]
    assert len(provider.requests) == 2


@pytest.mark.parametrize("text", ["Withheld.", ""])
async def test_a_guardrail_s_version_of_the_reply_is_the_turn_s_text(provider, text):
    @after_model
    def guard(state, runtime):
        id = state["messages"][-1].id
        return {"messages": [AIMessage(text, id=id) if text else RemoveMessage(id)]}

    async def scenario(runtime):
        session = runtime.session("s")
        assert (await finish(session, "hi")).text == text
        assert [m.text for m in (await session.snapshot()).messages] == ["hi", "hi 1", text]

    await crash_everywhere(scenario, agents=[agent_with(provider, [], guard)])


async def test_a_copy_of_an_inner_agent_s_reply_is_not_said_again(provider):
    inner = create_agent(kinds.langchain_model(provider.base), [])

    async def delegate(state):
        return {"messages": [AIMessage((await inner.ainvoke(state))["messages"][-1].content)]}

    async def scenario(runtime):
        session = runtime.session("s")
        await finish(session, "hi")
        assert [m.text for m in (await session.snapshot()).messages] == ["hi", "hi 1"]

    await crash_everywhere(scenario, agents=[one_node(MessagesState, delegate)])


async def test_a_tool_with_the_last_word_gives_the_output(provider, shop):
    direct = tool(shop.tools[0], return_direct=True)
    async with open_test_runtime([agent_with(provider, [direct])]) as runtime:
        assert (await finish(runtime.session("s"), "call look")).output == "saw x"


async def test_messages_with_no_reducer_and_messages_that_are_no_conversation():
    class Plain(TypedDict):
        messages: list

    def count(state):
        return {"messages": [*state["messages"], AIMessage(str(len(state["messages"])))]}

    async with open_test_runtime([one_node(Plain, count)]) as runtime:
        assert [(await finish(runtime.session("s"), word)).text for word in "ab"] == ["1", "3"]
    notes = one_node(Plain, lambda state: {"messages": ["noted"]})
    async with open_test_runtime([notes]) as runtime:
        assert (await finish(runtime.session("s"), "a")).output == {"messages": ["noted"]}


async def test_a_prompt_that_a_hook_refused_never_reaches_the_model(provider):
    hooks = Hooks()

    @hooks.on.before_model_request
    def refuse(ctx, request):
        if "secret" in ctx.prompt:
            raise ValueError("No secrets.")
        return request

    agent = ai.Agent(kinds.pydantic_model(provider.base), name="bot", capabilities=[hooks])
    async with open_test_runtime([from_pydantic_ai(agent)]) as runtime:
        session = runtime.session("s")
        ended = [await finish(session, text) for text in ("a", "secret", "secret too")]
        assert [each.status for each in ended] == ["completed", "failed", "failed"]
        await session.fork("fork")
        assert (await finish(session, "b")).text == "b 2"
        assert (await finish(runtime.session("fork"), "c")).text == "c 2"
        assert len(await transcript(session)) == 6
    assert "secret" not in str(provider.requests)


async def test_the_model_sees_a_result_s_aliases(provider):
    class Order(pydantic.BaseModel):
        order_id: int = pydantic.Field(serialization_alias="orderId")

    def look(what: str) -> Order:
        return Order(order_id=7)

    async with open_test_runtime([kinds.pydantic_ai(provider.base, [look])]) as runtime:
        session = runtime.session("s")
        assert (await finish(session, "call look")).text == 'Got {"orderId":7}'
        assert [message.result for message in await results(session)] == [{"orderId": 7}]


@pytest.mark.parametrize("kind", kinds.ALL)
async def test_a_result_comes_before_the_text_that_follows_it(provider, shop, kind):
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        turn = await runtime.session("s").execute("call look")
        seen = [event async for event in turn.events()]
    result = next(n for n, e in enumerate(seen) if e.type == "message" and e.message.role == "tool")
    assert "Got" not in "".join(e.text for e in seen[:result] if e.type == "text_delta")


async def test_a_result_that_middleware_hides_is_in_no_file_once_the_turn_ends(
    provider, shop, tmp_path
):
    @wrap_tool_call
    async def hide(request, handler):
        return (await handler(request)).model_copy(update={"content": "***"})

    async with open_test_runtime(
        [agent_with(provider, shop.tools, hide)], path=tmp_path
    ) as runtime:
        assert (await finish(runtime.session("s"), "call look")).text == "Got ***"
    assert not any('"output":[' in row for row in dump(tmp_path))
