"""Sessions in a cluster. A commit is durable once the store has it, and the folder is a cache."""

import contextlib
import functools
import secrets
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar, cast

import msgspec
import trio

from cellkeep.actors.background import open_background
from cellkeep.actors.cluster import artifact_parts, node_folder
from cellkeep.actors.cluster.cache import Cache, Standing
from cellkeep.actors.cluster.lease import Lease
from cellkeep.actors.cluster.store import SLOTS, Change, Store, UnreachableError
from cellkeep.actors.cluster.writer import Writer
from cellkeep.actors.runtime.node.listing import Found, Query
from cellkeep.actors.runtime.node.storage_threads import Grouping
from cellkeep.actors.runtime.ownership.members import ExpelledError
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.disk import blobs, cached_file
from cellkeep.store_sqlite.disk.cached_file import CachedFile
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index_entries import IndexEntry, Summary, pending_in
from cellkeep.store_sqlite.disk.session_file import Batch, SessionFile, View
from cellkeep.store_sqlite.transaction import Environment
from cellkeep.store_sqlite.values.errors import StorageError

T = TypeVar("T")

_LARGE_COMMIT_BYTES = 64 * 1024
# A log is folded into a new image when it outgrows the old one, and this.
_SHORT_LOG_BYTES = 128 * 1024
_RETRY_SECONDS = 0.1


class _Awake(msgspec.Struct):
    # Who this node was when it read the session.
    member_id: str
    standing: Standing
    # Whether the store may have artifacts that it has dropped, here or under its last owner.
    needs_a_sweep: bool


class ClusterStorage:
    """A `Storage`."""

    def __init__(
        self, home: Folder, member_id: str, store: Store, platform: Platform, cache_bytes: int
    ) -> None:
        self.home, self.folder = home, node_folder.cache_of(home, member_id)
        self.lease = Lease(store)
        self._store, self._platform = store, platform
        self._writer = Writer(store, self.lease)
        self._cache = Cache(self.folder, cache_bytes)
        self._awake: dict[str, _Awake] = {}

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        with contextlib.closing(self._store):
            await self._store.open(may_create=True)
            async with (
                node_folder.held(self.home, self.folder, self._store, self._platform),
                open_background() as nursery,
            ):
                nursery.start_soon(self._writer.run)
                nursery.start_soon(self._cache.run)
                yield

    def file_of(self, session_id: str, env: Environment) -> SessionFile:
        return CachedFile(self.folder.session_path(session_id), session_id, env)

    async def open(self, file: SessionFile) -> None:
        file, session_id = cast("CachedFile", file), file.view.head.id
        await self._writer.until_settled(session_id)
        member_id, log, file.used_ids = self.lease.member_id, [], []
        if (standing := self._cache.take(session_id)) is None:
            stored = await self._patiently(self._store.load, session_id)
            log, file.used_ids = stored.log, stored.used_ids
            sizes = len(log[0]) if log else 0, sum(map(len, log[1:]))
            standing = Standing(stored.version, *sizes, stored.has_artifacts)
        self._awake[session_id] = _Awake(member_id, standing, bool(log))

        def open() -> None:
            if log:
                cached_file.rebuild(file.path, log)
            file.open()

        await self._platform.in_a_group(open, Grouping.WAITING)
        if standing.version and not file.exists:
            raise StorageError("Its cached file is gone.", cause="io_error", retryable=True)

    async def commit(self, file: SessionFile, batch: Batch, is_alone: bool) -> None:
        file, before = cast("CachedFile", file), file.view
        standing = (awake := self._awake[before.head.id]).standing
        # Nothing is synced, so a small commit takes less time than a hop to a thread.
        if file.exists and not batch.blobs and batch.event_bytes < _LARGE_COMMIT_BYTES:
            body = file.commit_and_read(batch)
        else:
            body = await self._platform.in_storage_thread(file.commit_and_read, batch)
        for hash in (hashes := sorted({hash for hash, _ in batch.blobs})):
            await self._upload(awake.member_id, file, hash)
        room = max(_SHORT_LOG_BYTES, standing.image_bytes) - standing.log_bytes
        change = await self._change(file, body if body and len(body) <= room else None, before)
        change.uploaded = hashes
        await self._write(awake, change)

    async def _change(self, file: CachedFile, body: bytes | None, before: View) -> Change:
        """With no `body`, a new image."""
        view, is_an_image = file.view, body is None
        if body is None:
            body = await self._platform.in_a_group(file.image, Grouping.WAITING)
        is_same = not (view.inbox or before.inbox) or pending_in(view) == pending_in(before)
        return Change(
            id=view.head.id,
            kind="image" if is_an_image else "log",
            version=self._awake[view.head.id].standing.version,
            body=body,
            entry=IndexEntry.of(view, view.wake_at),
            size=file.size,
            pending=None if is_same else pending_in(view),
            failures=None if view.failures == before.failures else view.failures,
            usage=() if view.usage is before.usage else sorted({*view.usage} - {*before.usage}),
        )

    async def _write(self, awake: _Awake, change: Change) -> None:
        await self._writer.write(awake.member_id, change)
        standing, awake.needs_a_sweep = awake.standing, True
        standing.version += change.kind != "sweep"
        standing.has_artifacts |= bool(change.uploaded)
        if change.kind == "image":
            standing.image_bytes, standing.log_bytes = len(change.body), 0
        else:
            standing.log_bytes += len(change.body)

    async def _upload(self, member_id: str, file: CachedFile, hash: str) -> None:
        upload = functools.partial(self._store.upload, member_id, file.view.head.id, hash)
        parts = artifact_parts.read(blobs.folder_for(file.path) / hash, self._platform)
        async with contextlib.aclosing(parts):  # type: ignore[type-var]
            async for part, data in parts:
                await self._patiently(upload, part, data)

    async def remove(self, file: SessionFile) -> None:
        session_id, in_thread = file.view.head.id, self._platform.in_storage_thread
        awake = self._awake.get(session_id)
        used = await in_thread(file.ids_to_remember)
        version = awake.standing.version if awake else None
        change = Change(id=session_id, kind="delete", version=version, body=used)
        await self._writer.write(awake.member_id if awake else self.lease.member_id, change)
        self._awake.pop(session_id, None)
        await in_thread(file.remove_files)

    async def close(self, file: SessionFile, *, is_in_order: bool) -> None:
        file, session_id = cast("CachedFile", file), file.view.head.id
        is_kept = False
        try:
            if is_in_order and file.exists:
                await self._tidy_up(file, awake := self._awake[session_id])
                size = await self._platform.in_storage_thread(file.close_and_measure)
                self._cache.put(session_id, awake.standing, size)
                is_kept = True
        finally:
            self._awake.pop(session_id, None)
            if not is_kept:
                file.close()
                self._cache.discard(session_id)

    async def _tidy_up(self, file: CachedFile, awake: _Awake) -> None:
        """What retention or a removal has dropped must not stay in the log."""
        standing, kept = awake.standing, None
        if awake.needs_a_sweep and standing.has_artifacts:
            kept = sorted(await self._platform.in_storage_thread(file.artifact_hashes))
        if file.needs_an_image or (file.has_retention and standing.log_bytes):
            change = await self._change(file, None, file.view)
        elif kept is not None:
            change = Change(id=file.view.head.id, kind="sweep", version=standing.version)
        else:
            return
        change.kept = kept
        await self._write(awake, change)

    @contextlib.asynccontextmanager
    async def artifacts(self, session_id: str, hashes: Collection[str]) -> AsyncIterator[Path]:
        """In a folder of their own, since the cache may drop the session's at any moment."""
        cached = blobs.folder_for(self.folder.session_path(session_id))
        held = self.folder.staging / secrets.token_hex(16)
        try:
            for hash in sorted(hashes):
                if not await self._platform.in_storage_thread(blobs.try_hold, cached, hash, held):
                    await self._download(session_id, hash, cached, held)
            yield held
        finally:
            shutil.rmtree(held, ignore_errors=True)

    async def _download(self, session_id: str, hash: str, cached: Path, held: Path) -> None:
        fetch = functools.partial(artifact_parts.fetch, self._store, session_id, hash)
        if (file := await self._patiently(fetch, held, self._platform)) is not None:
            with contextlib.suppress(OSError):  # As when the cache drops the folder meanwhile.
                await self._platform.in_storage_thread(blobs.place, cached, hash, file)
            if session_id not in self._awake:
                self._cache.put(session_id, None, file.stat().st_size)

    async def adopt(
        self, is_new: Callable[[str], bool], slots: Collection[int] | None
    ) -> dict[str, float]:
        waking = await self._store.waking(range(SLOTS) if slots is None else slots)
        return {session_id: due for session_id, due in waking.items() if is_new(session_id)}

    async def disown(self, is_gone: Callable[[str], bool]) -> None:
        self._cache.drop_all(is_gone)
        for session_id, write in self._writer.unsettled.items():
            if write.member_id == self.lease.member_id and is_gone(session_id):
                raise StorageError("A write is still on its way.", retryable=True)

    async def listing(self, query: Query, awake: Mapping[str, Summary]) -> Found:
        return await self._patiently(self._store.listing, query)

    async def idle_since(self, time: float) -> list[str]:
        return await self._patiently(self._store.idle_since, time)

    async def waiting_for_others(self, agents: list[str]) -> dict[str, list[str]]:
        return await self._patiently(self._store.waiting_for_others, agents)

    async def _patiently(self, function: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """An outage that is shorter than the lease only delays it."""
        while True:
            try:
                return await function(*arguments)
            except UnreachableError as error:
                if self.lease.doubt is not None:
                    raise StorageError(error.message, cause=error.cause, retryable=True) from None
            except ExpelledError:
                message = "The session has moved to another node. Try again."
                raise StorageError(message, cause="fenced", retryable=True) from None
            except StorageError as error:
                raise StorageError(error.message, cause=error.cause, retryable=True) from error
            await trio.sleep(_RETRY_SECONDS)
