"""Approvals and client tools."""

import pytest
import trio

from cellkeep import (
    AnswerConflictError,
    InvalidRequestError,
    NotFoundError,
    RunSupersededError,
    tool,
)
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, results, scripted, stored_events, transcript, until


@pytest.fixture
def paid():
    return []


@pytest.fixture
def agent(paid):
    @tool(approval=lambda cents: cents > 100, deadline=3600)
    async def pay(cents: int) -> int:
        paid.append(cents)
        return cents

    @tool(client=True, deadline=60)
    def locate() -> str: ...

    async def nap() -> None:
        await trio.sleep(10)

    return lambda *first: [scripted(list(first), "done", "again", tools=[pay, locate, nap])]


async def test_three_client_tools_answered_apart_give_one_continuation(autojump_clock, agent):
    async with open_test_runtime(agent(*[call("locate")] * 3)) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        waiting = await turn.result()
        assert [pending.kind for pending in waiting.pending] == ["client_tool"] * 3
        answers = [{"result": None}, {"result": [1]}, {"error": "No signal."}]
        for pending, pause, answer in zip(waiting.pending, (0, 0.2, 5), answers, strict=True):
            await trio.sleep(pause)
            await session.submit(pending.call_id, **answer)
        assert (await turn.result()).text == "done"
        assert [(r.outcome, r.result) for r in await results(session)] == [
            ("ok", None),
            ("ok", [1]),
            ("error", "No signal."),
        ]
        runs = (await session.runs()).runs
        assert [(run.entry, run.status) for run in runs] == [
            ("execute", "continued"),
            ("continue", "completed"),
        ]
        assert runs[0].continued_by == runs[1].id
        assert [event async for event in turn.events() if event.seq] == await stored_events(session)


async def test_only_the_approved_call_runs_with_the_arguments_that_were_shown(
    autojump_clock, agent, paid
):
    agents = agent(call("pay", cents=200), call("pay", cents=300))
    async with open_test_runtime(agents) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        first, second = (await turn.result()).pending
        await runtime.crash()
        await session.submit(second.call_id, approved=False, reason="Too much.")
        await session.submit(first.call_id, approved=True)
        await turn.result()
        assert paid == [first.arguments["cents"]] == [200]
        assert [(r.outcome, r.result) for r in await results(session)] == [
            ("denied", "Too much."),
            ("ok", 200),
        ]
        # The model was not asked for the calls again, so it could not have changed them.
        assert len(agents[0].model.requests) == 2


async def test_answers_are_idempotent_and_checked(autojump_clock, agent):
    async with open_test_runtime(agent(call("pay", cents=200))) as runtime:
        session = runtime.session("s")
        id = (await finish(session)).pending[0].call_id
        for wrong in ({}, {"result": 1}, {"approved": True, "error": "x"}, {"approved": "yes"}):
            with pytest.raises(InvalidRequestError):
                await session.submit(id, **wrong)
        with pytest.raises(NotFoundError):
            await session.submit("nothing", approved=True)
        assert not (await session.submit(id, approved=True)).replayed
        await trio.sleep(1)
        assert (await session.submit(id, approved=True)).replayed
        with pytest.raises(AnswerConflictError):
            await session.submit(id, approved=False)


async def test_p9_typing_again_gives_up_the_gated_call_and_keeps_the_quick_one(
    autojump_clock, agent, paid
):
    async with open_test_runtime(agent(call("pay", cents=200), call("pay", cents=1))) as runtime:
        session = runtime.session("s")
        old = await session.execute("go")
        (pending,) = (await old.result()).pending
        assert (await transcript(session))[2:] == [("tool", "ok")]
        await finish(session, "never mind")
        assert (await transcript(session))[3:5] == [
            ("tool", "not_executed"),
            ("user", "never mind"),
        ]
        with pytest.raises(RunSupersededError):
            await session.submit(pending.call_id, approved=True)
        assert (paid, (await old.result()).status) == ([1], "superseded")


async def test_an_answer_that_comes_while_the_run_works_spares_the_suspension(
    autojump_clock, agent, paid
):
    async with open_test_runtime(agent(call("pay", cents=200), call("nap"))) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        pending = (await until(turn.events(), "call_pending"))[-1]
        await session.submit(pending.call_id, approved=True)
        await trio.sleep(5)
        assert paid == []
        assert (await turn.result()).text == "done"
        assert (paid, len((await session.runs()).runs)) == ([200], 1)


async def test_a_tab_that_reconnects_sees_what_the_answering_tab_saw(autojump_clock, agent):
    async with open_test_runtime(agent(call("pay", cents=200))) as runtime:
        session = runtime.session("s")
        await finish(session)
        here, there = session.events(), session.events()
        id = (await until(here, "call_pending"))[-1].call_id
        await until(there, "call_pending")
        await there.aclose()
        await session.submit(id, approved=True)
        seen = await until(here, "run_finished", status="completed")
        caught_up = await until(session.events(there.cursor), "run_finished", status="completed")
        assert [event for event in seen if event.seq] == caught_up
        assert (await results(session))[0].call_id == id


async def test_a_waiting_session_sleeps_and_its_deadlines_survive_a_restart(
    autojump_clock, agent, paid
):
    async with open_test_runtime(agent(call("pay", cents=200), call("locate"))) as runtime:
        session, began = runtime.session("s"), runtime.now()
        approval, _ = (await finish(session)).pending
        await trio.sleep(2)
        (info,) = (await runtime.sessions()).sessions
        assert (info.status, info.awake, info.wake_at) == ("paused", False, began + 60)
        await runtime.crash(down_for=4000)
        with pytest.raises(AnswerConflictError, match="deadline"):
            await session.submit(approval.call_id, approved=True)
        await trio.sleep(1)
        assert sorted(r.outcome for r in await results(session)) == ["denied", "unknown"]
        assert (paid, (await session.snapshot()).status) == ([], "completed")


async def test_stopping_a_waiting_turn_sends_no_second_closing_event(autojump_clock, agent):
    async with open_test_runtime(agent(call("pay", cents=200))) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        await turn.result()
        await session.interrupt()
        types = [event.type for event in await stored_events(session)]
        assert (types.count("run_finished"), types[-1]) == (1, "status_changed")
        assert ((await turn.result()).status, (await session.snapshot()).pending) == (
            "interrupted",
            (),
        )
        assert (await (await session.resume()).result()).text == "done"


@pytest.mark.parametrize(
    "predicate",
    [
        lambda n: n > 1,
        lambda arguments: arguments["n"] > 1,
        lambda **named: named["n"] > 1,
        lambda n: 1 / 0,
    ],
)
async def test_predicates_take_the_arguments_and_one_that_raises_asks(autojump_clock, predicate):
    gated = tool(name="gated", approval=predicate)(lambda n=2, other=0: n)
    async with open_test_runtime([scripted(call("gated"), tools=[gated])]) as runtime:
        assert (await finish(runtime.session("s"))).status == "suspended"


async def test_a_turn_can_be_followed_again_after_its_answer(autojump_clock, agent):
    async with open_test_runtime(agent(call("pay", cents=200))) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        await session.submit((await turn.result()).pending[0].call_id, approved=True)
        assert [event async for event in turn.events()][-1].status == "completed"
        await session.delete()
        with pytest.raises(NotFoundError):
            await anext(turn.events())
