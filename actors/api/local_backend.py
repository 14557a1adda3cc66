"""The backend of handles in the runtime's own process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.api.feeds import After, FollowingFeed, open_feed
from cellkeep.actors.api.performing import check, perform
from cellkeep.actors.reports import lists
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.node.host import Host
from cellkeep.actors.runtime.node.listing import Query
from cellkeep.store_sqlite.rules.runs.run_start import Started
from cellkeep.store_sqlite.transaction import ANYONE, Caller
from cellkeep.store_sqlite.values.errors import StorageError, error_from_wire, error_to_wire


class LocalCalls(NamedTuple):
    """As much of a backend as a board needs."""

    kernel: Kernel
    caller: Caller

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        return await perform(self.kernel, self.caller, session_id, name, arguments)


class LocalBackend:
    """Performs operations for one caller."""

    def __init__(self, host: Host, caller: Caller = ANYONE) -> None:
        self.host = host
        self.caller = caller

    def acting_for(self, subject: str | None, claims: dict[str, Any] | None) -> LocalBackend:
        return LocalBackend(self.host, Caller(subject, claims=claims))

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        return await perform(self.host, self.caller, session_id, name, arguments)

    async def enter(
        self, session_id: str, name: str, arguments: dict[str, Any]
    ) -> tuple[Started, Feed]:
        if (run_id := arguments.get("run_id")) is None:
            run_id = self.host.platform.new_id()
        entry = check(self.host, self.caller, name, {**arguments, "run_id": run_id})
        try:
            started, feed = await open_feed(self.host, session_id, self.caller, None, entry)
        except StorageError as error:
            # The commit may have landed, and only this id makes it safe to send again.
            raise error_from_wire({**error_to_wire(error), "run_id": run_id}) from error
        assert started is not None
        return started, self._following(session_id, feed, lambda: True)

    async def subscribe(
        self, session_id: str, after: After, may_follow: Callable[[], bool] = lambda: True
    ) -> Feed:
        _, feed = await open_feed(self.host, session_id, self.caller, after)
        return self._following(session_id, feed, may_follow)

    async def listing(self, query: Query) -> Any:
        return await lists.answer(self.host, query)

    def _following(self, session_id: str, feed: Feed, may_follow: Callable[[], bool]) -> Feed:
        reopen = functools.partial(open_feed, self.host, session_id, self.caller)
        return FollowingFeed(feed, reopen, may_follow)
