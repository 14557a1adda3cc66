"""What one turn and one method call do, counted by a profiler. Noise cannot move these."""

import collections
import json
import sys
import threading

import trio
from cellkeep_app import bench, record, sensor
from workload import QUESTION

from cellkeep import open_runtime

counts, details = collections.Counter(), collections.Counter()
KINDS = {
    **dict.fromkeys(("execute", "executemany", "executescript", "commit"), "SQL statements"),
    "encode": "JSON encodings",
}


def note(frame, event, called):
    if event == "call":
        counts["Python calls"] += 1
        counts["hops to a thread"] += frame.f_code.co_qualname == "start_thread_soon"
        details[frame.f_code.co_filename.rpartition("/")[2], frame.f_code.co_qualname] += 1
    elif event == "c_call" and (kind := KINDS.get(called.__name__)):
        counts[kind] += not isinstance(called.__self__, str)


async def count(what, work, times, at_once=1):
    async def lane(id, times):
        for _ in range(times):
            await work(id)

    for repeats in (1, times):  # The first makes the files.
        counts.clear()
        details.clear()
        async with trio.open_nursery() as nursery:
            for number in range(at_once):
                nursery.start_soon(lane, f"{what} {number}", repeats)
    total = times * at_once
    print(json.dumps({f"{what} / {kind}": number / total for kind, number in counts.items()}))
    for place, number in details.most_common() if "details" in sys.argv else ():
        print(f"{number / total:7.1f}", *place, file=sys.stderr)


async def main():
    async def turn(id):
        async for _ in (await runtime.session(id).execute(QUESTION)).events():
            pass

    threading.setprofile(note)
    sys.setprofile(note)
    async with open_runtime(sys.argv[1], [bench]) as runtime:
        await count("A turn", turn, 10)
        await count("A turn at 100 sessions", turn, 3, int(sys.argv[2]))
    async with open_runtime(sys.argv[1], cells=[sensor]) as runtime:
        await count("A method call", lambda id: record(runtime.session(id), 1.0), 40)


trio.run(main)
