"""What backups keep in the data folder: a lock, scratch space, and how far each chore has got."""

import contextlib
import hashlib
import math
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values.errors import StorageError

if TYPE_CHECKING:  # Every server imports this module for its metrics, and few back up.
    from cellkeep.store_sqlite.incremental.targets import Target

_SECONDS_BETWEEN_UPKEEP = 3600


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
        self.uploads, self.downloads = self.scratch / "uploads", self.scratch / "downloads"
        # How the target stood when it was last known to have no unused object.
        self.swept_for: object = None
        self._tidied = self._root / f"tidied-{_digest(target.label)}"
        self._checked = self._root / f"checked-{_digest(target.label)}"
        self._last_good = self._root / f"last-good-{_digest(target.label)}"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """One round at a time, counting an rclone that a killed round left running."""
        self._root.mkdir(mode=0o700, exist_ok=True)
        if (lock := durable.lock_file(self._root / "lock")) is None:
            raise StorageError(
                f"Another backup of {self._root.parent} is under way. Try again after it.",
                cause="backup_under_way",
                retryable=True,
            )
        with contextlib.ExitStack() as cleanup:
            self._target.share_lock(cleanup.enter_context(lock).fileno())
            cleanup.callback(self._target.share_lock, None)
            cleanup.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir(mode=0o700)
            yield

    def is_upkeep_due(self, now: float) -> bool:
        last = self._tidied.stat().st_mtime if self._tidied.exists() else 0
        return not 0 <= now - last < _SECONDS_BETWEEN_UPKEEP

    def note_upkeep(self, now: float) -> None:
        _note(self._tidied, now)

    def last_check(self, now: float) -> tuple[str, float]:
        """The key of the last object that was checked, and when."""
        if not self._checked.exists():
            return "", now
        return self._checked.read_text(errors="replace"), self._checked.stat().st_mtime

    def note_check(self, key: str, now: float) -> None:
        _note(self._checked, now, key)

    def note_good(self, began_at: float) -> None:
        _note(self._last_good, began_at)


def _note(path: Path, moment: float, text: str = "") -> None:
    with open(path, "w", opener=durable.private_opener) as file:
        file.write(text)
    os.utime(path, (moment, moment))
