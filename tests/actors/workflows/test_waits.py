"""Sleeps and signals."""

import asyncio
import datetime
import functools
import gc
import math
import time

import pytest
import trio

from cellkeep import (
    Agent,
    Cell,
    InvalidRequestError,
    Limits,
    NotFoundError,
    OverloadedError,
    RunStartConflictError,
    TooLargeError,
    Wait,
    tool,
)
from cellkeep.testing import ScriptedModel, call, crash_everywhere, open_test_runtime
from tests.support.helpers import dump, finish, stored_events, transcript

DAY = 86400


async def test_a_sleep_holds_no_file_open_and_ends_on_time_through_restarts(
    on, autojump_clock, tmp_path
):
    async def flow(ctx, input):
        ctx.update_state(lambda state: {"naps": state.get("naps", 0) + 1})
        await ctx.text("Good night.")
        try:
            await ctx.sleep(datetime.timedelta(days=3))
        finally:
            await ctx.step("wake", woke.append, runtime.now() // 3600, key=1)
        await ctx.text("Good morning.")

    woke = []
    async with open_test_runtime([on.agent(flow)], path=tmp_path) as runtime:
        session, start = runtime.session("s"), runtime.now()
        turn = await session.execute("go")
        await runtime.skip(60)
        assert (woke, list(tmp_path.glob("sessions/*/*-wal"))) == ([], [])
        snapshot = await session.snapshot()
        assert (snapshot.run.status, snapshot.state) == ("suspended", {"naps": 1})
        assert snapshot.waits == (Wait(kind="time", until=pytest.approx(start + 3 * DAY, abs=1)),)
        with pytest.raises(RunStartConflictError):
            await session.execute("again")
        for _ in range(5):
            await runtime.crash(down_for=DAY / 2)
        await runtime.skip(DAY)
        assert woke == [(start + 3 * DAY) // 3600]
        assert (await turn.result()).status == "completed"
        assert [run.entry for run in (await session.runs()).runs] == ["execute", "continue"]
        assert (await session.snapshot()).state == {"naps": 1}
        assert [text for _, text in await transcript(session)] == [
            "go",
            "Good night.",
            "Good morning.",
        ]


@pytest.mark.parametrize("form", [float, datetime.datetime, str])
async def test_sleep_until(autojump_clock, form):
    when = datetime.datetime(2030, 1, 5, tzinfo=datetime.UTC)

    async def flow(ctx, input):
        await ctx.sleep_until({float: when.timestamp(), str: " 2030-01-05t00:00z"}.get(form, when))
        await ctx.sleep_until(when - datetime.timedelta(days=1000))

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        assert (await finish(runtime.session("s"))).status == "completed"
        assert runtime.now() == pytest.approx(when.timestamp(), abs=1)


async def test_signals_are_read_once_and_in_order_through_any_crash(on, autojump_clock):
    async def flow(ctx, input):
        await ctx.sleep(10)
        seen = [await ctx.wait_for("n") for _ in range(3)]
        try:
            await ctx.wait_for("n", timeout=DAY)
        except TimeoutError:
            return seen

    async def scenario(runtime):
        turn = await (session := runtime.session("s")).execute("go")
        await session.signal("other")
        for number in (1, 1, 2):
            await session.signal("n", number, signal_id=str(number))
        await runtime.skip(100)
        await session.signal("n", 3)
        with trio.fail_after(DAY + 100):
            assert (await turn.result()).output == [1, 2, 3]

    assert await crash_everywhere(scenario, [on.agent(flow)]) > 30


async def test_the_virtual_clock_waits_out_a_long_garbage_collection(autojump_clock):
    class SlowGarbage:
        __del__ = staticmethod(functools.partial(sum, range(30_000_000)))  # It keeps the GIL.

    class LetsOthersRun:
        __del__ = staticmethod(functools.partial(time.sleep, 0.01))

    async def flow(ctx, input):
        await asyncio.sleep(0.01)  # So that trio is idle.
        garbage = SlowGarbage()
        garbage.cycle = [garbage, LetsOthersRun()]
        del garbage
        gc.collect()
        return "in time"

    async with open_test_runtime([Agent("flow", run=flow, asyncio=True)]) as runtime:
        with trio.fail_after(0.001):
            assert (await (await runtime.session("s").execute("go")).result()).output == "in time"


async def test_the_virtual_clock_waits_for_asyncio_s_tasks_to_end_in_a_crash(autojump_clock):
    async def linger():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)

    async def start() -> str:
        kept.append(asyncio.create_task(linger()))
        return "started"

    kept, model = [], ScriptedModel(call("start"), "done")
    agent = Agent("bot", model, tools=[tool(asyncio=True)(start)])
    async with open_test_runtime([agent]) as runtime:
        await (await runtime.session("s").execute("go")).result()
        with trio.fail_after(1000):
            await runtime.crash()
    assert kept[0].done()


@pytest.mark.parametrize(("signal_after", "expected"), [(99, "early"), (100, "late")])
async def test_a_timeout_that_has_passed_wins_even_while_the_server_is_down(
    autojump_clock, signal_after, expected
):
    async def flow(ctx, input):
        try:
            return await ctx.wait_for("go", timeout=100)
        except TimeoutError:
            await ctx.sleep(10)  # So that the timeout is replayed while the signal is there.
            return await ctx.wait_for("go", timeout=0) and "late"

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await trio.sleep(1)
        await runtime.crash(down_for=signal_after - 1)
        await session.signal("go", "early")
        assert (await turn.result()).output == expected


async def test_waits_side_by_side(on, autojump_clock):
    async def flow(ctx, input):
        async def serve(customer):
            await ctx.sleep(DAY, key=customer["name"])
            await ctx.step("remind", reminded.append, customer["name"])
            await ctx.sleep(customer["days"] * DAY)
            return await ctx.wait_for(f"reply {customer['name']}")

        customers = [{"name": name, "days": days} for name, days in [("a", 3), ("b", 1), ("c", 1)]]
        return await on.all_of(*(functools.partial(serve, each) for each in customers))

    reminded = []
    async with open_test_runtime([on.agent(flow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await runtime.skip(2.5 * DAY)
        snapshot = await session.snapshot()
        assert snapshot.status == "paused"
        assert sorted(wait.name or "" for wait in snapshot.waits) == ["", "reply b", "reply c"]
        for name in "cab":
            await session.signal(f"reply {name}", name.upper())
            await runtime.skip(60)
        assert ((await turn.result()).output, sorted(reminded)) == (list("ABC"), list("abc"))


async def test_the_first_of_racing_waits_wins_and_the_others_lose_no_signal(on, autojump_clock):
    async def flow(ctx, input):
        await ctx.sleep(10)
        rivals = [functools.partial(ctx.wait_for, name) for name in "ab"]
        return [await on.first_of(*rivals, lambda: ctx.sleep(DAY)) for _ in range(4)]

    async with open_test_runtime([on.agent(flow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        for name in "ba":
            await session.signal(name, name)
            await trio.sleep(1)
        await runtime.skip(1.5 * DAY)
        await session.signal("a", "last")
        assert (await turn.result()).output == ["b", "a", None, "last"]


async def test_a_run_stays_awake_for_a_task_that_waits_for_something_else(on, autojump_clock):
    async def flow(ctx, input):
        async def dawdle():
            await on.sleep(0.05)
            await ctx.step("note", noted.append, 1)
            await on.sleep(0.05)

        await on.all_of(dawdle, lambda: ctx.wait_for("end"))

    noted = []
    async with open_test_runtime([on.agent(flow)]) as runtime:
        await (session := runtime.session("s")).execute("go")
        while (await session.snapshot()).status != "paused":
            await trio.sleep(1)
        assert noted == [1]


async def test_waiting_while_awake_uses_up_no_recoveries(autojump_clock):
    async def flow(ctx, input):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.Event().wait)
            await ctx.sleep(DAY)
            nursery.cancel_scope.cancel()

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await runtime.session("s").execute("go")
        for _ in range(6):
            await runtime.skip(60)
            await runtime.crash()
        assert (await turn.result()).status == "completed"


@pytest.mark.parametrize(("stop", "go_on"), [("interrupt", "resume"), ("abort", "retry")])
async def test_a_stop_ends_the_wait_and_going_on_keeps_its_time_and_its_signal(
    on, autojump_clock, stop, go_on
):
    async def flow(ctx, input):
        return await on.all_of(lambda: ctx.sleep(2 * DAY), lambda: ctx.wait_for("go"))

    async with open_test_runtime([on.agent(flow)]) as runtime:
        session, start = runtime.session("s"), runtime.now()
        await session.execute("go")
        await runtime.skip(DAY)
        await getattr(session, stop)()
        await session.signal("go", 1)
        await runtime.skip(60)
        assert ((snapshot := await session.snapshot()).run.live, snapshot.waits) == (False, ())
        assert (await (await getattr(session, go_on)()).result()).output == [None, 1]
        assert runtime.now() == pytest.approx(start + 2 * DAY, abs=60)


async def test_a_rewind_waits_anew_a_fork_does_not_wait_and_a_retry_forgets_a_timeout(
    autojump_clock,
):
    async def flow(ctx, input):
        return await ctx.wait_for("go", timeout=DAY)

    async with open_test_runtime(
        [Agent("flow", run=flow)], limits=Limits(keep_days=0.1)
    ) as runtime:
        session, start = runtime.session("s"), runtime.now()
        await session.execute("go")
        await runtime.skip(DAY / 2)
        await session.fork("fork")
        assert (await runtime.session("fork").snapshot()).waits == ()
        await session.interrupt()
        result = await (await session.resume(checkpoint_id=1)).result()
        assert "TimeoutError" in result.error.message
        assert runtime.now() == pytest.approx(start + 1.5 * DAY, abs=1)
        turn = await session.retry()
        await runtime.skip(60)
        await session.signal("go", 1)
        assert (await turn.result()).output == 1


async def test_a_new_turn_has_none_of_the_last_one_s_waits(autojump_clock):
    async def flow(ctx, input):
        await (ctx.wait_for("go") if input == "go" else trio.sleep(100))

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        await (session := runtime.session("s")).execute("go")
        await runtime.skip(10)
        await session.execute("something else", on_busy="supersede")
        assert (await session.snapshot()).waits == ()


async def test_a_method_and_another_run_s_step_send_signals(autojump_clock):
    bell = Cell("bell")

    @bell.method
    def ring(ctx):
        ctx.signal("go", "method")

    async def listen(ctx, input):
        return [await ctx.wait_for("go") for _ in range(2)]

    async def notify(ctx, input):
        async def send():
            await ctx.board("s").signal("go", "step")

        await ctx.step("send", send)

    async def scenario(runtime):
        turn = await runtime.session("s").execute("go")
        await (await runtime.session("t").execute("go", agent="notify")).result()
        await ring(runtime.session("s"))
        assert (await turn.result()).output == ["step", "method"]

    await crash_everywhere(
        scenario, [Agent("a", run=listen), Agent("notify", run=notify)], cells=[bell]
    )


@pytest.mark.parametrize(
    ("wait", "complaint"),
    [
        *[(lambda ctx, s=s: ctx.sleep(s), "number of seconds") for s in (-1, math.nan, math.inf, "1", True, None)],
        (lambda ctx: ctx.sleep_until(datetime.datetime(2031, 1, 1)), "no offset"),
        (lambda ctx: ctx.sleep_until(math.inf), "sleep_until takes"),
        (lambda ctx: ctx.sleep_until("soon"), "ISO 8601"),
        (lambda ctx: ctx.wait_for("x", timeout=-1), "The timeout"),
        (lambda ctx: ctx.wait_for(""), "signal's name"),
        (lambda ctx: ctx.step("outer", ctx.sleep, 1), "inside a step"),
        (lambda ctx: ctx.sleep_until("9999-12-31T00:00Z"), "100 years"),
        (lambda ctx: ctx.step("a", print("called")), "needs a function"),
        (lambda ctx: ctx.step("a", print, retries=-1), "retries"),
        (lambda ctx: ctx.step("a", object), "result of step"),
        (lambda ctx: ctx.call("tool", value=object()), "arguments of tool"),
    ],
)  # fmt: skip
async def test_a_bad_wait_fails_the_turn_and_says_why(autojump_clock, wait, complaint):
    async def flow(ctx, input):
        await wait(ctx)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        error = (await finish(runtime.session("s"))).error
        assert (error.code, complaint in error.message) == ("invalid_request", True), error


async def test_a_timeout_that_a_restart_would_forget_is_refused(on, autojump_clock):
    async def flow(ctx, input):
        await on.within(DAY, lambda: ctx.wait_for("go"))

    async with open_test_runtime([on.agent(flow)]) as runtime:
        assert "wait_for(timeout=)" in (await finish(runtime.session("s"))).error.message


async def test_a_signal_that_cannot_be_stored_is_refused_and_the_others_are_kept(autojump_clock):
    async def flow(ctx, input):
        return [await ctx.wait_for(name) for name in ("go", "spare", "spare")]

    limits = Limits(signals=2, state_bytes=100)
    async with open_test_runtime([Agent("flow", run=flow)], limits=limits) as runtime:
        with pytest.raises(NotFoundError, match="no session 's'"):
            await (session := runtime.session("s")).signal("go")
        assert (await runtime.sessions()).sessions == ()
        turn = await session.execute("go")
        await runtime.skip(1)
        for number in (1, 2):
            await session.signal("spare", number, signal_id=str(number))
        assert (await session.signal("spare", 2, signal_id="2")).replayed
        for error, complaint, data, id in [
            (OverloadedError, "2 signals that no run has read", 3, None),
            (InvalidRequestError, "different request", 3, "2"),
            (InvalidRequestError, "signal", math.nan, None),
            (TooLargeError, "the limit is 100", "x" * 200, None),
        ]:
            with pytest.raises(error, match=complaint):
                await session.signal("spare", data, signal_id=id)
        await session.signal("go", 0)
        assert (await turn.result()).output == [0, 1, 2]
        kinds = [event.type for event in await stored_events(session)]
        assert [kinds.count(k) for k in ("signal_received", "wait_started", "wait_ended")] == [
            3
        ] * 3


async def test_a_loop_of_turns_stays_bounded(autojump_clock, tmp_path):
    async def poll(ctx, input):
        for _ in range(5):
            await ctx.step("poll", polls.append, 1)
            await ctx.sleep(3600)
        ctx.set_alarm("next", "again", delay=0)

    polls, limits, sizes = [], Limits(keep_messages=2), []
    async with open_test_runtime(
        [Agent("poll", run=poll)], limits=limits, path=tmp_path
    ) as runtime:
        await runtime.session("s").execute("go")
        for _ in range(2):
            await runtime.skip(50 * 3600)
            sizes.append(sum("_ck_steps" in row or "_ck_events" in row for row in dump(tmp_path)))
    assert (len(polls), sizes[0]) == (101, sizes[1])


async def test_a_timeout_around_the_whole_runtime_is_not_the_run_s_own(autojump_clock):
    async def nap(ctx, input):
        await ctx.sleep(60)
        return "rested"

    with trio.fail_after(1000):
        async with open_test_runtime([Agent("nap", run=nap)]) as runtime:
            assert (await finish(runtime.session("s"))).status == "completed"
