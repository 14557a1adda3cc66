import contextlib
import contextvars
import dataclasses
import datetime
import sqlite3
import sys
import threading

import pytest
import trio

import cellkeep
from cellkeep import (
    Agent,
    Cell,
    CellContext,
    InvalidRequestError,
    Limits,
    MethodError,
    NotFoundError,
    ToolContext,
    TransportError,
)
from cellkeep.testing import open_test_runtime
from tests.actors.cells.bank import account, balance, deposit, do_everything_then, labels, query
from tests.support.helpers import collect, dump, forever, scripted, session_files, until

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@dataclasses.dataclass
class Reading:
    day: datetime.date
    raw: bytes


async def test_arguments_and_results_keep_their_types():
    cell = Cell("c", migrations=["CREATE TABLE t (day TEXT, raw BLOB)"])

    @cell.method
    def keep(ctx: CellContext, reading: Reading, /, *, times: int = 1) -> list[Reading]:
        for _ in range(times):
            ctx.sql(
                "INSERT INTO t VALUES (:day, :raw)", {"day": str(reading.day), "raw": reading.raw}
            )
        return ctx.sql("SELECT * FROM t")

    async with open_test_runtime(cells=[cell]) as runtime:
        session, reading = runtime.session("s"), Reading(datetime.date(2030, 1, 2), b"\0\xff")
        assert await keep(session, reading, times=2) == [reading, reading]
        for arguments, complaint in [
            ({}, "reading"),
            ({"reading": reading, "times": "2"}, "times"),
            ({"reading": reading, "tims": 2}, "tims"),
        ]:
            with pytest.raises(InvalidRequestError, match=complaint):
                await session.invoke("c.keep", arguments)
        with pytest.raises(InvalidRequestError, match="session or a ctx"):
            keep(reading)
        with pytest.raises(NotFoundError, match=r"c\.keep"):
            await session.invoke("c.kept")
        with pytest.raises(NotFoundError, match=r"CELL\.METHOD"):
            await session.invoke("keep")


async def test_a_method_that_only_reads_or_broadcasts_writes_nothing(tmp_path):
    cell = Cell("c", migrations=["CREATE TABLE t (x)"])

    @cell.method
    def wave(ctx: CellContext, write: bool = False) -> int:
        ctx.broadcast("wave", write)
        if write:
            ctx.sql("CREATE TABLE only_a_table (x)")
        return len(ctx.sql("SELECT * FROM t"))

    async with open_test_runtime(cells=[cell], path=tmp_path) as runtime:
        session, seen = runtime.session("s"), []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(collect, session.events(), seen)
            await trio.testing.wait_all_tasks_blocked()
            await session.invoke("c.wave", request_id="one")
            assert (runtime.commits, session_files(tmp_path)) == (0, [])
            await wave(session, write=True)
            await wave(session)
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        assert [(event.type, event.data) for event in seen] == [
            ("broadcast", each) for each in (False, True, False)
        ]
        assert (runtime.commits, (await session.snapshot()).cell) == (1, "c")
    assert "CREATE TABLE only_a_table (x);" in dump(tmp_path)


async def test_a_session_belongs_to_the_first_cell_that_writes():
    other = Cell("other")
    touch = other.method(_touch)
    async with open_test_runtime(cells=[account, other]) as runtime:
        session = runtime.session("s")
        assert await balance(session) == 0
        await touch(session)
        with pytest.raises(InvalidRequestError, match="belongs to the cell 'other'"):
            await balance(session)
        await session.delete()
        assert await deposit(session, 1) == 1


def _touch(ctx):
    ctx.emit("touched")


FAILURES = {
    "bad SQL": ("SELEC", False, "syntax error"),
    "constraint": ("INSERT INTO entries VALUES (NULL, 1)", False, "NOT NULL"),
    "rollback": ("INSERT OR ROLLBACK INTO entries VALUES (NULL, 1)", False, "NOT NULL"),
    "caught rollback": ("INSERT OR ROLLBACK INTO entries VALUES (NULL, 1)", True, "NOT NULL"),
    "trigger's rollback": ("INSERT INTO unique_names VALUES ('x')", True, "no names"),
    "endless query": (f"{ENDLESS} SELECT max(i) FROM n", True, "method_seconds"),
    "endless write": (f"INSERT INTO entries {ENDLESS} SELECT 'x', max(i) FROM n", True, "method_seconds"),
    "too many rows": (f"{ENDLESS} SELECT randomblob(1000) FROM n", True, "query_bytes"),
    "too large a value": ("SELECT randomblob(2000000)", False, "query_bytes"),
    "full file": (f"INSERT INTO entries {ENDLESS} SELECT randomblob(9000), 0 FROM n", True, "cell_bytes"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAILURES)
async def test_p12_a_method_that_fails_changes_nothing_and_harms_no_neighbour(name, autojump_clock):
    sql, catch, complaint = FAILURES[name]
    limits = Limits(
        method_seconds=0.3 if "endless" in name else 60, cell_bytes=500_000, query_bytes=100_000
    )
    async with open_test_runtime([scripted("hi")], cells=[account], limits=limits) as runtime:
        session, seen = runtime.session("s"), []
        await query(
            session,
            "CREATE TRIGGER t BEFORE INSERT ON unique_names BEGIN SELECT RAISE(ROLLBACK, 'no names'); END",
        )

        async def fail():
            with pytest.raises(MethodError, match=complaint) as raised:
                await do_everything_then(session, sql, catch)
            assert (raised.value.code, raised.value.retryable) == ("method_failed", False)

        async with trio.open_nursery() as watcher:
            watcher.start_soon(collect, session.events(), seen)
            await trio.sleep(1)
            commits = runtime.commits
            async with trio.open_nursery() as batch:
                for number in range(10):
                    batch.start_soon(deposit, session, 1, f"kept {number}")
                    if number % 4 == 1:
                        batch.start_soon(fail)
            assert runtime.commits == commits + 1
            await trio.sleep(10)
            watcher.cancel_scope.cancel()
        await runtime.crash()
        assert sorted(await labels(session)) == [f"kept {number}" for number in range(10)]
        snapshot = await session.snapshot()
        assert (seen, snapshot.state, list(snapshot.alarms)) == ([], {}, [])
        assert await balance(runtime.session("neighbour")) == 0
        assert (await (await session.execute("hello")).result()).text == "hi"


@pytest.mark.parametrize(
    ("outcome", "complaint"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(3), "SystemExit"),
        (lambda: object(), "JSON"),
        (lambda: float("nan"), "JSON"),
        (lambda: "x" * 5_000_000, "Return a page"),
    ],
)
async def test_p12_a_method_that_raises_or_returns_badly_is_undone(outcome, complaint):
    cell = Cell("c")

    @cell.method
    def go(ctx):
        ctx.emit("doomed")
        return outcome()

    async with open_test_runtime(cells=[cell]) as runtime:
        with pytest.raises(MethodError, match=complaint):
            await go(runtime.session("s"))
        assert runtime.commits == 0


async def test_a_method_may_catch_a_constraint_or_another_methods_refusal():
    cell = Cell("c", migrations=["CREATE TABLE t (x UNIQUE)"])

    @cell.method
    def refuse(ctx):
        ctx.sql("INSERT INTO t VALUES ('undone')")
        ctx.update_state(lambda state: {"undone": True})
        raise MethodError("No.")

    @cell.method
    def go(ctx):
        ctx.sql("INSERT INTO t VALUES (1)")
        with pytest.raises(sqlite3.IntegrityError):
            ctx.sql("INSERT INTO t VALUES (1)")
        with pytest.raises(MethodError):
            refuse(ctx)
        return ctx.sql("SELECT x FROM t"), ctx.state

    async with open_test_runtime(cells=[cell]) as runtime:
        assert await go(runtime.session("s")) == ([{"x": 1}], {})


@pytest.mark.parametrize("when", ["before", "after"])
async def test_p12_a_request_that_is_sent_again_lands_once(when, autojump_clock):
    async with open_test_runtime(cells=[account]) as runtime:
        session = runtime.session("s")
        runtime.crash_at(1, when)
        assert await deposit(session, 5) == 5
        assert (runtime.crashes, await labels(session)) == (1, ["deposit"])
        again = ("account.deposit", {"cents": 1})
        first, second = [await session.invoke(*again, request_id="id") for _ in range(2)]
        assert (first.result, first.replayed, second.result, second.replayed) == (6, False, 6, True)
        with pytest.raises(InvalidRequestError, match="different request"):
            await session.invoke("account.deposit", {"cents": 2}, request_id="id")
        await trio.sleep(3601)
        await deposit(session, 1)
        with pytest.raises(InvalidRequestError, match="applied long ago"):
            await session.invoke(*again, request_id="id")


async def test_a_method_works_beside_a_live_turn_and_queues_its_own(autojump_clock):
    cell = Cell("c")

    @cell.method
    def ask(ctx: CellContext, text: str) -> str:
        ctx.update_state(lambda state: state.update(deps=ctx.deps, now=ctx.now, id=ctx.session_id))
        return ctx.execute(text, agent="analyst")

    agents = [scripted(forever), scripted("Open the valve.", name="analyst", each_turn=True)]
    async with open_test_runtime(agents, cells=[cell], deps=7) as runtime:
        session = runtime.session("s")
        await session.execute("wait")
        turn_id = await ask(session, "It is hot.")
        snapshot = await session.snapshot()
        assert snapshot.state == {"deps": 7, "now": runtime.now(), "id": "s"}
        assert ([run.id for run in snapshot.queued], snapshot.message_count) == ([turn_id], 1)
        await session.interrupt()
        assert (await (await session.turn(turn_id)).result()).text == "Open the valve."


async def test_a_ctx_ends_with_its_call_and_no_context_variable_outlives_it(tmp_path):
    cell, kept, user = Cell("c"), [], contextvars.ContextVar("user", default=None)

    @cell.method
    def go(ctx):
        kept.append(ctx)
        before = user.get()
        user.set("someone")
        return before

    async with cellkeep.open_runtime(tmp_path, cells=[cell]) as runtime:
        user.set("the caller")
        assert [await go(runtime.session("s")) for _ in range(5)] == [None] * 5
        with pytest.raises(InvalidRequestError, match="only during its call"):
            kept[0].sql("SELECT 1")


async def test_p10_methods_that_never_return_hold_up_only_their_own_sessions(tmp_path, caplog):
    cell, release, stuck = Cell("c"), threading.Event(), threading.Semaphore(0)

    @cell.method
    def hang(ctx):
        # On a busy machine, its time may be up already.
        with contextlib.suppress(cellkeep.MethodError):
            ctx.emit("never")
        stuck.release()
        release.wait()

    @cell.method
    def hang_later(ctx):
        ctx.set_alarm("a", hang, delay=0)

    @cell.method
    def relay(ctx):
        for number in range(3):
            ctx.send(f"sleeper {number}", ring)
        ctx.send("healthy", ring_later)

    @cell.method
    def ring_later(ctx):
        ctx.set_alarm("a", ring, delay=0)

    @cell.method
    def ring(ctx):
        ctx.emit("rang")

    async def call_in_vain(session):
        with pytest.raises(TransportError, match="closed"):
            await hang(session)

    limits = Limits(shutdown_grace_seconds=0, method_seconds=0.5, awake_sessions=110)
    try:
        async with trio.open_nursery() as nursery:
            async with cellkeep.open_runtime(tmp_path, cells=[cell], limits=limits) as runtime:
                for number in range(66):
                    nursery.start_soon(call_in_vain, runtime.session(f"caller {number}"))
                # Beside all those starting at once, a method might miss its half second.
                for _ in range(66):
                    await trio.to_thread.run_sync(stuck.acquire)
                for number in range(33):
                    await hang_later(runtime.session(f"sleeper {number}"))
                    await trio.to_thread.run_sync(stuck.acquire)
                await relay(runtime.session("sender"))
                await until(runtime.session("healthy").events(), "custom", name="rang")
            assert "still running after method_seconds" in caplog.text
    finally:
        release.set()
    assert not any("never" in line for line in dump(tmp_path))


def test_blocking_and_asyncio_programs_call_methods_too(tmp_path):
    import asyncio

    from cellkeep import aio

    async def main():
        async with aio.open_runtime(tmp_path, cells=[account]) as runtime:
            return await deposit(runtime.session("s"), 2)

    with cellkeep.open_runtime_blocking(tmp_path, cells=[account]) as runtime:
        assert deposit(runtime.session("s"), 1) == 1
    assert asyncio.run(main()) == 3


async def _awaits(ctx): ...
def _yields(ctx):
    yield


def _no_ctx(value: int): ...
def _tools_ctx(ctx: ToolContext): ...
def _odd_type(ctx, lock: threading.Thread): ...


@pytest.mark.parametrize(
    ("define", "complaint"),
    [
        (lambda: Cell("a.b"), "cannot name a cell"),
        (lambda: Cell("c", migrations="CREATE TABLE t (x)"), "must be a list"),
        (lambda: Cell("c", migrations=[7]), "Migration 1"),
        (lambda: Cell("c").method(_awaits), "plain function"),
        (lambda: Cell("c").method(_yields), "plain function"),
        (lambda: Cell("c").method(_no_ctx), "first parameter"),
        (lambda: Cell("c").method(_tools_ctx), "first parameter"),
        (lambda: Cell("c").method(_odd_type), "cannot be a method"),
        (lambda: Cell("c").on_connect(_awaits), "plain function"),
        (lambda: [cell.method(_touch) for cell in [Cell("c")] * 2], "Two methods"),
        (lambda: Agent("a", "demo", tools=[deposit]), "as_tool"),
    ],
)
def test_a_bad_definition_is_refused_at_once(define, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        define()
