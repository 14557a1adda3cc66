"""What backups keep in the data folder: a lock, the time of the last good one, and loose ends."""

import contextlib
import fcntl
import hashlib
import math
import os
import shutil
import time
from collections.abc import Iterator

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.targets import Target
from cellkeep.store_sqlite.values.errors import StorageError


def age_of_last_good(folder: Folder) -> float | None:
    """Seconds since it began; infinity if none was good, and `None` if none was ever tried."""
    with contextlib.suppress(OSError):
        return max(0, time.time() - (folder.backup_work / "last-good").stat().st_mtime)
    return math.inf if os.path.exists(folder.backup_work) else None


class Workplace:
    def __init__(self, folder: Folder, target: Target) -> None:
        self._root, self._target = folder.backup_work, target
        self.scratch = self._root / "scratch"
        digest = hashlib.sha256(os.fsencode(target.label)).hexdigest()[:16]
        self._unfinished = self._root / f"unfinished-{digest}"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """One round at a time, counting an rclone that a killed round left running."""
        self._root.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self._root / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(
                    f"Another backup of {self._root.parent} is under way. Try again after it.",
                    cause="backup_under_way",
                    retryable=True,
                ) from None
            self._target.share_lock(descriptor)
            cleanup.callback(self._target.share_lock, None)
            cleanup.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            yield

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(mode=0o700)

    @property
    def has_loose_ends(self) -> bool:
        """Whether the target may hold copies that the catalog does not name."""
        return self._unfinished.exists()

    def note_unfinished(self) -> None:
        durable.write_new_file(self._unfinished, b"")

    def note_finished(self) -> None:
        self._unfinished.unlink()

    def note_good(self, began_at: float) -> None:
        (path := self._root / "last-good").touch(mode=0o600)
        os.utime(path, (began_at, began_at))
