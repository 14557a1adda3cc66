"""How replies end, what they cost, and the tools that a caller brings."""

import pytest
import trio

from cellkeep import Agent, InvalidRequestError, Usage, tool
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, forever, results, scripted, transcript


def ends(reason):
    return lambda _, reply: reply.finish(reason)


def spends(tokens):
    return lambda _, reply: reply.usage(tokens, 1, cached_tokens=1)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, 5))
async def test_cut_off_calls_never_run_ask_or_spawn_and_a_crash_buys_no_more_tries(
    autojump_clock, commit, when
):
    ran = []
    tools = [
        tool(name="purge")(lambda: ran.append(1)),
        tool(name="pay", approval=True)(lambda: ran.append(2)),
        scripted("unused", name="child").as_tool(),
    ]
    cut_off = [call("purge"), call("pay"), call("child", input="go"), ends("length")]
    async with open_test_runtime([scripted(*[cut_off] * 4, "whole", tools=tools)]) as runtime:
        session = runtime.session("s")
        runtime.crash_at(commit, when)
        result = await finish(session)
        assert (result.error.cause, "max_tokens" in result.error.message) == ("length", True)
        assert [each.outcome for each in await results(session)] == ["not_executed"] * 9
        assert (await (await session.retry()).result()).text == "whole"
        assert (ran, runtime.crashes, len((await runtime.sessions()).sessions)) == ([], 1, 1)


async def test_half_of_an_output_or_of_a_sub_agent_s_answer_is_not_taken_for_whole(autojump_clock):
    typed = scripted(["[1, 2]", ends("length")], name="typed", output=list[int])
    child = scripted(["The first half", ends("length")], name="child")
    parent = scripted(call("child", input="go"), "done", tools=[child.as_tool()])
    async with open_test_runtime([parent, typed]) as runtime:
        assert (await finish(runtime.session("a"), agent="typed")).error.cause == "length"
        await finish(runtime.session("b"))
        assert "incomplete (length)" in (await results(runtime.session("b")))[0].result


async def test_an_unknown_finish_reason_is_named(autojump_clock):
    async with open_test_runtime([scripted(ends("max_tokens"))]) as runtime:
        assert "not 'max_tokens'" in (await finish(runtime.session("s"))).error.message


@pytest.mark.parametrize("commit", range(1, 22))
async def test_total_usage_counts_each_sub_agent_once_through_any_crash(autojump_clock, commit):
    leaf = scripted([spends(70_000), "found"], name="leaf")
    child = scripted(
        [spends(100), call("leaf", input="go")], "ok", name="child", tools=[leaf.as_tool()]
    )
    twice = [spends(20), call("child", input="a"), call("child", input="b")]
    async with open_test_runtime([scripted(twice, "done", tools=[child.as_tool()])]) as runtime:
        runtime.crash_at(commit)
        result = await finish(runtime.session("s"))
        assert runtime.crashes == 1
    for usage, input, calls in ((result.usage, 20, 1), (result.total_usage, 140_220, 5)):
        guess = usage.estimated_tokens
        assert usage == Usage(input + guess, calls, calls, estimated_tokens=guess)


async def test_a_stopped_sub_agent_s_usage_goes_to_the_turn_that_started_it(autojump_clock):
    child = scripted([spends(500), call("nothing")], forever, name="child")
    parent = scripted(call("child", input="go"), "next", tools=[child.as_tool()])
    async with open_test_runtime([parent]) as runtime:
        session = runtime.session("s")
        first = await session.execute("one")
        await trio.sleep(10)
        second = await session.execute("two", on_busy="interrupt")
        await trio.sleep(10)
        totals = [(await turn.result()).total_usage for turn in (first, second)]
        assert [each.input_tokens - each.estimated_tokens for each in totals] == [500, 0]
        assert (await session.snapshot()).run.id == second.id


async def test_a_custom_model_sees_no_metadata_and_a_custom_run_does(autojump_clock):
    async def run(ctx, input):
        return ctx.messages[-1].metadata

    agent, said = scripted("ok"), [{"text": "hi", "metadata": {"n": 1}}]
    async with open_test_runtime([agent, Agent("custom", run=run)]) as runtime:
        await finish(runtime.session("a"), said)
        assert (await finish(runtime.session("b"), said, agent="custom")).output == {"n": 1}
    assert agent.model.requests[0].messages[0].metadata is None


@pytest.mark.parametrize(
    ("allowed", "offered"),
    [(False, ["pay"]), (["paint"], ["pay", "paint"]), (True, ["pay", "paint", "scroll"])],
)
async def test_a_caller_s_tools_last_one_turn_and_replace_none(autojump_clock, allowed, offered):
    pay = tool(name="pay", approval=True)(lambda: "paid")
    agent = scripted(call("paint"), call("pay"), "done", "later", tools=[pay], client_tools=allowed)
    tools = [{"name": name} for name in ("pay", "paint", "scroll")]
    async with open_test_runtime([agent]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go", client_tools=tools)
        while pending := (await turn.result()).pending:
            await runtime.restart()
            assert (pending[0].kind == "approval") == (pending[0].name == "pay")
            answer = {"approved": True} if pending[0].name == "pay" else {"result": "painted"}
            await session.submit(pending[0].call_id, **answer)
        await finish(session)
        assert [each.outcome for each in await results(session)] == [
            "ok" if allowed else "error",
            "ok",
        ]
        with pytest.raises(InvalidRequestError, match="client_tools"):
            await session.execute("go", client_tools=[{"name": "no spaces"}])
    seen = [[spec.name for spec in request.tools] for request in agent.model.requests]
    assert seen == [offered] * 3 + [["pay"]]


async def test_a_fork_can_be_rewound_to_any_earlier_turn_with_the_state_then(autojump_clock):
    async def note(ctx, input):
        if ctx.session_id == "s":
            ctx.update_state(lambda state: state.update(at=input))
        return "ok"

    async with open_test_runtime([Agent("note", run=note)]) as runtime:
        session, fork = runtime.session("s"), runtime.session("fork")
        for name in "abc":
            if name == "b":
                await session.save_state(
                    {"at": "by the back end"}, (await session.snapshot()).version
                )
            await finish(session, [{"id": name, "text": name}])
        await session.fork("fork")
        assert (await fork.snapshot()).state == {"at": "c"}
        found = await fork.find_message("b")
        await (await fork.resume(checkpoint_id=found.checkpoint_after)).result()
        assert [text for _, text in await transcript(fork)] == ["a", "ok", "b", "ok"]
        assert (await fork.snapshot()).state == {"at": "by the back end"}
