"""What is particular to a run that is written for asyncio."""

import asyncio
import contextvars
import threading

import pytest

from cellkeep import Agent, aio, open_runtime
from cellkeep.testing import crash_everywhere, open_test_runtime
from tests.support.helpers import eventually, finish


async def in_a_group(*waits):
    async with asyncio.TaskGroup() as group:
        for each in waits:
            group.create_task(each)


async def as_they_complete(*waits):
    for each in asyncio.as_completed(waits):
        await each


async def one_by_one(*waits):
    for task in [asyncio.create_task(each) for each in waits]:
        await task


@pytest.mark.parametrize("join", [in_a_group, as_they_complete, one_by_one, asyncio.gather])
async def test_each_way_of_joining_tasks_suspends_and_leaves_none_behind(autojump_clock, join):
    async def start_a_pool():
        pools.append(asyncio.create_task(asyncio.sleep(1e6)))

    async def flow(ctx, input):
        await ctx.step("connect", start_a_pool)
        await join(ctx.sleep(100), ctx.wait_for("go"))
        return await ctx.step("count", count)

    async def count():
        return [pools[0].done(), sum("Context.wait_for" in repr(t) for t in asyncio.all_tasks())]

    pools = []
    async with open_test_runtime([Agent("flow", run=flow, asyncio=True)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await runtime.skip(200)
        assert [run.status for run in (await session.runs()).runs] == ["continued", "suspended"]
        await session.signal("go")
        assert (await turn.result()).output == [False, 0]


async def test_wait_for_around_a_wait_is_refused_and_around_steps_is_replayed(autojump_clock):
    async def poll():
        polls.append(1)

    async def flow(ctx, input):
        for _ in range(3):
            await asyncio.wait_for(ctx.step("poll", poll), 60)
        await ctx.sleep(100)
        await asyncio.wait_for(ctx.wait_for("go"), 60)

    polls = []
    async with open_test_runtime([Agent("flow", run=flow, asyncio=True)]) as runtime:
        assert "wait_for(timeout=)" in (await finish(runtime.session("s"))).error.message
        assert polls == [1] * 3


async def gathered_in_time(*waits):
    await asyncio.wait_for(asyncio.gather(*waits), 60)


async def first_in_time(*waits):
    await next(iter(asyncio.as_completed(waits, timeout=60)))


@pytest.mark.parametrize("join", [gathered_in_time, first_in_time])
async def test_a_timeout_around_several_waits_is_refused(autojump_clock, join):
    async def flow(ctx, input):
        await join(ctx.wait_for("a"), ctx.wait_for("b"))

    async with open_test_runtime([Agent("flow", run=flow, asyncio=True)]) as runtime:
        assert "wait_for(timeout=)" in (await finish(runtime.session("s"))).error.message


async def test_a_suspension_or_a_crash_is_no_exception_of_the_function_s(autojump_clock):
    async def flow(ctx, input):
        try:
            await asyncio.gather(ctx.sleep(100), ctx.step("a", int), ctx.sleep(200))
        except Exception as error:
            caught.append(error)

    async def scenario(runtime):
        assert (await finish(runtime.session("s"))).status == "completed"

    caught = []
    await crash_everywhere(scenario, [Agent("flow", run=flow, asyncio=True)])
    assert caught == []


async def test_a_stop_is_a_cancellation_even_if_the_fence_tells_of_it_first(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "cellkeep.actors.runtime.session.run_task.RunTask.cancel", lambda *_, **__: None
    )
    began, was_stopped, caught = threading.Event(), threading.Event(), []

    async def flow(ctx, input):
        began.set()
        await asyncio.to_thread(was_stopped.wait, 30)
        try:
            await ctx.step("a", int)
        except BaseException as error:
            caught.append(type(error))
            raise

    async with open_runtime(tmp_path, [Agent("flow", run=flow, asyncio=True)]) as runtime:
        await (session := runtime.session("s")).execute("go")
        await eventually(began.is_set)
        await session.abort()
        was_stopped.set()
        await eventually(lambda: caught)
    assert caught == [asyncio.CancelledError]


async def test_a_step_that_nobody_awaits_is_named_in_the_log(autojump_clock, caplog):
    async def flow(ctx, input):
        kept.append(asyncio.create_task(ctx.step("mail", asyncio.sleep, 100)))

    kept = []
    async with open_test_runtime([Agent("flow", run=flow, asyncio=True)]) as runtime:
        await finish(runtime.session("s"))
    assert "without awaiting the steps ['mail']" in caplog.text


async def test_a_run_that_lacks_the_option_is_told(autojump_clock):
    async def flow(ctx, input):
        await ctx.step("nap", asyncio.sleep, 1)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        assert "asyncio=True" in (await finish(runtime.session("s"))).error.message


def test_in_an_asyncio_program_a_run_and_its_steps_share_its_loop_and_context(tmp_path):
    name = contextvars.ContextVar("name")

    async def where():
        return [id(asyncio.get_running_loop()), name.get()]

    async def flow(ctx, input):
        name.set(input)
        await ctx.wait_for("go")
        await ctx.board().add_fact("seen", True)
        return [await ctx.step("a", where), await ctx.step("b", lambda: where())]

    async def main():
        async with aio.open_runtime(tmp_path, [Agent("flow", run=flow, asyncio=True)]) as runtime:
            turn = await runtime.session("s").execute("mine")
            await runtime.session("s").signal("go")
            assert (await turn.result()).output == [[id(asyncio.get_running_loop()), "mine"]] * 2

    asyncio.run(main())


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
async def test_what_would_stop_a_loop_fails_only_the_turn(autojump_clock, error):
    async def explode():
        raise error

    async def flow(ctx, input):
        return await ctx.step("explode", explode) if input == "go" else "fine"

    async with open_test_runtime([Agent("flow", run=flow, asyncio=True)]) as runtime:
        assert (await finish(runtime.session("s"))).status == "failed"
        assert (await finish(runtime.session("s"), "again")).output == "fine"
