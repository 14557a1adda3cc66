"""Resume, retry, rewind, fork and the queue."""

import pytest
import trio

from cellkeep import (
    InvalidRequestError,
    Limits,
    ModelError,
    OverloadedError,
    RunStartRejectedError,
    ToolContext,
    tool,
)
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, hangs_on, scripted, stored_events, transcript


async def count(ctx: ToolContext) -> None:
    ctx.update_state(lambda state: {"n": state.get("n", 0) + 1})


COUNTER = scripted(call("count"), "counted", each_turn=True, tools=[count])


@pytest.mark.parametrize("input", [None, "shorter"])
async def test_resume_continues_the_interrupted_turn(autojump_clock, input):
    async with open_test_runtime([scripted(hangs_on("go", "half "), "rest")]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        await trio.sleep(1)
        await session.interrupt(reason="Pause.")
        resumed = await session.resume(input)
        assert (resumed.id, resumed.run.continues) == (turn.id, turn.run.id)
        assert (await resumed.result()).text == "rest"
        assert [text for _, text in await transcript(session)] == [
            "go",
            "half ",
            *[input] * bool(input),
            "rest",
        ]
        with pytest.raises(InvalidRequestError, match="mode"):
            await session.resume(mode="with_message")


async def test_a_rewind_cuts_messages_state_and_checkpoints_but_no_event(autojump_clock):
    async with open_test_runtime([COUNTER]) as runtime:
        session = runtime.session("s")
        for input in "abc":
            await finish(session, input)
        before = await stored_events(session)
        first_end = (await session.checkpoints()).checkpoints[2]
        turn = await session.resume("z", checkpoint_id=first_end.id)
        await turn.result()
        assert [text for role, text in await transcript(session) if role == "user"] == ["a", "z"]
        assert [m.text for m in COUNTER.model.requests[-1].messages if m.role == "user"] == [
            "a",
            "z",
        ]
        assert (await session.snapshot()).state == {"n": 2}
        events = await stored_events(session)
        assert events[: len(before)] == before
        assert [e.type for e in events[len(before) :][:3]] == ["run_started", "rewound", "message"]
        kinds = [checkpoint.kind for checkpoint in (await session.checkpoints()).checkpoints]
        assert kinds == ["input", "step", "step", "truncate", "input", "step", "step"]


async def test_retry_keeps_recorded_results_and_a_stale_retry_is_refused(autojump_clock):
    failures = [ModelError("no")]
    agent = scripted(call("count"), lambda *_: failures.pop() if failures else "ok", tools=[count])
    async with open_test_runtime([agent]) as runtime:
        session = runtime.session("s")
        failed = await finish(session)
        expect = {"run_id": failed.run_id, "run_status": "failed"}
        assert (await (await session.retry(expect=expect)).result()).text == "ok"
        finished = await session.snapshot()
        assert (finished.state, finished.message_count) == ({"n": 1}, 4)
        with pytest.raises(RunStartRejectedError):
            await session.retry(expect=expect, checkpoint_id=1)
        assert await session.snapshot() == finished


async def test_a_fork_is_independent_and_never_overwrites(autojump_clock):
    async with open_test_runtime([scripted("unused", name="first"), COUNTER]) as runtime:
        session = runtime.session("s")
        for input in "ab":
            await finish(session, input, agent="bot")
        assert (await session.fork("t", checkpoint_id=3)).message_count == 4
        await finish(runtime.session("t"), "z")
        assert (await runtime.session("t").snapshot()).state == {"n": 2}
        assert (await transcript(runtime.session("t")))[4] == ("user", "z")
        assert (await transcript(session))[4] == ("user", "b")
        with pytest.raises(InvalidRequestError, match="already exists"):
            await session.fork("t")


async def test_p9_a_fork_in_mid_step_leaves_out_the_unanswered_calls(autojump_clock):
    gated = tool(name="gated", approval=True)(lambda: None)
    async with open_test_runtime([scripted(call("gated"), tools=[gated])]) as runtime:
        await finish(runtime.session("s"))
        await runtime.session("s").fork("t")
        assert await transcript(runtime.session("t")) == [("user", "go")]


async def test_the_queue_is_ordered_bounded_idempotent_and_survives_a_crash(autojump_clock):
    agent = scripted("a b", delay=1, each_turn=True)
    async with open_test_runtime([agent], limits=Limits(queued_inputs=3)) as runtime:
        session = runtime.session("s")
        turns = [await session.execute(id, run_id=id, on_busy="enqueue") for id in "wxyz"]
        assert [turn.run.status for turn in turns] == ["running", "queued", "queued", "queued"]
        assert (await session.execute("z", run_id="z", on_busy="enqueue")).replayed
        with pytest.raises(OverloadedError):
            await session.execute("one too many", on_busy="enqueue")
        assert (await session.abandon("y")).abandoned
        await runtime.crash()
        assert [run.id for run in (await session.snapshot()).queued] == ["x", "z"]
        assert {event.run_id async for event in turns[3].events()} == {"z"}
        assert [text for role, text in await transcript(session) if role == "user"] == list("wxz")
        with pytest.raises(RunStartRejectedError, match="abandoned"):
            await turns[2].result()


async def test_queued_input_waits_out_an_approval_and_starts_after_a_stop(autojump_clock):
    gated = tool(name="gated", approval=True)(lambda: None)
    async with open_test_runtime([scripted(call("gated"), "next", tools=[gated])]) as runtime:
        session = runtime.session("s")
        await finish(session)
        queued = await session.execute("later", on_busy="enqueue")
        await trio.sleep(1000)
        assert (await session.snapshot()).status == "paused"
        await session.abort()
        assert (await queued.result()).text == "next"


async def test_on_busy_interrupt_keeps_the_partial_reply_and_jumps_the_queue(autojump_clock):
    async with open_test_runtime([scripted(hangs_on("wait", "half"), each_turn=True)]) as runtime:
        session = runtime.session("s")
        old = await session.execute("wait")
        queued = await session.execute("queued", on_busy="enqueue")
        await trio.sleep(1)
        await session.execute("urgent", on_busy="interrupt")
        await queued.result()
        assert ((await old.result()).status, (await old.result()).text) == ("interrupted", "half")
        assert [text for _, text in await transcript(session)] == [
            "wait",
            "half",
            "urgent",
            "done",
            "queued",
            "done",
        ]


async def test_pages_run_oldest_first_and_go_back_by_id(autojump_clock):
    async with open_test_runtime([COUNTER]) as runtime:
        session = runtime.session("s")
        for input in "abc":
            await finish(session, input)
        for name in ("messages", "runs", "checkpoints"):
            read = getattr(session, name)
            everything = getattr(await read(), name)
            assert getattr(await read(limit=2), name) == everything[-2:]
            assert getattr(await read(before=everything[2].id, limit=5), name) == everything[:2]
