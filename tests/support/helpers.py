import contextlib
import functools
import os
import sqlite3
from pathlib import Path

import trio

import cellkeep
from cellkeep import Agent, Limits
from cellkeep.actors.background import open_background
from cellkeep.actors.opening import open_in
from cellkeep.actors.testing.platform import VirtualPlatform
from cellkeep.actors.testing.runtime import open_on
from cellkeep.actors.topology import Topology
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.testing import ScriptedModel

ROOT = Path(__file__).parents[2]
THOROUGH = bool(os.environ.get("CELLKEEP_TEST_THOROUGH"))


def scripted(*steps, name="bot", delay=0.0, each_turn=False, **options):
    return Agent(name, ScriptedModel(*steps, delay=delay, each_turn=each_turn), **options)


async def forever(request, reply):
    await trio.sleep_forever()


def hangs_on(word, *before, otherwise="done"):
    """A step that plays `before` and then never ends, if the user's last message is `word`."""

    def step(request, reply):
        said = next(m.text for m in reversed(request.messages) if m.role == "user")
        return [*before, forever] if said == word else otherwise

    return step


async def finish(session, input="go", **options):
    return await (await session.execute(input, **options)).result()


async def transcript(session):
    messages = (await session.messages(limit=10_000)).messages
    return [(m.role, m.outcome if m.role == "tool" else m.text) for m in messages]


async def results(session):
    return [m for m in (await session.messages()).messages if m.role == "tool"]


async def stored_events(session):
    events, cursor, more = [], None, True
    while more:
        page = await session.read_events(cursor)
        events, cursor, more = [*events, *page.events], page.cursor, page.more
    return events


async def until(events, type, **fields):
    """Read events up to the first that matches, and return all that were read."""
    seen = []
    async for event in events:
        seen.append(event)
        if event.type == type and all(getattr(event, k) == v for k, v in fields.items()):
            return seen
    raise AssertionError(f"The stream ended without {type}: {seen}")


async def collect(events, into):
    async for event in events:
        into.append(event)


def preview_of(events):
    """The text that a client would be showing after these events."""
    text = ""
    for event in events:
        if event.type == "text_delta":
            text += event.text
        elif event.type == "partial":
            text = event.text
        elif event.type in ("run_finished", "run_terminated") or (
            event.type == "message" and event.message.role == "assistant"
        ):
            text = ""
    return text


def session_files(folder):
    return sorted(Path(folder).glob("sessions/*/*.sqlite"))


def dump(folder):
    rows = []
    for path in session_files(folder):
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            rows += db.iterdump()
    return rows


class SlowDisk(VirtualPlatform):
    """Takes `before` virtual seconds to start on a batch, and `after` to report it done."""

    before = after = 0.0

    async def in_storage_thread(self, function, *arguments):
        await trio.sleep(self.before)
        result = await super().in_storage_thread(function, *arguments)
        await trio.sleep(self.after)
        return result


@contextlib.asynccontextmanager
async def on_slow_disk(path, agents, limits=None):
    disk = SlowDisk()
    async with open_on(disk, path, agents, None, limits or Limits()) as runtime:
        yield runtime, disk


@contextlib.asynccontextmanager
async def served(path, agents, limits=None, cells=(), **options):
    limits = limits or Limits(shutdown_grace_seconds=0)
    async with (
        cellkeep.open_runtime(path, agents, cells=cells, limits=limits) as runtime,
        open_background() as nursery,
    ):
        server = await nursery.start(functools.partial(cellkeep.serve, runtime, port=0, **options))
        yield runtime, server


def open_worker(path, number, agents=(), limits=None, cells=()):
    """Of two with one number, the later takes every session from the earlier."""
    topology = Topology(Folder.at(path), shared=True, worker=number)
    return open_in(topology, agents, cells, None, limits or Limits(shutdown_grace_seconds=0), None)


@contextlib.asynccontextmanager
async def served_from_afar(path, agents, limits=None, cells=(), **options):
    """As `served`, but the worker that has the port has none of the sessions."""
    async with (
        open_worker(path, 0, agents, limits, cells) as runtime,
        open_worker(path, 0, agents, limits, cells),
        open_background() as nursery,
    ):
        server = await nursery.start(functools.partial(cellkeep.serve, runtime, port=0, **options))
        yield runtime, server


async def eventually(condition):
    """For what happens in other processes and threads, where there is no event to wait for."""
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.01)
