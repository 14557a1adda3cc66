"""The cost of a turn late in a session, against turn 20 of others, taken alternately."""

import json
import statistics
import sys
import time

import attrs
import trio
from cellkeep_app import bench
from workload import QUESTION, REPLY

from cellkeep import open_runtime

SAMPLES = 100


async def turn(session):
    began = time.perf_counter()
    assert (await (await session.execute(QUESTION)).result()).text == REPLY
    return time.perf_counter() - began


async def main(folder, *lengths):
    # A window that turn 20 already fills, so that the model's input is the same throughout.
    async with open_runtime(folder, [attrs.evolve(bench, history_messages=40)]) as runtime:
        old, done = runtime.session("old"), 0
        for length in map(int, lengths):
            for _ in range(length - done):
                await turn(old)
            done, pairs = length + SAMPLES, []
            for sample in range(SAMPLES):
                young = runtime.session(f"young-{length}-{sample // 20}")
                for _ in range(0 if sample % 20 else 10):
                    await turn(young)
                pairs.append((await turn(old), await turn(young)))
            late, early = map(statistics.median, zip(*pairs, strict=True))
            print(json.dumps({length: late / early}))


trio.run(main, *sys.argv[1:])
