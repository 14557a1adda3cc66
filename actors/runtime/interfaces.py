"""What the kernel's parts may ask of those that own them, which they cannot import."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import trio

from cellkeep.actors.runtime.node.run_resources import Services
from cellkeep.actors.runtime.node.screener import Screener
from cellkeep.actors.runtime.node.storage import Storage
from cellkeep.actors.runtime.platform import Platform
from cellkeep.actors.runtime.session.fenced_stream import FencedStream
from cellkeep.actors.runtime.session.mailbox import Lane, Mailbox
from cellkeep.actors.runtime.session.message_cache import MessageCache
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.session_file import View
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.cell_code import CellCode
from cellkeep.store_sqlite.values.limits import Limits

T = TypeVar("T")


class Items(Protocol):
    """A stream from another member. It ends with `WrongNodeError` if that loses the session."""

    async def next(self) -> bytes: ...
    def give(self, item: bytes | Exception) -> None: ...
    def close(self) -> None: ...


class Peer(Protocol):
    """Another member. The names are those of the handlers in `ownership/forwarding.py`."""

    async def call(
        self, name: str, session_id: str, arguments: Sequence[Any], decode: Callable[[bytes], T]
    ) -> T: ...
    def open(self, name: str, session_id: str, arguments: Sequence[Any]) -> Items: ...


class Routes(Protocol):
    """The way to other processes. Use it through `ownership/forwarding.py`."""

    @property
    def member_id(self) -> str: ...

    @property
    def doubt(self) -> str | None:
        """Why this process cannot be sure, just now, that it still has its sessions."""

    def owns(self, session_id: str) -> bool: ...
    def holder_of(self, session_id: str) -> str | None:
        """The id of the other member that has it, if one is known."""

    def heirs(self) -> list[str]:
        """The ids of the other members that are not leaving."""

    async def accept(self, stream: trio.abc.Stream, wanted: str) -> None:
        """Serve another member's link, which came to a server's port and `wanted` this id."""

    def peer(self, member_id: str) -> Peer: ...
    async def until_sure(self) -> None: ...
    async def route(
        self,
        session_id: str,
        here: Callable[[], Awaitable[T]],
        there: Callable[[Peer], Awaitable[T]],
        repeatable: bool,
        is_patient: bool,
    ) -> T: ...

    async def ask_all(
        self, name: str, arguments: Sequence[Any], decode: Callable[[bytes], T]
    ) -> dict[str, T]:
        """The other members' answers, by their ids. One that is slow to answer is left out."""


class Kernel(Protocol):
    """The host, as operations, drivers and actors see it."""

    folder: Folder
    limits: Limits
    platform: Platform
    services: Services
    screener: Screener
    storage: Storage
    cells: Mapping[str, CellCode]

    @property
    def router(self) -> Routes | None:
        """`None` while this process has every session."""

    @property
    def is_draining(self) -> bool:
        """Whether a shutdown has begun, so that no new work should start."""

    @property
    def is_closed(self) -> bool:
        """Whether it has come so far that no session can wake."""

    async def ask(
        self,
        session_id: str,
        rule: Callable[[Transaction], T],
        lane: Lane,
        *,
        is_urgent: bool = False,
        is_small: bool = False,
    ) -> T:
        """Have the session's actor apply a rule, and return once the outcome is on disk.

        An urgent request, such as a stop, may wake its session even when the pool is full.
        Cancelling stops the wait, and the rule may still be applied. Raises `WrongNodeError` if
        another process has the session.
        """

    def ask_later(self, session_id: str, rule: Callable[[Transaction], object]) -> None:
        """`ask`, for a caller that the session may itself be waiting for. A failure is dropped."""

    async def before_an_exchange(self) -> None:
        """One session is about to ask something of another. A backup may hold that up briefly."""

    def later(self, function: Callable[[], Awaitable[object]]) -> None:
        """Start a request that nobody waits for. A failure is dropped."""

    def stream(self, session_id: str) -> FencedStream:
        """The session's stream. This does not wake the session."""


class Neighbours(Protocol):
    """The pool, as an actor sees it."""

    @property
    def is_crowded(self) -> bool:
        """Whether more sessions are awake than should be."""

    @property
    def has_many_awake(self) -> bool:
        """Whether so many are awake that one which is unlikely to be needed should sleep."""

    def room_for_children(self, session_id: str) -> int:
        """How many more sub-agents may start work now in the session's family."""

    def note_rest(self) -> None:
        """The actor may have nothing left to do."""

    def retire(self, session_id: str) -> None:
        """Send the session's further requests to a new actor."""


class OwnActor(Protocol):
    """An actor, as its run and its courier see it."""

    session_id: str
    mailbox: Mailbox
    stream: FencedStream
    history: MessageCache
    memory: dict[str, Any]
    view: View
    # The session is to move, as soon as no tool or step is running.
    must_yield: bool

    async def pass_fence(self, run_id: str) -> None:
        """Wait for any commit in flight, and then raise unless the run still has the session."""

    def release_deleters(self) -> None:
        """Tell those who wait for the session's deletion that it will finish without them."""
