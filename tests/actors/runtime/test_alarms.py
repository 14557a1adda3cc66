import pytest
import trio

from cellkeep import InvalidRequestError, Limits, ToolContext
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, hangs_on, scripted, stored_events, transcript

AGENT = scripted(hangs_on("wait"), each_turn=True)
HOUR = 3600


async def firings(session, since):
    events = await stored_events(session)
    return [round(e.time - since) for e in events if e.type == "run_started" and e.entry == "alarm"]


@pytest.mark.parametrize(
    ("schedule", "hours"),
    [
        ({"delay": HOUR}, [1]),
        ({"at": "2030-01-01T05:00:00+02:00"}, [3]),
        ({"at": "2030-01-01T05:00:00", "timezone": "Europe/Paris"}, [4]),
        ({"at": "2020-01-01T00:00:00Z"}, [0]),
        ({"every": 20 * HOUR}, [20, 40]),
        ({"cron": "0 9 * * *", "timezone": "America/New_York"}, [14, 38]),
    ],
)
async def test_schedules(autojump_clock, schedule, hours):
    async with open_test_runtime([AGENT]) as runtime:
        session, began = runtime.session("s"), runtime.now()
        await session.set_alarm("a", "ring", **schedule)
        await trio.sleep(48 * HOUR)
        assert await firings(session, began) == [hour * HOUR for hour in hours]


@pytest.mark.parametrize(
    ("schedule", "complaint"),
    [
        ({}, "exactly one"),
        ({"delay": 1, "every": 1}, "exactly one"),
        ({"every": 0}, "every"),
        ({"at": "tomorrow"}, "at"),
        ({"at": "2030-01-01T05:00:00"}, "no offset"),
        ({"cron": "0 9 * *"}, "cron"),
        ({"cron": "* * * * *", "timezone": "Paris"}, "time zone"),
    ],
)
async def test_bad_schedules_are_explained(autojump_clock, schedule, complaint):
    async with open_test_runtime([AGENT]) as runtime:
        with pytest.raises(InvalidRequestError, match=complaint):
            await runtime.session("s").set_alarm("a", "ring", **schedule)


async def test_repeats_missed_while_down_fire_once_with_no_client(autojump_clock):
    async with open_test_runtime([AGENT]) as runtime:
        session, began = runtime.session("s"), runtime.now()
        await session.set_alarm("a", "ring", every=100)
        await trio.sleep(50)
        await runtime.crash(down_for=1000)
        await trio.sleep(60)
        assert await firings(session, began) == [1050, 1100]


async def test_repeats_collapse_behind_a_long_turn(autojump_clock):
    async with open_test_runtime([AGENT]) as runtime:
        session = runtime.session("s")
        await session.set_alarm("a", "ring", every=10)
        await session.execute("wait")
        await trio.sleep(505)
        assert len((await session.snapshot()).queued) == 1


async def test_setting_one_name_on_200_wakes_leaves_one_alarm(autojump_clock):
    async with open_test_runtime([AGENT], limits=Limits(idle_seconds=0)) as runtime:
        session = runtime.session("s")
        for _ in range(200):
            await session.set_alarm("a", "ring", delay=HOUR)
            await trio.sleep(1)
        assert len((await session.snapshot()).alarms) == 1
        await trio.sleep(2 * HOUR)
        assert await transcript(session) == [("user", "ring"), ("assistant", "done")]


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_tool_s_alarm_lands_once_through_a_crash_and_can_be_cancelled(autojump_clock, when):
    async def remind(ctx: ToolContext) -> None:
        ctx.set_alarm("kept", "ring", delay=10)
        ctx.set_alarm("dropped", "never", delay=10)

    async with open_test_runtime(
        [scripted(call("remind"), "set", "rang", tools=[remind])]
    ) as runtime:
        session = runtime.session("s")
        await finish(session)
        assert (await session.cancel_alarm("dropped")).cancelled
        runtime.crash_at(1, when)
        await trio.sleep(100)
        assert runtime.crashes == 1
        assert (await transcript(session))[4:] == [("user", "ring"), ("assistant", "rang")]
