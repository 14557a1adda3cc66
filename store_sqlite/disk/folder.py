"""The data folder: where each session's file is, and the lock that gives it one owner."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import attrs

from cellkeep.store_sqlite.disk.durable import lock_file, make_directory, storage_errors
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError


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

    def session_path(self, session_id: str) -> Path:
        """A readable slug, and a hash that tells ids apart on any file system."""
        digest = hashlib.sha256(session_id.encode()).hexdigest()
        slug = re.sub("[^a-z0-9]+", "-", session_id.lower()).strip("-")[:40] or "session"
        return self.root / "sessions" / digest[0] / f"{slug}-{digest[:32]}.sqlite"

    def session_paths(self) -> Iterator[Path]:
        return self.root.glob("sessions/*/*.sqlite")

    def count_sessions(self) -> int:
        """Far quicker than counting `session_paths`."""
        names = (name for part in self.root.glob("sessions/?/") for name in os.listdir(part))
        return sum(name.endswith(".sqlite") for name in names)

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
        descriptor = self._lock()
        try:
            yield
        finally:
            os.close(descriptor)

    def _lock(self) -> int:
        with storage_errors(f"the data folder {self.root}"):
            if self.backup_seal.exists():
                # Serving it would reuse epochs that clients have seen go further.
                raise InvalidRequestError(f"{self.root} is a backup. Use `cellkeep restore`.")
            make_directory(self.root)
            if (descriptor := lock_file(self.root / "lock")) is None:
                raise StorageError(
                    f"The data folder {self.root} is in use by another cellkeep."
                    " Stop that one, or choose another folder.",
                    cause="folder_in_use",
                )
            os.ftruncate(descriptor, 0)
        shutil.rmtree(self.staging, ignore_errors=True)
        return descriptor
