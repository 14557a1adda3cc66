"""The runtime as its user sees it."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

import trio

from cellkeep.actors.agents.agent import Agent, register
from cellkeep.actors.background import open_background
from cellkeep.actors.handles import Feed, Sessions
from cellkeep.actors.operation import Call
from cellkeep.actors.operations import find_operation
from cellkeep.actors.runtime.host import Host
from cellkeep.actors.runtime.listing import SessionPage, list_sessions
from cellkeep.actors.runtime.platform import Platform
from cellkeep.actors.runtime.stream import Subscription
from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.errors import TooLargeError
from cellkeep.store_sqlite.limits import Limits
from cellkeep.store_sqlite.rules.reads import EventPage
from cellkeep.store_sqlite.rules.run_start import Started
from cellkeep.store_sqlite.transaction import ANYONE, Caller


class LocalBackend:
    """Performs operations in this process, for one caller."""

    def __init__(self, host: Host, caller: Caller = ANYONE) -> None:
        self.host = host
        self._caller = caller

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        operation, limits = find_operation(name), self.host.limits
        what = f"The arguments of {name}"
        plain = codec.checked(arguments, what, limits.json_depth)
        if (size := len(codec.encode(plain))) > limits.request_bytes:
            raise TooLargeError(f"{what} are {size} bytes; the limit is {limits.request_bytes}.")
        call = Call(self.host, session_id, self._caller)
        return await operation.perform(call, operation.arguments.check(plain, what))

    async def enter(
        self, session_id: str, name: str, arguments: dict[str, Any]
    ) -> tuple[Started, Feed]:
        feed = await self.subscribe(session_id, None)
        feed.listen()
        started: Started = await self.call(session_id, name, arguments)
        feed.start_at(started.run.start_seq or 1)
        return started, feed

    async def subscribe(self, session_id: str, after: str | int | None) -> Subscription:
        read = functools.partial(self._read_events, session_id)
        return Subscription(self.host.stream(session_id), read, after)

    async def list_sessions(self, search: str, after: str | None, limit: int) -> SessionPage:
        return await list_sessions(self.host, search, after, limit)

    async def _read_events(self, session_id: str, cursor: str) -> EventPage:
        page: EventPage = await self.call(session_id, "read_events", {"after": cursor})
        return page


class Runtime(Sessions):
    """An open data folder. `open_runtime` makes one."""

    def __init__(self, host: Host) -> None:
        super().__init__(LocalBackend(host))
        self._host = host


@contextlib.asynccontextmanager
async def open_runtime(
    path: str | os.PathLike[str],
    agents: Iterable[Agent] = (),
    *,
    deps: Any = None,
    limits: Limits | None = None,
    sync: bool = True,
) -> AsyncIterator[Runtime]:
    """Take the data folder and recover its sessions; on exit, shut down cleanly.

    The first agent is the default. `deps` reaches tools as `ctx.deps`. With `sync=False`,
    commits survive a crash of the process but not a power cut.
    """
    folder = Folder(Path(path).expanduser().absolute())
    host = Host(folder, register(agents), deps, limits or Limits(), Platform(), sync)
    async with open_background() as nursery:
        await nursery.start(_run_shielded, host)
        try:
            yield Runtime(host)
            await host.drain()
        finally:
            host.stop()


async def _run_shielded(host: Host, task_status: trio.TaskStatus[None]) -> None:
    # Even a cancelled program closes its sessions in good order.
    with trio.CancelScope(shield=True):
        await host.run(task_status)
