"""Many suspended runs that fall due together, and one long replay: `run_sleepers.py FOLDER COUNT`."""

import json
import os
import sys
import time
from pathlib import Path

import trio
from workload import megabytes

from cellkeep import Agent, open_runtime
from cellkeep.actors.runtime.platform import Platform

DAY = 86400
folder, count = sys.argv[1], int(sys.argv[2])
# These come first, so that what threads and the allocator keep from any busy spell shows apart.
first = count // 10
due, woken = time.time() + DAY, []


async def nothing():
    pass


async def sleeper(ctx, input):
    await ctx.step("before", nothing)
    await ctx.sleep_until(due)
    woken.append(ctx.session_id)


async def long(ctx, input):
    for _ in range(int(input) // 10):
        for _ in range(9):
            await ctx.step("work", nothing)
        await ctx.sleep(0)
    await ctx.wait_for("go")


def used():
    return megabytes("VmRSS"), len(os.listdir("/proc/self/fd"))


async def all_asleep():
    while any(Path(folder).glob("sessions/*/*-wal")):
        await trio.sleep(0.5)


async def start_sleepers(runtime, numbers):
    async def lane():
        for number in numbers:
            await runtime.session(str(number)).execute("go")

    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(lane)
    await all_asleep()


async def wake_them_all(runtime):
    """The clock jumps a day. Meanwhile a neighbour writes, and one in five times to a new session."""
    Platform.now, waits = lambda self: time.time() + DAY, []
    while not woken:
        await trio.sleep(0.01)
    began = time.perf_counter()
    while len(woken) < first + count or not waits:
        asked = time.perf_counter()
        neighbour = runtime.session("quiet" if len(waits) % 5 else f"new {len(waits)}")
        await neighbour.add_fact("count", len(waits), author="neighbour")
        waits.append(1000 * (time.perf_counter() - asked))
        await trio.sleep(0.05)
    return {"seconds_to_wake": time.perf_counter() - began, "worst_wait": max(waits)}


async def seconds_to_replay(runtime, steps):
    turn = await (session := runtime.session(f"long {steps}")).execute(str(steps), agent="long")
    while (await session.snapshot(0)).status != "paused":
        await trio.sleep(0.2)
    began = time.perf_counter()
    await session.signal("go")
    assert (await turn.result()).status == "completed"
    return time.perf_counter() - began


async def main():
    agents = [Agent("sleeper", run=sleeper), Agent("long", run=long)]
    async with open_runtime(folder, agents) as runtime:
        await start_sleepers(runtime, iter([0]))
        fresh = used()
        await start_sleepers(runtime, iter(range(1, first)))
        warm = used()
        await start_sleepers(runtime, iter(range(first, first + count)))
        added = {
            "megabytes": used()[0] - warm[0],
            "megabytes_since_fresh": used()[0] - fresh[0],
            "descriptors": used()[1] - fresh[1],
        }
        print(json.dumps(added | await wake_them_all(runtime)))
        few, many = [await seconds_to_replay(runtime, steps) for steps in (count // 10, count)]
        print(json.dumps({"replay_seconds": many, "replay_ratio": many / few}))
    async with open_runtime(folder, agents) as runtime:
        for number in range(first + count):
            assert (await runtime.session(str(number)).snapshot(0)).status == "completed"


trio.run(main)
