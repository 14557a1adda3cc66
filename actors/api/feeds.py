"""A subscriber's events, from this process or from the one that has the session."""

import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
import trio

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.api.performing import Checked, perform_here
from cellkeep.actors.api.visibility import SeenFeed, Sight
from cellkeep.actors.runtime.interfaces import Items, Kernel, Peer
from cellkeep.actors.runtime.node.host import Host
from cellkeep.actors.runtime.ownership.forwarding import Handler, at_owner, route
from cellkeep.actors.runtime.session.stream import Item, Subscription
from cellkeep.store_sqlite.rules.reads import EventPage
from cellkeep.store_sqlite.rules.runs.run_start import Started
from cellkeep.store_sqlite.transaction import ANYONE, Caller
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import TransportError, WrongNodeError
from cellkeep.store_sqlite.values.events import event_from_wire

After = str | int | None


class _Part(msgspec.Struct):
    """Of a stream between two processes. The first has no events."""

    cursor: str
    events: list[msgspec.Raw] = []
    started: Started | None = None


async def open_feed(
    host: Host, session_id: str, caller: Caller, after: After, entry: Checked | None = None
) -> tuple[Started | None, Feed]:
    """With an `entry`, perform that, and follow its run from the start.

    The feed raises `WrongNodeError` if the session moves.
    """

    async def there(peer: Peer) -> tuple[Started | None, Feed]:
        items = peer.open(_FOLLOW.name, session_id, [caller, after, entry])
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(items.close)
            first: _Part = _FOLLOW.result.decode(await items.next())
            on_failure.pop_all()
        host.remote_feeds.add(items)
        return first.started, _RemoteFeed(items, first.cursor)

    return await route(
        host,
        session_id,
        lambda: _open_here(host, session_id, caller, after, entry),
        there,
        repeatable=True,
        is_patient=entry is None and not caller.remote,
    )


async def _open_here(
    kernel: Kernel, session_id: str, caller: Caller, after: After, entry: Checked | None
) -> tuple[Started | None, Feed]:
    async def read(cursor: str) -> EventPage:
        return await _read_events(kernel, session_id, {"after": cursor})

    stream, started = kernel.stream(session_id), None
    feed = Subscription(stream, read, after, caller)
    if entry is not None:
        feed.listen()
        started = await perform_here(kernel, session_id, entry)
        feed.start_at(started.run.start_seq or 1)
    return started, SeenFeed(feed, Sight(caller, stream)) if caller.has_session_token else feed


async def _read_events(kernel: Kernel, session_id: str, arguments: dict[str, Any]) -> EventPage:
    request = Checked(ANYONE, "read_events", arguments, None, False)
    page: EventPage = await perform_here(kernel, session_id, request)
    return page


@at_owner(repeatable=True)
async def end_of_log(kernel: Kernel, session_id: str) -> tuple[str | None, int]:
    """Its epoch and its last event's number. This wakes the session only if nobody knows."""
    if (stream := kernel.stream(session_id)).head is None:
        await _read_events(kernel, session_id, {"limit": 0})
    return stream.head or (None, 0)


async def follow_for_a_peer(
    kernel: Kernel, session_id: str, caller: Caller, after: After, entry: Checked | None
) -> AsyncIterator[_Part]:
    started, feed = await _open_here(kernel, session_id, caller, after, entry)
    with contextlib.closing(feed):
        yield _Part(feed.cursor, [], started)
        while True:
            try:
                items = await feed.receive()
            except TransportError:  # This runtime has closed, and the reader's has not.
                raise WrongNodeError("The session's process has stopped.", cause="moved") from None
            yield _Part(feed.cursor, [msgspec.Raw(item.json) for item in items])


_FOLLOW = Handler(follow_for_a_peer)


class _RemoteFeed:
    def __init__(self, items: Items, cursor: str) -> None:
        self._items, self.cursor = items, cursor
        # A reader that is dropped leaves by itself. The collector may run in any thread.
        token = trio.lowlevel.current_trio_token()
        weakref.finalize(self, _close_soon, token, items).atexit = False

    async def receive(self) -> list[Item]:
        part: _Part = _FOLLOW.result.decode(await self._items.next())
        self.cursor = part.cursor
        return [Item(event_from_wire(codec.decode(each)), bytes(each)) for each in part.events]

    def close(self) -> None:
        self._items.close()


def _close_soon(token: trio.lowlevel.TrioToken, items: Items) -> None:
    with contextlib.suppress(trio.RunFinishedError):
        token.run_sync_soon(items.close)


class FollowingFeed:
    """When the session moves, it goes on from its cursor with the new owner, if it `may_follow`."""

    def __init__(
        self,
        feed: Feed,
        reopen: Callable[[str], Awaitable[tuple[object, Feed]]],
        may_follow: Callable[[], bool],
    ) -> None:
        self._feed, self._reopen, self._may_follow = feed, reopen, may_follow

    @property
    def cursor(self) -> str:
        return self._feed.cursor

    async def receive(self) -> list[Item]:
        while True:
            try:
                return await self._feed.receive()
            except WrongNodeError:
                if not self._may_follow():
                    raise
            await trio.lowlevel.checkpoint()
            old, (_, self._feed) = self._feed, await self._reopen(self.cursor)
            old.close()

    def close(self) -> None:
        self._feed.close()
