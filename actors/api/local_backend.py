"""The backend of handles in the runtime's own process."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.node import listing
from cellkeep.actors.runtime.node.host import Host
from cellkeep.actors.runtime.node.listing import Query
from cellkeep.actors.runtime.session.stream import Subscription
from cellkeep.store_sqlite.rules.reads import EventPage
from cellkeep.store_sqlite.rules.runs.run_start import Started
from cellkeep.store_sqlite.transaction import ANYONE, Caller
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    StorageError,
    TooLargeError,
    error_from_wire,
    error_to_wire,
)

_SMALL_BYTES = 16 * 1024


async def perform(
    kernel: Kernel, caller: Caller, session_id: str, name: str, arguments: dict[str, Any]
) -> Any:
    """Check an operation's arguments, and perform it. Every way in comes through here."""
    operation, limits, what = find_operation(name), kernel.limits, f"The arguments of {name}"
    has_bytes = operation.policy.transfer == "upload" and isinstance(arguments.get("data"), bytes)
    raw = {"data": arguments["data"]} if has_bytes else {}
    plain = codec.checked({**arguments, **dict.fromkeys(raw)}, what, limits.json_depth)
    size = len(codec.encode(plain))
    if size > limits.request_bytes and size - _size_of_files(plain) > limits.request_bytes:
        raise TooLargeError(f"{what} are {size} bytes; the limit is {limits.request_bytes}.")
    call = Call(kernel, session_id, caller, operation.policy.is_small and size < _SMALL_BYTES)
    return await operation.perform(call, operation.arguments.check(plain | raw, what))


def _size_of_files(arguments: dict[str, Any]) -> int:
    """Those inside an input become artifacts, which have a limit of their own."""
    try:
        parts = [part for message in arguments["input"] for part in message.get("parts", ())]
        return sum(len(part.get("data", "")) for part in parts)
    except (KeyError, TypeError, AttributeError):
        return 0


class LocalCalls(NamedTuple):
    """As much of a backend as a board needs."""

    kernel: Kernel
    caller: Caller

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        return await perform(self.kernel, self.caller, session_id, name, arguments)


class LocalBackend:
    """Performs operations in this process, for one caller."""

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
        feed = await self.subscribe(session_id, None)
        feed.listen()
        if (run_id := arguments.get("run_id")) is None:
            run_id = self.host.platform.new_id()
        try:
            started: Started = await self.call(session_id, name, {**arguments, "run_id": run_id})
        except StorageError as error:
            # The commit may have landed, and only this id makes it safe to send again.
            raise error_from_wire({**error_to_wire(error), "run_id": run_id}) from error
        feed.start_at(started.run.start_seq or 1)
        return started, feed

    async def subscribe(self, session_id: str, after: str | int | None) -> Subscription:
        read = functools.partial(self._read_events, session_id)
        return Subscription(self.host.stream(session_id), read, after, self.caller)

    async def listing(self, query: Query) -> Any:
        return await listing.answer(self.host, query)

    async def _read_events(self, session_id: str, cursor: str) -> EventPage:
        page: EventPage = await self.call(session_id, "read_events", {"after": cursor})
        return page
