"""The data folder: where each session's file is, and the lock that gives it one owner."""

import contextlib
import hashlib
import io
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import attrs

from cellkeep.store_sqlite.disk.durable import lock_file, make_directory, storage_errors
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

# In seconds.
COARSEST_FILE_TIME = 2


@attrs.frozen
class Folder:
    root: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Folder":
        return cls(Path(os.path.expanduser(path)).absolute())

    @property
    def index_path(self) -> Path:
        return self.root / "index.sqlite"

    @property
    def backup_seal(self) -> Path:
        """Written last into a backup, so that one cut short cannot pass for a whole one."""
        return self.root / "backup-complete"

    @property
    def backup_identity(self) -> Path:
        """It is among the sessions, so that a folder which loses them all loses it too."""
        return self.root / "sessions" / "backup-id"

    @property
    def backup_work(self) -> Path:
        return self.root / ".cellkeep-backup"

    @property
    def replicated_mark(self) -> Path:
        """If it exists, another process also writes to the files, and checkpoints them."""
        return self.root / "replicated"

    @property
    def staging(self) -> Path:
        # It is cleared at each start, so it has a name that nobody else would use.
        return self.root / ".cellkeep-staging"

    @staticmethod
    def session_name(session_id: str) -> str:
        """A readable slug, and a hash that tells ids apart on any file system."""
        digest = hashlib.sha256(session_id.encode()).hexdigest()
        slug = re.sub("[^a-z0-9]+", "-", session_id.lower()).strip("-")[:40] or "session"
        return f"{slug}-{digest[:32]}.sqlite"

    def session_path(self, session_id: str) -> Path:
        name = self.session_name(session_id)
        return self.root.joinpath("sessions", name.rpartition("-")[2][0], name)

    def session_names(self) -> dict[str, Path]:
        """Each session file's name, and its folder. Far quicker than `session_paths`."""
        parts = self.root.glob("sessions/?/")
        return {name: p for p in parts for name in os.listdir(p) if name.endswith(".sqlite")}

    def session_paths(self) -> Iterator[Path]:
        return self.root.glob("sessions/*/*.sqlite")

    def signs_of_change(self) -> object:
        """Something that differs once a session has woken to write, or a file has come or gone.

        `None` if that happened too lately for the file system's clock to tell it from a next time.
        """
        paths = [*self.root.glob("index.sqlite"), *self.root.glob("index.sqlite-wal")]
        found = [path.stat() for path in (*paths, *self.root.glob("sessions/?/"))]
        is_settled = all(time.time() - each.st_mtime > COARSEST_FILE_TIME for each in found)
        return (
            [(each.st_ino, each.st_size, each.st_mtime_ns) for each in found]
            if is_settled
            else None
        )

    @property
    def exists(self) -> bool:
        return self.index_path.exists() or (self.root / "sessions").is_dir()

    def require(self) -> None:
        if not self.exists:
            raise StorageError(f"{self.root} is not a cellkeep data folder.", cause="not_a_folder")

    def note_served_at(self, url: str) -> None:
        """Only a convenience, so that a command given the folder can find its server."""
        with contextlib.suppress(OSError):
            (self.root / "lock").write_text(url)

    def served_at(self) -> str:
        return (self.root / "lock").read_text()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Take the folder, creating it if need be."""
        with self._lock():
            yield

    def _lock(self) -> io.FileIO:
        with storage_errors(f"the data folder {self.root}"):
            if self.backup_seal.exists():
                # Serving it would reuse epochs that clients have seen go further.
                raise InvalidRequestError(f"{self.root} is a backup. Use `cellkeep restore`.")
            make_directory(self.root)
            if (file := lock_file(self.root / "lock")) is None:
                raise StorageError(
                    f"The data folder {self.root} is in use by another cellkeep."
                    " Stop that one, or choose another folder.",
                    cause="folder_in_use",
                )
            file.truncate(0)
        shutil.rmtree(self.staging, ignore_errors=True)
        return file
