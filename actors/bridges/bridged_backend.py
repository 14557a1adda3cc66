"""A backend that lives on trio, as a thread or an asyncio program reaches it through a portal."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.bridges.portal import Portal
from cellkeep.actors.runtime.node.listing import Query
from cellkeep.actors.runtime.session.stream import Item
from cellkeep.store_sqlite.rules.runs.run_start import Started


class BridgedBackend:
    def __init__(self, backend: Any, portal: Portal) -> None:
        self._backend = backend
        self._portal = portal

    def acting_for(self, subject: str | None, claims: dict[str, Any] | None) -> "BridgedBackend":
        return BridgedBackend(self._backend.acting_for(subject, claims), self._portal)

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        return await self._across(self._backend.call, session_id, name, arguments)

    async def enter(
        self, session_id: str, name: str, arguments: dict[str, Any]
    ) -> tuple[Started, Feed]:
        started, feed = await self._across(self._backend.enter, session_id, name, arguments)
        return started, _BridgedFeed(feed, self._portal)

    async def subscribe(self, session_id: str, after: str | int | None) -> Feed:
        feed = await self._across(self._backend.subscribe, session_id, after)
        return _BridgedFeed(feed, self._portal)

    async def listing(self, query: Query) -> Any:
        return await self._across(self._backend.listing, query)

    async def _across(self, function: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        return await self._portal.run(functools.partial(function, *arguments))


class _BridgedFeed:
    def __init__(self, feed: Feed, portal: Portal) -> None:
        self.cursor = feed.cursor
        self._feed = feed
        self._portal = portal
        self._one_at_a_time = trio.Lock()
        # A wait can be cancelled just as its events arrive; they stay here until they are taken.
        self._arrived: list[tuple[list[Item], str]] = []

    async def receive(self) -> list[Item]:
        while not self._arrived:
            await self._portal.run(self._fetch)
        items, self.cursor = self._arrived.pop(0)
        return items

    async def _fetch(self) -> None:
        async with self._one_at_a_time:
            if not self._arrived:
                self._arrived.append((await self._feed.receive(), self._feed.cursor))

    def close(self) -> None:
        self._portal.call_soon(self._feed.close)
