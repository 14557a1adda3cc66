"""After a failure, nothing that had finished is done again unless someone insists."""

import pytest
import trio

from cellkeep import (
    Agent,
    ModelError,
    RunStartConflictError,
    RunStartRejectedError,
    ToolContext,
    tool,
)
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.support.helpers import finish, results, scripted, transcript


class Clerk:
    """It pays, and then needs its model once more."""

    def __init__(self):
        self.is_down, self.paid = True, {}

        async def pay(ctx: ToolContext) -> None:
            self.paid[ctx.idempotency_key] = ctx.caller

        def report(request, reply):
            return ModelError("Down.", cause="http_error", status=503) if self.is_down else "Paid."

        tools = [tool(on_crash="rerun")(pay)]
        self.agent = scripted(call("pay"), report, name="clerk", tools=tools, each_turn=True)

    def in_a_workflow(self, name="flow", child=None):
        async def run(ctx, input):
            return await ctx.call(child or self.agent, input=input)

        return Agent(name, run=run, tools=[(child or self.agent).as_tool()])


@pytest.fixture
def clerk():
    return Clerk()


async def cautions(runtime):
    return [each.caution is not None for each in (await runtime.failures()).failures]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.slow
async def test_p8_a_workflow_s_retry_goes_on_with_its_sub_agent(autojump_clock, clerk, depth):
    async def scenario(runtime):
        clerk.is_down, clerk.paid = True, {}
        session = runtime.session("s", caller="ada")
        assert (await finish(session)).status == "failed"
        assert [each.cause for each in (await runtime.failures()).failures] == ["http_error:503"]
        assert (await (await session.retry(careful=True)).result()).status == "failed"
        clerk.is_down = False
        assert (await (await session.retry()).result()).output == "Paid."
        assert list(clerk.paid.values()) == ["ada"]

    flow = clerk.in_a_workflow()
    if depth == 1:
        await crash_everywhere(scenario, [flow])
    else:
        async with open_test_runtime([clerk.in_a_workflow("outer", flow)]) as runtime:
            await scenario(runtime)


async def test_a_sub_agent_that_was_retried_by_itself_gives_that_result(autojump_clock, clerk):
    async with open_test_runtime([clerk.in_a_workflow()]) as runtime:
        await finish(session := runtime.session("s"))
        clerk.is_down = False
        (child,) = (await runtime.sessions(search="~")).sessions
        await (await runtime.session(child.id).retry(careful=False)).result()
        assert ((await (await session.retry()).result()).output, len(clerk.paid)) == ("Paid.", 1)


@pytest.mark.parametrize("status", ["failed", "interrupted"])
async def test_a_sub_agent_s_turn_that_an_alarm_has_passed_is_not_begun_anew(
    autojump_clock, status
):
    async def work(ctx, input):
        if input == "go":
            ctx.set_alarm("later", "ring", delay=500)
            await ctx.step("charge", charged.append, input)
            await ctx.sleep(100)
            await ctx.step("ship", lambda: carriers[0])
        return "Shipped."

    charged, carriers = [], []
    flow = Clerk().in_a_workflow(child=Agent("work", run=work))
    async with open_test_runtime([flow]) as runtime:
        await (session := runtime.session("s")).execute("go")
        await runtime.skip(10)
        if status == "interrupted":
            await session.interrupt()
            await session.resume()
        await runtime.skip(1000)
        carriers.append("post")
        result = await (await session.retry()).result()
    assert charged == ["go"]
    assert result.output == "Shipped." if status == "failed" else "replaced" in result.error.message


async def test_a_sub_agent_that_was_stopped_goes_on_too(autojump_clock, clerk):
    async def slow(ctx, input):
        await ctx.step("charge", charged.append, input)
        await ctx.sleep(100)
        return "Shipped."

    charged = []
    async with open_test_runtime([clerk.in_a_workflow(child=Agent("slow", run=slow))]) as runtime:
        await (session := runtime.session("s")).execute("go")
        await runtime.skip(10)
        await session.interrupt()
        assert (await (await session.resume()).result()).error.cause == "unknown"
        assert ((await (await session.retry()).result()).output, charged) == ("Shipped.", ["go"])


async def test_a_model_is_told_what_its_failed_sub_agent_had_done(autojump_clock, clerk):
    desk = scripted(call("clerk", input="pay"), "Sorry.", tools=[clerk.agent.as_tool()])
    async with open_test_runtime([desk]) as runtime:
        await finish(session := runtime.session("s"))
        (result,) = await results(session)
    assert (result.outcome, "It had already run pay." in result.result) == ("error", True)


async def test_retrying_every_failed_session_leaves_a_sub_agent_to_its_parent(autojump_clock):
    async def work(ctx, input):
        await ctx.step("ship", lambda: shipped.append(carriers.pop(0) + ""))

    shipped, carriers = [], [None, "post", "post"]
    ask = call("work", input="ship")
    desk = scripted(ask, ask, "Shipped.", tools=[Agent("work", run=work).as_tool()])
    async with open_test_runtime([desk]) as runtime:
        assert (await finish(runtime.session("s"))).text == "Shipped."
        (child,) = (await runtime.sessions(status="failed")).sessions
        with pytest.raises(RunStartRejectedError, match="Retry the parent"):
            await runtime.session(child.id).retry()
        await runtime.skip(5)
    assert shipped == ["post"]


@pytest.mark.parametrize(
    ("caller", "text", "on_busy", "may_repeat"),
    [
        ("ada", "pay 1", "enqueue", True),
        ("ada", "please pay 1", "reject", True),
        ("ada", "please pay 1", "steer", True),
        ("ada", "pay 2", "enqueue", False),
        ("bob", "pay 1", "reject", False),
    ],
)
async def test_a_turn_that_may_have_been_sent_again_is_retried_only_by_force(
    autojump_clock, clerk, caller, text, on_busy, may_repeat
):
    async with open_test_runtime([clerk.agent]) as runtime:
        await finish(session := runtime.session("s", caller="ada"), "pay 1")
        clerk.is_down = False
        await finish(runtime.session("s", caller="cy"), "in between")
        await finish(runtime.session("s", caller=caller), text, on_busy=on_busy)
        await runtime.restart()
        assert await cautions(runtime) == [may_repeat]
        if may_repeat:
            for options in ({}, {"careful": True}):
                with pytest.raises(RunStartRejectedError) as refused:
                    await session.retry(**options)
                assert refused.value.cause == "may_repeat"
        turn = await session.retry(careful=not may_repeat)
        assert (await turn.result()).status == "completed"


async def test_a_plain_resend_ends_a_turn_that_was_set_aside(autojump_clock, clerk):
    async with open_test_runtime([clerk.agent]) as runtime:
        await finish(session := runtime.session("s"), "pay 1")
        clerk.is_down = False
        await finish(session, "in between", on_busy="enqueue")
        await finish(session, "pay 1")
        assert (await session.failed_turns()).runs == ()


async def test_of_an_alarm_s_failed_rings_only_the_last_catches_up(autojump_clock, clerk):
    async with open_test_runtime([clerk.agent]) as runtime:
        await runtime.session("s").set_alarm("digest", "Send it.", every=100)
        await runtime.skip(350)
        assert await cautions(runtime) == [True, True, False]
        clerk.is_down = False
        await runtime.skip(100)
        assert await cautions(runtime) == [True, True, True]


async def test_a_plain_retry_passes_over_the_turns_that_might_repeat(autojump_clock, clerk):
    async with open_test_runtime([clerk.agent]) as runtime:
        session = runtime.session("s")
        sent_again = await finish(session, "pay 1", on_busy="enqueue")
        lost = await finish(session, "pay 2", on_busy="enqueue")
        clerk.is_down = False
        await finish(session, "pay 1", on_busy="enqueue")
        assert (await (await session.retry()).result()).turn_id == lost.turn_id
        with pytest.raises(RunStartRejectedError, match="sent it again"):
            await session.retry()
        assert (await (await session.retry(careful=False)).result()).turn_id == sent_again.turn_id


async def test_p8_a_tool_whose_outcome_is_unknown_is_retried_only_by_force(autojump_clock):
    @tool(timeout=1)
    async def wire() -> None:
        await trio.sleep(2)

    async def run(ctx, input):
        await ctx.call(wire)

    async with open_test_runtime([Agent("flow", run=run, tools=[wire])]) as runtime:
        await finish(session := runtime.session("s"))
        assert await cautions(runtime) == [True]
        with pytest.raises(RunStartRejectedError, match="may have had its effect"):
            await session.retry(careful=True)


async def test_a_steered_turn_comes_back_with_all_that_it_was_asked(autojump_clock):
    def second(request, reply):
        return ModelError("Down.") if is_down else "ok"

    is_down = True
    agent = scripted(call("note"), second, second, delay=1, tools=[tool(name="note")(lambda: 1)])
    async with open_test_runtime([agent, scripted("hi", name="other", each_turn=True)]) as runtime:
        turn = await (session := runtime.session("s")).execute("first")
        await session.execute("and also", on_busy="steer")
        assert (await turn.result()).status == "failed"
        await finish(session, "between", agent="other", on_busy="enqueue")
        await session.retry()
        again = (await transcript(session))[6:10]
    assert again == [("user", "first"), ("assistant", ""), ("tool", "ok"), ("user", "and also")]


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_plain_message_does_not_end_a_sub_agent_s_workflow(autojump_clock, depth):
    async def order(ctx, input):
        return await ctx.call(ship)

    ship = tool(name="ship", approval=True)(lambda: "Shipped.")
    agent = Agent("0", run=order, tools=[ship])
    for level in range(depth):
        steps = call(agent.name, input="go"), "Done."
        agent = scripted(*steps, name=str(level + 1), tools=[agent.as_tool()])
    async with open_test_runtime([agent]) as runtime:
        (asked,) = (await finish(session := runtime.session("s"))).pending
        await runtime.restart()
        with pytest.raises(RunStartConflictError):
            await session.execute("Any news?")
        await session.submit(asked.call_id, approved=True)
        await runtime.skip(5)
        assert (await transcript(session))[-1] == ("assistant", "Done.")


async def test_p9_a_fork_in_mid_step_shows_what_the_step_has_done(autojump_clock):
    async def note(ctx: ToolContext) -> None:
        ctx.update_state(lambda state: {"paid": 1})

    gated = tool(name="gated", approval=True)(lambda: None)
    agent = scripted([call("note"), call("gated")], "Done.", tools=[note, gated])
    async with open_test_runtime([agent]) as runtime:
        await finish(runtime.session("s"))
        await runtime.session("s").fork("t")
        fork = runtime.session("t")
        assert (await transcript(fork))[2:] == [("tool", "ok"), ("tool", "not_executed")]
        assert (await fork.snapshot()).state == {"paid": 1}
        assert (await finish(fork, "next")).text == "Done."
