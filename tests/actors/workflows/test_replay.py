"""P13: a recorded result goes only to the step that produced it."""

import dataclasses
import decimal
import functools
import itertools
import types

import pytest
import trio

from cellkeep import Agent, StaleStateError, tool
from cellkeep.testing import open_test_runtime
from tests.support.helpers import finish, stored_events


class Shop:
    """Charges take a second, in the order that `delays` gives, which a crash reverses."""

    def __init__(self):
        self.charged, self.attempts = [], 0

    async def charge(self, customer):
        await trio.sleep(1)
        self.charged.append(customer)
        return customer

    def order(self, customers):
        self.attempts += 1
        return customers if self.attempts % 2 else customers[::-1]


async def crashed_at(seconds, run, *, then=None):
    """The turn's result and events, with a crash that may also deploy the code `then`."""
    current = [run]

    async def either(ctx, input):
        return await current[0](ctx, input)

    async with open_test_runtime([Agent("job", run=either)]) as runtime:
        turn = await runtime.session("s").execute("go")
        await trio.sleep(seconds)
        current[0] = then or run
        await runtime.crash()
        return await turn.result(), await stored_events(runtime.session("s"))


@dataclasses.dataclass
class Customer:
    name: str


CALLS = {
    "argument": lambda ctx, charge, name: ctx.step("charge", charge, name),
    "closure": lambda ctx, charge, name: ctx.step("charge", lambda: charge(name)),
    "partial": lambda ctx, charge, name: ctx.step("charge", functools.partial(charge, customer=name)),
    "dict": lambda ctx, charge, name: ctx.step("charge", lambda c: charge(c["id"]), {"id": name}),
    "record": lambda ctx, charge, name: ctx.step("charge", lambda c: charge(c.name), Customer(name)),
    "key": lambda ctx, charge, name: ctx.step("charge", functools.partial(lambda _: charge(name), object()), key=name),
    "nested": lambda ctx, charge, name: ctx.step("outer", lambda n: ctx.step("charge", charge, n), name),
}  # fmt: skip


@pytest.mark.parametrize("at_once", [2, 9])
@pytest.mark.parametrize("style", CALLS)
async def test_p13_steps_side_by_side_each_get_their_own_result(autojump_clock, style, at_once):
    shop, limiter = Shop(), trio.CapacityLimiter(at_once)

    async def run(ctx, input):
        got = {}

        async def serve(name, delay):
            await trio.sleep(delay)
            async with limiter:
                got[name] = await CALLS[style](ctx, shop.charge, name)
            ctx.update_state(lambda state: {"paid": [*state.get("paid", []), name]})
            ctx.emit("paid", name)

        async with trio.open_nursery() as nursery:
            for place, name in enumerate(shop.order("abcde")):
                nursery.start_soon(serve, name, place * 0.3)
        return got

    result, events = await crashed_at(1.4, run)
    assert result.output == {name: name for name in "abcde"}, result.error
    state = [event.state for event in events if event.type == "state_changed"][-1]
    emitted = [event.data for event in events if event.type == "custom"]
    assert sorted(shop.charged) == sorted(state["paid"]) == sorted(emitted) == list("abcde")


@pytest.mark.parametrize("gap", [0.5, 5])
async def test_p13_steps_that_nothing_tells_apart_are_refused(autojump_clock, gap):
    shop = Shop()

    class Opaque:
        def __init__(self, name):
            self.name = name

    async def run(ctx, input):
        async def serve(customer, delay):
            await trio.sleep(delay)
            await ctx.step("charge", lambda each: shop.charge(each.name), customer)

        try:
            async with trio.open_nursery() as nursery:
                for place, name in enumerate(shop.order("ab")):
                    nursery.start_soon(serve, Opaque(name), place * gap)
        except* Exception:
            pass  # Catching it must not make the run pass for finished.

    result, _ = await crashed_at(1.2, run)
    assert (result.status, shop.charged) == ("failed", ["a"] * (gap > 1))
    assert result.error.cause == "replay_diverged"
    assert "'charge'" in result.error.message
    assert "key=" in result.error.message


@pytest.mark.parametrize("change", ["arguments", "name", "order", "a varying argument in a task"])
async def test_p13_changed_code_fails_the_replay_and_repeats_nothing(autojump_clock, change):
    shop, counter = Shop(), itertools.count()

    def code(*steps):
        async def run(ctx, input):
            for name, customer in steps:
                await ctx.step(name, shop.charge, customer)
            await trio.sleep(100)

        return run

    async def varying(ctx, input):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.step, "charge", lambda _: shop.charge("a"), next(counter))
        await trio.sleep(100)

    old, new = {
        "arguments": (code(("charge", "a")), code(("charge", "b"))),
        "name": (code(("charge", "a")), code(("bill", "a"))),
        "order": (code(("charge", "a")), code(("charge", "z"), ("charge", "a"))),
    }.get(change, (varying, varying))
    result, _ = await crashed_at(5, old, then=new)
    assert (result.status, shop.charged) == ("failed", ["a"])
    assert result.error.cause == "replay_diverged"


async def test_harmless_differences_between_attempts_are_no_divergence(autojump_clock):
    ran = []

    async def note(name, client, state):
        ran.append(name)
        client.requests += 1

    async def run(ctx, input):
        log = types.SimpleNamespace(requests=0)
        if not ctx.state:
            await ctx.step("first", note, "first", log, ctx.state)
            ctx.update_state(lambda state: {"begun": True})
        await ctx.step("second", note, "second", log, ctx.state)
        for _ in range(2):  # One nursery after another, so these are in order.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ctx.step, "poll", ran.append, "poll")
        await trio.sleep(10)

    assert (await crashed_at(5, run))[0].status == "completed"
    assert ran == ["first", "second", "poll", "poll"]


async def test_retry_forgets_the_failure_that_ended_the_turn_and_no_other(autojump_clock):
    ran = []

    async def act(name, *_):
        ran.append(name)
        if name in ("primary", "charge") and ran.count(name) == 1:
            raise OSError(f"{name} is down.")

    async def run(ctx, input):
        try:
            await ctx.step("primary", act, "primary")
        except OSError:
            await ctx.step("fallback", act, "fallback")
        outcome = "failed"
        try:
            await ctx.step("charge", act, "charge")
            ctx.update_state(lambda state: {"paid": state.get("paid", 0) + 1})
            outcome = "paid"
        finally:
            ctx.emit("outcome", outcome)
            await ctx.step("unlock", act, "unlock")
            await ctx.step("audit", act, "audit", outcome)

    async with open_test_runtime([Agent("job", run=run)]) as runtime:
        session = runtime.session("s")
        assert "charge is down" in (await finish(session)).error.message
        runtime.crash_at(1)
        assert (await (await session.retry()).result()).status == "completed"
        assert (await session.snapshot()).state == {"paid": 1}
        assert [e.data for e in await stored_events(session) if e.type == "custom"] == [
            "failed",
            "paid",
        ]
    assert ran == ["primary", "fallback", "charge", "unlock", "audit", "charge", "audit"]


class DeclinedError(Exception):
    def __init__(self, card, *, amount):
        super().__init__(f"{card} was declined.")
        self.amount, self.tried, self.socket = amount, (1, b"2"), object()


@pytest.mark.parametrize(
    ("error", "read"),
    [
        (OSError(2, "No such file", "a.txt"), lambda e: (e.errno, e.strerror, e.filename)),
        (StaleStateError("Old.", current_version=3), lambda e: (e.current_version, e.cause)),
        (KeyError("coupon"), lambda e: e.args),
        (DeclinedError("visa", amount=decimal.Decimal("1.50")), lambda e: (e.amount, e.tried)),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), lambda e: (e.object, e.start)),
        (ExceptionGroup("many", [OSError(5, "x")]), lambda e: e.exceptions[0].errno),
    ],
)
async def test_a_replayed_exception_has_the_same_fields(autojump_clock, error, read):
    seen = []

    async def fail():
        raise error

    async def run(ctx, input):
        try:
            await ctx.step("fail", fail)
        except Exception as caught:
            seen.append((type(caught), str(caught), read(caught)))
        await trio.sleep(10)

    assert (await crashed_at(5, run))[0].status == "completed"
    assert seen == [seen[0]] * 2


async def test_a_step_that_timed_out_does_so_again_and_an_event_after_it_is_stored_once(
    autojump_clock,
):
    ran = []

    async def slow():
        ran.append("slow")
        await trio.sleep(100 if len(ran) == 1 else 0)

    async def run(ctx, input):
        with trio.move_on_after(2) as timer:
            await ctx.step("slow", slow)
        if timer.cancelled_caught:
            await ctx.step("fallback", ran.append, "fallback")
        await trio.sleep(10)
        ctx.emit("done")

    result, events = await crashed_at(5, run)
    assert (result.status, ran) == ("completed", ["slow", "fallback"])
    assert [event.name for event in events if event.type == "custom"] == ["done"]


@pytest.mark.parametrize("wrapped", [False, True])
async def test_a_tool_that_needs_approval_never_runs_as_a_step(autojump_clock, wrapped):
    wired = []
    wire = tool(name="wire", approval=lambda cents: cents > 10)(lambda cents: wired.append(cents))

    async def run(ctx, input):
        for cents in (1, 99):
            await ctx.step("wire", (lambda n: wire(n)) if wrapped else wire, cents)

    async with open_test_runtime([Agent("job", run=run)]) as runtime:
        assert "needs an answer from a person" in (await finish(runtime.session("s"))).error.message
    assert wired == [1]
