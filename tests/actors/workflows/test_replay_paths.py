"""P13: a replay takes the path that the earlier attempt took, or says that it cannot."""

import contextlib

import pytest
import trio

from cellkeep import Agent, RunStartConflictError
from cellkeep.testing import call, open_test_runtime
from tests.actors.workflows.test_replay import Shop, crashed_at
from tests.support.helpers import finish, forever, scripted


def billing(shop, *, name="charge", cents=5, is_parallel=True, is_renamed=False, at_once=9):
    async def charge(customer, cents):
        await shop.charge(customer)

    async def charge_again(customer, cents):
        await shop.charge(customer)

    async def run(ctx, input):
        limiter = trio.CapacityLimiter(at_once)

        async def serve(customer):
            async with limiter:
                await ctx.step(name, charge_again if is_renamed else charge, customer, cents)

        async with trio.open_nursery() as nursery:
            for customer in "ab":
                nursery.start_soon(serve, customer) if is_parallel else await serve(customer)
        await trio.sleep(100)

    return run


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"cents": 6}),
        ({}, {"name": "bill"}),
        ({}, {"is_parallel": False}),
        ({"is_parallel": False}, {}),
    ],
)
async def test_p13_changed_code_repeats_no_parallel_step(autojump_clock, old, new):
    shop = Shop()
    result, _ = await crashed_at(5, billing(shop, **old), then=billing(shop, **new))
    assert (result.error.cause, sorted(shop.charged)) == ("replay_diverged", ["a", "b"])


async def test_a_step_s_function_may_be_renamed(autojump_clock):
    shop = Shop()
    result, _ = await crashed_at(5, billing(shop), then=billing(shop, is_renamed=True))
    assert (result.status, sorted(shop.charged)) == ("completed", ["a", "b"])


async def test_p13_a_change_that_a_limiter_hides_runs_no_step(autojump_clock):
    shop = Shop()
    result, _ = await crashed_at(5, billing(shop), then=billing(shop, cents=6, at_once=1))
    assert (result.error.cause, sorted(shop.charged)) == ("replay_diverged", ["a", "b"])


async def test_a_counter_that_steps_change_does_not_change_who_they_are(autojump_clock):
    shop = Shop()

    async def run(ctx, input):
        done = 0

        async def charge(customer):
            nonlocal done
            await shop.charge(customer)
            done += 1

        async def worker(customers):
            for customer in customers:
                await ctx.step("charge", charge, customer)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(worker, "abc")
            nursery.start_soon(worker, "xyz")

    assert (await crashed_at(2.5, run))[0].status == "completed"
    assert sorted(shop.charged) == list("abcxyz")


@pytest.mark.parametrize("how", ["crash", "retry", "edit and retry"])
async def test_p13_a_replay_reads_the_state_as_it_was(autojump_clock, how):
    shop = Shop()

    async def run(ctx, input):
        async def ship(order):
            ctx.update_state(lambda state: state["todo"].remove(order))
            return await shop.charge(order["id"])

        return {order["id"]: await ctx.step("ship", ship, order) for order in ctx.state["todo"]}

    async with open_test_runtime([Agent("job", run=run)]) as runtime:
        session = runtime.session("s")
        await session.save_state({"todo": [{"id": id} for id in "abc"]}, 0)
        turn = await session.execute("go")
        await trio.sleep(1.5)
        await (runtime.crash() if how == "crash" else session.abort())
        if how == "edit and retry":
            snapshot = await session.snapshot()
            await session.save_state({**snapshot.state, "note": 1}, snapshot.version)
        result = await (turn if how == "crash" else await session.retry()).result()
    if how == "edit and retry":
        assert (result.error.cause, shop.charged) == ("replay_diverged", ["a"])
    else:
        assert (result.output, shop.charged) == ({id: id for id in "abc"}, list("abc"))


async def test_a_retry_sees_the_state_that_a_caller_mended(autojump_clock):
    async def run(ctx, input):
        divisor = ctx.state["divisor"]
        await ctx.step("prepare", lambda: None)
        return await ctx.step("divide", lambda: 6 // divisor)

    async with open_test_runtime([Agent("job", run=run)]) as runtime:
        session = runtime.session("s")
        await session.save_state({"divisor": 0}, 0)
        assert (await finish(session)).status == "failed"
        await session.save_state({"divisor": 2}, (await session.snapshot()).version)
        assert (await (await session.retry()).result()).output == 3


@pytest.mark.parametrize("crash", [1.5, 4.5, 7.5, 8.5])
async def test_p13_steps_return_in_the_order_that_they_returned_before(autojump_clock, crash):
    shop = Shop()

    async def run(ctx, input):
        send, receive = trio.open_memory_channel(3)

        async def fetch(name, seconds, delay):
            await trio.sleep(delay)
            await ctx.step("fetch", trio.sleep, seconds)
            await send.send({"name": name})

        saved = {}
        async with trio.open_nursery() as nursery:
            for place, (name, seconds) in enumerate([("c", 7), ("a", 4), ("b", 1)]):
                nursery.start_soon(fetch, name, seconds, place / 100)
            for _ in range(3):
                document = await receive.receive()
                saved[document["name"]] = await ctx.step(
                    "save", lambda each: shop.charge(each["name"]), document
                )
        await trio.sleep(5)
        return saved

    result, _ = await crashed_at(crash, run)
    assert (result.output, sorted(shop.charged)) == ({name: name for name in "abc"}, list("abc"))


async def test_p13_parallel_steps_with_one_key_are_refused(autojump_clock):
    shop = Shop()

    async def run(ctx, input):
        async def serve(name, delay):
            await trio.sleep(delay)
            await ctx.step("charge", shop.charge, name, key="same")

        async with trio.open_nursery() as nursery:
            for place, name in enumerate(shop.order("ab")):
                nursery.start_soon(serve, name, place * 0.5)

    result, _ = await crashed_at(1.2, run)
    assert (result.error.cause, shop.charged) == ("replay_diverged", [])


async def test_p13_a_step_that_a_neighbour_cancelled_does_not_start_again(autojump_clock):
    ran = []

    async def book(what):
        ran.append(what)
        await trio.sleep(1 if what == "hotel" else 3)
        raise LookupError(what)

    async def run(ctx, input):
        try:
            async with trio.open_nursery() as nursery:
                for what in ("hotel", "flight"):
                    nursery.start_soon(ctx.step, "book", book, what)
        except* LookupError:
            await ctx.step("undo", ran.append, "undo")
        await trio.sleep(10)

    assert (await crashed_at(5, run))[0].status == "completed"
    assert sorted(ran) == ["flight", "hotel", "undo"]


async def test_p13_a_timeout_between_steps_is_never_followed_by_both_endings(autojump_clock):
    ran = []

    async def poll():
        ran.append("poll")
        await trio.sleep(2)
        return ran.count("poll") > 3

    async def run(ctx, input):
        with trio.move_on_after(14):
            while not await ctx.step("poll", poll):
                await trio.sleep(3)
            return await ctx.step("ship", ran.append, "ship")
        await ctx.step("refund", ran.append, "refund")
        return await trio.sleep(10)

    result, _ = await crashed_at(15, run)
    assert (result.error.cause, ran) == ("replay_diverged", ["poll"] * 3 + ["refund"])


async def test_changes_that_neighbours_make_before_their_first_step_land_once(autojump_clock):
    shop = Shop()

    async def run(ctx, input):
        async def serve(name, delay):
            await trio.sleep(delay)
            ctx.update_state(lambda state: state.setdefault("seen", []).append(name))
            await ctx.step("charge", shop.charge, name, key=name)

        async with trio.open_nursery() as nursery:
            for place, name in enumerate(shop.order("abc")):
                nursery.start_soon(serve, name, place * 2)

    _, events = await crashed_at(1.5, run)
    state = [event.state for event in events if event.type == "state_changed"][-1]
    assert sorted(state["seen"]) == list("abc")


async def test_p13_a_new_input_does_not_get_the_old_one_s_result(autojump_clock):
    async def run(ctx, input):
        receipt = await ctx.step("charge", lambda: f"receipt for {input}")
        await trio.sleep(10)
        return receipt

    async with open_test_runtime([Agent("job", run=run)]) as runtime:
        session = runtime.session("s")
        await session.execute("order 7")
        await trio.sleep(1)
        await session.interrupt()
        assert (await (await session.resume("order 8")).result()).error.cause == "replay_diverged"


@pytest.mark.parametrize(("stop", "go_on"), [("interrupt", "resume"), ("abort", "retry")])
async def test_p13_a_stop_does_not_forget_a_failure_that_was_caught(autojump_clock, stop, go_on):
    tries = []

    async def card():
        tries.append("card")
        raise OSError("Declined.")

    async def run(ctx, input):
        try:
            await ctx.step("card", card)
        except OSError:
            await ctx.step("invoice", trio.sleep, 10)

    async with open_test_runtime([Agent("job", run=run)]) as runtime:
        session = runtime.session("s")
        await session.execute("go")
        await trio.sleep(1)
        await getattr(session, stop)()
        assert (await (await getattr(session, go_on)()).result()).status == "completed"
    assert tries == ["card"]


@pytest.mark.parametrize("crash", [0.5, 5])
async def test_text_from_inside_steps_is_in_the_reply_once(autojump_clock, crash):
    async def run(ctx, input):
        async def draft():
            await ctx.step("open", ctx.text, "Dear Ann, ")
            await ctx.text("yes. ")
            await trio.sleep(1)

        await ctx.step("draft", draft)
        await trio.sleep(10)
        await ctx.text("Bye.")

    assert (await crashed_at(crash, run))[0].text == "Dear Ann, yes. Bye."


async def test_a_call_that_a_finished_step_also_made_is_no_divergence(autojump_clock):
    async def run(ctx, input):
        async def pack():
            await ctx.step("tell the warehouse", trio.sleep, 1)

        await ctx.step("pack", pack)
        await ctx.step("tell the customer", trio.sleep, 1)

    assert (await crashed_at(1.5, run))[0].status == "completed"


async def test_a_neighbour_that_waits_out_its_timeout_is_no_divergence(autojump_clock):
    shop = Shop()

    async def run(ctx, input):
        async def serve(name, seconds, timeout):
            with trio.move_on_after(timeout):
                await ctx.step("look up", trio.sleep, seconds)
            await ctx.step("charge", shop.charge, name)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve, "a", 99, 5)
            nursery.start_soon(serve, "b", 8, 20)

    assert (await crashed_at(8.5, run))[0].status == "completed"
    assert shop.charged == ["a", "b"]


@pytest.mark.parametrize("shape", ["nested", "parallel"])
async def test_one_retry_forgets_every_step_that_one_timeout_cut_off(autojump_clock, shape):
    seconds = [99]

    async def ask(name):
        await trio.sleep(seconds[0])

    async def run(ctx, input):
        try:
            with trio.fail_after(5):
                if shape == "nested":
                    return await ctx.step("outer", lambda: ctx.step("ask", ask, "a"))
                async with trio.open_nursery() as nursery:
                    for name in "abc":
                        nursery.start_soon(ctx.step, "ask", ask, name)
        except trio.TooSlowError:
            await ctx.step("alert", lambda: None)
            raise

    async with open_test_runtime([Agent("job", run=run)]) as runtime:
        assert (await finish(runtime.session("s"))).status == "failed"
        seconds[0] = 1
        assert (await (await runtime.session("s").retry()).result()).status == "completed"


async def test_a_step_whose_result_is_not_json_still_ran_once(autojump_clock):
    ran = []

    async def run(ctx, input):
        with pytest.raises(ValueError, match="not JSON"):
            await ctx.step("charge", lambda: ran.append("charge") or object())
        await trio.sleep(10)

    assert ((await crashed_at(5, run))[0].status, ran) == ("completed", ["charge"])


async def test_a_change_before_a_step_whose_own_was_refused_lands_in_the_retry(autojump_clock):
    async def run(ctx, input):
        async def pay():
            await trio.sleep(2)
            ctx.save_state({"paid": True})

        ctx.update_state(lambda state: state | {"started": True})
        await ctx.step("pay", pay)

    async with open_test_runtime([Agent("job", run=run)]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        await trio.sleep(1)
        await session.save_state({"note": 1}, (await session.snapshot()).version)
        assert "stale" in (await turn.result()).error.message
        assert (await (await session.retry()).result()).status == "completed"
        assert (await session.snapshot()).state == {"note": 1, "started": True}


async def test_only_a_stop_ends_a_turn_whose_sub_agent_is_gone(autojump_clock, tmp_path):
    child = scripted(forever, name="helper")
    before = scripted(call("helper", input="work"), tools=[child.as_tool()])
    async with open_test_runtime([before], path=tmp_path) as runtime:
        await runtime.session("s").execute("go")
        await trio.sleep(1)
    async with open_test_runtime([scripted("hello", each_turn=True)], path=tmp_path) as runtime:
        with pytest.raises(RunStartConflictError):
            await runtime.session("s").execute("hello?")
        assert (await finish(runtime.session("s"), on_busy="interrupt")).text == "hello"


@pytest.mark.parametrize("ending", ["raises", "times out"])
async def test_p13_a_failure_keeps_its_place_in_the_order(autojump_clock, ending):
    shop = Shop()

    async def first():
        await trio.sleep(1 if ending == "raises" else 99)
        raise LookupError

    async def run(ctx, input):
        ended = []

        async def one(name, delay, *step):
            await trio.sleep(delay)
            with trio.move_on_after(2 if name == "a" else 9), contextlib.suppress(LookupError):
                await ctx.step(name, *step)
            ended.append(name)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(one, "a", 0.1, first)
            nursery.start_soon(one, "b", 0, trio.sleep, 3)
        await ctx.step("charge", shop.charge, "".join(ended))
        await trio.sleep(10)

    assert ((await crashed_at(8, run))[0].status, shop.charged) == ("completed", ["ab"])


@pytest.mark.parametrize("who", ["workers", "collector"])
async def test_changes_that_come_in_another_order_land_once(autojump_clock, who):
    shop = Shop()

    async def run(ctx, input):
        limiter, (send, receive) = trio.CapacityLimiter(2), trio.open_memory_channel(9)

        def note(order):
            ctx.update_state(lambda state: state.setdefault("seen", []).append(order["id"]))

        async def serve(order, delay):
            await trio.sleep(delay)
            async with limiter:
                if who == "workers":
                    note(order)
                with trio.fail_after(1.5):  # The replay's own waiting must not use this up.
                    await ctx.step("charge", shop.charge, order["id"])
                await send.send(order)

        async with trio.open_nursery() as nursery:
            for place, id in enumerate(shop.order("abcde")):
                nursery.start_soon(serve, {"id": id}, place / 10)
            for _ in range(5 * (who == "collector")):
                note(await receive.receive())

    _, events = await crashed_at(2.05, run)
    state = [event.state for event in events if event.type == "state_changed"][-1]
    assert sorted(state["seen"]) == sorted(shop.charged) == list("abcde")


async def test_a_race_behind_a_limiter_ends_and_keeps_its_text(autojump_clock):
    shop = Shop()

    async def run(ctx, input):
        limiter = trio.CapacityLimiter(2)

        async def fetch(name):
            await ctx.text(name)
            await trio.sleep(2)

        async def race(name, delay):
            await trio.sleep(delay)
            async with limiter:
                await ctx.step("fetch", fetch, name)
            await ctx.step("check", trio.sleep, 0.5, key=name)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for place, name in enumerate(shop.order("abcd")):
                nursery.start_soon(race, name, place / 100)
        await ctx.step("charge", shop.charge, "winner")
        await trio.sleep(10)

    result, _ = await crashed_at(6, run)
    assert (sorted(result.text), shop.charged) == (list("abcd"), ["winner"])


async def test_a_heartbeat_that_ends_sooner_in_the_replay_is_no_divergence(autojump_clock):
    async def run(ctx, input):
        async def beat():
            while True:
                await ctx.step("status", trio.sleep, 0.1)
                await trio.sleep(3)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(beat)
            await ctx.step("build", trio.sleep, 10)
            nursery.cancel_scope.cancel()
        with trio.fail_after(60):
            await ctx.step("status", trio.sleep, 5)

    assert (await crashed_at(12, run))[0].status == "completed"
