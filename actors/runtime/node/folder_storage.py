"""Sessions in a data folder. A commit is durable once its file is synced."""

import contextlib
import functools
import io
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from pathlib import Path

from cellkeep.actors.runtime.node import listing
from cellkeep.actors.runtime.node.listing import Found, Query
from cellkeep.actors.runtime.node.storage_threads import Grouping
from cellkeep.actors.runtime.node.wake_index import WakeIndex
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.disk import blobs, durable, older_folders
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index
from cellkeep.store_sqlite.disk.index_entries import Summary
from cellkeep.store_sqlite.disk.session_file import Batch, SessionFile
from cellkeep.store_sqlite.transaction import Environment

_LARGE_COMMIT_BYTES = 256 * 1024


def join(folder: Folder) -> io.FileIO:
    """Share the folder with other processes, until the file is closed."""

    def prepare() -> None:
        older_folders.upgrade(folder)
        with contextlib.closing(Index(folder)) as index:
            index.open()
        durable.make_directory(folder.members)

    return folder.shared(prepare)


class FolderStorage:
    """A `Storage`. It shares the folder if that names a member."""

    def __init__(self, folder: Folder, platform: Platform, *, sync: bool) -> None:
        self.home = self.folder = folder
        self._platform, self._sync = platform, sync
        self._index = Index(folder, sync=sync)
        self._wake_index = WakeIndex(self._index, folder, sync=sync)

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        in_thread = self._platform.in_storage_thread
        lock = await in_thread(join, self.folder) if self.folder.member else self.folder.locked()
        with lock as self._lock, contextlib.closing(self._index):
            await in_thread(self._index.join if self.folder.member else self._open_alone)
            yield

    def _open_alone(self) -> None:
        older_folders.upgrade(self.folder)
        self._index.open()

    def begin_to_share(self) -> None:
        """Let others join a folder that this process has had to itself."""
        with durable.storage_errors(self.folder.root):
            durable.make_directory(self.folder.members)
            self._index.is_shared = True
            durable.share_lock(self._lock)

    def file_of(self, session_id: str, env: Environment) -> SessionFile:
        return SessionFile(self.folder.session_path(session_id), session_id, env, sync=self._sync)

    async def open(self, file: SessionFile) -> None:
        await self._platform.in_a_group(functools.partial(self._open, file), Grouping.WAITING)

    def _open(self, file: SessionFile) -> None:
        file.open()
        if not file.exists:
            self._wake_index.check_is_not_lost(file.view.head.id)

    async def commit(self, file: SessionFile, batch: Batch, is_alone: bool) -> None:
        platform, session_id = self._platform, batch.view.head.id
        is_light = not batch.blobs and batch.event_bytes < _LARGE_COMMIT_BYTES
        if session_id not in self._wake_index.settled:
            mark = self._wake_index.marking(batch.view, is_new=not file.exists)
            grouping = Grouping.WAITING if is_light and file.exists else Grouping.NONE
            first_commit = functools.partial(self._first_commit, mark, file, batch)
            await platform.in_a_group(first_commit, grouping)
        elif is_light and is_alone and platform.may_commit_on_the_loop(session_id):
            platform.commit(file, batch)
        else:
            grouping = Grouping.WAITING if is_light else Grouping.NONE
            await platform.in_a_group(functools.partial(platform.commit, file, batch), grouping)

    def _first_commit(self, mark: Callable[[], None], file: SessionFile, batch: Batch) -> None:
        mark()
        self._platform.commit(file, batch)
        if file.exists:
            self._wake_index.note_committed(batch.view.head.id)

    async def remove(self, file: SessionFile) -> None:
        await self._platform.in_storage_thread(self._remove, file)

    def _remove(self, file: SessionFile) -> None:
        with self._wake_index.removing(file.view.head.id):
            file.remove()

    async def close(self, file: SessionFile, *, is_in_order: bool) -> None:
        if not (is_in_order and self._wake_index.is_marked(file.view.head.id)):
            await self._platform.in_storage_thread(file.close)
            return
        await self._platform.in_storage_thread(file.tidy_up_and_close)
        await self._platform.in_a_group(self._wake_index.unmarking(file.view), Grouping.COMPUTING)

    @contextlib.asynccontextmanager
    async def artifacts(self, session_id: str, hashes: Collection[str]) -> AsyncIterator[Path]:
        yield blobs.folder_for(self.folder.session_path(session_id))

    async def adopt(
        self, is_new: Callable[[str], bool], slots: Collection[int] | None
    ) -> dict[str, float]:
        return await self._platform.in_storage_thread(self._wake_index.adopt, is_new)

    async def disown(self, is_gone: Callable[[str], bool]) -> None:
        self._wake_index.forget(is_gone)

    async def listing(self, query: Query, awake: Mapping[str, Summary]) -> Found:
        def read() -> Found:
            fresh = {**self._wake_index.ahead_of_index(awake), **awake}
            return listing.read(self._index, self.folder, query, fresh)

        return await self._platform.in_storage_thread(read)

    async def idle_since(self, time: float) -> list[str]:
        return await self._platform.in_storage_thread(self._index.idle_since, time)

    async def waiting_for_others(self, agents: list[str]) -> dict[str, list[str]]:
        return await self._platform.in_storage_thread(self._index.waiting_for_others, agents)
