"""Bringing a data folder's sessions into a cluster, and a cluster's out into a folder."""

import contextlib
import secrets
import shutil
from pathlib import Path

from cellkeep.actors.cluster import artifact_parts
from cellkeep.actors.cluster.store import Change, Store
from cellkeep.actors.logs import log
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import (
    blobs,
    cached_file,
    census,
    deleted_ids,
    durable,
    marks,
    older_folders,
)
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index
from cellkeep.store_sqlite.disk.index_entries import IndexEntry, pending_in, scan
from cellkeep.store_sqlite.maintenance.copies import reading
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.store_sqlite.values.session_ids import family_of


async def bring_in(folder: Folder, store: Store, platform: Platform) -> int:
    """The caller has the folder to itself. Its sessions go from it once the store has them all."""
    in_thread, count = platform.in_storage_thread, 0
    token, database = folder.cluster() or (secrets.token_hex(16), store.label)
    if database != store.label:
        log.warning("%s was a node of another database before: %s.", folder.root, database)
    if folder.has_sessions:
        paths = await in_thread(_sessions_in, folder)
        if not await store.has_imported(token):
            count = await _import(folder, paths, token, store, platform)
            log.warning("Moved %d sessions from %s into the cluster.", count, folder.root)
        await in_thread(_empty, folder, paths)
    folder.note_cluster(secrets.token_hex(16), store.label)
    return count


def _sessions_in(folder: Folder) -> list[Path]:
    older_folders.upgrade(folder)
    if folder.cluster() is None and (lost := census.take(folder).lost):
        raise StorageError(census.loss_of(lost[0]), cause="damaged")
    return sorted(folder.session_paths())


async def _import(
    folder: Folder, paths: list[Path], token: str, store: Store, platform: Platform
) -> int:
    async with store.importing(token) as importer:
        for path in paths:
            await importer.add(*await platform.in_storage_thread(_read, path))
        for key, used in await platform.in_storage_thread(deleted_ids.all_in, folder):
            await importer.add_used_ids(key, used)
        # Until just before the commit, it is an ordinary folder.
        folder.note_cluster(token, store.label)
    return len(paths)


def _read(path: Path) -> tuple[Change, list[Path]]:
    view = scan(path)
    with reading(path) as tx:
        if tx.value("PRAGMA quick_check(1)") != "ok":
            raise StorageError(f"{path} is damaged. Restore it, or delete it.", cause="damaged")
        image, hashes = tx.db.serialize(), sorted(artifacts.hashes(tx))
    change = Change(
        id=view.head.id,
        kind="image",
        version=0,
        body=cached_file.pack(image),
        entry=IndexEntry.of(view, view.wake_at),
        size=len(image),
        pending=pending_in(view),
        failures=view.failures,
        usage=view.usage,
    )
    files = [blobs.folder_for(path) / hash for hash in hashes]
    return change, [file for file in files if file.exists()]


def _empty(folder: Folder, paths: list[Path]) -> None:
    """Only of cellkeep's own files. The index goes last, since it shows that some may be left."""
    with durable.storage_errors(folder.root):
        for path in paths:
            shutil.rmtree(blobs.folder_for(path), ignore_errors=True)
            durable.remove_database(path)
        for session_id in marks.read(folder):
            marks.remove(folder, session_id)
        for path in (*deleted_ids.paths_in(folder), folder.backup_identity):
            path.unlink(missing_ok=True)
        shutil.rmtree(folder.backup_work, ignore_errors=True)
        for part in (*folder.root.glob("sessions/?/"), folder.root / "sessions", folder.marks):
            with contextlib.suppress(OSError):
                part.rmdir()
        durable.remove_database(folder.index_path)
        durable.sync_path(folder.root)


async def bring_out(
    store: Store, folder: Folder, platform: Platform, relative: str | None = None
) -> None:
    """Fill a new folder with the sessions as of one moment: all, or the family of `relative`."""
    in_thread = platform.in_storage_thread
    durable.make_directory(folder.root / "sessions")
    async with store.snapshot() as snapshot:
        for session_id in await snapshot.ids():
            if relative is None or family_of(session_id) == family_of(relative):
                stored, path = await snapshot.load(session_id), folder.session_path(session_id)
                await in_thread(cached_file.rebuild, path, stored.log)
                for hash in await in_thread(_hashes_in, path) if stored.has_artifacts else ():
                    target = blobs.folder_for(path)
                    await artifact_parts.fetch(snapshot, session_id, hash, target, platform)
        async for key, used in snapshot.used_ids():
            await in_thread(deleted_ids.add, folder, key, used)
    with contextlib.closing(Index(folder)) as index:
        await in_thread(index.rebuild)


def _hashes_in(path: Path) -> set[str]:
    with reading(path) as tx:
        return artifacts.hashes(tx)
