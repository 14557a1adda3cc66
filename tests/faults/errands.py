"""A load of workflows. Each has a step, a sleep, a signal, a method, a sub-agent and an approval."""

import collections
import itertools

import trio

from cellkeep import connect
from tests.actors.cells import bank


async def under_load(url, disturb, folder):
    done, tally = trio.Event(), collections.Counter()

    async def run_errands(session):
        names = []
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            names.append(name := f"{session.id}.{number}")
            turn = await session.execute(name, agent="errand", context={"number": number})
            await session.set_labels({"errand": name})
            await session.signal(name, number)
            (call,) = (await turn.result()).pending
            await session.submit(call.call_id, approved=True)
            *steps, outcome = (await turn.result()).output
            assert steps == [number, number, "hi"]
            tally[f"errands {outcome}"] += 1
        assert await bank.labels(session) == names
        assert (await session.snapshot()).state == {"errands": len(names)}

    async with connect(url) as client, trio.open_nursery() as nursery:
        for number in range(2):
            await client.session(f"errands-{number}").snapshot()
            nursery.start_soon(run_errands, client.session(f"errands-{number}"))
        await disturb()
        done.set()
    shipped = (folder / "shipped").read_text().split()
    assert tally["errands ok"] <= len(shipped) == len(set(shipped)) <= tally.total()
    # A step may run again, and then has the same key.
    assert len(set((folder / "ordered").read_text().split())) == tally.total()
    return tally
