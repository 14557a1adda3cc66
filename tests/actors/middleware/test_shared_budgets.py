"""Budgets that span sessions or days, or are in dollars; and what middleware does on boards."""

import random

import pytest
import trio

from cellkeep import (
    Agent,
    Budget,
    Cell,
    CellkeepError,
    Fallback,
    InvalidRequestError,
    Limits,
    ModelError,
    tool,
)
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.support.helpers import finish, scripted

DAY = 86400


def tenant(ctx):
    return ctx.claims["tenant"]


class Paid:
    """Each call is billed as it begins: 100 tokens in, and 100 out."""

    def __init__(self, name="paid", seconds=0, steps=0):
        self.name, self.calls, self.in_flight = name, 0, 0
        self._seconds, self._steps = seconds, steps

    async def generate(self, request, reply):
        self.calls += 1
        self.in_flight += 1
        try:
            await trio.sleep(self._seconds)
        finally:
            self.in_flight -= 1
        await reply.usage(100, 100)
        is_early = len(request.messages) < 2 * self._steps
        await (reply.tool_call("again") if is_early else reply.text("ok"))


async def again() -> str:
    return "again"


async def causes(runtime, *ids, tenant="acme"):
    ended = [await finish(runtime.session(id, claims={"tenant": tenant})) for id in ids]
    return [result.error and result.error.cause for result in ended]


async def test_a_tenant_s_sessions_share_a_month_that_outlasts_restarts_and_retention(
    autojump_clock,
):
    bot = Agent("bot", Paid(), middleware=[Budget(400, "month", key=tenant)])
    async with open_test_runtime([bot], limits=Limits(keep_days=2)) as runtime:
        assert await causes(runtime, "a", "b", "c") == [None, None, "budget"]
        assert await causes(runtime, "d", tenant="zeta/" * 90) == [None]
        assert (await runtime.session("c").model_calls()).calls == ()
        await runtime.restart()
        await trio.sleep(30 * DAY)
        assert await causes(runtime, "a") == ["budget"]
        await trio.sleep(DAY)
        assert await causes(runtime, "a", "b", "c") == [None, None, "budget"]


@pytest.mark.parametrize(("per", "allowed"), [("turn", 6), ("session", 2), ("day", 4)])
async def test_without_a_key_each_session_has_its_own_dollars(autojump_clock, per, allowed):
    budget = Budget(cost=0.6, per=per, prices={"paid": (1000, 2000)})
    async with open_test_runtime([Agent("bot", model := Paid(), middleware=[budget])]) as runtime:
        for _ in range(2):
            await causes(runtime, "a", "a", "a")
            await trio.sleep(DAY)
        assert (model.calls, await causes(runtime, "b")) == (allowed, [None])


@pytest.mark.parametrize("seed", range(3))
async def test_fifty_sessions_through_crashes_overshoot_by_no_more_than_the_calls_in_flight(
    autojump_clock, seed
):
    dice, model, most_in_flight = random.Random(seed), Paid(seconds=1, steps=20), 0
    budget = Budget(tokens=200 * 300, per="month", key=tenant)
    bot = Agent("bot", model, tools=[again], middleware=[budget])

    async def work(id):
        await trio.sleep(dice.random() * 3)
        assert await causes(runtime, id) == ["budget"]

    async with open_test_runtime([bot], limits=Limits(recoveries=100)) as runtime:
        async with trio.open_nursery() as nursery:
            for number in range(50):
                nursery.start_soon(work, str(number))
            while nursery.child_tasks:
                await trio.sleep(dice.uniform(0.3, 1.6))
                most_in_flight = max(most_in_flight, model.in_flight)
                await runtime.crash()
        assert 300 <= model.calls <= 300 + 50
        assert most_in_flight > 25


async def test_sub_agents_asides_and_stopped_calls_all_count(autojump_clock):
    class Aside:
        async def on_input(self, ctx, messages):
            await ctx.ask(Paid(), "Is it safe?")
            return messages

    child = Agent("child", Paid())
    boss = scripted(call("child", input="x"), "done", tools=[child.as_tool()], each_turn=True,
                    middleware=[Aside(), Budget(390, "day", key=tenant)])  # fmt: skip
    slow = Agent("slow", Paid(seconds=9), "x" * 1000, middleware=[Budget(200, "day", key=tenant)])
    async with open_test_runtime([boss, slow]) as runtime:
        assert await causes(runtime, "a") == ["budget"]
        session = runtime.session("b", claims={"tenant": "zeta"})
        await session.execute("go", agent="slow")
        await trio.sleep(1)
        await session.interrupt()
        await trio.sleep(1)
        assert (await finish(session)).error.cause == "budget"


async def test_prices_come_from_the_table_and_an_unknown_model_is_never_free():
    pytest.importorskip("genai_prices", reason="needs genai-prices")

    class Down(Paid):
        async def generate(self, request, reply):
            raise ModelError("Down.", cause="overloaded")

    # 100 tokens in and out cost $0.00125 on gpt-4o.
    budget = Budget(cost=0.002, per="month", key=tenant)
    known = Agent("known", Fallback(Down("gpt-4o-mini"), Paid("gpt-4o")), middleware=[budget])
    unknown = Agent("unknown", mystery := Paid("mystery"), middleware=[budget])
    async with open_test_runtime([known, unknown]) as runtime:
        result = await finish(runtime.session("x", claims={"tenant": "acme"}), agent="unknown")
        assert (result.error.cause, mystery.calls) == ("unknown_price", 0)
        assert await causes(runtime, "a", "b", "c") == [None, None, "budget"]


@pytest.mark.parametrize("key", [tenant, lambda ctx: ctx.caller, lambda ctx: ctx, lambda ctx: ""])
async def test_a_turn_that_nobody_pays_for_is_refused(key):
    bot = Agent("bot", model := Paid(), middleware=[Budget(400, "month", key=key)])
    async with open_test_runtime([bot]) as runtime:
        assert ((await finish(runtime.session("s"))).error.cause, model.calls) == ("no_payer", 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokens": 1, "cost": 1},
        {"tokens": 1, "key": tenant},
        {"tokens": 1, "per": "month", "key": "acme"},
        {"tokens": 1, "prices": {"a": (1, 1)}},
        {"cost": 1, "prices": {"a": 1}},
        {"cost": "1", "prices": {}},
    ],
)
def test_a_budget_that_is_ambiguous_is_refused(options):
    with pytest.raises(InvalidRequestError):
        Budget(**options)


counter = Cell("counter", ["CREATE TABLE uses (what TEXT)"])


@counter.method
def use(ctx, what: str) -> list:
    ctx.sql("INSERT INTO uses VALUES (?)", what)
    return [row[0] for row in ctx.sql("SELECT what FROM uses")]


async def test_middleware_reaches_boards_and_a_tool_s_writes_land_once():
    class Count:
        async def on_input(self, ctx, messages):
            await ctx.board("quota").add_fact("input", ctx.caller, author="count")
            return messages

        async def around_tool(self, ctx, call, call_next):
            await use(ctx.board("quota"), call.name)
            return await call_next(call)

    async def scenario(runtime):
        await finish(runtime.session("s", caller="ann"))
        assert await use(runtime.session("quota"), "end") == ["again", "end"]
        assert "ann" in str(await runtime.session("quota").fact_log())

    bot = scripted(call("again"), "ok", tools=[tool(on_crash="rerun")(again)], middleware=[Count()])
    assert await crash_everywhere(scenario, [bot], cells=[counter]) >= 6


async def test_on_input_cannot_wait_for_the_session_that_waits_for_it():
    desk = Cell("desk")

    @desk.method
    def ask(ctx) -> None:
        ctx.execute("hello")

    class Look:
        async def on_input(self, ctx, messages):
            await ctx.board().fact_log()
            return messages

    async with open_test_runtime([scripted("ok", middleware=[Look()])], cells=[desk]) as runtime:
        assert (await finish(runtime.session("direct"))).text == "ok"
        with pytest.raises(CellkeepError, match="only other sessions' boards"):
            await ask(runtime.session("s"))


@pytest.mark.parametrize(("tenants", "ending"), [(["a"], "budget"), (["a", "b"], "no_payer")])
async def test_an_alarm_s_turn_is_paid_by_its_session_s_one_payer(autojump_clock, tenants, ending):
    bot = Agent("bot", model := Paid(), middleware=[Budget(600, "month", key=tenant)])
    async with open_test_runtime([bot]) as runtime:
        for name in tenants:
            await finish(runtime.session("s", claims={"tenant": name}))
        await runtime.session("s").set_alarm("ping", "ping", every=60)
        await runtime.restart()
        await runtime.skip(200)
        assert (await runtime.session("s").snapshot()).run.error.cause == ending
        assert model.calls == (3 if ending == "budget" else 2)


async def test_what_on_input_asks_for_a_method_s_input_counts_in_the_session_s_own_day():
    desk, model = Cell("desk"), Paid()

    @desk.method
    def ask(ctx) -> None:
        ctx.execute("hello")

    class Classify:
        async def on_input(self, ctx, messages):
            await ctx.ask(model, "Is it spam?")
            return messages

    bot = Agent("bot", model, middleware=[Budget(200, "day"), Classify()])
    async with open_test_runtime([bot], cells=[desk]) as runtime:
        await ask(session := runtime.session("s"))
        turn = await session.turn((await session.snapshot()).run.turn_id)
        assert ((await turn.result()).error.cause, model.calls) == ("budget", 1)
    with pytest.raises(InvalidRequestError, match="has closed"):
        await session.snapshot()
