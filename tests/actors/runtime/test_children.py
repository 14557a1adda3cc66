import contextlib

import pytest
import trio

from cellkeep import AgentAlreadyRunningError, Limits, ModelError, OverloadedError, tool
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import (
    collect,
    finish,
    on_slow_disk,
    results,
    scripted,
    session_files,
    stored_events,
)


def boss(child, name="boss", times=1):
    return scripted(
        [call(child.name, input="work")] * times, "done", name=name, tools=[child.as_tool()]
    )


def worker(effects):
    async def work() -> None:
        effects.append("work")

    @tool(approval=True)
    async def publish() -> None:
        effects.append("publish")

    return scripted(
        call("work"), call("publish"), "published", name="worker", tools=[work, publish]
    )


async def children_of(runtime):
    return [info for info in (await runtime.sessions()).sessions if info.parent]


async def test_children_run_side_by_side_in_their_own_files_and_their_text_is_forwarded(
    autojump_clock, tmp_path
):
    agent = boss(scripted("a b c", delay=10, name="kid"), times=3)
    async with open_test_runtime([agent], path=tmp_path) as runtime:
        session, began = runtime.session("s"), runtime.now()
        turn = await session.execute("go")
        await trio.sleep(1)
        with pytest.raises(AgentAlreadyRunningError):
            await session.execute("A parent that waits for a working child is owned.")
        forwarded = {}
        async for event in turn.events():
            if event.type == "child_event" and event.event.type == "text_delta":
                forwarded[event.child] = forwarded.get(event.child, "") + event.event.text
        assert (
            list(forwarded.values()) == [r.result for r in await results(session)] == ["a b c"] * 3
        )
        assert runtime.now() - began == pytest.approx(30)
        assert len(session_files(tmp_path)) == 4
        await session.delete()
        assert (session_files(tmp_path), (await runtime.sessions()).sessions) == ([], ())


async def test_a_grandchild_s_approval_is_answered_at_the_top_after_a_restart(autojump_clock):
    effects = []
    async with open_test_runtime([boss(boss(worker(effects), "middle"))]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        (pending,) = (await turn.result()).pending
        assert (pending.name, pending.child) == ("publish", (await session.snapshot()).children[0])
        await runtime.crash()
        await session.submit(pending.call_id, approved=True)
        assert (await turn.result()).text == "done"
    assert effects == ["work", "publish"]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, 10))
async def test_a_crash_at_any_commit_leaves_one_child_and_a_finished_parent(
    autojump_clock, commit, when
):
    async with open_test_runtime([boss(scripted("found", name="kid"))]) as runtime:
        runtime.crash_at(commit, when)
        assert (await finish(runtime.session("s"))).text == "done"
        await trio.sleep(1)
        assert runtime.crashes == 1
        assert [result.result for result in await results(runtime.session("s"))] == ["found"]
        assert [info.message_count for info in await children_of(runtime)] == [2]


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_child_whose_parent_was_superseded_does_not_carry_on_after_a_crash(
    autojump_clock, depth
):
    effects = []

    @tool(on_crash="rerun")
    async def work() -> None:
        effects.append("attempt")
        await trio.sleep(100)

    agent = scripted(call("work"), "found", name="kid", tools=[work])
    for level in range(depth):
        agent = boss(agent, f"boss{level}")
    async with open_test_runtime([agent]) as runtime:
        session = runtime.session("s")
        await session.execute("go")
        await trio.sleep(1)
        runtime.crash_at(1, "after")
        await finish(session, "something else", on_busy="supersede")
        await trio.sleep(1000)
        assert effects == ["attempt"]
        assert [info.status for info in await children_of(runtime)] == ["interrupted"] * depth


async def test_p4_nothing_is_forwarded_once_the_parent_is_stopped(
    autojump_clock, tmp_path, nursery
):
    agent = boss(scripted("word " * 500, delay=0.1, name="kid"))
    async with on_slow_disk(tmp_path, [agent]) as (runtime, disk):
        session, seen = runtime.session("s"), []
        nursery.start_soon(collect, session.events(), seen)
        await session.execute("go")
        await trio.sleep(3)
        disk.before = 1  # The child streams on until its stop has been delivered.
        await session.interrupt()
        await trio.sleep(20)
        assert "child_event" in [event.type for event in seen]
        assert seen[-1] == (await stored_events(session))[-1]
        assert [info.status for info in await children_of(runtime)] == ["interrupted"]
        nursery.cancel_scope.cancel()


async def test_a_failed_child_and_one_too_deep_are_errors_for_the_model(autojump_clock):
    failing = boss(scripted(ModelError("No credit."), name="kid"), "failing")
    deep = boss(boss(scripted("never", name="leaf"), "middle"), "deep")
    async with open_test_runtime([failing, deep], limits=Limits(child_depth=1)) as runtime:
        await finish(runtime.session("a"))
        assert "No credit." in (await results(runtime.session("a")))[0].result
        await finish(runtime.session("b"), agent="deep")
        (middle,) = [info for info in await children_of(runtime) if info.parent == "b"]
        assert "only 1 deep" in (await results(runtime.session(middle.id)))[0].result


@pytest.mark.parametrize("places", [2, 4])
async def test_more_children_than_places_all_finish(autojump_clock, places):
    agent = boss(scripted("a b", delay=1, name="kid"), times=8)
    async with open_test_runtime([agent], limits=Limits(awake_sessions=places)) as runtime:
        await runtime.session("s").execute("go")
        await trio.sleep(200)
        assert [result.result for result in await results(runtime.session("s"))] == ["a b"] * 8


@pytest.mark.parametrize("commit", [1, 2, 3, 4])
async def test_a_delete_that_a_crash_cuts_short_is_finished_afterwards(
    autojump_clock, tmp_path, commit
):
    async with open_test_runtime([boss(boss(worker([]), "middle"))], path=tmp_path) as runtime:
        await finish(runtime.session("s"))
        await trio.sleep(1)
        runtime.crash_at(commit)
        with pytest.raises(Exception, match="closed"):
            await runtime.session("s").delete()
        await trio.sleep(10)
        assert session_files(tmp_path) == []


async def test_deleting_as_many_parents_as_there_are_places_finishes(autojump_clock, tmp_path):
    async def delete(id):
        with contextlib.suppress(OverloadedError):
            await runtime.session(id).delete()

    agents = [boss(scripted("found", name="kid"))]
    async with open_test_runtime(agents, path=tmp_path, limits=Limits(awake_sessions=3)) as runtime:
        for id in "abc":
            await finish(runtime.session(id))
        await trio.sleep(100)
        async with trio.open_nursery() as nursery:
            for id in "abc":
                nursery.start_soon(delete, id)
        await trio.sleep(100)
        assert session_files(tmp_path) == []
