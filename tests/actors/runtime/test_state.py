import pytest
import trio

from cellkeep import (
    AgentAlreadyRunningError,
    InvalidRequestError,
    Limits,
    RunSupersededError,
    StaleStateError,
    TooLargeError,
    ToolContext,
    classify_error,
)
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, forever, results, scripted, stored_events


async def test_save_state_checks_the_version_the_fence_and_the_value(autojump_clock):
    async with open_test_runtime([scripted(forever)], limits=Limits(state_bytes=50)) as runtime:
        session = runtime.session("s")
        assert (await session.save_state({"a": 1}, 0, fence="idle")).version == 1
        turn = await session.execute("go")
        with pytest.raises(StaleStateError) as stale:
            await session.save_state({}, 1)
        assert (stale.value.current_version, stale.value.current_value) == (2, {"a": 1})
        assert classify_error(stale.value) == "state_concurrency_conflict"
        for state, fence, error in [
            ({}, {"idle": True}, AgentAlreadyRunningError),
            ({}, {"run_id": "other"}, RunSupersededError),
            ("x" * 50, None, TooLargeError),
            (float("nan"), None, InvalidRequestError),
        ]:
            with pytest.raises(error):
                await session.save_state(state, 2, fence=fence)
        assert (await session.save_state([], 2, fence=turn.id)).version == 3


async def test_compare_and_set_status_has_one_winner_and_leaves_live_runs_alone(autojump_clock):
    async with open_test_runtime([scripted(forever)]) as runtime:
        session = runtime.session("s")
        await session.execute("go")
        assert not (await session.compare_and_set_status(["active"], "failed")).ok
        await session.interrupt()
        version = (await session.snapshot()).version
        outcomes = [await session.compare_and_set_status(["interrupted"], "failed") for _ in "ab"]
        assert [(o.ok, o.status, o.version) for o in outcomes] == [
            (True, "failed", version + 1),
            (False, "failed", version + 1),
        ]
        with pytest.raises(InvalidRequestError):
            await session.compare_and_set_status(["failed"], "active")


async def test_parallel_updates_all_land_and_a_tool_that_raises_changes_nothing(autojump_clock):
    def plain(ctx: ToolContext, fail: bool = False) -> object:
        ctx.update_state(lambda state: state.update(n=state.get("n", 0) + 1))
        ctx.emit("progress", {"half": True})
        assert not fail
        return ctx.state["n"] > 0

    async def awaited(ctx: ToolContext) -> None:
        await ctx.update_state(lambda state: {"n": state.get("n", 0) + 1})

    calls = [call("plain"), call("plain", fail=True), call("awaited")] * 3
    async with open_test_runtime([scripted(calls, "done", tools=[plain, awaited])]) as runtime:
        session = runtime.session("s")
        await finish(session)
        assert (await session.snapshot()).state == {"n": 6}
        customs = [event for event in await stored_events(session) if event.type == "custom"]
        assert [(event.name, event.data) for event in customs] == [("progress", {"half": True})] * 6


async def test_a_stale_save_fails_the_run_and_still_records_the_result(autojump_clock):
    async def slow_save(ctx: ToolContext) -> str:
        await trio.sleep(10)
        ctx.save_state({"by": "tool"}, version=ctx.version)
        return "did it"

    async with open_test_runtime([scripted(call("slow_save"), tools=[slow_save])]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        await trio.sleep(1)
        await session.save_state({"by": "caller"}, (await session.snapshot()).version)
        assert (await turn.result()).error.type == "StepCommitConflictError"
        assert [result.result for result in await results(session)] == ["did it"]
        assert (await session.snapshot()).state == {"by": "caller"}
