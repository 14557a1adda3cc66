import shutil

import pytest
import trio

from cellkeep import Cell, CellContext, Limits, MethodError
from cellkeep.testing import open_test_runtime
from tests.actors.cells.bank import account, balance, deposit, labels, transfer
from tests.support.helpers import forever, scripted, stored_events

timer = Cell("timer", migrations=["CREATE TABLE rings (time)"])


@timer.method
def ring(ctx: CellContext, fails_until: float = 0) -> None:
    ctx.sql("INSERT INTO rings VALUES (?)", ctx.now)
    if ctx.now < fails_until:
        raise MethodError("Not yet.")


@timer.method
def wind(ctx: CellContext, arguments: dict, when: dict) -> None:
    ctx.set_alarm("bell", ring, arguments, **when)


@timer.method
def unwind(ctx: CellContext) -> bool:
    return ctx.cancel_alarm("bell")


@timer.method
def rings(ctx: CellContext, since: float) -> list[int]:
    return [round(row["time"] - since) for row in ctx.sql("SELECT time FROM rings")]


@timer.method
def send_all(ctx: CellContext, to: str, amounts: list[int]) -> None:
    for cents in amounts:
        ctx.send(to, "account.deposit", cents=cents, label=str(cents))


@pytest.mark.parametrize("when", ["before", "after"])
async def test_p12_an_alarm_calls_its_method_once_even_during_a_turn(when, autojump_clock):
    async with open_test_runtime([scripted(forever)], cells=[timer]) as runtime:
        session, start = runtime.session("s"), runtime.now()
        await session.execute("wait")
        await wind(session, {}, {"every": 100})
        runtime.crash_at(1, when)
        await trio.sleep(350)
        assert await unwind(session)
        await trio.sleep(200)
        assert (runtime.crashes, await rings(session, start)) == (1, [100, 200, 300])
        assert (await session.snapshot()).status == "active"


@pytest.mark.parametrize(("fails_for", "expected"), [(15, [16]), (1000, [1032]), (4 * 86400, [])])
async def test_a_failing_alarm_is_tried_again_and_then_recorded(
    fails_for, expected, autojump_clock
):
    async with open_test_runtime(cells=[timer]) as runtime:
        session, start = runtime.session("s"), runtime.now()
        await wind(session, {"fails_until": start + fails_for}, {"delay": 10})
        await trio.sleep(11)
        await runtime.crash()
        await trio.sleep(4 * 86400)
        assert await rings(session, start) == expected
        failed = [e for e in await stored_events(session) if e.type == "alarm_failed"]
        assert [(e.name, e.error.message) for e in failed] == [("bell", "Not yet.")] * (
            not expected
        )
        assert not (await session.snapshot()).alarms


async def test_a_later_call_is_checked_when_it_is_arranged():
    async with open_test_runtime(cells=[timer]) as runtime:
        session = runtime.session("s")
        with pytest.raises(MethodError, match="unknown argument 'typo'"):
            await wind(session, {"typo": 1}, {"delay": 1})
        with pytest.raises(MethodError, match="exactly one of"):
            await wind(session, {}, {})
        with pytest.raises(MethodError, match="no cell"):
            await send_all(session, "b", [1])


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, 6))
async def test_p12_sends_land_once_and_in_order_whichever_side_crashes(
    commit, when, autojump_clock
):
    async with open_test_runtime(cells=[timer, account]) as runtime:
        runtime.crash_at(commit, when)
        await send_all(runtime.session("a"), "b", [1, 2, -100, 3, 200])
        await trio.sleep(10)
        assert (runtime.crashes, await labels(runtime.session("b"))) == (1, ["1", "2", "3", "200"])
        (refused,) = await stored_events(runtime.session("a"))
        assert (refused.type, refused.to, refused.arguments["cents"]) == ("send_refused", "b", -100)
        assert refused.error.cause == "overdrawn"


async def test_many_sends_pass_through_a_small_pool_and_a_session_may_send_to_itself(
    autojump_clock,
):
    async with open_test_runtime(
        cells=[timer, account], limits=Limits(awake_sessions=2)
    ) as runtime:
        await send_all(runtime.session("a"), "b", list(range(300)))
        await trio.sleep(10)
        bank = runtime.session("b")
        assert await labels(bank) == list(map(str, range(300)))
        await transfer(bank, "b", 5)
        await trio.sleep(10)
        assert (await labels(bank))[300:] == ["out transfer", "in transfer"]


async def test_a_session_that_is_deleted_still_delivers_what_it_sent(autojump_clock):
    async with open_test_runtime(cells=[account]) as runtime:
        for expected in (5, 10):
            await deposit(payer := runtime.session("payer"), 5)
            await transfer(payer, "payee", 5)
            await payer.delete()
            assert await balance(runtime.session("payee")) == expected


async def test_a_send_and_an_alarm_wait_for_a_cell_that_a_deploy_left_out(tmp_path, autojump_clock):
    async with open_test_runtime(cells=[timer, account], path=tmp_path) as runtime:
        await wind(runtime.session("a"), {}, {"delay": 10})
        runtime.crash_at(2, "before")
        runtime._survivor.down_for = 1000
        await send_all(runtime.session("a"), "b", [1])
        await trio.sleep(1)
    async with open_test_runtime(path=tmp_path):
        await trio.sleep(300)
    async with open_test_runtime(cells=[timer, account], path=tmp_path) as runtime:
        await trio.sleep(400)
        assert await labels(runtime.session("b")) == ["1"]
        assert len(await rings(runtime.session("a"), 0)) == 1


async def test_a_sender_restored_from_an_older_copy_is_still_heard(tmp_path, autojump_clock):
    async with open_test_runtime(cells=[timer, account], path=tmp_path / "data") as runtime:
        await send_all(runtime.session("a"), "b", [1])
        await trio.sleep(100)
        (file,) = tmp_path.glob("data/sessions/*/a*.sqlite")
        shutil.copy(file, tmp_path / "older")
        await send_all(runtime.session("a"), "b", [2])
        await trio.sleep(100)
        shutil.copy(tmp_path / "older", file)
        await send_all(runtime.session("a"), "b", [3])
        await trio.sleep(100)
        assert await labels(runtime.session("b")) == ["1", "2", "3"]
