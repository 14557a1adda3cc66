"""P13 for waits and calls: a deploy in mid-wait either carries on rightly or says so."""

import functools

import pytest
import trio

from cellkeep import Agent, tool
from cellkeep.testing import open_test_runtime

DAY = 86400


async def deploy_in_mid_wait(on, path, old, *later):
    """Each version is a list of words. The first deploy comes after a day and a half."""
    done = []

    @tool(approval=True)
    def pay(cents: int) -> None:
        done.append(cents)

    async def play(ctx, word):
        if isinstance(word, tuple):
            await on.all_of(*(functools.partial(play, ctx, each) for each in word))
        elif isinstance(word, int):
            await ctx.sleep(word * DAY)
        elif word.startswith("$"):
            await ctx.call(pay, cents=int(word[1:]))
        elif word.startswith("?"):
            await ctx.wait_for(word[1:])
        else:
            await ctx.step(word, done.append, word)

    def agent(words):
        async def flow(ctx, input):
            for word in words:
                await play(ctx, word)

        return on.agent(flow, tools=[pay])

    async with open_test_runtime([agent(old)], path=path) as runtime:
        await runtime.session("s").execute("go", run_id="turn")
        await runtime.skip(1.5 * DAY)
    for new in later:
        async with open_test_runtime([agent(new)], path=path) as runtime:
            session, start = runtime.session("s"), runtime.now()
            for name in "xy":
                await session.signal(name)
            for pending in (snapshot := await session.snapshot()).pending:
                await session.submit(pending.call_id, approved=True)
            turn = await (session.retry() if snapshot.status == "failed" else session.turn("turn"))
            result, days = await turn.result(), round((runtime.now() - start) / DAY)
    return result.error and result.error.cause, done, days


@pytest.mark.parametrize(
    ("old", "new", "effects", "days"),
    [
        (["a", 5, "b"], ["a", 5, "c"], ["a", "c"], 5),
        (["a", 5], ["a", "new", 5, 2], ["a", "new"], 7),
        (["a", 1, "b", 5], ["new", "a", 1, "b", 5, 2, 2], ["a", "b", "new"], 10),
        (["a", ("b", 5)], ["new", "a", ("b", 5, "c")], ["a", "b", "new", "c"], 5),
    ],
)
async def test_what_may_change(on, autojump_clock, tmp_path, old, new, effects, days):
    assert await deploy_in_mid_wait(on, tmp_path, old, new) == (None, effects, days)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["a", "?x", "b"], ["?y", "a", "?x", "b"]),
        (["a", "?x"], ["a", "?y", "b"]),
        (["a", "?x"], ["a", "b"]),
        (["a", 5, "b"], ["a", 9, "b"]),
        (["a", 5, "b"], ["a", 2, 5, "b"]),
        (["a", 5, "b"], ["other", 5, "b"]),
        (["a", 5, "b"], ["new", "a", "other", 6, "b"]),
        (["a", 5, "b"], [2, "a", 5, "b"]),
        (["a", 5, "b"], [5, "a", 5, "b"]),
        ([1, "a", 5, "b"], ["a", 5, "b"]),
        ([1, "a", 1, "b"], ["a", 1, "b"]),
        (["a", 1, 5, "b"], ["a", 5, "b"]),
        (["a", "$5"], ["a", "$500"]),
        (["a", "$5"], ["a", "?x", "$5"]),
        (["a", ("$5", "$6")], ["a", ("$5", "$600")]),
        (["a", (5, 6), "b"], ["a", (5, 7), "b"]),
    ],
)
async def test_p13_a_wait_or_call_that_has_changed_or_moved_fails_the_turn(
    on, autojump_clock, tmp_path, old, new
):
    cause, effects, _ = await deploy_in_mid_wait(on, tmp_path, old, new)
    assert (cause, [each for each in effects if each != 5]) == ("replay_diverged", ["a"])


@pytest.mark.parametrize("bad", [["new", 1, "a", "$5"], ["a", "new", "$6"]])
async def test_a_bad_deploy_takes_no_step_and_can_be_rolled_back(on, autojump_clock, tmp_path, bad):
    old = ["a", "?x", "b"] if 1 in bad else ["a", "$5"]
    cause, effects, _ = await deploy_in_mid_wait(on, tmp_path, old, bad, old, old)
    assert (cause, effects) == (None, ["a", "b" if 1 in bad else 5])


async def test_a_deploy_that_added_a_step_can_be_rolled_back(on, autojump_clock):
    async def flow(ctx, input):
        await ctx.step("a", done.append, "a")
        if version == 1:
            await ctx.step("new", done.append, "new")
        ctx.update_state(lambda state: {"n": state.get("n", 0) + 1})
        for _ in range(3):
            await ctx.wait_for("next")

    done = []
    async with open_test_runtime([on.agent(flow)]) as runtime:
        version = 0
        turn = await (session := runtime.session("s")).execute("go")
        for deployed in (1, 1, 0):
            await runtime.skip(10)
            version = deployed
            await session.signal("next")
        assert ((await turn.result()).status, done) == ("completed", ["a", "new"])
        assert (await session.snapshot()).state == {"n": 1}


@pytest.mark.parametrize("keys", [(None, None), (1, 2)])
async def test_p13_twin_waits_fail_at_once_unless_they_have_keys(on, autojump_clock, keys):
    async def flow(ctx, input):
        return await on.all_of(*(functools.partial(ctx.wait_for, "x", key=key) for key in keys))

    async with open_test_runtime([on.agent(flow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        for data in "ab":
            await runtime.skip(10)
            await session.signal("x", data)
        result = await turn.result()
    assert sorted(result.output) == ["a", "b"] if keys[0] else "key=" in result.error.message


async def test_p8_a_call_that_new_code_comes_for_later_is_not_run_again(autojump_clock, tmp_path):
    @tool
    async def wire() -> None:
        wires.append(1)
        await trio.sleep(1000)

    async def flow(ctx, input):
        if waits_first:
            await ctx.sleep(100)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.call, wire)

    wires = []
    for waits_first in (False, True):
        async with open_test_runtime(
            [Agent("flow", run=flow, tools=[wire])], path=tmp_path
        ) as runtime:
            turn = await runtime.session("s").execute("go", run_id="turn")
            await runtime.skip(10)
            result = waits_first and await turn.result()
    assert (result.error.cause, wires) == ("replay_diverged", [1])


async def test_a_new_step_before_a_nursery_keeps_its_order(autojump_clock, tmp_path):
    async def flow(ctx, input):
        async def listen(name):
            await ctx.wait_for(name)
            heard.append(name)

        heard = []
        if is_new:
            await ctx.step("audit", int)
        async with trio.open_nursery() as nursery:
            for name in "abcde":
                nursery.start_soon(listen, name)
        await ctx.sleep(100)
        await ctx.sleep(100)
        return "".join(heard)

    for is_new in (False, True):
        async with open_test_runtime([Agent("flow", run=flow)], path=tmp_path) as runtime:
            turn = await runtime.session("s").execute("go", run_id="turn")
            for name in "" if is_new else "cadbe":
                await runtime.skip(10)
                await runtime.session("s").signal(name)
            await runtime.skip(10)
            result = is_new and await turn.result()
    assert result.output == "cadbe"
