"""Readying a folder for a replicator that copies only SQLite files, and rebuilding one from it."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import blobs, durable
from cellkeep.store_sqlite.disk.connections import EmptiedError, connect
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.maintenance import backups
from cellkeep.store_sqlite.maintenance.copies import Progress, copy_artifacts_in, reading
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

# Given a file's path within the folder, write its newest copy; `False` if there is none.
Fetch = Callable[[Path, Path], bool]


def enable(folder: Folder, progress: Progress) -> None:
    """From now on artifacts' bytes are also kept inside their sessions' files."""
    with folder.locked(), durable.storage_errors(folder.root):
        paths = sorted(folder.session_paths())
        for done, path in enumerate(paths, 1):
            copy_artifacts_in(path)
            progress(done, len(paths))
        durable.write_new_file(folder.replicated_mark, b"")


def rebuild(target: Folder, fetch: Fetch, progress: Progress) -> backups.Copied:
    """The replicated index says which sessions exist; the bucket also holds deleted ones."""
    if any(target.session_paths()):
        raise InvalidRequestError(f"{target.root} has sessions. Restore into an empty folder.")
    with durable.storage_errors(target.root):
        durable.make_directory(target.root)
        with tempfile.TemporaryDirectory(dir=target.root) as scratch:
            fetched = Folder(Path(scratch))
            if not fetch(Path(fetched.index_path.name), fetched.index_path):
                raise StorageError(
                    "The replica has no index. Check its address.", cause="no_replica"
                )
            with contextlib.closing(connect(fetched.index_path, read_only=True)) as index:
                ids = [id for (id,) in index.execute("SELECT id FROM sessions")]
            missing = []
            with ThreadPoolExecutor(8) as threads:
                found = threads.map(functools.partial(_fetch_session, fetched, fetch), ids)
                for done, (id, was_found) in enumerate(zip(ids, found, strict=True), 1):
                    missing += [] if was_found else [f"{id!r} had not reached the replica."]
                    progress(done, len(ids))
            copied = backups.revive(fetched, target, lambda done, total: None)
        durable.write_new_file(target.replicated_mark, b"")
    return backups.Copied(copied.sessions, [*missing, *copied.problems])


def _fetch_session(folder: Folder, fetch: Fetch, session_id: str) -> bool:
    path = folder.session_path(session_id)
    durable.make_directory(path.parent)
    if not fetch(path.relative_to(folder.root), path):
        return False
    with contextlib.suppress(EmptiedError), reading(path) as tx:
        for hash in artifacts.hashes(tx):
            blobs.place(blobs.folder_for(path), hash, artifacts.read_copy(tx, hash))
    return True
