"""The CPU time and the memory that one heavy turn takes: `run_growth.py FOLDER KIND COUNT`."""

import json
import sys
import time

import heavy_app
import trio
from workload import megabytes

from cellkeep import Limits, open_runtime

AGENTS = [heavy_app.talker, heavy_app.parent, heavy_app.looper, heavy_app.stepper]


async def turn(session, input, agent):
    assert (await (await session.execute(input, agent=agent)).result()).status == "completed"


async def work(runtime, kind, count):
    session = runtime.session(str(count))
    if kind == "messages":
        for first in range(0, count, 100):
            given = [{"id": f"m{number}", "text": "hi"} for number in range(first, first + 100)]
            await turn(session, given, "talker")
    elif kind == "replay":
        async for event in (await session.execute(str(count), agent="stepper")).events():
            if event.type == "custom":
                await session.interrupt()
        assert (await (await session.resume()).result()).status == "completed"
    else:
        await turn(session, str(count), {"children": "parent", "steps": "looper"}[kind])


async def main(folder, kind, count):
    async with open_runtime(folder, AGENTS, limits=Limits(keep_messages=50), sync=False) as runtime:
        await work(runtime, kind, 2)
        began, before = time.process_time(), megabytes("VmHWM")
        await work(runtime, kind, int(count))
        grown = megabytes("VmHWM") - before
        print(json.dumps({"seconds": time.process_time() - began, "megabytes": grown}))


trio.run(main, *sys.argv[1:])
