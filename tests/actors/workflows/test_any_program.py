"""P13: wherever a workflow is disturbed, it does and returns what an undisturbed run does."""

import os
import re

import pytest

from cellkeep.testing import open_test_runtime
from tests.actors.workflows import programs
from tests.actors.workflows.conftest import OnAsyncio, OnTrio
from tests.support.helpers import stored_events, transcript

SEEDS = int(os.environ.get("CELLKEEP_TEST_SEEDS", 10))
CASES = [(OnTrio, seed) for seed in range(SEEDS)]
CASES += [(OnAsyncio, seed) for seed in range(SEEDS, SEEDS + max(1, SEEDS // 4))]


async def outcome_of(on, program, *, crash=None, suspend_at=None, stop_at=None):
    """All that can be seen of a run, its leaves' labels, and its number of commits."""
    world, labels, stops = programs.World(), {}, [stop_at]

    async def pause(ctx, label):
        labels[label] = None
        if label == suspend_at:
            await ctx.sleep(100, key="pause")
        if label in stops:
            stops.clear()
            stopping.append(True)
            await on.sleep(1000)

    async def flow(ctx, input):
        return repr(await programs.Player(on, ctx, pause).play(program))

    stopping, agents = [], [on.agent(flow, tools=[programs.quote])]
    async with open_test_runtime(agents, cells=[programs.till], deps=world) as runtime:
        if crash:
            runtime.crash_at(*crash)
        turn = await (session := runtime.session("s")).execute("go")
        if stop_at:
            while not stopping:
                await runtime.skip(10)
            await session.interrupt()
            turn = await session.resume()
        result, commits = await turn.result(), runtime.commits
        shared, said = runtime.session("shared"), await transcript(session)
        seen = {
            "output": result.error.message if result.error else result.output,
            "effects": sorted(world.effects.values()),
            "repeated": world.repeated,
            "state": sorted((await session.snapshot()).state.get("done", [])),
            "events": sorted(e.data for e in await stored_events(session) if e.type == "custom"),
            "text": sorted(re.findall(r"\[n[\d.]+\]", "".join(text for _, text in said))),
            "facts": sorted(fact.subject for fact in (await shared.fact_log()).facts),
            "count": (await shared.read_document("count")).value,
            "booked": await programs.booked(runtime.session("till")),
        }
    return seen, list(labels), commits


@pytest.mark.timeout(400)  # On asyncio, each jump of the virtual clock takes real time.
@pytest.mark.parametrize(("library", "seed"), CASES)
@pytest.mark.slow
async def test_p13_a_crash_a_suspension_or_a_stop_changes_nothing(autojump_clock, library, seed):
    on, program = library(), programs.draw(seed)
    expected, labels, commits = await outcome_of(on, program)
    assert expected["output"].startswith("["), expected["output"]
    # A stop makes a tool that is at work `unknown`.
    may_stop = all(leaf[0] != "call" for leaf in programs.leaves_of(program))
    crashes = [(commit, when) for commit in range(1, commits + 1) for when in ("before", "after")]
    for how, places in {
        "crash": crashes,
        "suspend_at": labels,
        "stop_at": labels * may_stop,
    }.items():
        for place in places:
            seen, _, _ = await outcome_of(on, program, **{how: place})
            assert seen == expected, f"{how} {place} in {program}"


async def test_p13_what_the_rule_cannot_tell_apart_is_refused_on_the_first_run(on, autojump_clock):
    program = [("step", "n0", 0), ("twins", "n1"), ("step", "n2", 0)]
    seen, _, _ = await outcome_of(on, program)
    assert ("key=" in seen["output"], seen["effects"]) == (True, ["n0"])
