"""The data folder: where each session's file is, and the lock that keeps strangers out."""

import contextlib
import hashlib
import io
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from cellkeep.store_sqlite.disk.durable import (
    lock_file,
    make_directory,
    share_lock,
    storage_errors,
    wait_for_lock,
    write_new_file,
)
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

# In seconds.
COARSEST_FILE_TIME = 2


@attrs.frozen
class Folder:
    root: Path
    # Among processes that share it, this one's id.
    member: str = ""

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
    def marks(self) -> Path:
        return self.root / "marks"

    @property
    def members(self) -> Path:
        """What the processes that share the folder tell each other. It is cleared by the first."""
        return self.root / ".cellkeep-members"

    @property
    def staging(self) -> Path:
        # It is cleared at each start, so it has a name that nobody else would use.
        return self.root / ".cellkeep-staging" / self.member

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
        paths += self.root.glob("marks/")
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

    @property
    def cluster_mark(self) -> Path:
        return self.root / "cluster"

    def cluster(self) -> tuple[str, str] | None:
        """For a node's folder: a token that names its import, and the cluster's database."""
        with storage_errors(self.cluster_mark):
            if not self.cluster_mark.is_file():
                return None
            token, _, database = self.cluster_mark.read_text().partition(" ")
        return token, database

    def note_cluster(self, token: str, database: str) -> None:
        with storage_errors(self.cluster_mark):
            write_new_file(self.cluster_mark, f"{token} {database}".encode())

    @property
    def has_sessions(self) -> bool:
        """Unlike `exists`, it is not misled by a folder `sessions` that is someone else's."""
        return self.index_path.exists() or any(self.session_paths())

    def refuse_in_mid_import(self) -> None:
        if self.cluster_mark.is_file() and self.has_sessions:
            raise StorageError(
                f"A move of the sessions in {self.root} into a cluster was cut short, and they may"
                " be only here. Finish it with `cellkeep cluster import`.",
                cause="in_mid_import",
            )

    def _refuse_a_node_s(self) -> None:
        self.refuse_in_mid_import()
        if self.cluster_mark.is_file():
            raise StorageError(
                f"{self.root} is the folder of a cluster's node, whose sessions are in Postgres."
                " Start it with --cluster, or bring them out with `cellkeep backup`.",
                cause="in_a_cluster",
            )

    def require(self) -> None:
        self._refuse_a_node_s()
        if not self.exists:
            raise StorageError(f"{self.root} is not a cellkeep data folder.", cause="not_a_folder")

    def note_served_at(self, url: str) -> None:
        """Only a convenience, so that a command given the folder can find its server."""
        with contextlib.suppress(OSError):
            (self.root / "lock").write_text(url)

    def served_at(self) -> str:
        return (self.root / "lock").read_text()

    def locked(self) -> io.FileIO:
        """Take the folder until the file is closed, creating it if need be."""
        self._refuse_a_node_s()
        return self._lock(may_share=False)[0]

    def shared(self, prepare: Callable[[], object]) -> io.FileIO:
        """`locked`, but others may share it. The first of them has it alone while it `prepare`s."""
        with self.wait_to_start(), contextlib.ExitStack() as on_failure:
            self._refuse_a_node_s()
            file, is_first = self._lock(may_share=True)
            on_failure.enter_context(file)
            with storage_errors(f"the data folder {self.root}"):
                if is_first:
                    prepare()
                    share_lock(file)
            on_failure.pop_all()
        return file

    def lock_as_a_node(self) -> tuple[io.FileIO, bool]:
        """Also say whether it is the first, which has the folder alone until it shares it."""
        return self._lock(may_share=self.cluster_mark.exists())

    def wait_to_start(self) -> io.FileIO:
        """Processes that share the folder start one at a time."""
        with storage_errors(f"the data folder {self.root}"):
            self._make()
            return wait_for_lock(self.root / "starting.lock")

    def _lock(self, *, may_share: bool) -> tuple[io.FileIO, bool]:
        with storage_errors(f"the data folder {self.root}"):
            self._make()
            if (file := lock_file(self.root / "lock")) is None:
                if may_share and (file := lock_file(self.root / "lock", is_shared=True)):
                    return file, False
                raise self.in_use()
            file.truncate(0)
        for left_behind in (Folder(self.root).staging, self.members):
            shutil.rmtree(left_behind, ignore_errors=True)
        return file, True

    def supervised(self, *, only_to_look: bool = False) -> io.FileIO | None:
        """The lock of the one server that may start workers here, or `None` if another has it."""
        with storage_errors(f"the data folder {self.root}"):
            self._make()
            return lock_file(self.root / "server.lock", is_shared=only_to_look)

    def in_use(self) -> StorageError:
        return StorageError(
            f"The data folder {self.root} is in use by another cellkeep."
            " Stop that one, or choose another folder.",
            cause="folder_in_use",
        )

    def _make(self) -> None:
        if self.backup_seal.exists():
            # Serving it would reuse epochs that clients have seen go further.
            raise InvalidRequestError(f"{self.root} is a backup. Use `cellkeep restore`.")
        make_directory(self.root)
