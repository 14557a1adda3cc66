"""A backend that outlives each crash of its runtime, as a client on a socket does."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio
import trio.testing

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.api.local_backend import LocalBackend
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.background import open_background
from cellkeep.actors.opening import Runtime
from cellkeep.actors.runtime.node.host import Host
from cellkeep.actors.runtime.node.listing import Query
from cellkeep.actors.runtime.session.stream import Item
from cellkeep.actors.testing.platform import VirtualPlatform
from cellkeep.store_sqlite.rules.runs.run_start import Started
from cellkeep.store_sqlite.transaction import ANYONE, Caller
from cellkeep.store_sqlite.values.cursors import format_cursor, parse_cursor
from cellkeep.store_sqlite.values.errors import InvalidRequestError, TransportError

T = TypeVar("T")


class Survivor:
    def __init__(self, platform: VirtualPlatform, new_runtime: Callable[[], Runtime]) -> None:
        self.crashes, self.is_closed = 0, False
        self.down_for = 0.0
        self.runtime: Runtime
        self.platform = platform
        self.new_runtime = new_runtime
        self._up = trio.Event()
        platform.halt = self.halt

    async def keep_running(self, task_status: trio.TaskStatus[None]) -> None:
        while True:
            self.runtime = self.new_runtime()
            async with open_background() as nursery:
                await nursery.start(self._run_host, nursery.cancel_scope)
                self._up.set()
                task_status.started()
                task_status = trio.TASK_STATUS_IGNORED
                await trio.sleep_forever()
            await trio.sleep(self.down_for)
            self.down_for = 0

    async def _run_host(self, life: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
        await self.runtime._host.run(task_status)
        life.cancel()

    def halt(self) -> None:
        self.crashes += 1
        if self._up.is_set():  # Otherwise a restart is under way, and waits for this event.
            self._up = trio.Event()
        self.runtime._host.halt()

    def stop(self) -> None:
        self._up = trio.Event()
        self.runtime._host.stop()

    async def host(self) -> Host:
        if self.is_closed:
            raise InvalidRequestError("The test runtime has closed. Use it inside its block.")
        while not self._up.is_set():
            await self._up.wait()
        return self.runtime._host


class SurvivingBackend:
    def __init__(self, survivor: Survivor, caller: Caller = ANYONE) -> None:
        self._survivor, self._platform, self._caller = survivor, survivor.platform, caller

    def acting_for(self, subject: str | None, claims: dict[str, Any] | None) -> "SurvivingBackend":
        return SurvivingBackend(self._survivor, Caller(subject, claims=claims))

    async def backend(self) -> LocalBackend:
        return LocalBackend(await self._survivor.host(), self._caller)

    async def across_crashes(self, attempt: Callable[[LocalBackend], Awaitable[T]]) -> T:
        while True:
            backend = await self.backend()
            with contextlib.suppress(TransportError):
                return await attempt(backend)
            await trio.lowlevel.checkpoint()

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        if (operation := find_operation(name)).repeatable:
            sent = operation.policy.with_id(arguments, self._platform.new_id)
            return await self.across_crashes(lambda local: local.call(session_id, name, sent))
        return await (await self.backend()).call(session_id, name, arguments)

    async def enter(
        self, session_id: str, name: str, arguments: dict[str, Any]
    ) -> tuple[Started, Feed]:
        sent = {**arguments, "run_id": arguments.get("run_id") or self._platform.new_id()}
        started, feed = await self.across_crashes(lambda local: local.enter(session_id, name, sent))
        return started, _SurvivingFeed(self, session_id, feed.cursor, feed)

    async def subscribe(self, session_id: str, after: str | int | None) -> Feed:
        return _SurvivingFeed(self, session_id, format_cursor(*parse_cursor(after)), None)

    async def listing(self, query: Query) -> Any:
        return await (await self.backend()).listing(query)


class _SurvivingFeed:
    def __init__(
        self, survivor: SurvivingBackend, session_id: str, cursor: str, feed: Feed | None
    ) -> None:
        self.cursor = cursor
        self._survivor = survivor
        self._session_id = session_id
        self._feed = feed

    async def receive(self) -> list[Item]:
        return await self._survivor.across_crashes(self._receive)

    async def _receive(self, backend: LocalBackend) -> list[Item]:
        self._feed = self._feed or await backend.subscribe(self._session_id, self.cursor)
        try:
            items = await self._feed.receive()
        except TransportError:
            self.close()
            raise
        self.cursor = self._feed.cursor
        return items

    def close(self) -> None:
        if self._feed is not None:
            self._feed.close()
            self._feed = None
