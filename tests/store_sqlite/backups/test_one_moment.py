"""Sessions that affect each other come back agreeing."""

import contextlib
import threading

import pytest
import trio

from cellkeep import Agent, open_runtime, open_runtime_blocking
from cellkeep.store_sqlite.disk import pause
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.maintenance import moment
from cellkeep.testing import open_test_runtime
from tests.actors.cells import bank
from tests.store_sqlite.backups.support import incremental, whole
from tests.support.helpers import finish
from tests.support.processes import succeeds, wait_for


async def total_in(folder, ids):
    async with open_test_runtime(cells=[bank.account], path=folder) as runtime:
        await runtime.skip(60)
        return sum([await bank.balance(runtime.session(id)) for id in ids])


@pytest.mark.parametrize("copy", [whole, incremental])
@pytest.mark.parametrize(("payer", "payee"), ["ab", "ba"])
@pytest.mark.parametrize("is_large", [False, True])
async def test_a_transfer_between_two_copies_is_in_both_or_neither(
    data, tmp_path, monkeypatch, copy, payer, payee, is_large, autojump_clock
):
    def after_the_first(*arguments):
        monkeypatch.setattr(moment, name, usual)
        result = usual(*arguments)
        bank.transfer(runtime.session(payer), payee, 30)
        threading.Event().wait(0.1)  # Time for the send to land, if anything would let it.
        return result

    name = "_stamp_of" if is_large else "copy_database"
    usual = getattr(moment, name)
    monkeypatch.setattr(moment, "_LARGE_BYTES", 0 if is_large else 2**40)
    with open_runtime_blocking(data, cells=[bank.account]) as runtime:
        for id in "ab":
            bank.deposit(runtime.session(id), 100)
        monkeypatch.setattr(moment, name, after_the_first)
        assert not copy(Folder(data), tmp_path / "copy").problems
        wait_for(lambda: bank.balance(runtime.session(payee)) == 130)
    succeeds("restore", tmp_path / "copy", "--data", tmp_path / "new")
    assert await total_in(tmp_path / "new", "ab") == 200


@pytest.mark.parametrize("copy", [whole, incremental])
async def test_a_send_that_was_on_its_way_as_the_pause_began_is_caught(
    data, tmp_path, monkeypatch, copy
):
    landing, may_land = threading.Event(), threading.Event()
    cell = type(bank.account)("account", ["CREATE TABLE entries (cents INTEGER)"])

    @cell.method
    def book(ctx, cents: int) -> None:
        ctx.sql("INSERT INTO entries VALUES (?)", cents)
        if cents == 30:
            landing.set()
            may_land.wait(10)

    @cell.method
    def pay(ctx) -> None:
        book(ctx, -30)
        ctx.send("a", book, cents=30)

    @cell.method
    def balance(ctx) -> int:
        return ctx.sql("SELECT sum(cents) FROM entries")[0][0]

    def and_let_it_land(source, target):
        monkeypatch.undo()
        head = moment.copy_database(source, target)
        written = runtime.sessions(search="b").sessions[0].updated_at
        may_land.set()
        wait_for(lambda: runtime.sessions(search="b").sessions[0].updated_at != written)
        return head

    with open_runtime_blocking(data, cells=[cell]) as runtime:
        for id in "ab":
            book(runtime.session(id), 100)
        pay(runtime.session("b"))
        landing.wait(10)
        monkeypatch.setattr(moment, "copy_database", and_let_it_land)
        assert not copy(Folder(data), tmp_path / "copy").problems
    succeeds("restore", tmp_path / "copy", "--data", tmp_path / "new")
    async with open_test_runtime(cells=[cell], path=tmp_path / "new") as runtime:
        assert [await balance(runtime.session(id)) for id in "ab"] == [130, 70]


async def test_a_pause_holds_back_only_what_goes_between_sessions(data):
    async def run(ctx, input):
        await ctx.board(input).add_fact("seen", True)

    async with open_runtime(data, [Agent("bot", run=run)]) as runtime:
        with contextlib.ExitStack() as paused:
            paused.enter_context(pause.of_exchanges(Folder(data)))
            waiting = await runtime.session("a").execute("board")
            assert (await finish(runtime.session("b"), "b")).status == "completed"
            await trio.testing.wait_all_tasks_blocked()
            assert not (await runtime.session("board").facts()).view
        assert (await waiting.result()).status == "completed"
