import asyncio
import dataclasses
import json

import pytest
import trio

from cellkeep.frameworks import from_pydantic_ai
from cellkeep.testing import crash_everywhere, open_test_runtime
from tests.actors.frameworks.kinds import pydantic_model
from tests.fakes.common import Refusal, Say
from tests.support.helpers import finish, results, stored_events, transcript

ai = pytest.importorskip("pydantic_ai", reason="needs the pydantic-ai extra")

from pydantic import BaseModel  # noqa: E402
from pydantic_ai.capabilities import Hooks, ModelFallback  # noqa: E402
from pydantic_ai.models.function import FunctionModel  # noqa: E402
from pydantic_ai.models.test import TestModel as CannedModel  # noqa: E402


class City(BaseModel):
    name: str
    people: int


def bot(model, options=None, **settings):
    model = pydantic_model(model.base) if hasattr(model, "base") else model
    return from_pydantic_ai(ai.Agent(model, name="bot", **settings), **options or {})


async def answered(session, asked, **answer):
    await session.submit(asked.pending[0].call_id, **answer)
    return await (await session.turn(asked.turn_id)).result()


async def test_its_history_is_exact_from_turn_to_turn_and_after_a_replay(provider):
    seen, ended = [], []
    hooks = Hooks()
    hooks.on.before_run(lambda ctx: seen.append(list(ctx.messages)))
    hooks.on.after_run(lambda ctx, *, result: ended.append(result.all_messages()) or result)

    def pay(what: str):
        picture = ai.BinaryContent(b"\x00\xff", media_type="application/x-thing")
        return ai.ToolReturn({"paid": what}, metadata={"receipt": 7, "scan": picture.identifier})

    agent = bot(
        provider,
        tools=[ai.Tool(pay, requires_approval=True)],
        capabilities=[hooks],
        system_prompt="Hi.",
    )
    async with open_test_runtime([agent]) as runtime:
        session = runtime.session("s")
        for _ in range(2):
            await answered(session, await finish(session, "call pay"), approved=True)
            await runtime.crash()
        await finish(session, "bye")
    assert seen == [[], [], ended[0], ended[0], ended[1]]
    assert ended[0][2].parts[0].metadata["receipt"] == 7


async def test_dependencies_come_from_a_value_a_function_or_the_runtime():
    def make(name, **options):
        def who(ctx: ai.RunContext[str]) -> str:
            return ctx.deps

        return bot(CannedModel(), {"name": name, **options}, deps_type=str, tools=[who])

    async def per_turn(turn):
        return f"{turn.session_id} {turn.context} {turn.deps}"

    agents = [make("value", deps="given"), make("function", deps=per_turn), make("default")]
    async with open_test_runtime(agents, deps="shared") as runtime:
        for agent in agents:
            await finish(runtime.session("s"), agent=agent.name, context=5)
            await runtime.session("s").fork(agent.name)
            await runtime.session("s").delete()
        found = [(await results(runtime.session(agent.name)))[0].result for agent in agents]
    assert found == ["given", "s 5 shared", "shared"]


async def test_every_kind_of_toolset_is_recorded_without_an_id(provider):
    ran = []

    def noted(name):
        def function(what: str) -> str:
            ran.append(name)
            return name

        return ai.Tool(function, name=name)

    class Custom(ai.AbstractToolset):
        id, inner = None, ai.FunctionToolset([noted("custom")])

        async def get_tools(self, ctx):
            return await self.inner.get_tools(ctx)

        async def call_tool(self, name, tool_args, ctx, tool):
            return await self.inner.call_tool(name, tool_args, ctx, tool)

    guarded = ai.FunctionToolset([noted("guarded")]).approval_required()
    toolsets = [ai.FunctionToolset([noted("plain")]).prefixed("my"), Custom(), guarded]
    agent = ai.Agent(pydantic_model(provider.base), toolsets=toolsets)
    agent.toolset(lambda ctx: ai.FunctionToolset([noted("dynamic")]))
    async with open_test_runtime([from_pydantic_ai(agent, name="bot")]) as runtime:
        session = runtime.session("s")
        asked = await finish(session, "call my_plain custom dynamic guarded")
        done = await answered(session, asked, approved=True)
    assert done.text == "Got plain | custom | dynamic | guarded"
    assert sorted(ran) == ["custom", "dynamic", "guarded", "plain"]


async def test_structured_output_and_retries_through_any_crash(provider):
    tries = []

    def count(what: str) -> int:
        tries.append(what)
        if what == "wrong":
            raise ai.ModelRetry("Try Oslo.")
        return 700

    steps = [
        Say(calls=[("count", {"what": "wrong"})]),
        Say(calls=[("count", {"what": "Oslo"})]),
        Say(calls=[("final_result", {"name": "Oslo"})]),
        Say(calls=[("final_result", {"name": "Oslo", "people": 700})]),
    ]
    provider.otherwise = lambda body: steps[sum(m["role"] == "assistant" for m in body["messages"])]

    async def scenario(runtime):
        tries.clear()
        result = await finish(runtime.session("s"), run_id="turn")
        assert result.output_as(City) == City(name="Oslo", people=700)
        outcomes = [each.outcome for each in await results(runtime.session("s"))]
        assert outcomes[2:] == ["error", "ok"]
        assert len(set(tries)) == len(tries) >= 2 - outcomes.count("unknown")

    assert await crash_everywhere(scenario, [bot(provider, tools=[count], output_type=City)]) >= 8


async def test_deferred_calls_are_client_tools_even_after_an_approval(provider):
    def ship(what: str) -> str:
        raise ai.CallDeferred

    external = ai.ExternalToolset([ai.ToolDefinition(name="locate")])
    agent = bot(
        provider,
        tools=[ai.Tool(ship, requires_approval=True)],
        toolsets=[external],
        output_type=[str, ai.DeferredToolRequests],
    )
    async with open_test_runtime([agent]) as runtime:
        session = runtime.session("s")
        asked = await finish(session, "call locate")
        assert [(each.kind, each.name) for each in asked.pending] == [("client_tool", "locate")]
        large = {"places": ["Oslo"] * 30_000}
        assert json.loads((await answered(session, asked, result=large)).text[4:]) == large
        asked = await answered(session, await finish(session, "call ship"), approved=True)
        assert [(each.kind, each.name) for each in asked.pending] == [("client_tool", "ship")]
        assert "No van." in (await answered(session, asked, error="No van.")).text


async def test_a_replay_goes_the_way_that_a_failed_model_or_tool_went(provider, shop):
    hooks = Hooks()
    hooks.on.tool_execute_error(lambda ctx, *, error, **_: f"caught {error!r}")
    spare = ModelFallback(pydantic_model(provider.base))
    tools = [shop.tools[3], ai.Tool(shop.tools[1], requires_approval=True)]
    provider.script = [Refusal("Overloaded.", status=503)]
    async with open_test_runtime(
        [bot(provider, tools=tools, capabilities=[hooks, spare])]
    ) as runtime:
        session = runtime.session("s")
        done = await answered(session, await finish(session, "call broken pay"), approved=True)
    assert done.text == "Got caught OSError('no disk') | paid x"
    assert (shop.ran, len(provider.requests), provider.refusals) == (
        ["broken", "pay"],
        2,
        ["Overloaded."],
    )


async def test_the_transcript_has_what_the_agent_s_hooks_let_through(provider, shop):
    hooks = Hooks()
    hooks.on.after_tool_execute(lambda ctx, **_: "[hidden]")

    @hooks.on.after_model_request
    def shout(ctx, *, request_context, response):
        parts = [
            ai.TextPart(p.content.upper()) if p.part_kind == "text" else p for p in response.parts
        ]
        return dataclasses.replace(response, parts=parts)

    async with open_test_runtime(
        [bot(provider, tools=shop.tools, capabilities=[hooks])]
    ) as runtime:
        session = runtime.session("s")
        assert (await finish(session, "call look")).text == "GOT [HIDDEN]"
        assert "saw x" not in str(await stored_events(session))


async def test_a_model_that_cannot_stream_and_a_usage_limit():
    def respond(messages, info):
        return ai.ModelResponse([ai.TextPart("whole")])

    limited = {"name": "limited", "usage_limits": ai.UsageLimits(request_limit=1)}
    agents = [
        bot(FunctionModel(respond)),
        bot(CannedModel(), limited, tools=[ai.Tool(lambda: 1, name="one")]),
    ]
    async with open_test_runtime(agents) as runtime:
        assert (await finish(runtime.session("a"))).text == "whole"
        failed = await finish(runtime.session("b"), agent="limited")
        assert "request_limit of 1" in failed.error.message


async def test_what_cannot_be_stored_fails_the_turn_and_says_why():
    def leak():
        return object()

    async with open_test_runtime([bot(CannedModel(), tools=[leak])]) as runtime:
        failed = await finish(runtime.session("s"))
        assert failed.error.cause == "unstorable_state"
        assert "The result of a tool cannot be stored" in failed.error.message
        assert (await transcript(runtime.session("s")))[-1] == ("tool", "unknown")


async def test_the_agent_still_runs_by_itself(provider, shop):
    agent = ai.Agent(CannedModel(call_tools=["look"]), tools=shop.tools)
    async with open_test_runtime([from_pydantic_ai(agent, name="bot")]) as runtime:
        inside = await finish(runtime.session("s"))
    outside = await trio.to_thread.run_sync(lambda: asyncio.run(agent.run("go")))
    assert (outside.output, agent.name) == (inside.text, None)
