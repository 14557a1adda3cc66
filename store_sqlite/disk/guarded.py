"""A connection whose locks last, whatever else its process does.

SQLite's locks belong to the process, and all go when any code closes any descriptor of the file, as
a tool does that reads every file in a folder. Another process would then think itself alone, and
delete the log or empty its index. So we hold the two locks that say "in use" a second time, as
open file description locks, which only their own descriptor can drop.
"""

import contextlib
import fcntl
import io
import os
import sqlite3
import struct
import sys
import threading
from pathlib import Path

from cellkeep.store_sqlite.disk import forking

# The bytes that SQLite locks while it has a file open, from sqlite.org/walformat.html.
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}


class _Guard:
    """One for each file, since to close a second would drop the locks of a live transaction."""

    def __init__(self, path: Path) -> None:
        self.users, self.files = 0, list[io.FileIO]()
        for suffix, (start, length) in _IN_USE.items():
            self.files.append(file := forking.keep_from_children(io.FileIO(f"{path}{suffix}")))
            # Some systems have no such locks.
            with contextlib.suppress(OSError, AttributeError):
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, _read_lock(start, length))


def _read_lock(start: int, length: int) -> bytes:
    if sys.platform == "darwin":
        return struct.pack("qqihh", start, length, 0, fcntl.F_RDLCK, os.SEEK_SET)
    return struct.pack("hhqqi0q", fcntl.F_RDLCK, os.SEEK_SET, start, length, 0)


class _Registry:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        # The garbage collector may close a connection while its thread has the lock.
        self.lock, self.guards = threading.RLock(), dict[tuple[int, int], _Guard]()


_registry = _Registry()
_inherited: list[sqlite3.Connection] = []


class GuardedConnection(sqlite3.Connection):
    _file: tuple[int, int] | None = None
    _process = 0

    def guard(self, path: Path) -> None:
        """Once the file has been read. It does nothing unless the log has an index on disk."""
        forking.in_each_child(_registry.start_afresh)
        with _registry.lock, contextlib.suppress(FileNotFoundError):
            if self._file is None and os.path.exists(f"{path}-shm"):
                found = path.stat()
                if (file := (found.st_dev, found.st_ino)) not in _registry.guards:
                    _registry.guards[file] = _Guard(path)
                _registry.guards[file].users += 1
                self._file, self._process = file, os.getpid()

    def close(self) -> None:
        self._release()  # First, or the last connection could not fold the log into the file.
        super().close()

    def __del__(self) -> None:
        if self._file is not None and self._process != os.getpid():
            _inherited.append(self)  # To close it in a forked child could write to the file.
        else:
            self._release()

    def _release(self) -> None:
        with _registry.lock:
            file, self._file = self._file, None
            if file is not None and (guard := _registry.guards.get(file)) is not None:
                guard.users -= 1
                for each in () if guard.users else _registry.guards.pop(file).files:
                    each.close()
