"""What a handle talks to. A backend may be here, in another thread, or across a socket."""

from typing import Any, Protocol

from cellkeep.actors.runtime.node.listing import Query
from cellkeep.actors.runtime.session.stream import Item
from cellkeep.store_sqlite.rules.runs.run_start import Started


class Feed(Protocol):
    """One reader's events from one session."""

    @property
    def cursor(self) -> str: ...
    async def receive(self) -> list[Item]: ...
    def close(self) -> None: ...


class Calls(Protocol):
    """Performs operations. A board needs no more."""

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any: ...


class Backend(Calls, Protocol):
    """`enter` performs an operation that starts a run, and follows that run from its start."""

    async def enter(
        self, session_id: str, name: str, arguments: dict[str, Any]
    ) -> tuple[Started, Feed]: ...
    async def subscribe(self, session_id: str, after: str | int | None) -> Feed: ...
    async def listing(self, query: Query) -> Any: ...


class TrustedBackend(Backend, Protocol):
    """A runtime's or a client's."""

    def acting_for(
        self, subject: str | None, claims: dict[str, Any] | None
    ) -> "TrustedBackend": ...
