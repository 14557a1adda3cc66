"""`ctx.call`, and steps that are tried again."""

import functools
from types import SimpleNamespace

import pytest
import trio

from cellkeep import Agent, RunStartConflictError, ToolCallError, ToolContext, tool
from cellkeep.testing import ScriptedModel, call, crash_everywhere, open_test_runtime
from tests.actors.cells.bank import balance, deposit
from tests.fakes.server import fake_provider
from tests.support.helpers import finish, scripted, transcript
from tests.support.processes import cli

paid = []


@pytest.fixture(autouse=True)
def _nothing_is_paid():
    paid.clear()


@tool(approval=lambda cents: cents > 10)
async def pay(ctx: ToolContext, cents: int) -> str:
    paid.append(cents)
    ctx.update_state(lambda state: {"paid": state.get("paid", 0) + cents})
    return f"paid {cents}"


@tool
async def hang(ctx: ToolContext) -> None:
    paid.append(ctx.idempotency_key)
    await trio.sleep_forever()


async def outcome_of(ctx, *tool, **arguments):
    try:
        return await ctx.call(*tool, **arguments)
    except ToolCallError as error:
        return error.outcome


async def test_p8_a_call_runs_at_most_once_and_only_when_approved(on, autojump_clock):
    async def flow(ctx, input):
        await ctx.text(f"Paying, after {len(ctx.messages)} message.")
        return [await outcome_of(ctx, pay, cents=cents) for cents in (50, 60)]

    async def scenario(runtime):
        paid.clear()
        turn = await (session := runtime.session("s")).execute("go")
        for approved in (True, False):
            (pending,) = (await turn.result()).pending
            assert pending.arguments["cents"] not in paid
            await session.submit(pending.call_id, approved=approved)
        first, second = (await turn.result()).output
        assert (first, paid) in [("paid 50", [50]), ("unknown", [50]), ("unknown", [])]
        assert ((await session.snapshot()).state != {}) == (first == "paid 50")
        said = [text for role, text in await transcript(session) if role == "assistant"]
        assert (second, said) == ("denied", ["Paying, after 1 message.", ""])

    await crash_everywhere(scenario, [on.agent(flow, tools=[pay])])


async def test_every_kind_of_tool(on, autojump_clock):
    def large() -> list[str]:
        return ["x" * 1000] * 100

    @tool(client=True)
    def locate() -> str: ...

    @tool(approval=True, deadline=100)
    def hurried() -> None: ...

    def broken() -> None:
        raise OSError

    helper = scripted(call("pay", cents=20), "helped", name="helper", tools=[pay])

    async def flow(ctx, input):
        return [
            len(await ctx.call(large)),
            await ctx.call(deposit, cents=3),
            await ctx.call("locate"),
            await ctx.call(helper, input="help"),
            *[await outcome_of(ctx, each) for each in (hurried, broken, "missing", pay)],
        ]

    tools = [large, locate, hurried, broken, pay, deposit.as_tool(), helper.as_tool()]
    async with open_test_runtime([on.agent(flow, tools=tools)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await session.submit((await turn.result()).pending[0].call_id, result="here")
        (pending,) = (await turn.result()).pending
        assert [wait.kind for wait in (await session.snapshot()).waits] == ["child"]
        await session.submit(pending.call_id, approved=True)
        await runtime.skip(200)
        expected = [100, 3, "here", "helped", "denied", "error", "error", "error"]
        assert ((await turn.result()).output, await balance(session)) == (expected, 3)


async def test_p9_calls_side_by_side_go_on_one_by_one_and_leave_a_history_that_models_take(
    on, tmp_path, autojump_clock
):
    async def flow(ctx, input):
        return await on.all_of(*(functools.partial(ctx.call, pay, cents=c) for c in (20, 30, 1)))

    async with open_test_runtime([on.agent(flow, tools=[pay])], path=tmp_path) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        ids = {each.arguments["cents"]: each.call_id for each in (await turn.result()).pending}
        await session.submit(ids[30], approved=True)
        assert (len((await turn.result()).pending), paid) == (1, [1, 30])
        assert cli("verify", "--data", tmp_path).returncode == 0
        await session.submit(ids[20], approved=True)
        assert (await turn.result()).output == ["paid 20", "paid 30", "paid 1"]
    model = ScriptedModel("Seen.")
    async with open_test_runtime([Agent("own", model)], path=tmp_path) as runtime:
        await finish(runtime.session("s"), agent="own")
    roles = [message.role for message in model.requests[0].messages]
    assert roles[1:7] == ["assistant", "tool"] * 3
    autojump_clock.autojump_threshold, autojump_clock.rate = float("inf"), 1
    async with (
        fake_provider("Done.", dialect="anthropic") as provider,
        open_test_runtime([Agent("bot", provider.model(), tools=[pay])], path=tmp_path) as runtime,
    ):
        assert (await finish(runtime.session("s"), agent="bot")).text == "Done."
    assert len(provider.requests) == 1


async def test_a_call_that_loses_a_race_is_withdrawn(on, autojump_clock):
    async def flow(ctx, input):
        for rival in (
            functools.partial(ctx.call, pay, cents=50),
            functools.partial(ctx.call, hang),
        ):
            await on.first_of(rival, lambda: ctx.sleep(100))
        await ctx.sleep(100)

    async with open_test_runtime([on.agent(flow, tools=[pay, hang])]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await runtime.skip(1000)
        assert ((await turn.result()).status, len(paid)) == ("completed", 1)
        outcomes = [text for role, text in await transcript(session) if role == "tool"]
        assert outcomes == ["not_executed", "unknown"]


async def test_p8_after_a_stop_an_approval_is_asked_again_and_a_started_tool_is_unknown(
    on, autojump_clock
):
    async def flow(ctx, input):
        await ctx.call(pay, cents=50)
        await ctx.call(hang)

    async with open_test_runtime([on.agent(flow, tools=[pay, hang])]) as runtime:
        await finish(session := runtime.session("s"))
        await session.interrupt()
        (pending,) = (await (await session.resume()).result()).pending
        await session.submit(pending.call_id, approved=True)
        await runtime.skip(10)
        await session.interrupt()
        error = (await (await session.resume()).result()).error
        assert (error.type, error.cause, len(paid)) == ("ToolCallError", "unknown", 2)
        await session.retry()
        await runtime.skip(10)
        assert paid == [50, paid[1], paid[1]]


async def test_p8_a_retry_does_not_silently_repeat_a_tool_that_a_neighbour_s_failure_cut_off(
    autojump_clock,
):
    async def fail_once():
        await trio.sleep(1)
        assert failures.pop()

    async def flow(ctx, input):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.call, hang)
            nursery.start_soon(ctx.step, "check", fail_once)

    failures = [True, False]
    async with open_test_runtime([Agent("flow", run=flow, tools=[hang])]) as runtime:
        await finish(session := runtime.session("s"))
        assert ((await (await session.retry()).result()).error.cause, len(paid)) == ("unknown", 1)


async def test_a_sub_agent_may_be_a_workflow_that_sleeps(autojump_clock):
    async def nap(ctx, input):
        await ctx.sleep(86400)
        return "rested"

    agent = scripted(call("nap", input="x"), "done", tools=[Agent("nap", run=nap).as_tool()])
    async with open_test_runtime([agent]) as runtime:
        assert (await finish(runtime.session("s"))).text == "done"
        assert (await runtime.session("s").messages()).messages[2].result == "rested"


async def test_retries_share_a_key_back_off_and_survive_restarts(on, autojump_clock):
    def flaky(ctx):
        ctx.update_state(lambda state: {"tries": state.get("tries", 0) + 1})
        tries.append((ctx.idempotency_key, round((runtime.now() - start) / 100)))
        if len(tries) < 6:
            raise OSError("Not yet.")

    async def flow(ctx, input):
        await ctx.step("flaky", flaky, ctx, retries=3, backoff=100)

    tries = []
    async with open_test_runtime([on.agent(flow)]) as runtime:
        session, start = runtime.session("s"), runtime.now()
        turn = await session.execute("go")
        await runtime.skip(150)
        assert [(w.kind, w.name) for w in (await session.snapshot()).waits] == [("time", "flaky")]
        await runtime.crash()
        assert "Not yet." in (await turn.result()).error.message
        assert (await (await session.retry()).result()).status == "completed"
        assert tries == [(tries[0][0], at) for at in (0, 1, 3, 7, 7, 8)]
        assert (await session.snapshot()).state == {"tries": 1}


async def test_a_pause_before_a_retry_is_announced_once_through_any_crash(autojump_clock):
    async def flow(ctx, input):
        async def flaky():
            if ctx.deps.now() < ctx.deps.began + 50:
                raise OSError

        await ctx.step("flaky", flaky, retries=1, backoff=100)

    async def scenario(runtime):
        clock.now, clock.began = runtime.now, runtime.now()
        session = runtime.session("s")
        assert (await finish(session)).status == "completed"
        types = [event.type for event in (await session.read_events()).events]
        assert [each for each in types if "wait" in each] == ["wait_started", "wait_ended"]

    clock = SimpleNamespace()
    assert await crash_everywhere(scenario, [Agent("flow", run=flow)], deps=clock)


async def test_a_timeout_cuts_a_step_s_retries_short_and_is_replayed(on, autojump_clock):
    def fail():
        paid.append(1)
        raise OSError

    async def flow(ctx, input):
        outcome = await on.within(0.2, lambda: ctx.step("fail", fail, retries=9, backoff=3000))
        await ctx.step("fallback", paid.append, 2)
        await ctx.sleep(100)
        return outcome

    async with open_test_runtime([on.agent(flow)]) as runtime:
        assert ((await finish(runtime.session("s"))).output, paid) == ("timed out", [1, 2])


async def test_a_plain_message_does_not_end_a_workflow_that_waits_for_an_approval(autojump_clock):
    @tool(approval=True)
    def ship() -> str:
        return "shipped"

    async def flow(ctx, input):
        return await ctx.call(ship)

    async with open_test_runtime([Agent("flow", run=flow, tools=[ship])]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        (pending,) = (await turn.result()).pending
        with pytest.raises(RunStartConflictError):
            await session.execute("Any news?")
        await session.submit(pending.call_id, approved=True)
        assert (await turn.result()).output == "shipped"
