"""P11 as a property: whatever a session has been through, a plain message completes anywhere.

`CELLKEEP_TEST_SEEDS=500 pytest tests/actors/models/test_random_sessions.py` tries more sessions.
"""

import contextlib
import os
import random

import pytest
import trio

from cellkeep import Agent, Limits, NotFoundError, RunStartRejectedError, tool
from cellkeep.testing import open_test_runtime
from tests.actors.models.support import add, fetch, file, with_files
from tests.fakes.common import JPEG, PDF, Say, png
from tests.fakes.server import DIALECTS, fake_provider
from tests.support.helpers import finish, stored_events

SEEDS = range(int(os.environ.get("CELLKEEP_TEST_SEEDS", 12)))
FILES = [
    file(png(), "image/png"),
    file(png(70_000), "image/png"),
    file(png()[:50], "image/png"),
    file(JPEG, "image/png"),
    file(PDF, "application/pdf"),
    file(b"%PDF-torn", "application/pdf"),
    file(b"", "image/gif"),
    file(b"a,b\n" * 20_000, "application/vnd.ms-excel"),
    file(b"\0\1", "application/zip"),
]


class JammedError(AssertionError):
    pass


class Story:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.mood = 0
        self.is_calm = False
        self.stuck = trio.Event()
        self.agent = self.dice.choice(list(DIALECTS))
        self.purged = []

    def agents(self, providers):
        @tool
        async def wait() -> None:
            self.stuck.set()
            await trio.sleep_forever()

        @tool
        async def purge(folder: str = "everything") -> None:
            self.purged.append(folder)

        options = {
            "instructions": lambda state: f"Your mood is {self.mood}.",
            "tools": [add, fetch, wait, purge],
            "history_messages": self.dice.choice([6, 20, 200]),
            "max_steps": 4,
        }
        return [Agent(name, provider.model(), **options) for name, provider in providers.items()]

    def reply(self, body):
        dice = self.dice
        if self.is_calm:
            return "ok"
        calls = [
            ("add", {"a": 1}),
            ("add", "{broken"),
            ("add", {"a": "9" * 40_000}),
            ("no such.tool", {}),
            ("wait", {}),
            *[("fetch", {"size": size}) for size in (10, 20_000, 50_000, 100_000)],
        ]
        say = Say(
            dice.choice(["", " ", "Well.", "word " * 3000]), reasoning=dice.choice(["", "Hmm."])
        )
        roll = dice.random()
        if roll < 0.45:
            say.calls = dice.choices(calls, k=dice.randint(1, 3))
        elif roll < 0.6:
            say.finish = dice.choice(["length", "filtered", "refusal"])
            say.calls = dice.choice([[], [("purge", "")]])
        elif roll < 0.7:
            say.text, say.hangs = "Half", True
        return say

    async def act(self, runtime, session):
        dice, roll = self.dice, self.dice.random()
        if roll < 0.15:
            self.agent = dice.choice(list(DIALECTS))
        elif roll < 0.25:
            self.mood += 1
        elif roll < 0.35:
            runtime.crash_at(dice.randint(1, 5), dice.choice(["before", "after"]))
        inputs = ["hello", "word " * 12_000, with_files(*dice.choices(FILES, k=dice.randint(1, 3)))]
        entries = [
            *[lambda: session.execute(dice.choice(inputs), agent=self.agent)] * 6,
            session.resume,
            session.retry,
            lambda: session.resume(checkpoint_id=dice.randint(1, 8)),
        ]
        self.stuck = trio.Event()
        with contextlib.suppress(RunStartRejectedError, NotFoundError):
            turn = await dice.choice(entries)()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.stop_when_stuck, runtime, session)
                async for event in turn.events():
                    if getattr(event, "text", None) == "Half":
                        self.stuck.set()
                nursery.cancel_scope.cancel()

    async def stop_when_stuck(self, runtime, session):
        while True:
            await self.stuck.wait()
            self.stuck = trio.Event()
            stop = self.dice.choice([session.interrupt, session.abort, runtime.crash])
            with contextlib.suppress(Exception):  # A planned crash may land on the stop itself.
                await stop()


async def play(seed):
    story = Story(seed)
    async with contextlib.AsyncExitStack() as stack:
        providers = {}
        for name in DIALECTS:
            limits = {"context": story.dice.choice([3000, 12_000]), "request_bytes": 150_000}
            provider = fake_provider(dialect=name, otherwise=story.reply, **limits)
            providers[name] = await stack.enter_async_context(provider)
        limits = Limits(keep_messages=story.dice.choice([None, 6, 16]))
        runtime = await stack.enter_async_context(
            open_test_runtime(story.agents(providers), limits=limits)
        )
        session = runtime.session("s")
        await session.save_state({}, 0)
        for _ in range(12):
            await story.act(runtime, session)
        story.is_calm = True
        runtime.crash_at(10**9)
        written = {
            e.message.id: e.message for e in await stored_events(session) if e.type == "message"
        }
        for name in DIALECTS:
            await session.fork(name)
        for id, name in [*((name, name) for name in DIALECTS), ("s", story.agent)]:
            result = await finish(runtime.session(id), "thanks", agent=name)
            if result.text != "ok" or result.status != "completed":
                raise JammedError(f"{name} in the session {id}: {result.error}")
        for message in (await session.messages()).messages:
            assert written.get(message.id, message) == message
    assert story.purged == []


@pytest.mark.parametrize("seed", SEEDS)
async def test_p11_a_plain_message_completes_after_any_session(seed):
    await play(seed)


async def test_the_property_fails_without_the_repair(monkeypatch):
    monkeypatch.setattr("cellkeep.actors.models.repairs.MOST_REPAIRS", 0)

    async def play_all():
        for seed in SEEDS:
            await play(seed)

    with pytest.raises(JammedError):
        await play_all()
