"""P13 for unchanged code: a replay takes the way that the run first took."""

import asyncio
import collections
import functools

import pytest
import trio

from cellkeep import Agent, Limits, ToolCallError, tool
from cellkeep.actors.testing.platform import VirtualPlatform
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.testing import crash_everywhere, open_test_runtime
from tests.support.helpers import finish, transcript


async def test_p13_a_task_acts_on_its_result_before_the_next_has_its_own(on, autojump_clock):
    async def flow(ctx, input):
        async def listen():
            for _ in range(3):
                item = await ctx.wait_for("item")
                for _ in range(10):
                    await on.sleep(0)
                box.append(item)

        async def flush():
            for _ in range(3):
                await ctx.sleep(100)
                await ctx.step("flush", flushed.extend, box[:], key="flush")
                box.clear()

        box = []
        await on.all_of(listen, flush)

    flushed = []
    async with open_test_runtime([on.agent(flow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        for item, seconds in enumerate([50, 100, 100]):
            await runtime.skip(seconds)
            await session.signal("item", item)
        assert ((await turn.result()).status, flushed) == ("completed", [0, 1, 2])


@pytest.mark.parametrize(("first", "stagger"), [("ann", 0), ("bob", 0.6)])
@pytest.mark.slow
async def test_p13_of_equal_deadlines_the_one_that_is_left_keeps_its_time(
    autojump_clock, first, stagger
):
    """With a `stagger`, the sleeps begin one by one, and in another order in each attempt."""

    async def flow(ctx, input):
        async def approver(name, delay):
            async def enter(wait, argument):
                await wait(argument)
                endings[name] = await ctx.step("note", lambda *given: given[1], name, argument)
                race.cancel_scope.cancel()

            await trio.sleep(delay * stagger)
            async with trio.open_nursery() as race:
                race.start_soon(enter, ctx.wait_for, name)
                race.start_soon(enter, functools.partial(ctx.sleep, key=name), 1000)

        endings = {}
        delays.rotate()
        async with trio.open_nursery() as nursery:
            for name, delay in zip(("ann", "bob", "cy"), delays, strict=True):
                nursery.start_soon(approver, name, delay)
        await ctx.sleep(100)
        return endings

    async def scenario(runtime):
        session, start = runtime.session("s"), runtime.now()
        turn = await session.execute("go")
        await runtime.skip(600)
        await session.signal(first)
        assert (await turn.result()).output == {"ann": 1000, "bob": 1000, "cy": 1000, first: first}
        assert 1100 <= runtime.now() - start < 1120

    delays = collections.deque(range(3))
    await crash_everywhere(scenario, [Agent("flow", run=flow)])


async def test_p13_a_task_that_now_comes_first_leaves_an_equal_sleep_to_its_own_task(
    autojump_clock,
):
    async def flow(ctx, input):
        async def nap(name, delay):
            await trio.sleep(delay)
            await ctx.sleep(1000, key=name)
            woke[name] = await ctx.step("woke", runtime.now, key=name)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(nap, "ann", 0.1 if runtime.crashes else 0)
            nursery.start_soon(nap, "bob", 0 if runtime.crashes else 0.1)

    woke = {}
    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn, start = await runtime.session("s").execute("go"), runtime.now()
        await runtime.skip(0.05)
        await runtime.crash(down_for=500)
        assert (await turn.result()).status == "completed"
    assert woke == pytest.approx({"ann": start + 1000, "bob": start + 1500}, abs=5)


@pytest.mark.parametrize("has_a_step", [False, True])
async def test_p13_equal_sleeps_need_a_key_or_a_step_before_them(on, autojump_clock, has_a_step):
    async def flow(ctx, input):
        async def nap(name):
            if has_a_step:
                await ctx.step("greet", str, name)
            await ctx.sleep(1000)

        await on.all_of(lambda: nap("ann"), lambda: nap("bob"))

    async with open_test_runtime([on.agent(flow)]) as runtime:
        start, result = runtime.now(), await finish(runtime.session("s"))
        assert result.status == "completed" if has_a_step else "key=" in result.error.message
        assert (runtime.now() - start > 999) == has_a_step


async def test_p13_the_same_step_in_tasks_that_follow_each_other_is_no_twin(autojump_clock):
    async def flow(ctx, input):
        async def later():
            await ctx.sleep(60)
            await ctx.step("flush", flushes.append, 1)

        async with trio.open_nursery() as nursery:
            while await ctx.wait_for("edit"):
                nursery.start_soon(later)

    flushes = []
    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        for more in (True, True, False):
            await runtime.skip(3600)
            await session.signal("edit", more)
        assert ((await turn.result()).status, flushes) == ("completed", [1, 1])


async def test_p13_equal_steps_fail_if_the_replay_loses_their_order(autojump_clock):
    async def flow(ctx, input):
        async def early():
            await trio.sleep(2)
            await ctx.step("prepare", int)
            await ctx.step("ticket", int)

        async def late():
            await ctx.wait_for("go")
            await ctx.step("ticket", int)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(early)
            nursery.start_soon(late)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await runtime.skip(100)
        await session.signal("go")
        assert (await turn.result()).error.cause == "replay_diverged"


async def test_p13_a_caught_failure_between_two_nurseries_keeps_their_order(autojump_clock):
    async def flow(ctx, input):
        async def nap(seconds):
            await ctx.sleep(seconds)
            woken.append(seconds)

        woken = []
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                for seconds in (30, 10, 40, 20):
                    nursery.start_soon(nap, seconds)
            with pytest.raises(TimeoutError):
                await ctx.wait_for("word", timeout=100)
        return woken

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        assert (await finish(runtime.session("s"))).output == [10, 20, 30, 40] * 2


async def test_p13_a_loop_of_races_need_not_await_its_losers(autojump_clock):
    async def flow(ctx, input):
        heard = []
        for _ in range(3):
            rivals = map(asyncio.create_task, [ctx.wait_for("word"), ctx.sleep(100)])
            (done,), (loser,) = await asyncio.wait(list(rivals), return_when="FIRST_COMPLETED")
            loser.cancel()
            heard.append(done.result())
        return heard

    async with open_test_runtime([Agent("flow", run=flow, asyncio=True)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await runtime.skip(150)
        await session.signal("word", "hi")
        assert (await turn.result()).output == [None, "hi", None]


async def test_of_rivals_that_are_ready_at_once_the_earlier_wins(on, autojump_clock):
    async def flow(ctx, input):
        await ctx.sleep(100)
        deadline = functools.partial(ctx.sleep_until, float(input) + 50)
        return await on.first_of(deadline, functools.partial(ctx.wait_for, "word"))

    async with open_test_runtime([on.agent(flow)]) as runtime:
        for session in map(runtime.session, "abcdefgh"):
            turn = await session.execute(str(runtime.now()))
            await session.signal("word", "early")
            assert (await turn.result()).output == "early"


@pytest.mark.parametrize("fails", ["in the handler", "in a step", "between steps"])
async def test_p8_a_retry_keeps_what_the_run_had_caught(autojump_clock, fails):
    @tool
    def charge() -> None:
        charges.append(1)
        raise OSError("Declined.")

    def page():
        if not mended:
            raise OSError("The pager is down.")

    async def flow(ctx, input):
        with pytest.raises(TimeoutError):
            await ctx.wait_for("word", timeout=1000)
        try:
            await ctx.call(charge)
        except ToolCallError:
            if fails == "in the handler":
                return await ctx.step("page", page)
        return await ctx.step("page", page) if fails == "in a step" else page()

    charges, mended = [], False
    async with open_test_runtime([Agent("flow", run=flow, tools=[charge])]) as runtime:
        assert (await finish(runtime.session("s"))).status == "failed"
        mended, start = True, runtime.now()
        assert (await (await runtime.session("s").retry()).result()).status == "completed"
        assert (charges, runtime.now() - start < 10) == ([1], True)


async def test_a_state_that_was_read_before_a_wait_overwrites_nothing(autojump_clock):
    async def flow(ctx, input):
        state, version = ctx.state, ctx.version
        await ctx.sleep(100)
        ctx.save_state({**state, "mine": 1}, version=version)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await runtime.skip(10)
        await session.save_state({"theirs": 1}, (await session.snapshot()).version)
        assert (await turn.result()).error.type == "StepCommitConflictError"
        assert (await session.snapshot()).state == {"theirs": 1}
        await finish(session)
        assert (await session.snapshot()).state == {"theirs": 1, "mine": 1}


async def test_a_set_is_the_same_argument_in_any_order(autojump_clock):
    @tool
    def count(numbers: list[int]) -> int:
        return len(numbers)

    async def flow(ctx, input):
        orders.reverse()  # These collide, so a set gives them in the order that they were added.
        counted = await ctx.call(count, numbers=set(orders))
        await ctx.sleep(100)
        return counted

    orders = [0, 8]
    async with open_test_runtime([Agent("flow", run=flow, tools=[count])]) as runtime:
        assert (await finish(runtime.session("s"))).output == 2


async def test_retention_spares_the_large_results_that_a_replay_needs(autojump_clock):
    @tool
    def fetch() -> str:
        return "x" * 100_000

    async def flow(ctx, input):
        size = len(await ctx.call(fetch))
        await ctx.sleep(100)
        return size

    agents, limits = [Agent("flow", run=flow, tools=[fetch])], Limits(keep_messages=1)
    async with open_test_runtime(agents, limits=limits) as runtime:
        await (session := runtime.session("s")).execute("go")
        await runtime.skip(10)
        await session.interrupt()
        await session.resume("more")
        await runtime.skip(10)
        await session.interrupt()
        assert (await (await session.resume("again")).result()).output == 100_000


async def test_text_that_landed_in_a_failed_commit_is_not_stored_again(autojump_clock, monkeypatch):
    async def flow(ctx, input):
        await ctx.text("Wait.")
        await ctx.sleep(100)

    def commit(platform, file, batch):
        file.commit(batch)
        if batch.view.head.status == "paused":
            raise StorageError("It landed, but nobody knows.", retryable=True)

    monkeypatch.setattr(VirtualPlatform, "commit", commit)
    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        await (session := runtime.session("s")).execute("go")
        await runtime.skip(0.1)
        await session.interrupt()
        assert await transcript(session) == [("user", "go"), ("assistant", "Wait.")]


@pytest.mark.slow
async def test_p13_a_loser_whose_cancellation_a_crash_cut_off_keeps_its_number(on, autojump_clock):
    async def flow(ctx, input):
        waits = [functools.partial(ctx.wait_for, name) for name in ("yes", "no")]
        return [await on.first_of(*waits) for _ in range(2)]

    async def scenario(runtime):
        turn = await (session := runtime.session("s")).execute("go")
        for name in ("yes", "no"):
            await runtime.skip(10)
            await session.signal(name, name)
        assert (await turn.result()).output == ["yes", "no"]

    await crash_everywhere(scenario, [on.agent(flow)])
