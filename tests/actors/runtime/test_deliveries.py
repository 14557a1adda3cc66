"""A send, an alarm or a hook that was accepted is never dropped."""

import pytest
import trio

from cellkeep import Agent, Cell, Hooks, MethodError, OverloadedError
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.support.helpers import finish, scripted

DAY = 86400
account, bugs = Cell("account"), set()


@pytest.fixture(autouse=True)
def _no_bugs():
    bugs.clear()


@account.method
def credit(ctx, cents: int) -> None:
    if cents in bugs:
        raise NameError("cnets")
    if cents < 0:
        raise MethodError("No.")
    ctx.update_state(lambda state: state.setdefault("got", []).append(cents))


@account.method
def pay(ctx, amounts: list[int]) -> None:
    for cents in amounts:
        ctx.send("to", credit, cents=cents)


@account.method
def pay_later(ctx, cents: int, every: float | None = None) -> None:
    ctx.set_alarm("pay", credit, {"cents": cents}, every=every, delay=None if every else 1)


@account.on_send_refused
def refund(ctx, refused) -> None:
    if "refund" in bugs:
        raise NameError("refnud")
    ctx.update_state(lambda state: state.setdefault("got", []).append(refused.arguments["cents"]))


async def got(runtime, id):
    return (await runtime.session(id).snapshot()).state.get("got", [])


@pytest.mark.parametrize(
    ("bug", "landed", "refunded"), [(2, [1, 2, 3], [-1]), ("refund", [1, 2, 3], [-1])]
)
async def test_sends_outlast_a_bad_deploy_in_order(autojump_clock, bug, landed, refunded):
    async def scenario(runtime):
        bugs.add(bug)
        await pay(runtime.session("from"), [1, 2, -1, 3])
        await runtime.skip(20)
        assert 3 not in await got(runtime, "to")
        bugs.clear()
        await runtime.restart()
        await runtime.skip(100)
        assert (await got(runtime, "to"), await got(runtime, "from")) == (landed, refunded)
        assert (await runtime.session("from").deliveries()).deliveries == ()

    assert await crash_everywhere(scenario, cells=[account])


@pytest.mark.parametrize(
    ("choice", "landed", "refunded"), [("retry", [1, 2], []), ("drop", [2], [1])]
)
@pytest.mark.slow
async def test_a_send_is_parked_after_three_days(autojump_clock, caplog, choice, landed, refunded):
    bugs.add(1)
    async with open_test_runtime(cells=[account]) as runtime:
        await pay(session := runtime.session("from"), [1, 2])
        await runtime.skip(3 * DAY - 3600)
        assert (await session.deliveries()).deliveries[0].due is not None
        await runtime.skip(7200)
        bugs.clear()
        await runtime.restart()
        await runtime.skip(DAY)
        (parked,) = (await session.deliveries()).deliveries
        assert (parked.kind, parked.to, parked.due, await got(runtime, "to")) == (
            "send",
            "to",
            None,
            [],
        )
        assert "cnets" in parked.error.message
        assert parked.id in caplog.text
        assert not (await session.delete(idle_for=0)).deleted
        await getattr(session, f"{choice}_delivery")(parked.id)
        await runtime.skip(10)
        assert (await got(runtime, "to"), await got(runtime, "from")) == (landed, refunded)


async def test_a_deleted_sender_stays_until_its_send_has_landed(autojump_clock):
    bugs.add(1)
    async with open_test_runtime(cells=[account]) as runtime:
        await pay(session := runtime.session("from"), [1])
        await runtime.skip(10)
        with pytest.raises(OverloadedError, match="deletion has begun"):
            await session.delete()
        bugs.clear()
        await runtime.restart()
        await runtime.skip(100)
        assert await got(runtime, "to") == [1]
        assert [each.id for each in (await runtime.sessions()).sessions] == ["to"]


async def test_a_deleted_sender_goes_once_its_send_is_dropped(autojump_clock):
    bugs.add(1)
    async with open_test_runtime(cells=[account]) as runtime:
        await pay(session := runtime.session("from"), [1])
        await runtime.skip(10)
        with pytest.raises(OverloadedError):
            await session.delete()
        await session.drop_delivery((await session.deliveries()).deliveries[0].id)
        await runtime.skip(1)
        assert (await runtime.sessions()).sessions == ()


async def test_a_parked_alarm_rings_once_when_it_is_retried(autojump_clock):
    bugs.add(1)
    async with open_test_runtime(cells=[account]) as runtime:
        await pay_later(session := runtime.session("s"), 1)
        await runtime.skip(4 * DAY)
        bugs.clear()
        (parked,) = (await session.deliveries()).deliveries
        await session.retry_delivery(parked.id)
        await runtime.skip(DAY)
        assert (await got(runtime, "s"), (await session.deliveries()).deliveries) == ([1], ())


async def test_a_repeating_alarm_that_is_set_again_keeps_its_beat(autojump_clock):
    async with open_test_runtime(cells=[account]) as runtime:
        for number in range(6):
            await pay_later(runtime.session("s"), number, every=100)
            await runtime.skip(45)
        assert await got(runtime, "s") == [2, 4]


async def test_an_alarm_that_is_cancelled_first_starts_anew(autojump_clock):
    async def restart(ctx, input):
        ctx.cancel_alarm("beat")
        ctx.set_alarm("beat", "ring", every=100)

    async with open_test_runtime([Agent("restart", run=restart)]) as runtime:
        for _ in range(6):
            await finish(session := runtime.session("s"))
            await runtime.skip(45)
        assert {run.entry for run in (await session.runs()).runs} == {"execute"}


async def test_a_hook_is_called_until_it_returns_and_never_twice_at_once(autojump_clock):
    calls = []

    async def on_complete(result):
        calls.append(result.run_id)
        await trio.sleep(100)
        if len(calls) < 3:
            raise OSError

    async with open_test_runtime([scripted("ok", hooks=Hooks(on_complete=on_complete))]) as runtime:
        result = await finish(session := runtime.session("s"))
        await runtime.skip(99)
        assert len(calls) == 1
        await runtime.skip(DAY)
        assert (calls, (await session.deliveries()).deliveries) == ([result.run_id] * 3, ())


async def test_no_crash_loses_a_hook(autojump_clock):
    heard = []

    async def on_complete(result):
        heard.append(result.text)

    async def scenario(runtime):
        heard.clear()
        await finish(runtime.session("s"))
        await runtime.skip(60)
        assert heard in (["ok"], ["ok"] * 2)

    assert await crash_everywhere(scenario, [scripted("ok", hooks=Hooks(on_complete=on_complete))])


async def test_a_failing_send_does_not_hold_up_a_sub_agent_s_result(autojump_clock):
    bugs.add(1)
    child = scripted(call("pay", amounts=[1]), "paid", name="child", tools=[pay.as_tool()])
    bot = scripted(call("child", input="x"), "done", tools=[child.as_tool()])
    async with open_test_runtime([bot], cells=[account]) as runtime:
        with trio.fail_after(60):
            assert (await finish(runtime.session("to"))).text == "done"


async def test_a_failed_send_can_be_dropped_after_its_cell_has_gone(autojump_clock, tmp_path):
    bugs.add(1)
    async with open_test_runtime(cells=[account], path=tmp_path) as runtime:
        await pay(runtime.session("from"), [1])
        await runtime.skip(1)
    async with open_test_runtime([scripted("ok")], path=tmp_path) as runtime:
        await runtime.skip(1000.5)
        (failed,) = (await (session := runtime.session("from")).deliveries()).deliveries
        assert (await session.drop_delivery(failed.id)).deliveries == ()
