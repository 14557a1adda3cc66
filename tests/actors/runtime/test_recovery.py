import pytest
import trio

from cellkeep import Agent, Limits, OverloadedError, ToolContext, open_runtime, tool
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import (
    finish,
    forever,
    on_slow_disk,
    results,
    scripted,
    stored_events,
    transcript,
)


def payer(keys, **options):
    @tool(**options)
    async def pay(ctx: ToolContext) -> str:
        keys.append(ctx.idempotency_key)
        ctx.update_state(lambda state: {"paid": state.get("paid", 0) + 1})
        return "paid"

    return scripted(call("pay"), "done", tools=[pay])


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("commit", [1, 2, 3, 4])
@pytest.mark.parametrize("on_crash", ["report", "rerun"])
async def test_p8_a_crash_at_any_commit_gives_one_reply_and_no_second_effect(
    autojump_clock, on_crash, commit, when
):
    keys = []
    async with open_test_runtime([payer(keys, on_crash=on_crash)]) as runtime:
        session = runtime.session("s")
        runtime.crash_at(commit, when)
        assert (await finish(session)).text == "done"
        assert runtime.crashes == 1
        cut_off = (commit, when) in [(2, "after"), (3, "before")]
        outcome = "unknown" if cut_off and on_crash == "report" else "ok"
        assert await transcript(session) == [
            ("user", "go"),
            ("assistant", ""),
            ("tool", outcome),
            ("assistant", "done"),
        ]
        assert (await session.snapshot()).state == ({"paid": 1} if outcome == "ok" else {})
    attempts = {(2, "after"): 0, (3, "before"): 1}.get((commit, when), 0) + (outcome == "ok")
    assert len(keys) == attempts
    assert len(set(keys)) <= 1


async def test_p7_a_turn_goes_on_with_no_client(autojump_clock):
    agent = scripted("one two three", delay=1)
    async with open_test_runtime([agent]) as runtime:
        await runtime.session("s").execute("go")
        await trio.sleep(1.5)
        await runtime.crash()
        await trio.sleep(0.1)
        assert len(agent.model.requests) == 2
        await trio.sleep(5)
        events = await stored_events(runtime.session("s"))
    assert [(e.type, getattr(e, "entry", getattr(e, "reason", None))) for e in events] == [
        ("run_started", "execute"),
        ("message", None),
        ("run_terminated", "recovered"),
        ("run_started", "recover"),
        ("message", None),
        ("run_finished", None),
    ]


async def test_p7_a_turn_in_a_session_that_had_slept_goes_on_with_no_client(autojump_clock):
    agent = scripted("one two three", delay=1)
    async with open_test_runtime([agent]) as runtime:
        await runtime.session("s").save_state("earlier", 0)
        await runtime.restart()
        await trio.sleep(3600)  # Whatever the restart woke is asleep again.
        await runtime.session("s").execute("go")
        await trio.sleep(1.5)
        await runtime.crash()
        await trio.sleep(0.1)
        assert len(agent.model.requests) == 2


async def test_a_turn_that_kills_the_process_fails_after_the_bound_and_spares_its_neighbours(
    autojump_clock,
):
    async def poison(request, reply):
        await reply.text("token")
        await trio.sleep(1)
        await runtime.crash()

    agents = [scripted(poison, name="poison"), scripted("a b c d e", delay=1, name="slow")]
    async with open_test_runtime(agents) as runtime:
        neighbours = [await runtime.session(f"n{n}").execute("go", agent="slow") for n in range(4)]
        result = await finish(runtime.session("bad"), agent="poison")
        assert (result.error.cause, runtime.crashes) == ("recovery_exhausted", 4)
        assert [(await turn.result()).text for turn in neighbours] == ["a b c d e"] * 4


async def test_clean_shutdowns_do_not_count_against_the_bound(autojump_clock):
    async with open_test_runtime([scripted("a b c", delay=10)]) as runtime:
        turn = await runtime.session("s").execute("go")
        for stop in [runtime.restart] * 6 + [runtime.crash] * 3 + [runtime.restart] * 2:
            await trio.sleep(1)
            await stop()
        assert (await turn.result()).text == "a b c"


async def test_a_committed_step_resets_the_bound(autojump_clock):
    async def crash_now() -> None:
        await runtime.crash()

    async with open_test_runtime(
        [scripted(*[call("crash_now")] * 6, "done", tools=[crash_now])]
    ) as runtime:
        assert (await finish(runtime.session("s"))).text == "done"
        assert [r.outcome for r in await results(runtime.session("s"))] == ["unknown"] * 6


async def test_a_session_whose_agent_is_gone_is_left_and_reported(autojump_clock, tmp_path, caplog):
    async with open_test_runtime([scripted(forever)], path=tmp_path) as runtime:
        await runtime.session("s").execute("go", run_id="r")
    async with open_test_runtime([Agent("other", "demo")], path=tmp_path) as runtime:
        await trio.sleep(100)
        assert (await runtime.session("s").snapshot()).run.status == "running"
    assert "'bot', which is not registered" in caplog.text
    async with open_test_runtime([scripted("back")], path=tmp_path) as runtime:
        assert (await (await runtime.session("s").turn("r")).result()).text == "back"


async def test_idle_sessions_sleep_to_make_room_and_busy_ones_do_not(autojump_clock):
    agents = [scripted("hi", each_turn=True), scripted(forever, name="busy")]
    async with open_test_runtime(agents, limits=Limits(awake_sessions=3)) as runtime:
        for number in [*range(20), *range(20)]:
            await finish(runtime.session(f"s{number}"))
        listed = (await runtime.sessions()).sessions
        assert (sum(i.awake for i in listed), {i.message_count for i in listed}) == (3, {4})
        for number in range(3):
            await runtime.session(f"busy{number}").execute("go", agent="busy")
        with pytest.raises(OverloadedError, match="busy"):
            await runtime.session("s0").snapshot()


async def test_a_request_that_meets_a_session_falling_asleep_is_served(autojump_clock, tmp_path):
    limits = Limits(idle_seconds=1)
    async with on_slow_disk(tmp_path, [scripted("hi", each_turn=True)], limits) as (runtime, disk):
        session, disk.before = runtime.session("s"), 0.5
        for pause in (0.9, 1.0, 1.1, 1.5, 1.6):
            await finish(session)
            await trio.sleep(pause)
        assert len(await transcript(session)) == 10


async def test_p10_a_flood_is_refused_and_a_stop_gets_past_it(autojump_clock, tmp_path):
    async with on_slow_disk(tmp_path, [scripted(forever)], Limits(mailbox=5)) as (runtime, disk):
        session, refused = runtime.session("s"), []
        await session.execute("go")
        disk.before = 1

        async def read():
            try:
                await session.snapshot()
            except OverloadedError as error:
                refused.append(error.retryable)

        async with trio.open_nursery() as nursery:
            for _ in range(30):
                nursery.start_soon(read)
                await trio.sleep(0.01)
            assert refused == [True] * 24
            nursery.start_soon(runtime.session("other").snapshot)
            assert (await session.interrupt()).run.status == "interrupted"


async def test_leaving_the_runtime_gives_runs_their_grace_period(tmp_path):
    agents = [scripted("a b c", delay=0.01)]
    async with open_runtime(tmp_path, agents) as runtime:
        await runtime.session("s").execute("go")
    async with open_runtime(tmp_path, agents) as runtime:
        assert [run.status for run in (await runtime.session("s").runs()).runs] == ["completed"]


async def test_a_slow_last_attempt_holds_up_the_others_only_for_a_while(autojump_clock):
    agent = scripted(forever)
    async with open_test_runtime([agent]) as runtime:
        for id in "abc":
            await runtime.session(id).execute("go")
        for _ in range(3):
            await trio.sleep(1)
            await runtime.crash()
        await trio.sleep(1)
        assert len(agent.model.requests) == 10
        await trio.sleep(300)
        assert len(agent.model.requests) == 12


async def test_a_crash_during_a_restart_does_not_strand_the_test(autojump_clock):
    async with open_test_runtime([scripted(forever)]) as runtime:
        await runtime.session("s").execute("go")
        runtime.crash_at(1)  # The commit that notes a clean shutdown.
        with trio.fail_after(60):
            await runtime.restart()
        assert runtime.crashes == 1
