"""Input that joins a live turn."""

import pytest
import trio

from cellkeep import Agent, Limits, OverloadedError, tool
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.support.helpers import finish, scripted, stored_events, transcript, until


@tool(on_crash="rerun")
async def work() -> str:
    await trio.sleep(10)
    return "worked"


async def test_it_lands_once_and_in_order_after_the_tool_whatever_crashes(autojump_clock):
    async def scenario(runtime):
        session = runtime.session("s")
        turn = await session.execute("go")
        await trio.sleep(5)
        steers = [await session.execute(text, on_busy="steer") for text in ("left", "right")]
        assert {(await each.result()).text for each in (turn, *steers)} == {"done"}
        assert await transcript(session) == [
            ("user", "go"),
            ("assistant", ""),
            ("tool", "ok"),
            ("user", "left"),
            ("user", "right"),
            ("assistant", "done"),
        ]

    assert await crash_everywhere(scenario, [scripted(call("work"), "done", tools=[work])])


async def test_it_drops_no_approval_and_waits_for_the_answer(autojump_clock):
    async def scenario(runtime):
        session = runtime.session("s")
        turn = await session.execute("go")
        (asked,) = (await turn.result()).pending
        await session.execute("and hurry", on_busy="steer")
        assert (await session.snapshot()).pending == (asked,)
        await session.submit(asked.call_id, approved=True)
        assert (await turn.result()).text == "done"
        assert (await transcript(session))[2:] == [
            ("tool", "ok"),
            ("user", "and hurry"),
            ("assistant", "done"),
        ]

    pay = tool(name="pay", approval=True, on_crash="rerun")(lambda: "paid")
    assert await crash_everywhere(scenario, [scripted(call("pay"), "done", tools=[pay])])


async def test_a_model_that_is_writing_its_last_reply_is_asked_again(autojump_clock):
    async with open_test_runtime([scripted("one two", "three", delay=1)]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        await until(turn.events(), "text_delta")
        await session.execute("more", on_busy="steer")
        assert (await turn.result()).text == "three"
        assert [text for _, text in await transcript(session)] == ["go", "one two", "more", "three"]


async def test_with_no_live_turn_it_starts_one_and_sending_it_again_does_not(autojump_clock):
    async with open_test_runtime([scripted("ok")]) as runtime:
        for _ in range(2):
            assert (await finish(runtime.session("s"), on_busy="steer", run_id="r")).text == "ok"
        assert len(await transcript(runtime.session("s"))) == 2


async def test_it_is_not_lost_when_the_turn_is_stopped_first(autojump_clock):
    async with open_test_runtime([scripted(call("work"), "done", tools=[work])]) as runtime:
        session = runtime.session("s")
        await session.execute("go")
        await trio.sleep(5)
        steer = await session.execute("left", on_busy="steer")
        await session.interrupt()
        assert (await steer.result()).text == "done"
        assert (await transcript(session)).count(("user", "left")) == 1


async def test_it_waits_for_the_end_of_a_workflow(autojump_clock):
    async def nap(ctx, input):
        await ctx.sleep(10)
        return "rested"

    async with open_test_runtime([Agent("nap", run=nap)]) as runtime:
        session = runtime.session("s")
        first = await session.execute("one")
        second = await session.execute("two", on_busy="steer")
        assert [(await each.result()).status for each in (first, second)] == ["completed"] * 2
        started = [e.turn_id for e in await stored_events(session) if e.type == "run_started"]
        assert list(dict.fromkeys(started)) == [first.id, second.id]


async def test_it_counts_against_the_limit_of_queued_inputs(autojump_clock):
    bot = scripted(call("work"), "done", tools=[work])
    async with open_test_runtime([bot], limits=Limits(queued_inputs=1)) as runtime:
        session = runtime.session("s")
        await session.execute("go")
        await trio.sleep(5)
        await session.execute("one", on_busy="steer")
        with pytest.raises(OverloadedError):
            await session.execute("two", on_busy="steer")
