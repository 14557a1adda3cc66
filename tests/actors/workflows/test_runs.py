import pytest
import trio

from cellkeep import Agent
from cellkeep.testing import open_test_runtime
from tests.support.helpers import finish, stored_events, transcript


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, 8))
async def test_recorded_steps_are_not_repeated_and_effects_land_once(autojump_clock, commit, when):
    attempts = []

    async def order(ctx, input):
        async def charge(n):
            attempts.append((n, ctx.idempotency_key))
            ctx.update_state(lambda state: {**state, "charged": [*state.get("charged", []), n]})
            return (n, n)

        ctx.update_state(lambda state: {**state, "runs": state.get("runs", 0) + 1})
        await ctx.emit("begun")
        await trio.sleep(1)
        for n in range(3):
            await ctx.text(f"{await ctx.step('charge', charge, n)} ")
        return {"input": input}

    async with open_test_runtime([Agent("order", run=order)]) as runtime:
        session = runtime.session("s")
        runtime.crash_at(commit, when)
        result = await finish(session)
        assert runtime.crashes == 1
        assert (result.text, result.output) == ("(0, 0) (1, 1) (2, 2) ", {"input": "go"})
        assert (await session.snapshot()).state == {"runs": 1, "charged": [0, 1, 2]}
        assert len(await transcript(session)) == 2
        begun = [event for event in await stored_events(session) if event.type == "custom"]
        assert len(begun) == 1
    assert len(attempts) == 3 + (when == "before" and commit in (4, 5, 6))
    assert len(set(attempts)) == len({key for _, key in attempts}) == 3


async def test_retry_goes_on_from_the_failed_step_and_a_new_turn_starts_afresh(autojump_clock):
    ran = []

    def step(name):
        ran.append(name)
        if ran == ["a", "b"]:
            raise OSError("The printer is on fire.")

    async def job(ctx, input):
        for name in "ab":
            await ctx.step(name, step, name)
        return "printed"

    async with open_test_runtime([Agent("job", run=job)]) as runtime:
        session = runtime.session("s")
        assert "on fire" in (await finish(session)).error.message
        assert (await (await session.retry()).result()).text == "printed"
        await finish(session)
    assert "".join(ran) == "abbab"


async def test_p4_a_superseded_custom_run_starts_no_step_and_keeps_no_text(autojump_clock):
    ran = []

    async def stubborn(ctx, input):
        await ctx.text(input)
        if input == "old":
            with trio.CancelScope(shield=True):
                await trio.sleep(10)
                await ctx.step("late", ran.append, "late")

    async with open_test_runtime([Agent("job", run=stubborn)]) as runtime:
        session = runtime.session("s")
        await session.execute("old")
        await trio.sleep(1)
        await finish(session, "new", on_busy="supersede")
        await trio.sleep(20)
        assert ran == []
        assert [text for _, text in await transcript(session)] == ["old", "new", "new"]


async def test_a_recovery_takes_the_same_path_through_caught_and_nested_steps(autojump_clock):
    ran = []

    async def send(name):
        ran.append(name)
        if name == "bad":
            raise ConnectionError("No route.")
        return name

    async def job(ctx, input):
        sent = []
        for name in ("bad", "good"):
            try:
                sent.append(await ctx.step("send", send, name))
            except OSError as error:
                sent.append(str(error))
        sent.append(await ctx.step("outer", ctx.step, "send", send, "inner"))
        await trio.sleep(10)
        ctx.emit("nearly")
        return [*sent, await ctx.step("send", send, "last")]

    async with open_test_runtime([Agent("job", run=job)]) as runtime:
        turn = await runtime.session("s").execute("go")
        await trio.sleep(1)
        await runtime.crash()
        assert (await turn.result()).output == ["No route.", "good", "inner", "last"]
        assert [event.type async for event in turn.events()].count("custom") == 1
    assert ran == ["bad", "good", "inner", "last"]
