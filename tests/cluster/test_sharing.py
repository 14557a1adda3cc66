"""What spans sessions, when their owners differ: as workers on a folder, and as a cluster's nodes."""

import collections
import contextlib
import functools
import random
import time

import pytest
import trio

from cellkeep import (
    Agent,
    Budget,
    Cell,
    ForbiddenError,
    Limits,
    MethodError,
    ModelError,
    StorageError,
    ToolContext,
    open_runtime,
    tool,
)
from cellkeep.frameworks import from_langgraph
from cellkeep.testing import ScriptedModel, call
from tests.actors.cells import bank
from tests.support.helpers import collect, finish, scripted, stored_events, transcript, until

IDS = [f"s{number}" for number in range(12)]


@pytest.fixture(params=["workers", "cluster"])
def open_one(request, tmp_path):
    """Open one more process's runtime."""
    numbers = iter(range(99))
    url = request.getfixturevalue("database") if request.param == "cluster" else None

    def opener(agents=(), **options):
        if url is None:
            return open_runtime(tmp_path / "data", agents, shared=True, **options)
        return open_runtime(tmp_path / f"node{next(numbers)}", agents, cluster=url, **options)

    return opener


async def test_either_answers_for_any_session_and_exactly_one_caller_wins(open_one):
    bot = scripted("hi", delay=0.05, each_turn=True)
    async with open_one([bot]) as a, open_one([bot]) as b, trio.open_nursery() as nursery:

        async def send_twice(id):
            turns = []

            async def send(runtime):
                turns.append(await runtime.session(id).execute("hello", run_id="one"))

            async with trio.open_nursery() as both:
                both.start_soon(send, a)
                both.start_soon(send, b)
            assert sorted(turn.replayed for turn in turns) == [False, True]
            assert [(await turn.result()).text for turn in turns] == ["hi", "hi"]
            assert await transcript(b.session(id)) == [("user", "hello"), ("assistant", "hi")]

        for id in IDS:
            nursery.start_soon(send_twice, id)


async def test_boards_sends_sub_agents_and_budgets_span_them(open_one):
    async def report(ctx: ToolContext) -> str:
        await ctx.board("board").add_fact(ctx.session_id, "done")
        await bank.transfer(ctx.board("payer"), f"{ctx.session_id} account", 1, ctx.session_id)
        return "reported"

    helper = scripted("helped", name="helper", each_turn=True)
    model = ScriptedModel([call("report"), call("helper", input="go")], "done", each_turn=True)
    budget = Budget(tokens=10**9, per="day", key=lambda ctx: "acme")
    agent = Agent("bot", model, tools=[report, helper.as_tool()], middleware=[budget])
    code = {"agents": [agent], "cells": [bank.account]}
    async with open_one(**code) as a, open_one(**code) as b:
        await bank.deposit(a.session("payer"), 100)
        for id in IDS:
            assert (await finish(a.session(id))).text == "done"
        assert sorted((await b.session("board").facts()).view) == sorted(IDS)
        for id in IDS:
            while not await bank.balance(b.session(f"{id} account")):
                await trio.sleep(0.01)
        assert await bank.balance(b.session("payer")) == 100 - len(IDS)
        for runtime in (a, b):
            with pytest.raises(MethodError):
                await bank.transfer(runtime.session("payer"), "x", 1000, "too much")
        listed = {each.id for each in (await b.sessions()).sessions}
        assert "cellkeep-budget:acme" in listed
        assert sum("~" in id for id in listed) == len(IDS)


async def test_a_fork_takes_its_artifacts_and_tables_to_any_owner(open_one):
    data = random.Random(0).randbytes(5_000_000)
    async with open_one(cells=[bank.account]) as a, open_one(cells=[bank.account]) as b:
        await bank.deposit(source := a.session("source"), 7)
        large, empty = await source.add_artifact(data), await source.add_artifact(b"")
        for id in IDS[:6]:
            await source.fork(id)
        await source.delete()
    async with open_one(cells=[bank.account]) as b:
        for id in IDS[:6]:
            assert await bank.balance(b.session(id)) == 7
            assert (await b.session(id).read_artifact(large.id)).data == data
            assert (await b.session(id).read_artifact(empty.id)).data == b""


async def test_the_lists_and_the_inbox_are_whole_and_current(open_one):
    @tool(approval=True)
    def refund(note: str) -> str:
        return "ok"

    bot = scripted([call("refund", note="a\0b")], "done", tools=[refund])
    async with open_one([bot]) as a, open_one([bot]) as b:
        for id in IDS:
            await finish(a.session(id))
            await a.session(id).set_labels({"even": f"{int(id[1:]) % 2 == 0},\0"})
        await b.session("s11").delete()
        for runtime in (a, b):
            first = await runtime.pending(limit=5)
            calls = [*first.calls, *(await runtime.pending(after=first.next)).calls]
            assert [each.session_id for each in calls] == IDS[:11]
            page = await runtime.sessions(labels={"even": "True,\0"}, status="paused", search="S")
            assert [each.id for each in page.sessions] == IDS[::2][::-1]
            assert all(each.size for each in page.sessions)
        await b.session("s0").submit(calls[0].call_id, approved=True)
        assert len((await a.pending()).calls) == 10


async def test_one_that_leaves_lets_its_tools_finish_and_subscribers_miss_nothing(open_one):
    started, may_end, ran = trio.Semaphore(0), trio.Event(), []

    async def work(ctx: ToolContext) -> str:
        ran.append(ctx.session_id)
        started.release()
        await may_end.wait()
        return "worked"

    bot, seen = scripted([call("work")], "done", tools=[work]), {id: [] for id in IDS}
    async with trio.open_nursery() as nursery:
        must_leave, has_left = trio.Event(), trio.Event()

        async def leaver(task_status):
            async with open_one([bot]) as runtime:
                task_status.started(runtime)
                await must_leave.wait()
            has_left.set()

        old = await nursery.start(leaver)
        for id in IDS:
            await old.session(id).execute("go", run_id="turn")
            await started.acquire()
        async with open_one([bot]) as new, trio.open_nursery() as watchers:
            for id in IDS:
                watchers.start_soon(collect, new.session(id).events(), seen[id])
            must_leave.set()
            for number in range(100):  # Some share a slot with a session that is at work.
                await new.session(f"idle {number}").save_state(number, 0)
            assert not has_left.is_set()
            may_end.set()
            await has_left.wait()
            for id in IDS:
                assert (await (await new.session(id).turn("turn")).result()).text == "done"
                await new.session(id).set_labels({"last": "one"})
                while not any(event.type == "labels_changed" for event in seen[id]):
                    await trio.sleep(0.01)
                assert [each for each in seen[id] if each.seq] == await stored_events(
                    new.session(id)
                )
                assert len((await new.session(id).runs()).runs) == 1
            watchers.cancel_scope.cancel()
    assert sorted(ran) == sorted(IDS)


def tools_in_a_loop(ran):
    async def work(ctx: ToolContext) -> None:
        ran[ctx.idempotency_key] += 1
        await trio.sleep(0.2)

    return scripted(*[[call("work")] * 3] * 30, "done", tools=[work], max_steps=99)


def side_by_side(ran, *, has_steps):
    async def work(ctx: ToolContext, seconds: float) -> None:
        ran[ctx.idempotency_key] += 1
        await trio.sleep(seconds)

    async def flow(ctx, input):
        async def branch(seconds, count):
            for _ in range(count):
                if not has_steps:
                    await ctx.call("work", seconds=seconds)
                    continue
                # It would strike a quick step that was held back for a slow one.
                with trio.fail_after(seconds + 2):
                    await ctx.step(f"{seconds} s", functools.partial(work, ctx, seconds))

        async with trio.open_nursery() as nursery:
            for seconds, count in [(0.08, 68), (0.3, 20), (3.5, 2)]:
                nursery.start_soon(branch, seconds, count)

    return Agent("bot", run=flow, tools=[work])


def nodes_in_a_loop(ran):
    graphs = pytest.importorskip("langgraph.graph", reason="needs langgraph")

    def work(state, config):
        ran[config["configurable"]["thread_id"], state["n"]] += 1
        time.sleep(0.07)
        return {"n": state["n"] + 1}

    builder = graphs.StateGraph(dict).add_node(work).add_edge(graphs.START, "work")
    builder.add_conditional_edges("work", lambda state: "work" if state["n"] < 90 else graphs.END)
    return from_langgraph(builder.compile(), name="bot", input=lambda _: {"n": 0})


@pytest.mark.parametrize(
    "make",
    [
        tools_in_a_loop,
        functools.partial(side_by_side, has_steps=True),
        functools.partial(side_by_side, has_steps=False),
        nodes_in_a_loop,
    ],
    ids=["tools", "steps", "calls", "nodes"],
)
@pytest.mark.slow
async def test_a_turn_that_outlasts_the_grace_period_moves_between_two_effects(tmp_path, make):
    bot, ids = make(ran := collections.Counter()), IDS[:4]
    options = {"shared": True, "limits": Limits(shutdown_grace_seconds=4)}
    must_leave = trio.Event()

    async def leaver(task_status):
        async with open_runtime(tmp_path, [bot], **options) as runtime:
            for id in ids:
                await runtime.session(id).execute("go", run_id="turn")
            task_status.started()
            await must_leave.wait()

    async with trio.open_nursery() as nursery:
        await nursery.start(leaver)
        async with open_runtime(tmp_path, [bot], **options) as heir:
            must_leave.set()
            for session in map(heir.session, ids):
                assert (await (await session.turn("turn")).result()).error is None
                assert ("tool", "unknown") not in await transcript(session)
            assert any([len((await heir.session(id).runs()).runs) > 1 for id in ids])
    assert list(ran.values()) == [1] * 90 * len(ids)


async def test_a_process_that_stays_cuts_nothing_off_for_one_that_joins(open_one):
    started, may_end = trio.Semaphore(0), trio.Event()

    async def work() -> None:
        started.release()
        await may_end.wait()

    bot, limits = scripted(call("work"), "done", tools=[work]), Limits(shutdown_grace_seconds=0)
    async with open_one([bot], limits=limits) as first:
        for id in IDS:
            await first.session(id).execute("go", run_id="turn")
            await started.acquire()
        async with open_one([bot], limits=limits) as second:
            for number in range(20):
                await second.session(f"idle {number}").save_state(number, 0)
            may_end.set()
            for id in IDS:
                await (await second.session(id).turn("turn")).result()
                assert ("tool", "ok") in await transcript(second.session(id))


async def test_alarms_ring_at_the_new_owner_with_no_client(open_one):
    rung = []
    bot = scripted(lambda request, reply: rung.append(request.session_id) or "rang")
    async with open_one([bot]):
        async with open_one([bot]) as leaver:
            for id in IDS:
                await leaver.session(id).set_alarm("a", "ring", delay=1)
        while len(rung) < len(IDS):
            await trio.sleep(0.05)
    assert sorted(rung) == sorted(IDS)


async def test_a_deleted_session_still_knows_a_repeat_elsewhere(open_one):
    async with open_one(cells=[bank.account]) as first:
        await first.session("a").invoke("account.deposit", {"cents": 1}, request_id="r")
        await first.session("a").delete()
    async with open_one(cells=[bank.account]) as second:
        with pytest.raises(Exception, match="before this session was deleted"):
            await second.session("a").invoke("account.deposit", {"cents": 1}, request_id="r")


async def test_a_folder_goes_from_one_process_to_several_and_back(tmp_path):
    bot = scripted("hi", each_turn=True)
    for count in (0, 3, 2, 0):
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(count or 1):
                opening = open_runtime(tmp_path, [bot], shared=count > 0)
                runtime = await stack.enter_async_context(opening)
            with pytest.raises(StorageError, match="in use"):
                await stack.enter_async_context(open_runtime(tmp_path, [bot], shared=count == 0))
            for id in IDS:
                events = runtime.session(id).events((await runtime.session(id).snapshot()).seq)
                await runtime.session(id).execute("hello")
                await until(events, "run_finished")
            counts = [each.message_count for each in (await runtime.sessions()).sessions]
    assert counts == [8] * len(IDS)


async def test_failures_usage_and_the_inbox_s_count_span_them(open_one):
    @tool(approval=True)
    def pay() -> None: ...

    async def reply(request, reply):
        await reply.usage(10, 1)
        said = request.messages[-1].text
        return {"fail": ModelError("Down\0.", cause="outage"), "pay": call("pay")}.get(said, "ok")

    helper = Agent("helper", ScriptedModel(reply))
    lead = Agent("lead", ScriptedModel(call("helper", input="go"), "ok"), tools=[helper.as_tool()])
    agents = [Agent("bot", ScriptedModel(reply, each_turn=True), tools=[pay]), lead]
    async with open_one(agents) as a, open_one(agents) as b:
        for id, said in zip(IDS, ["fail", "pay", "go"] * 4, strict=True):
            await a.session(id).set_labels({'te"nant': said})
            await finish(a.session(id), said, agent="lead" if said == "go" else "bot")
        await finish(a.session(IDS[0]), "fail")
        await a.session(IDS[3]).delete()
        for runtime in (a, b):
            groups = (await runtime.usage(by='label:te"nant')).groups
            assert {g.key: g.usage.input_tokens for g in groups} == {
                "fail": 40,
                "pay": 40,
                "go": 40,
            }
            assert [g.calls for g in (await runtime.usage(by="model")).groups] == [12]
            assert [(g.cause, g.count) for g in (await runtime.failures()).causes] == [
                ("outage", 3)
            ]
            assert (await runtime.pending(limit=1)).count == 4
        await finish(b.session(IDS[0]), "go")
        assert len((await a.failures(labels={'te"nant': "fail"}, since=1)).failures) == 2


@pytest.mark.parametrize("cause", ["closed", "shutting_down"])
async def test_a_user_s_error_crosses_once_whatever_its_cause_and_details(open_one, cause):
    shop, calls = Cell("shop"), []

    @shop.method
    def buy(ctx) -> None:
        calls.append(ctx.session_id)
        raise MethodError("No.", cause=cause)

    class Quota:
        async def on_input(self, ctx, messages):
            raise ForbiddenError("No.", cause=cause, quota=object(), left=0)

    agents = [scripted("hi", middleware=[Quota()])]
    async with open_one(agents, cells=[shop]) as a, open_one(agents, cells=[shop]):
        for id in IDS:
            with pytest.raises(MethodError):
                await buy(a.session(id))
            with pytest.raises(ForbiddenError) as raised:
                await a.session(id).execute("hi")
            assert raised.value.details["left"] == 0
    assert calls == IDS


@pytest.mark.timeout(30)
async def test_an_opening_that_is_cancelled_ends_and_frees_its_share(open_one):
    with trio.move_on_after(0.001) as scope:
        async with open_one():
            await trio.sleep_forever()
    assert scope.cancelled_caught
    async with open_one() as runtime:
        for id in IDS:
            await runtime.session(id).save_state(1, 0)
