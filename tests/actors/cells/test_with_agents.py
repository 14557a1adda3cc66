import pytest
import trio

from cellkeep import Agent, Cell, Limits, MethodError, RunSupersededError, ToolContext, tool
from cellkeep.testing import call, open_test_runtime
from tests.actors.cells.bank import account, balance, deposit, labels
from tests.support.helpers import finish, results, scripted


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, 6))
async def test_p12_a_method_as_a_tool_runs_exactly_once(commit, when, autojump_clock):
    steps = call("deposit", cents=5), call("deposit", cents=-9), "done"
    async with open_test_runtime([scripted(*steps, tools=[deposit.as_tool()])]) as runtime:
        runtime.crash_at(commit, when)
        session = runtime.session("s")
        assert (await finish(session)).text == "done"
        outcomes = [(message.outcome, message.result) for message in await results(session)]
        assert outcomes == [("ok", 5), ("error", "Not enough money.")]
        assert (runtime.crashes, await labels(session)) == (1, ["deposit"])


def test_the_tool_is_described_as_its_function_is():
    spec = deposit.as_tool().spec
    assert (spec.name, spec.description) == ("deposit", "Add money.")
    assert list(spec.parameters["properties"]) == ["cents", "label"]


@pytest.mark.parametrize("approved", [True, False])
async def test_the_tool_can_need_approval(approved, autojump_clock):
    gated = deposit.as_tool(approval=lambda cents: cents > 100)
    agent = scripted(call("deposit", cents=1), call("deposit", cents=500), "done", tools=[gated])
    async with open_test_runtime([agent]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        (pending,) = (await turn.result()).pending
        assert await deposit(session, 1) == 2
        await runtime.crash()
        await session.submit(pending.call_id, approved=approved)
        await turn.result()
        assert await balance(session) == (502 if approved else 2)


@pytest.mark.parametrize("pause", range(12))
async def test_p12_a_stopped_turn_says_truly_whether_its_method_ran(pause, autojump_clock):
    agent = scripted(call("deposit", cents=5), "done", tools=[deposit.as_tool()])
    async with open_test_runtime([agent]) as runtime:
        await (session := runtime.session("s")).execute("go")
        for _ in range(pause * 2):
            await trio.lowlevel.checkpoint()
        await session.abort()
        await trio.sleep(1)
        outcomes = [message.outcome for message in await results(session)]
        assert (outcomes, await balance(session)) in [([], 0), (["not_executed"], 0), (["ok"], 5)]


@pytest.mark.parametrize("target", [None, "other"])
async def test_p12_a_run_that_lost_its_session_cannot_call_a_method(target, autojump_clock):
    refused = []

    async def late(ctx: ToolContext):
        with trio.CancelScope(shield=True):
            await trio.sleep(10)
            with pytest.raises(RunSupersededError):
                await deposit(ctx.board(target) if target else ctx, 5)
            refused.append(True)

    async with open_test_runtime(
        [scripted(call("late"), tools=[late])], cells=[account]
    ) as runtime:
        await (session := runtime.session("s")).execute("go")
        await trio.sleep(1)
        await session.interrupt()
        await trio.sleep(20)
        assert (refused, await balance(runtime.session(target or "s"))) == ([True], 0)


@pytest.mark.parametrize("commit", range(1, 7))
async def test_p12_a_tool_that_runs_again_does_not_repeat_its_calls(commit, autojump_clock):
    @tool(on_crash="rerun")
    def pay(ctx: ToolContext):
        return [deposit(ctx, 5), deposit(ctx, 5), deposit(ctx.board("other"), 1)]

    agent = scripted(call("pay"), "done", tools=[pay])
    async with open_test_runtime([agent], cells=[account]) as runtime:
        runtime.crash_at(commit)
        await finish(session := runtime.session("s"))
        assert (runtime.crashes, (await results(session))[0].result) == (1, [5, 10, 1])
        assert (await balance(session), await balance(runtime.session("other"))) == (10, 1)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, 9))
async def test_p13_a_custom_run_replays_what_its_methods_gave(commit, when, autojump_clock):
    async def job(ctx, input):
        before = await balance(ctx)
        with pytest.raises(MethodError, match="Not enough"):
            await deposit(ctx, -1)
        await deposit(ctx, 5)
        await ctx.step("elsewhere", lambda: deposit(ctx.board("other"), 1))
        return [before, await deposit(ctx, 5)]

    async with open_test_runtime([Agent("job", run=job)], cells=[account]) as runtime:
        runtime.crash_at(commit, when)
        assert (await finish(runtime.session("s"))).output == [0, 10]
        assert (runtime.crashes, await balance(runtime.session("other"))) == (1, 1)


async def test_rewinds_and_retention_leave_the_tables_and_a_fork_copies_them(autojump_clock):
    agent = scripted(call("deposit", cents=5), "done", tools=[deposit.as_tool()], each_turn=True)
    limits = Limits(keep_messages=4, keep_events=8)
    async with open_test_runtime([agent], limits=limits) as runtime:
        session = runtime.session("s")
        for _ in range(5):
            await finish(session)
        await session.fork("fork", checkpoint_id=0)
        await (await session.resume("again", checkpoint_id=0)).result()
        assert (await balance(session), await balance(runtime.session("fork"))) == (30, 25)


async def test_a_sub_agents_method_works_on_the_sub_agents_session(autojump_clock):
    clerk = scripted(call("deposit", cents=5), "paid", name="clerk", tools=[deposit.as_tool()])
    boss = scripted(call("clerk", input="pay"), "done", tools=[clerk.as_tool()])
    async with open_test_runtime([boss]) as runtime:
        await finish(runtime.session("s"))
        balances = {
            e.id == "s": await balance(runtime.session(e.id))
            for e in (await runtime.sessions()).sessions
        }
        assert balances == {True: 0, False: 5}


async def test_the_tools_events_belong_to_its_turn(autojump_clock):
    cell = Cell("c")

    @cell.method
    def note(ctx):
        ctx.emit("noted")

    async with open_test_runtime(
        [scripted(call("note"), "done", tools=[note.as_tool()])]
    ) as runtime:
        turn = await runtime.session("s").execute("go")
        assert [event.name async for event in turn.events() if event.type == "custom"] == ["noted"]
