"""What the kernel's parts may ask of those that own them, which they cannot import."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from cellkeep.actors.runtime.node.run_resources import Services
from cellkeep.actors.runtime.node.screener import Screener
from cellkeep.actors.runtime.platform import Platform
from cellkeep.actors.runtime.session.fenced_stream import FencedStream
from cellkeep.actors.runtime.session.mailbox import Lane, Mailbox
from cellkeep.actors.runtime.session.message_cache import MessageCache
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.session_file import View
from cellkeep.store_sqlite.rules.delivery.sends import Received
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.cell_code import CellCode
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.store_sqlite.values.stored import Send

T = TypeVar("T")


class Kernel(Protocol):
    """The host, as operations, drivers and actors see it."""

    folder: Folder
    limits: Limits
    platform: Platform
    services: Services
    screener: Screener
    cells: Mapping[str, CellCode]

    @property
    def is_draining(self) -> bool:
        """Whether a shutdown has begun, so that no new work should start."""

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
        Cancelling stops the wait, and the rule may still be applied.
        """

    def ask_later(self, session_id: str, rule: Callable[[Transaction], object]) -> None:
        """`ask`, for a caller that the session may itself be waiting for. A failure is dropped."""

    async def before_an_exchange(self) -> None:
        """One session is about to ask something of another. A backup may hold that up briefly."""

    async def deliver(self, session_id: str, calls: list[Send]) -> Received:
        """Have a session apply calls that another sent it, on whichever node owns it."""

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

    async def pass_fence(self, run_id: str) -> None:
        """Wait for any commit in flight, and then raise unless the run still has the session."""

    def release_deleters(self) -> None:
        """Tell those who wait for the session's deletion that it will finish without them."""
