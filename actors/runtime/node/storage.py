"""When a commit is durable: the kernel's seam to a folder of its own, or to a cluster's store."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from cellkeep.actors.runtime.node.listing import Found, Query
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index_entries import Summary
from cellkeep.store_sqlite.disk.session_file import Batch, SessionFile
from cellkeep.store_sqlite.transaction import Environment


class Storage(Protocol):
    # The data folder, and where in it the sessions' files are.
    home: Folder
    folder: Folder

    def held(self) -> AbstractAsyncContextManager[None]:
        """The other methods work only inside this block."""

    # For a session's actor.

    def file_of(self, session_id: str, env: Environment) -> SessionFile:
        """It is not yet opened."""

    async def open(self, file: SessionFile) -> None: ...

    async def commit(self, file: SessionFile, batch: Batch, is_alone: bool) -> None:
        """`is_alone`: no other run is at work."""

    async def remove(self, file: SessionFile) -> None: ...

    async def close(self, file: SessionFile, *, is_in_order: bool) -> None:
        """Unless it `is_in_order`, the file's view may not be what is stored."""

    def artifacts(
        self, session_id: str, hashes: Collection[str]
    ) -> AbstractAsyncContextManager[Path]:
        """A folder with their bytes, except any that are lost or that the session has dropped."""

    # For the node.

    async def adopt(
        self, is_new: Callable[[str], bool], slots: Collection[int] | None
    ) -> dict[str, float]:
        """Some sessions, all in `slots`, have become this process's. Say when to wake each."""

    async def disown(self, is_gone: Callable[[str], bool]) -> None:
        """Some sessions, all asleep, are no longer this process's."""

    async def listing(self, query: Query, awake: Mapping[str, Summary]) -> Found: ...

    async def idle_since(self, time: float) -> list[str]:
        """The sessions that were last written before `time` and wait for nothing."""

    async def waiting_for_others(self, agents: list[str]) -> dict[str, list[str]]:
        """The sessions in mid-turn whose agent is not among `agents`, by their agent."""
