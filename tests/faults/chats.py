"""A load of chats with a tool, and of subscribers that must see exactly what is stored."""

import collections
from pathlib import Path

import trio

from cellkeep import connect
from tests.support.helpers import collect, stored_events

APP = Path(__file__).with_name("app.py")


async def under_load(url, disturb, sessions=8, agents=("payer",)):
    """Run turns until `disturb` returns, then hold what clients saw against what is stored."""
    done, tally = trio.Event(), collections.Counter()

    async def converse(session, agent):
        sent, seen = [], []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(collect, session.events(), seen)
            while not done.is_set():
                turn = await session.execute(text := f"{session.id} {len(sent)}", agent=agent)
                sent.append(text)
                result = await turn.result()
                tally[result.error.cause if result.error else result.text] += 1
            stored = await stored_events(session)
            while max(event.seq or 0 for event in seen) < len(stored):
                await trio.sleep(0.01)
            nursery.cancel_scope.cancel()
        assert [event for event in seen if event.seq] == stored
        messages = [event.message for event in stored if event.type == "message"]
        assert [message.text for message in messages if message.role == "user"] == sent
        tally["turns"] += len(sent)
        tally["replies"] += sum(message.text == "a b c" for message in messages)
        tally["recoveries"] += sum(getattr(event, "entry", None) == "recover" for event in stored)
        tally.update(f"tool {message.outcome}" for message in messages if message.outcome)

    async with connect(url) as client, trio.open_nursery() as nursery:
        for number in range(sessions):
            await client.session(f"s{number}").snapshot()
            nursery.start_soon(converse, client.session(f"s{number}"), agents[number % len(agents)])
        await disturb()
        done.set()
    assert tally["replies"] == tally["a b c"] == tally["turns"] - tally["recovery_exhausted"] > 0
    return tally


def check_effects(folder, tally):
    keys = (folder / "effects").read_text().split()
    assert len(keys) == len(set(keys))
    assert tally["tool ok"] <= len(keys) <= tally["tool ok"] + tally["tool unknown"]
