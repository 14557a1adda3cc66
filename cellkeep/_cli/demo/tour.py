"""The tour's stops. Each acts as ordinary clients would, and reports what it saw."""

import collections
import contextlib
import os
import secrets
import signal
import time
from collections.abc import Awaitable, Callable

import attrs
import trio
from starlette.requests import Request
from starlette.responses import Response

from cellkeep.actors.agents.agent import Agent
from cellkeep.actors.api.handles import Session, Sessions
from cellkeep.actors.workflows.context import RunContext
from cellkeep.store_sqlite.values.errors import (
    NotFoundError,
    RunStartConflictError,
    RunSupersededError,
)
from cellkeep.store_sqlite.values.events import Event, TextDelta
from cellkeep.transport.client.client import connect
from cellkeep.transport.server.responses import json_response
from cellkeep.transport.server.routes import guarded
from cellkeep.transport.server.visitor import Visitor

_STORY = (
    "This reply is written one word at a time by a script, not by a language model, so that there"
    " is time to race it, replace it or kill its process before it reaches the full stop."
)
_CALLERS = 20
_LATE_WRITES = 10
_BLOCKED_SECONDS = 4

_refusals: collections.Counter[str] = collections.Counter()


async def _tell_story(ctx: RunContext, input: str) -> None:
    for word in _STORY.split():
        await ctx.text(f"{word} ")
        await trio.sleep(0.04)


async def _refuse_to_stop(ctx: RunContext, input: str) -> None:
    try:
        await ctx.text("I will not stop. ")
        await trio.sleep(10)
    finally:
        with trio.CancelScope(shield=True):
            for attempt in range(_LATE_WRITES):
                try:
                    await (ctx.text("LEAK") if attempt % 2 else ctx.emit("LEAK"))
                except RunSupersededError:
                    _refusals[ctx.run_id] += 1
                await trio.sleep(0.05)


async def _block(ctx: RunContext, input: str) -> str:
    await ctx.step("blocking tool", time.sleep, _BLOCKED_SECONDS)
    return "Unblocked."


AGENTS = [
    Agent("storyteller", run=_tell_story),
    Agent("stubborn", run=_refuse_to_stop),
    Agent("blocker", run=_block),
]


@attrs.frozen
class Outcome:
    held: bool
    session: str
    evidence: list[str]


def _fresh(client: Sessions, name: str) -> Session:
    return client.session(f"tour-{name}-{secrets.token_hex(2)}")


async def _race(client: Sessions, url: str) -> Outcome:
    session = _fresh(client, "race")
    winners: list[str] = []
    told: list[str | None] = []

    async def enter(caller: Session, name: str) -> None:
        try:
            await caller.execute(f"Hello from {name}.", agent="storyteller", run_id=name)
            winners.append(name)
        except RunStartConflictError as error:
            told.append(error.current_run_id)

    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(url)) for _ in range(_CALLERS)]
        for each in clients:
            await each.session(session.id).snapshot(0)
        async with trio.open_nursery() as nursery:
            for number, each in enumerate(clients, 1):
                nursery.start_soon(enter, each.session(session.id), f"caller-{number}")
    inputs = [m.text for m in (await session.messages()).messages if m.role == "user"]
    evidence = [
        f"{_CALLERS} callers sent at once, each on its own socket.",
        f"Won: {', '.join(winners)}",
        f"Refused with run_active: {len(told)}, told to follow {', '.join(map(str, set(told)))}",
        f"Stored inputs: {inputs}",
    ]
    return Outcome(
        len(winners) == len(inputs) == 1 and set(told) == set(winners), session.id, evidence
    )


async def _fence(client: Sessions, url: str) -> Outcome:
    session = _fresh(client, "fence")
    seen: list[Event] = []
    events = session.events()
    old = await session.execute("Start.", agent="stubborn")
    async for event in events:
        seen.append(event)
        if not hasattr(event, "time") and event.run_id == old.id:
            await session.execute("Take over.", agent="storyteller", on_busy="supersede")
        if event.type == "run_finished":
            break
    closing = next(at for at, event in enumerate(seen) if event.type == "run_terminated")
    leaked = [event for event in seen[closing + 1 :] if event.run_id == old.id]
    stored = "LEAK" in repr(await session.read_events())
    refused = _refusals.pop(old.id, 0)
    evidence = [
        f"Run {old.id} was superseded, and ignored its cancellation.",
        f"It tried {_LATE_WRITES} more writes. Refused with RunSupersededError: {refused}",
        f"Its events that reached a subscriber afterwards: {len(leaked)}",
        f"Anything of them in the file: {'yes' if stored else 'no'}",
    ]
    return Outcome(refused == _LATE_WRITES and not leaked and not stored, session.id, evidence)


async def _isolation(client: Sessions, url: str) -> Outcome:
    blocked, neighbour = _fresh(client, "blocked"), _fresh(client, "neighbour")
    began = time.monotonic()
    stuck = await blocked.execute("Block.", agent="blocker")
    turn = await neighbour.execute("Tell me a story.", agent="storyteller")
    deltas = [event async for event in turn.events() if isinstance(event, TextDelta)]
    streamed_at, status = time.monotonic() - began, (await blocked.snapshot(0)).status
    await stuck.result()
    evidence = [
        f"0.0 s  {blocked.id} blocks in time.sleep({_BLOCKED_SECONDS}).",
        f"{streamed_at:.1f} s  {neighbour.id} has streamed {len(deltas)} deltas and finished.",
        f"       {blocked.id} is still {status}.",
        f"{time.monotonic() - began:.1f} s  {blocked.id} finishes.",
    ]
    return Outcome(bool(deltas) and status == "active", blocked.id, evidence)


async def _files(client: Sessions, url: str) -> Outcome:
    kept, dropped = _fresh(client, "kept"), _fresh(client, "dropped")
    for session in (kept, dropped):
        await (await session.execute(f"I am {session.id}.", agent="demo")).result()
    before = {info.id: info for info in (await client.sessions(search="tour-", limit=3)).sessions}
    await dropped.delete()
    remaining = {info.id for info in (await client.sessions(search="tour-")).sessions}
    intact = len((await kept.messages()).messages) == 2
    evidence = [f"{info.size:>8} bytes  {info.file}" for info in before.values()]
    evidence.append(f"Deleted {dropped.id}. {kept.id} is {'whole' if intact else 'damaged'}.")
    apart = before[kept.id].file != before[dropped.id].file and before[kept.id].size > 0
    return Outcome(apart and intact and dropped.id not in remaining, kept.id, evidence)


_STOPS: dict[str, tuple[str, str, Callable[[Sessions, str], Awaitable[Outcome]] | None]] = {
    "race": ("One winner", "Twenty callers send to one idle session at the same moment.", _race),
    "fence": ("A tight fence", "A run loses its session, and keeps trying to write.", _fence),
    "isolation": (
        "Isolation",
        "One session blocks in a tool while its neighbour streams.",
        _isolation,
    ),
    "kill": ("No stranded turn", "The server gets kill -9 in the middle of a reply.", None),
    "files": ("A file each", "Every session is its own SQLite file. Delete one, and see.", _files),
}


async def describe_tour(request: Request, visitor: Visitor) -> Response:
    stops = [
        {"name": name, "title": title, "text": text} for name, (title, text, _) in _STOPS.items()
    ]
    return json_response({"pid": os.getpid(), "stops": stops})


async def run_stop(request: Request, visitor: Visitor) -> Response:
    if (name := request.path_params["name"]) not in _STOPS:
        raise NotFoundError(f"The tour's stops are {', '.join(_STOPS)}.")
    if (stop := _STOPS[name][2]) is None:
        os.kill(os.getpid(), signal.SIGKILL)
        raise AssertionError
    url = request.app.state.gate.url
    async with connect(url) as client:
        return json_response(await stop(client, url))


ROUTES = [guarded("GET", "/demo", describe_tour), guarded("POST", "/demo/{name}", run_stop)]
