"""What backups keep in the data folder: a lock, scratch space, and when the last good one was."""

import contextlib
import hashlib
import math
import os
import shutil
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values.errors import StorageError

if TYPE_CHECKING:  # Every server imports this module for its metrics, and few back up.
    from cellkeep.store_sqlite.incremental.targets import Target


def age_of_last_good(folder: Folder, label: str | None) -> float | None:
    """Seconds since it began, at the target `label` or else at any. `None` if none was tried."""
    if label is None and not os.path.exists(folder.backup_work):
        return None
    with contextlib.suppress(OSError, ValueError):
        marks = folder.backup_work.glob(f"last-good-{_digest(label) if label else '*'}")
        return max(0, time.time() - max(mark.stat().st_mtime for mark in marks))
    return math.inf


def _digest(label: str) -> str:
    return hashlib.sha256(os.fsencode(label)).hexdigest()[:16]


class Workplace:
    def __init__(self, folder: Folder, target: "Target") -> None:
        self._root, self._target = folder.backup_work, target
        self.scratch = self._root / "scratch"
        self._begun = self._root / f"begun-{_digest(target.label)}"
        self._catalogued = self._root / f"catalogued-{_digest(target.label)}"
        self._last_good = self._root / f"last-good-{_digest(target.label)}"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """One round at a time, counting an rclone that a killed round left running."""
        self._root.mkdir(mode=0o700, exist_ok=True)
        if (descriptor := durable.lock_file(self._root / "lock")) is None:
            raise StorageError(
                f"Another backup of {self._root.parent} is under way. Try again after it.",
                cause="backup_under_way",
                retryable=True,
            )
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            self._target.share_lock(descriptor)
            cleanup.callback(self._target.share_lock, None)
            cleanup.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            yield

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(mode=0o700)

    @property
    def has_begun(self) -> bool:
        """Whether the folder has ever used this target."""
        return self._begun.exists()

    def note_begun(self) -> None:
        if not self.has_begun:
            durable.write_new_file(self._begun, b"")

    @property
    def has_had_a_catalog(self) -> bool:
        return self._catalogued.exists()

    def note_catalog(self) -> None:
        self._catalogued.touch(mode=0o600)

    def note_good(self, began_at: float) -> None:
        self._last_good.touch(mode=0o600)
        os.utime(self._last_good, (began_at, began_at))
