import json
import statistics
import sys
import time

import trio
from cellkeep_app import bench
from workload import DELTA, QUESTION, arguments, report

from cellkeep import open_runtime


async def main():
    folder, at_once, in_a_row, turns = arguments()
    deltas, lags = 0, []

    async def converse(lane):
        nonlocal deltas
        for number in range(in_a_row):
            session = runtime.session(f"{lane}-{number}")
            for _ in range(turns):
                async for event in (await session.execute(QUESTION)).events():
                    if event.type in ("text_delta", "partial"):
                        deltas += len(event.text) // len(DELTA)

    async def watch_the_loop():
        while "slow-disk" in sys.argv:
            due = trio.current_time() + 0.005
            await trio.sleep_until(due)
            lags.append(trio.current_time() - due)

    async with open_runtime(folder, [bench], sync="no-sync" not in sys.argv) as runtime:
        async with trio.open_nursery() as watching:
            watching.start_soon(watch_the_loop)
            began = time.perf_counter()
            async with trio.open_nursery() as nursery:
                for lane in range(at_once):
                    nursery.start_soon(converse, lane)
            seconds = time.perf_counter() - began
            watching.cancel_scope.cancel()
        stored = sum(info.message_count for info in (await runtime.sessions(limit=1000)).sessions)
    report(seconds, deltas, stored)
    if lags:
        print(
            json.dumps(
                {
                    "lag_p50": statistics.median(lags),
                    "lag_p99": statistics.quantiles(lags, n=100)[98],
                }
            )
        )


trio.run(main)
