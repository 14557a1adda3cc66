"""Failures that come from the app's own code and deploys, which must jam nothing and lose nothing."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import secrets
import sqlite3

import pytest
import trio

from cellkeep import Agent, Cell, CellContext, Limits, MethodError, StorageError
from cellkeep.testing import call, open_test_runtime
from tests.actors.cells.bank import account, balance, deposit, transfer
from tests.support.helpers import finish, scripted, stored_events

TABLE = "CREATE TABLE log (x)"


def logging_cell(*migrations):
    cell = Cell("c", [TABLE, *migrations])

    @cell.method
    def run(ctx: CellContext, sql: str) -> list:
        return [row[0] for row in ctx.sql(sql)]

    @cell.method
    def arrange(ctx: CellContext, to: str) -> None:
        ctx.send(to, run, sql="INSERT INTO log VALUES ('sent')")
        ctx.set_alarm("a", run, {"sql": "INSERT INTO log VALUES ('rang')"}, at=ctx.now + 10)

    return cell, run


@pytest.mark.parametrize("is_caught", [False, True])
@pytest.mark.parametrize("padding", range(8))
async def test_p12_a_method_that_overflows_the_stack_changes_nothing(padding, is_caught):
    cell, run = logging_cell()

    @cell.method
    def walk(ctx: CellContext) -> None:
        run(ctx, "INSERT INTO log VALUES (1)")
        walk(ctx)

    def padded(ctx, count):
        return padded(ctx, count - 1) if count else walk(ctx)

    @cell.method
    def pay(ctx: CellContext) -> None:
        with contextlib.suppress(*[RecursionError] * is_caught):
            padded(ctx, padding)

    agent = scripted(call("pay"), "done", tools=[pay.as_tool()])
    async with open_test_runtime([agent]) as runtime:
        await run(session := runtime.session("s"), "INSERT INTO log VALUES ('first')")
        await finish(session)
        assert await run(session, "SELECT x FROM log") == ["first"]


async def test_a_method_s_private_error_reaches_no_message_and_no_result():
    cell = Cell("c")

    @cell.method
    def leak(ctx: CellContext) -> None:
        raise KeyError("a secret")

    agents = [
        scripted(call("leak"), "done", tools=[leak.as_tool()]),
        Agent("job", run=functools.partial(call_it, leak)),
    ]
    async with open_test_runtime(agents) as runtime:
        session = runtime.session("s")
        for agent in ("bot", "job"):
            await (await session.execute("go", agent=agent)).result()
        stored = repr(await stored_events(session))
        assert (stored.count("The method failed."), stored.count("secret")) == (2, 0)


async def call_it(method, ctx, input):
    await method(ctx)


@pytest.mark.parametrize("wrong", [[], ["SELECT 2"], ["SELECT 1", "SELEC"]])
async def test_sends_and_alarms_wait_while_the_code_s_migrations_do_not_fit(
    tmp_path, autojump_clock, wrong
):
    cell, run = logging_cell("SELECT 1")
    async with open_test_runtime(cells=[cell], path=tmp_path) as runtime:
        runtime.crash_at(2, "before")
        runtime._survivor.down_for = 1000
        await runtime.session("s").invoke("c.arrange", {"to": "s"})
        await trio.sleep(1)
    async with open_test_runtime(cells=[logging_cell(*wrong)[0]], path=tmp_path):
        await trio.sleep(200)
    async with open_test_runtime(cells=[cell], path=tmp_path) as runtime:
        await trio.sleep(300)
        assert await run(runtime.session("s"), "SELECT x FROM log") == ["sent", "rang"]


@pytest.mark.parametrize("culprit", ["validator", "another database"])
async def test_an_alarm_that_fails_outside_its_method_holds_up_no_other(autojump_clock, culprit):
    (cell, run), tiers = logging_cell(), {"gold": 1}

    @dataclasses.dataclass
    class Order:
        tier: str

        def __post_init__(self):
            tiers[self.tier]

    @cell.method
    def ship(ctx: CellContext, order: Order) -> None:
        look_up(ctx)

    @cell.method
    def look_up(ctx: CellContext) -> None:
        sqlite3.connect("file:no/such/file?mode=ro", uri=True)

    @cell.method
    def plan(ctx: CellContext) -> None:
        ctx.set_alarm("bad", ship, {"order": Order("gold")}, delay=datetime.timedelta(seconds=5))

    async with open_test_runtime(cells=[cell]) as runtime:
        await plan(session := runtime.session("s"))
        await session.invoke("c.arrange", {"to": "other"})
        if culprit == "validator":
            tiers.clear()
        await trio.sleep(200)
        assert await run(session, "SELECT x FROM log") == ["rang"]
        assert [alarm.failures for alarm in (await session.snapshot()).alarms] == [7]


async def test_a_full_file_can_still_be_migrated_and_emptied(tmp_path):
    search, limits = "CREATE VIRTUAL TABLE search USING fts5(x)", Limits(cell_bytes=300_000)
    cell, run = logging_cell(search)
    async with open_test_runtime(cells=[cell], limits=limits, path=tmp_path) as runtime:
        with contextlib.suppress(MethodError):
            for table in itertools.cycle(["log", "search"]):
                words = " ".join(secrets.token_hex(4) for _ in range(300))
                await run(runtime.session("s"), f"INSERT INTO {table} VALUES ('{words}')")
    cell, run = logging_cell(search, "CREATE INDEX by_x ON log (x)")
    async with open_test_runtime(cells=[cell], limits=limits, path=tmp_path) as runtime:
        session = runtime.session("s")
        assert await run(session, "SELECT count(*) > 10 FROM search") == [1]
        with pytest.raises(MethodError, match="cell_bytes"):
            await run(session, "INSERT INTO log VALUES (zeroblob(50000))")
        for table in ("search", "log"):
            await run(session, f"DELETE FROM {table}")
        await run(session, "INSERT INTO log VALUES (zeroblob(50000))")


async def test_a_socket_that_outlives_its_session_does_not_bring_it_back():
    cell, run = logging_cell()
    cell.on_disconnect(lambda ctx: ctx.emit("left"))
    async with open_test_runtime(cells=[cell]) as runtime:
        session = runtime.session("s")
        async with runtime.connection("s"):
            await run(session, "INSERT INTO log VALUES (1)")
        assert [event.name for event in await stored_events(session)] == ["left"]
        async with runtime.connection("s"):
            await session.delete()
        assert (await session.snapshot()).epoch is None


@pytest.mark.parametrize("when", ["before", "after"])
async def test_p12_a_refused_send_is_made_good_once(autojump_clock, when):
    cell, run = logging_cell()

    @cell.on_send_refused
    def refund(ctx: CellContext, refusal) -> None:
        ctx.sql("INSERT INTO log VALUES (?)", f"{refusal.to}: {refusal.error.cause}")

    async with open_test_runtime(cells=[cell, account]) as runtime:
        await deposit(runtime.session("bank"), 1)
        runtime.crash_at(2, when)
        await runtime.session("s").invoke("c.arrange", {"to": "bank"})
        await trio.sleep(5)
        assert await run(runtime.session("s"), "SELECT x FROM log") == ["bank: wrong_cell"]
        assert runtime.crashes == 1


async def test_numbers_as_keys_and_a_value_that_is_too_large():
    cell, run = logging_cell()

    @cell.method
    def shift(ctx: CellContext, seats: dict[int, str]) -> dict[int, str]:
        return {number + 1: name for number, name in seats.items()}

    async with open_test_runtime(cells=[cell], limits=Limits(query_bytes=10_000)) as runtime:
        assert await shift(runtime.session("s"), {1: "a"}) == {2: "a"}
        with pytest.raises(MethodError) as raised:
            await run(runtime.session("s"), "SELECT hex(zeroblob(20000))")
        assert raised.value.cause == "too_large"


async def test_p12_on_a_full_disk_a_session_that_owes_a_send_is_not_deleted(autojump_clock):
    def full(file, batch):
        raise StorageError("Full.", cause="disk_full", retryable=True)

    async with open_test_runtime(cells=[account]) as runtime:
        await deposit(sender := runtime.session("a"), 5)
        await transfer(sender, "b", 5)
        runtime._platform.commit = full
        with pytest.raises(StorageError):
            await sender.delete()
        del runtime._platform.commit
        await trio.sleep(5)
        assert await balance(runtime.session("b")) == 5
