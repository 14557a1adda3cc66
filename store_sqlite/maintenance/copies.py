"""Copying one session out of a folder that may be live, and bringing a copy back to life."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import blobs, durable
from cellkeep.store_sqlite.disk.connections import WHILE_OPENING, begin_reading, connect
from cellkeep.store_sqlite.disk.folder import COARSEST_FILE_TIME
from cellkeep.store_sqlite.disk.session_file import SessionFile
from cellkeep.store_sqlite.rules.delivery import sub_agents
from cellkeep.store_sqlite.transaction import NO_PROCESS, Transaction
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.store_sqlite.values.stored import Head

Progress = Callable[[int, int], None]


@contextlib.contextmanager
def reading(path: Path, *, frozen: bool = False) -> Iterator[Transaction]:
    """A read-only connection never writes or checkpoints, so it is safe beside a server's."""
    with durable.storage_errors(path), contextlib.ExitStack() as cleanup:
        with WHILE_OPENING:
            cleanup.callback((db := connect(path, read_only=True, frozen=frozen)).close)
            head = begin_reading(db, path)
        yield Transaction(db, NO_PROCESS, time.time(), head, None)


def copy_database(source: Path, target: Path) -> Head:
    """Copy a session's file as of one commit. The copy is not synced."""
    # An ordinary reader leaves 32 KiB of helper files beside a sleeping session.
    if (before := _version_at_rest(source)) is not None:
        with contextlib.suppress(StorageError), reading(source, frozen=True) as tx:
            copy_pages(tx, target)
            if _version_at_rest(source) == before:
                return tx.head
    with reading(source) as tx:
        copy_pages(tx, target)
        return tx.head


def _version_at_rest(path: Path) -> tuple[int, int, int] | None:
    """Something that any write would change, if nobody has the file open."""
    with contextlib.suppress(FileNotFoundError):
        found = path.stat()
        is_settled = time.time() - found.st_mtime > COARSEST_FILE_TIME
        if is_settled and not Path(f"{path}-wal").exists() and path.stat() == found:
            return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def copy_pages(tx: Transaction, target: Path) -> None:
    durable.remove_database(target)
    target.touch(mode=0o600)
    with contextlib.closing(sqlite3.connect(target)) as copy:
        copy.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF")
        tx.db.backup(copy)


def _copy_with_artifacts(source: Path, target: Path, take: Callable[[Path], object]) -> set[str]:
    """`copy_database`, and `take` each artifact's file. Give the hashes that were taken.

    If a file is gone, the session may have dropped it, so the database is copied again.
    """
    taken: set[str] = set()
    for _ in range(blobs.LOOKS):
        copy_database(source, target)
        with reading(target, frozen=True) as tx:
            hashes = artifacts.hashes(tx)
        for hash in sorted(hashes - taken):
            with contextlib.suppress(FileNotFoundError):
                take(blobs.folder_for(source) / hash)
                taken.add(hash)
        if hashes <= taken:
            break
    return taken


def copy_session(source: Path, target: Path) -> list[str]:
    """Copy a session as of one commit, and say which of its artifacts had no bytes to copy."""
    staged, folder = target.with_suffix(".tmp"), blobs.folder_for(target)
    with durable.storage_errors(source), contextlib.ExitStack() as cleanup:
        durable.make_directory(target.parent)
        cleanup.callback(durable.remove_database, staged)
        taken = _copy_with_artifacts(
            source, staged, lambda file: blobs.copy(file, folder / file.name)
        )
        with reading(staged, frozen=True) as tx:
            session_id, hashes = tx.head.id, artifacts.hashes(tx)
        for hash in taken - hashes:
            (folder / hash).unlink()
        durable.sync_path(staged)
        durable.remove_database(target)
        staged.rename(target)
        durable.sync_path(target.parent)
    return [f"{session_id!r} was copied without its missing artifact {h}." for h in hashes - taken]


def renew(path: Path) -> Head:
    """Give a copy a new epoch, because its events may now differ from those that clients saw."""
    return rewrite(path, _renew)


def rewrite(path: Path, rule: Callable[[Transaction], object]) -> Head:
    """Apply one rule to a file that nobody else has open."""
    with reading(path) as tx:
        session_id = tx.head.id
    with contextlib.closing(SessionFile(path, session_id, NO_PROCESS)) as file:
        file.open()
        batch = file.apply([rule], time.time())
        if isinstance(batch.answers[0], Exception):
            raise batch.answers[0]
        if batch.wrote:
            file.commit(batch)
        return file.view.head


def _renew(tx: Transaction) -> None:
    tx.head.epoch = tx.env.new_id()
    sub_agents.resynchronise_children(tx)
