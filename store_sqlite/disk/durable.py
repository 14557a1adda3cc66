"""File operations that survive a power cut, and their failures as `StorageError`."""

import contextlib
import errno
import fcntl
import io
import os
import shutil
import sqlite3
from pathlib import Path

from cellkeep.store_sqlite.disk import forking
from cellkeep.store_sqlite.values.errors import StorageError

_NEARLY_FULL_BYTES = 64 * 1024


def sync_file(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's cache. Not every file system has more."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def is_full(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES
    return False


def lacks_room_for_log_index(error: Exception) -> bool:
    """SQLite needs a file of 32 KiB beside a database even to read it."""
    return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_IOERR_SHMSIZE


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    """Create a private directory and its missing parents, durably."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_path(path.parent)


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def lock_file(path: Path, *, is_shared: bool = False) -> io.FileIO | None:
    """A file that holds the lock until it is closed, or `None` if another holds it."""
    return _locked(path, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def wait_for_lock(path: Path) -> io.FileIO:
    file = _locked(path, fcntl.LOCK_EX)
    assert file is not None
    return file


def share_lock(file: io.FileIO) -> None:
    fcntl.flock(file, fcntl.LOCK_SH)


def _locked(path: Path, how: int) -> io.FileIO | None:
    # Never unlinked while it may be wanted: two processes could each lock a file of this name.
    file = forking.keep_from_children(io.FileIO(path, "a", opener=private_opener))
    try:
        fcntl.flock(file, how)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return file


def write_new_file(path: Path, content: bytes | bytearray, *, sync: bool = True) -> None:
    """After a crash, the file is either whole or absent."""
    make_directory(path.parent)
    staged = path.with_suffix(".tmp")
    try:
        with open(staged, "wb", opener=private_opener) as file:
            file.write(content)
            file.flush()
            # Synced in either mode: a name without its content would read as a damaged file.
            sync_file(file.fileno())
        staged.rename(path)
    except OSError:
        with contextlib.suppress(OSError):
            staged.unlink()
        raise
    if sync:
        sync_path(path.parent)


def remove_database(path: Path) -> None:
    # The main file goes first: without its log it would be a session that lost its last commits.
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def storage_error(error: Exception, name: object) -> StorageError:
    if is_damage(error):
        return StorageError(
            f"{name} is damaged ({error}). Restore it from a backup.", cause="damaged"
        )
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT) or (
        getattr(error, "sqlite_errorcode", None)
        in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
    )
    return StorageError(
        f"Could not use {name}: {getattr(error, 'strerror', None) or error}."
        " Check the disk's free space, its permissions and the descriptor limit.",
        cause="disk_full" if full else "io_error",
        retryable=True,
    )


class storage_errors:
    """A context manager. Every batch enters it, and a generator would cost five times as much."""

    def __init__(self, name: object) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, (sqlite3.Error, OSError)):
            raise storage_error(error, self._name) from error
