"""All that a cluster asks of its store. `postgres/` has the one that there is."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Literal, Protocol

import msgspec

from cellkeep.actors.runtime.node.listing import Found, Query
from cellkeep.actors.runtime.ownership.members import Member
from cellkeep.store_sqlite.disk.index_entries import IndexEntry, PendingInfo
from cellkeep.store_sqlite.rules.given_up import FailureInfo
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.store_sqlite.values.spent import UsageRow

SLOTS = 256
# Small commits have a lane of their own, so that no large one holds them up.
LANES = 2
PART_BYTES = 4 * 1024 * 1024


class UnreachableError(StorageError):
    """No answer came, so a write may or may not have landed. Any other error is a refusal."""


class Change(msgspec.Struct, kw_only=True):
    """To one session.

    kind: "log" adds `body` to its log, and "image" puts it in the log's place. "delete" keeps it
        as the ids that the session has used. "sweep" has none.
    version: how many entries the session has had before this, or `None` if that does not matter.
    """

    id: str
    kind: Literal["log", "image", "delete", "sweep"]
    version: int | None
    body: bytes = b""
    entry: IndexEntry | None = None
    size: int = 0
    # `None` if they are as they were.
    pending: Sequence[PendingInfo] | None = None
    failures: Sequence[FailureInfo] | None = None
    # Only the rows that have changed.
    usage: Sequence[UsageRow] = ()
    # The artifacts that were uploaded for it, and, if any others must go, all that stay.
    uploaded: Sequence[str] = ()
    kept: Sequence[str] | None = None


class Stored(msgspec.Struct):
    """A session that does not exist has the version 0, and no log."""

    version: int
    log: list[bytes]
    has_artifacts: bool
    used_ids: list[bytes]


class Roll(msgspec.Struct):
    """`imports` counts the folders that have been brought in."""

    members: list[Member]
    seconds_left: dict[str, float]
    imports: int


class Written(msgspec.Struct):
    """The sessions that had another version, in the batch that first came with that number."""

    refused: list[str]


class Importer(Protocol):
    async def add(self, change: Change, artifacts: Collection[Path]) -> None:
        """Raises `InvalidRequestError` if the cluster has that session."""

    async def add_used_ids(self, key: str, used: bytes) -> None: ...


class Snapshot(Protocol):
    """Everything as of one moment."""

    async def ids(self) -> list[str]: ...
    async def load(self, session_id: str) -> Stored: ...
    async def artifact_part(self, session_id: str, hash: str, part: int) -> bytes | None: ...
    def used_ids(self) -> AsyncIterator[tuple[str, bytes]]: ...


class Store(Protocol):
    # Without its password.
    label: str

    @property
    def lease_seconds(self) -> float: ...

    async def open(self, *, may_create: bool) -> None: ...
    def close(self) -> None: ...

    def own_address(self) -> str:
        """The IP address from which this machine reaches the store."""

    async def update(self, me: Member | None, *, joins: bool, may_expel: bool) -> Roll:
        """As `Roster.update`, which also renews the lease. With no `me`, it only reads."""

    async def leave(self, member_id: str) -> None: ...

    async def write(
        self, member_id: str, lane: int, number: int, changes: Sequence[Change]
    ) -> Written:
        """Atomically, and once for each `number`, which rises. Raises `ExpelledError`."""

    async def upload(
        self, member_id: str, session_id: str, hash: str, part: int, data: bytes
    ) -> None:
        """It goes when the member does, unless a change has named it by then."""

    async def load(self, session_id: str) -> Stored: ...
    async def artifact_part(self, session_id: str, hash: str, part: int) -> bytes | None: ...
    async def waking(self, slots: Collection[int]) -> dict[str, float]: ...
    async def listing(self, query: Query) -> Found: ...
    async def idle_since(self, time: float) -> list[str]: ...
    async def waiting_for_others(self, agents: list[str]) -> dict[str, list[str]]: ...

    async def has_imported(self, token: str) -> bool: ...
    def importing(self, token: str) -> AbstractAsyncContextManager[Importer]:
        """All of it lands, or none."""

    def snapshot(self) -> AbstractAsyncContextManager[Snapshot]: ...
