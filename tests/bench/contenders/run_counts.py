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


async def count(what, times, work):
    await work()  # The first makes the file.
    counts.clear()
    details.clear()
    for _ in range(times):
        await work()
    print(json.dumps({f"{what}: {kind}": number / times for kind, number in counts.items()}))
    for place, number in details.most_common() if "details" in sys.argv else ():
        print(f"{number / times:7.1f}", *place, file=sys.stderr)


async def main():
    async def turn(id="s"):
        async for _ in (await runtime.session(id).execute(QUESTION)).events():
            pass

    async def hundred_turns():
        async with trio.open_nursery() as nursery:
            for number in range(100):
                nursery.start_soon(turn, str(number))

    threading.setprofile(note)
    sys.setprofile(note)
    async with open_runtime(sys.argv[1], [bench]) as runtime:
        await count("A turn", 40, turn)
        await count("100 turns in 100 sessions", int(sys.argv[2]), hundred_turns)
    async with open_runtime(sys.argv[1], cells=[sensor]) as runtime:
        await count("A method call", 40, lambda: record(runtime.session("m"), 1.0))


trio.run(main)
