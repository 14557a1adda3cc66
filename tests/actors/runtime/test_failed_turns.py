"""A failed turn stays findable, and can be retried, whatever turns have run since."""

import pytest
import trio

from cellkeep import (
    Agent,
    Limits,
    ModelError,
    RunStartRejectedError,
    connect,
    create_token,
)
from cellkeep.testing import ScriptedModel, call, crash_everywhere, open_test_runtime
from tests.support.helpers import dump, finish, served, transcript

ADMIN = "the-admin-token"


class Shipping:
    def __init__(self):
        self.down, self.effects = set(), []

        async def ship(ctx, order):
            await trio.sleep(0.01)
            if order in self.down:
                raise ConnectionError("The carrier is down.")
            self.effects.append((order, ctx.caller, ctx.claims, ctx.context))

        async def run(ctx, order):
            key = await ctx.step("charge", lambda: ctx.idempotency_key)
            self.effects.append((order, key))
            ctx.update_state(lambda state: {"orders": [*state.get("orders", []), order]})
            await ctx.step("ship", lambda: None)
            await ctx.step("send", ship, ctx, order, key=1)
            return order

        self.agent = Agent("orders", run=run)

    def keys_of(self, order):
        return {effect[1] for effect in self.effects if len(effect) == 2 and effect[0] == order}


async def enqueue(session, *orders):
    turns = [await session.execute(each, on_busy="enqueue", run_id=each) for each in orders]
    return [(await turn.result()).status for turn in turns]


async def failed_ids(session):
    return [run.turn_id for run in (await session.failed_turns()).runs]


@pytest.mark.slow
async def test_a_turn_behind_others_is_listed_and_goes_on_from_its_records(autojump_clock):
    shop = Shipping()

    async def scenario(runtime):
        shop.down, shop.effects[:] = {"b", "c"}, []
        session = runtime.session("s")
        assert await enqueue(session, *"abcd") == ["completed", "failed", "failed", "completed"]
        await runtime.restart()
        (listed,) = (await runtime.sessions(status="failed")).sessions
        assert (listed.status, listed.failed_turns) == ("completed", 2)
        assert (await (await session.retry(run_id="1")).result()).status == "failed"
        shop.down.clear()
        assert (await (await session.retry(turn_id="c", run_id="2")).result()).output == "c"
        assert await failed_ids(session) == ["b"]
        assert (await (await session.retry(run_id="3")).result()).output == "b"
        assert (await (await session.turn("b")).result()).status == "completed"
        assert (await runtime.sessions(status="failed")).sessions == ()
        assert (await session.snapshot()).state == {"orders": list("abcd")}
        assert [len(shop.keys_of(order)) for order in "abcd"] == [1] * 4
        assert [text for role, text in await transcript(session) if role == "user"] == list("abcd")

    assert await crash_everywhere(scenario, [shop.agent]) > 10


async def test_it_runs_as_its_own_caller_and_no_other_token_can_retry_it(tmp_path):
    shop = Shipping()
    shop.down = {"a"}
    async with served(tmp_path, [shop.agent], token=ADMIN) as (runtime, server):
        for order in "ab":
            token = create_token(ADMIN, "s", agent="orders", subject=order, claims={"of": order})
            async with connect(server.url, token) as client:
                await finish(session := client.session("s"), order, run_id=order, context=order)
                for named in ({}, {"turn_id": "a"}) if order == "b" else ():
                    with pytest.raises(RunStartRejectedError):
                        await session.retry(**named)
                assert "carrier" not in repr(await session.failed_turns())
        shop.down.clear()
        await (await runtime.session("s").retry()).result()
    assert shop.effects[-1] == ("a", "a", {"of": "a"}, "a")


async def test_a_chat_is_asked_the_failed_message_again(autojump_clock):
    def model(request, reply):
        if request.messages[-1].text == "report" and is_down:
            raise ModelError("Down.")
        return f"Re: {request.messages[-1].text}"

    is_down = True
    async with open_test_runtime([Agent("bot", ScriptedModel(model, each_turn=True))]) as runtime:
        session = runtime.session("s")
        await session.set_alarm("daily", "report", delay=1)
        await runtime.skip(5)
        await finish(session, "hello")
        is_down = False
        assert (await (await session.retry()).result()).text == "Re: report"


@pytest.mark.parametrize("how", ["moves on", "aborts", "drops", "rewinds"])
async def test_a_turn_that_was_given_up_keeps_no_context(autojump_clock, tmp_path, how):
    shop = Shipping()
    shop.down = {"a"}
    async with open_test_runtime([shop.agent], path=tmp_path) as runtime:
        session = runtime.session("s")
        turn = await session.execute("a", run_id="a", context="secret-context")
        if how == "aborts":
            await session.abort()
        await turn.result()
        await finish(session, "b", on_busy="reject" if how == "moves on" else "enqueue")
        if how == "drops":
            await session.drop_failed_turn("a")
        if how == "rewinds":
            await (await session.resume("c", checkpoint_id=0)).result()
        assert await failed_ids(session) == []
        assert "secret-context" not in "".join(dump(tmp_path))


async def test_retention_leaves_it_its_input(autojump_clock):
    shop = Shipping()
    shop.down = {"a"}
    async with open_test_runtime([shop.agent], limits=Limits(keep_messages=2)) as runtime:
        session = runtime.session("s")
        await enqueue(session, *"abcde")
        assert ("user", "a") not in await transcript(session)
        shop.down.clear()
        assert (await (await session.retry()).result()).output == "a"
        assert len(shop.keys_of("a")) == 1


async def test_it_stays_listed_through_a_retry_that_fails_until_it_is_dropped(autojump_clock):
    shop = Shipping()
    shop.down = {"a", "d"}
    async with open_test_runtime([shop.agent]) as runtime:
        await enqueue(session := runtime.session("s"), *"ab")
        await (await session.retry()).result()
        await finish(session, "c")
        await finish(session, "d", run_id="d")
        assert await failed_ids(session) == ["a", "d"]
        for id in "ad":
            await session.drop_failed_turn(id)
        assert (await runtime.sessions(status="failed")).sessions == ()


async def test_a_model_is_shown_the_results_of_a_turn_that_lies_far_back(autojump_clock):
    def model(request, reply):
        if (last := request.messages[-1]).role == "tool" and is_down:
            raise ModelError("Down.")
        return call("pay") if last.text == "pay" else "ok"

    def pay() -> None:
        paid.append(1)

    is_down, paid = True, []
    agent = Agent("bot", ScriptedModel(model, model, each_turn=True), tools=[pay])
    async with open_test_runtime([agent]) as runtime:
        await enqueue(session := runtime.session("s"), "pay", *"abcdefghijk")
        is_down = False
        assert ((await (await session.retry()).result()).text, paid) == ("ok", [1])
