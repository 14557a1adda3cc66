"""The run-start rules as a table."""

import pytest
import trio

from cellkeep import (
    AgentAlreadyRunningError,
    ModelError,
    NotFoundError,
    RunStartConflictError,
    RunStartRejectedError,
    RunSupersededError,
    classify_error,
    tool,
)
from cellkeep.store_sqlite.rules.runs.run_table import with_status
from cellkeep.store_sqlite.values.stored import StoredRun
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import dump, forever, scripted, session_files, stored_events, transcript

Conflict, Rejected = RunStartConflictError, RunStartRejectedError


@tool(approval=True)
async def gated() -> None: ...


def behave(request, reply):
    return {
        "active": forever,
        "interrupted": forever,
        "paused": call("gated"),
        "failed": ModelError("no"),
    }.get(request.messages[-1].text, "done")


AGENT = scripted(behave, each_turn=True, tools=[gated])


async def prepare(runtime, status):
    """A session in `status`, whose current run is "first" and which has abandoned "gone"."""
    session = runtime.session("s")
    await session.abandon("gone")
    if status != "new":
        await session.execute(status, run_id="first", owner_token="mine")
        await trio.sleep(0.1)
    if status == "interrupted":
        await session.interrupt()
    assert (await session.snapshot()).status == status
    return session


OTHER = {"run_id": "other"}
NEVER = {"session_statuses": ["new"]}

REFUSALS = [
    # One rule applies.
    ("completed", "execute", {"run_id": "first"}, Rejected, "idempotency_mismatch"),
    ("completed", "execute", {"run_id": "gone"}, Rejected, "entry_abandoned"),
    ("active", "execute", {"expect": OTHER, "on_busy": "supersede"}, Conflict, "expected_mismatch"),
    ("paused", "execute", {"expect": OTHER}, Conflict, "expected_mismatch"),
    ("completed", "execute", {"expect": OTHER}, Rejected, "expected_mismatch_idle"),
    ("completed", "execute", {"expect": {"run_id": None}}, Rejected, "expected_mismatch_idle"),
    ("new", "execute", {"expect": OTHER}, Rejected, "expected_mismatch_idle"),
    ("failed", "retry", {"expect": {"run_status": "running"}}, Conflict, "expected_mismatch"),
    ("active", "execute", {}, Conflict, "run_active"),
    ("active", "execute", {"owner_token": "theirs"}, Conflict, "run_active"),
    ("completed", "execute", {"expect": NEVER}, Rejected, "entry_status_changed"),
    ("completed", "retry", {}, Rejected, "entry_status_changed"),
    ("failed", "resume", {}, Rejected, "entry_status_changed"),
    ("paused", "resume", {}, Rejected, "entry_status_changed"),
    ("new", "resume", {"checkpoint_id": 1}, Rejected, "entry_status_changed"),
    ("completed", "resume", {"checkpoint_id": 99}, NotFoundError, None),
    ("completed", "execute", {"agent": "nobody"}, NotFoundError, "unknown_agent"),
    # Several apply, and the earliest decides.
    ("active", "execute", {"run_id": "first", "expect": OTHER}, Rejected, "idempotency_mismatch"),
    ("active", "retry", {"run_id": "gone", "expect": OTHER}, Rejected, "entry_abandoned"),
    ("active", "retry", {"expect": OTHER}, Conflict, "expected_mismatch"),
    ("completed", "retry", {"expect": {**OTHER, "run_status": "failed"}}, Rejected, "expected_mismatch_idle"),
    ("completed", "retry", {"expect": {"run_status": "failed"}}, Conflict, "expected_mismatch"),
    ("active", "retry", {"checkpoint_id": 99}, Conflict, "run_active"),
    ("completed", "retry", {"checkpoint_id": 99}, Rejected, "entry_status_changed"),
    # A later rule refuses after the live run has been allowed to give way.
    ("active", "execute", {"on_busy": "supersede", "expect": NEVER}, Rejected, "entry_status_changed"),
    ("active", "execute", {"on_busy": "interrupt", "expect": NEVER}, Rejected, "entry_status_changed"),
    ("active", "execute", {"on_busy": "enqueue", "run_id": "gone"}, Rejected, "entry_abandoned"),
    ("paused", "resume", {"checkpoint_id": 99}, NotFoundError, None),
]  # fmt: skip


@pytest.mark.parametrize(("status", "entry", "arguments", "error", "cause"), REFUSALS)
async def test_p2_a_refusal_changes_no_row(
    autojump_clock, tmp_path, status, entry, arguments, error, cause
):
    async with open_test_runtime([AGENT], path=tmp_path) as runtime:
        session = await prepare(runtime, status)
        before = dump(tmp_path)

        async def enter():
            with pytest.raises(error) as refusal:
                await getattr(session, entry)(*["x"] * (entry == "execute"), **arguments)
            assert refusal.value.cause == cause

        # Started together, they share a batch that commits, so only the savepoint protects us.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.abandon, "neighbour")
            nursery.start_soon(enter)
        added = [row for row in dump(tmp_path) if row not in before and '"_ck_session"' not in row]
        assert added == ["INSERT INTO \"_ck_tombstones\" VALUES('neighbour');"]
        assert len(dump(tmp_path)) == len(before) + 1
        assert (await session.snapshot()).status == status
        assert (await session.snapshot()).seq == len(await stored_events(session))


@pytest.mark.parametrize(
    ("status", "entry", "arguments", "first_becomes"),
    [
        ("new", "execute", {"expect": {"run_id": None}}, None),
        ("completed", "execute", {"expect": {"run_id": "first", "run_status": "completed"}}, "completed"),
        ("failed", "execute", {}, "failed"),
        ("paused", "execute", {}, "superseded"),
        ("active", "execute", {"owner_token": "mine"}, "superseded"),
        ("active", "execute", {"on_busy": "supersede"}, "superseded"),
        ("active", "execute", {"on_busy": "interrupt"}, "interrupted"),
        ("interrupted", "resume", {}, "interrupted"),
        ("paused", "resume", {"checkpoint_id": 1}, "superseded"),
        ("failed", "retry", {}, "failed"),
    ],
)  # fmt: skip
async def test_entries_that_win(autojump_clock, status, entry, arguments, first_becomes):
    async with open_test_runtime([AGENT]) as runtime:
        session = await prepare(runtime, status)
        turn = await getattr(session, entry)(*["x"] * (entry == "execute"), **arguments)
        assert (turn.replayed, turn.run.status) == (False, "running")
        *earlier, newest = (await session.runs()).runs
        assert newest.id == turn.run.id
        assert [run.status for run in earlier] == [first_becomes] * bool(first_becomes)


@pytest.mark.parametrize("status", ["active", "paused", "completed", "failed", "interrupted"])
async def test_p3_a_replay_returns_the_run_and_writes_nothing(autojump_clock, tmp_path, status):
    async with open_test_runtime([AGENT], path=tmp_path) as runtime:
        session = await prepare(runtime, status)
        before = dump(tmp_path)
        turn = await session.execute(status, run_id="first", owner_token="mine", on_busy="reject")
        assert (turn.replayed, turn.id) == (True, "first")
        assert dump(tmp_path) == before
        assert "mine" not in "".join(before)


async def test_p3_a_run_id_is_remembered_across_crashes_and_a_deletion(
    autojump_clock,
):
    async with open_test_runtime([AGENT]) as runtime:
        session = runtime.session("s")
        runtime.crash_at(1, "after")
        turn = await session.execute("x", run_id="r")
        assert turn.replayed
        await turn.result()
        assert await transcript(session) == [("user", "x"), ("assistant", "done")]
        await session.delete()
        with pytest.raises(RunStartRejectedError, match="before this session was deleted"):
            await session.execute("x", run_id="r")


async def test_p1_fifty_entries_in_one_batch_have_one_winner(autojump_clock):
    async with open_test_runtime([AGENT]) as runtime:
        session, winners, losers = await prepare(runtime, "completed"), [], []

        async def enter():
            try:
                winners.append(await session.execute("active"))
            except AgentAlreadyRunningError as error:
                losers.append(error)

        commits = runtime.commits
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(enter)
        assert (len(winners), runtime.commits - commits) == (1, 1)
        assert {error.current_run_id for error in losers} == {winners[0].id}
        assert classify_error(losers[0]) == "state_already_running"
        assert losers[0].code == "state_run_start_conflict"
        assert (await transcript(session))[2:] == [("user", "active")]


async def test_the_winner_closes_the_old_run_just_before_it_starts(autojump_clock):
    async with open_test_runtime([AGENT]) as runtime:
        session = await prepare(runtime, "active")
        await session.execute("x", on_busy="supersede", run_id="second")
        events = (await stored_events(session))[2:5]
        assert [(e.type, e.run_id) for e in events] == [
            ("run_terminated", "first"),
            ("run_started", "second"),
            ("message", "second"),
        ]
        assert (events[0].reason, events[0].by) == ("superseded", "second")


async def test_abandon_returns_a_run_that_was_delivered(autojump_clock):
    async with open_test_runtime([AGENT]) as runtime:
        outcome = await (await prepare(runtime, "active")).abandon("first")
        assert (outcome.abandoned, outcome.run.status) == (False, "running")


async def test_refusals_reads_and_subscriptions_leave_no_file(autojump_clock, tmp_path):
    async with open_test_runtime([AGENT], path=tmp_path) as runtime:
        session = runtime.session("s")
        with pytest.raises(Rejected):
            await session.retry()
        assert (await session.snapshot()).epoch is None
        assert (await session.interrupt()).run is None
        assert not (await session.delete()).deleted
        with trio.move_on_after(1):
            await anext(session.events())
        assert (await runtime.sessions()).sessions == ()
    assert session_files(tmp_path) == []


def test_a_status_that_is_not_live_never_changes():
    run = StoredRun(id="r", turn_id="r", agent="a", entry="execute", status="failed", digest="")
    assert with_status(run, "failed") == run
    with pytest.raises(RunSupersededError):
        with_status(run, "completed")
