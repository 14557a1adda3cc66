"""P4 and P5: nothing of a run that lost its session gets out, and nothing gets out early."""

import contextlib
import threading

import pytest
import trio

from cellkeep import RunSupersededError, ToolContext, open_runtime, tool
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import (
    collect,
    eventually,
    finish,
    hangs_on,
    on_slow_disk,
    preview_of,
    scripted,
    stored_events,
    transcript,
    until,
)


def after_closing(events, run_id):
    own = [e for e in events if e.run_id == run_id]
    closing = next(i for i, e in enumerate(own) if e.type in ("run_terminated", "run_finished"))
    return own[closing + 1 :]


def first_or_done(first):
    return lambda request, reply: first if len(request.messages) == 1 else "done"


async def test_p4_a_model_that_ignores_cancellation_leaks_no_token(
    tmp_path, autojump_clock, nursery
):
    refusals = []

    async def stubborn(request, reply):
        with trio.CancelScope(shield=True):
            for _ in range(50):
                try:
                    await reply.text("leak ")
                except RunSupersededError as error:
                    refusals.append(error)
                await trio.sleep(0.1)

    async with on_slow_disk(tmp_path, [scripted(first_or_done(stubborn))]) as (runtime, disk):
        session, seen = runtime.session("s"), []
        nursery.start_soon(collect, session.events(), seen)
        old = await session.execute("one")
        await trio.sleep(1)
        disk.after = 1  # Ten tokens arrive while the supersede is on its way to the disk.
        await finish(session, "two", on_busy="supersede")
        await trio.sleep(10)
        assert refusals
        assert after_closing(seen, old.id) == []
        assert (await old.result()).status == "superseded"
        assert await transcript(session) == [
            ("user", "one"),
            ("user", "two"),
            ("assistant", "done"),
        ]
        nursery.cancel_scope.cancel()


async def test_p4_a_write_already_in_the_mailbox_is_refused(tmp_path, autojump_clock, nursery):
    async def slow(request, reply):
        await trio.sleep(10)
        await reply.text("too late")

    async with on_slow_disk(tmp_path, [scripted(first_or_done(slow))]) as (runtime, disk):
        session = runtime.session("s")
        old = await session.execute("one")
        await trio.sleep(9)
        disk.before = 2  # The old run's last commit joins the mailbox behind the supersede.
        await finish(session, "two", on_busy="supersede")
        assert after_closing(await stored_events(session), old.id) == []
        assert await transcript(session) == [
            ("user", "one"),
            ("user", "two"),
            ("assistant", "done"),
        ]


async def test_p4_no_tool_starts_behind_a_commit_that_ends_its_run(tmp_path, autojump_clock):
    started = []

    @tool
    async def pay() -> None:
        started.append(trio.current_time())

    agent = scripted(first_or_done([call("pay"), call("pay")]), "done", tools=[pay])
    async with on_slow_disk(tmp_path, [agent]) as (runtime, disk):
        session = runtime.session("s")
        await session.execute("one")
        disk.after = 1
        await trio.sleep(0.5)  # The calls are on their way to the disk; the stop queues behind.
        await session.interrupt()
        await trio.sleep(10)
        assert started == []
        assert (await transcript(session))[2:] == [("tool", "unknown")] * 2


async def test_p4_a_tool_thread_that_is_still_going_is_refused(tmp_path):
    entered, proceed, refused = threading.Event(), threading.Event(), []

    @tool
    def slow(ctx: ToolContext) -> str:
        entered.set()
        proceed.wait()
        for write in (
            lambda: ctx.emit("leak"),
            lambda: ctx.save_state({"leak": 1}),
            lambda: ctx.set_alarm("leak", "leak", delay=1),
        ):
            with pytest.raises(RunSupersededError):
                write()
            refused.append(write)
        return "leak"

    agent = scripted(call("slow"), "done", tools=[slow])
    async with open_runtime(tmp_path, [agent]) as runtime:
        session = runtime.session("s")
        await session.execute("one")
        await eventually(entered.is_set)
        await finish(session, "two", on_busy="supersede")
        proceed.set()
        await eventually(lambda: len(refused) == 3)
        assert "leak" not in repr(await stored_events(session))
        assert ("tool", "unknown") in await transcript(session)


async def test_p5_nothing_is_visible_before_its_commit(tmp_path, autojump_clock):
    agent = scripted("hello there", each_turn=True)
    async with open_test_runtime([agent], path=tmp_path) as runtime:
        session, seen = runtime.session("s"), []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(collect, session.events(), seen)
            await finish(session)
            # Many times, since the scheduler decides whether the subscriber runs before a crash.
            for commit in (1, 2) * 15:
                runtime.crash_at(commit, "before")
                await finish(session)
            await trio.sleep(1)
            nursery.cancel_scope.cancel()
        assert runtime.crashes == 30
        assert [event for event in seen if event.seq] == await stored_events(session)


@pytest.mark.parametrize("slowness", [0, 1])
async def test_a_stop_keeps_all_the_text_that_was_shown(tmp_path, autojump_clock, slowness):
    async with on_slow_disk(tmp_path, [scripted("word " * 100, delay=0.1)]) as (runtime, disk):
        session = runtime.session("s")
        events = (await session.execute("go")).events()
        seen = [await anext(events) for _ in range(12)]
        disk.before = disk.after = slowness
        await session.interrupt()
        seen += await until(events, "run_finished")
        await runtime.restart()
        message = (await session.snapshot()).messages[-1]
        assert message.interrupted
        assert message.text == preview_of(seen[:-2])
        assert 10 <= len(message.text.split()) < 100


async def test_held_text_is_released_when_the_entry_is_refused(tmp_path, autojump_clock):
    async with on_slow_disk(tmp_path, [scripted("word " * 30, delay=0.1)]) as (runtime, disk):
        session = runtime.session("s")
        turn = await session.execute("go")
        disk.after = 1
        with contextlib.suppress(Exception):
            await session.execute("x", on_busy="supersede", expect={"run_id": "other"})
        seen = [event async for event in turn.events()]
        assert preview_of(seen[:-2]) == "word " * 30


async def test_a_late_stop_does_not_hit_a_newer_turn(autojump_clock):
    async with open_test_runtime([scripted(hangs_on("wait"), each_turn=True)]) as runtime:
        session = runtime.session("s")
        old = await finish(session)
        new = await session.execute("wait")
        assert (await session.abort(old.turn_id)).run is None
        assert (await session.abort(new.id, reason="Enough.")).run.status == "failed"
        error = (await new.result()).error
        assert (error.cause, error.message) == ("aborted", "Enough.")
