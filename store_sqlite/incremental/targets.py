"""Where a backup is kept: a folder on this machine, or any storage that rclone reaches."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from cellkeep.store_sqlite.disk import blobs, durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

# The user's own RCLONE_* variables win over these.
_RCLONE_SETTINGS = {
    # The next round is the retry, so an outage should end this one within a minute or two.
    "RCLONE_RETRIES": "1",
    "RCLONE_LOW_LEVEL_RETRIES": "3",
    "RCLONE_CONTIMEOUT": "15s",
    "RCLONE_TIMEOUT": "30s",
    # Otherwise it tries to create the bucket, which a key for objects alone may not do.
    "RCLONE_S3_NO_CHECK_BUCKET": "true",
    # Little memory matters more than speed.
    "RCLONE_BUFFER_SIZE": "0",
    "RCLONE_S3_UPLOAD_CONCURRENCY": "1",
    "GOGC": "50",
}
_DIRECTORY_NOT_FOUND = 3
_LOG_PREFIX = re.compile(r"^[0-9/]+ [0-9:.]+ [A-Z]+ ?: ")


class Target(Protocol):
    """A name is a relative path. A method that fails raises `StorageError`."""

    @property
    def label(self) -> str:
        """Its address, with no secret in it."""

    def names(self, directory: str) -> list[str]:
        """The names of all the files below `directory`."""

    def upload(self, source: Path, names: Collection[str]) -> None: ...

    def download(self, names: Collection[str], into: Path) -> None:
        """A name that the target lacks is passed over."""

    def remove(self, names: Collection[str]) -> None: ...

    def share_lock(self, descriptor: int | None) -> None:
        """Any process that it starts keeps this lock, even if that process outlives us."""

    def interrupt(self) -> None:
        """From another thread, end any process that it has started."""


def looks_remote(address: str) -> bool:
    """As in rclone, a colon before any slash marks a remote."""
    return bool(re.match("[^/]*:", address))


def target_at(address: str) -> Target:
    if not (address := address.strip()):
        raise InvalidRequestError("Name a folder, or an rclone remote such as `store:bucket/app`.")
    if re.match(r"\w+://", address):
        raise InvalidRequestError(
            "A backup's address is not a URL. Set up a remote with `rclone config`,"
            " and give its name and a path, such as `store:bucket/app`."
        )
    if looks_remote(address):
        return RcloneTarget(address)
    return FolderTarget(Folder.at(address).root)


def check_is_apart(target: Target, data: Folder) -> None:
    if isinstance(target, FolderTarget):
        if target.root.resolve().is_relative_to(data.root.resolve()):
            raise InvalidRequestError(f"The backup {target.label} is inside the data folder.")
        if Folder(target.root).exists:
            raise InvalidRequestError(
                f"{target.label} is not a finished incremental backup. It is a data folder, or a"
                " full backup."
            )


class FolderTarget:
    """Unlike rclone's local storage, it syncs what it writes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.label = str(root)

    def names(self, directory: str) -> list[str]:
        def unless_missing(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        with durable.storage_errors(self.label):
            return [
                Path(parent, file).relative_to(self.root).as_posix()
                for parent, _, files in os.walk(self.root / directory, onerror=unless_missing)
                for file in files
            ]

    def upload(self, source: Path, names: Collection[str]) -> None:
        if not self.root.parent.is_dir():
            raise StorageError(
                f"There is no folder {self.root.parent}. Make it, or mount its disk.",
                cause="backup_target",
                retryable=True,
            )
        with durable.storage_errors(self.label):
            for name in names:
                blobs.copy(source / name, partial := self.root / f"{name}.partial", named=False)
                partial.rename(self.root / name)
            for parent in {(self.root / name).parent for name in names}:
                durable.sync_path(parent)

    def download(self, names: Collection[str], into: Path) -> None:
        with durable.storage_errors(self.label):
            for name in names:
                (into / name).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(self.root / name, into / name)

    def remove(self, names: Collection[str]) -> None:
        with durable.storage_errors(self.label):
            for name in names:
                (self.root / name).unlink(missing_ok=True)

    def share_lock(self, descriptor: int | None) -> None:
        pass

    def interrupt(self) -> None:
        pass


class RcloneTarget:
    def __init__(self, address: str) -> None:
        self._address = address
        # A remote may carry its keys: `:s3,secret_access_key=...:bucket`.
        remote, _, path = address.rpartition(":")
        name, comma, self._settings = remote.partition(",")
        self.label = f"{name}{comma and ',...'}:{path}"
        self._lock: tuple[int, ...] = ()
        self._process: subprocess.Popen[str] | None = None
        if shutil.which("rclone") is None:
            raise InvalidRequestError(
                f"{self.label} is a remote, which needs the program rclone. Install it, or put"
                " ./ before the name if you meant a folder."
            )

    def names(self, directory: str) -> list[str]:
        inside = self._address + ("" if self._address.endswith((":", "/")) else "/") + directory
        listed = self._run(["lsf", "--recursive", "--files-only", "--", inside], may_lack=True)
        return [f"{directory}/{name}" for name in listed.splitlines()]

    def upload(self, source: Path, names: Collection[str]) -> None:
        # A file that an earlier round got across is not sent again.
        self._on_each(names, ["copy", "--checksum"], str(source), self._address)

    def download(self, names: Collection[str], into: Path) -> None:
        self._on_each(names, ["copy"], self._address, str(into))

    def remove(self, names: Collection[str]) -> None:
        self._on_each(names, ["delete"], self._address)

    def share_lock(self, descriptor: int | None) -> None:
        self._lock = () if descriptor is None else (descriptor,)

    def interrupt(self) -> None:
        if self._process is not None:
            self._process.terminate()

    def _on_each(self, names: Collection[str], verb: list[str], *places: str) -> None:
        if names:
            only_these = ["--files-from-raw", "-", "--no-traverse", "--dry-run=false"]
            self._run([*verb, *only_these, "--", *places], "".join(f"{n}\n" for n in names))

    def _run(self, arguments: list[str], input: str = "", *, may_lack: bool = False) -> str:
        pipe = subprocess.PIPE
        with (
            durable.storage_errors("the program rclone"),
            subprocess.Popen(
                ["rclone", "--ask-password=false", *arguments],
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=_RCLONE_SETTINGS | dict(os.environ),
                pass_fds=self._lock,
                errors="replace",
            ) as self._process,
        ):
            output, log = self._process.communicate(input)
        code = self._process.returncode
        if code == 0 or (may_lack and code == _DIRECTORY_NOT_FOUND):
            return output
        reason = _LOG_PREFIX.sub("", log.strip().rpartition("\n")[2]) or f"it exited with {code}"
        if code < 0:
            reason = f"it was ended by signal {-code}"
        for _, value in re.findall(r"(\w*(?:key|pass|secret|token)\w*)=([^,]+)", self._settings):
            reason = reason.replace(value.strip("'\""), "...")
        raise StorageError(
            f"rclone could not use {self.label}: {reason}", cause="backup_target", retryable=True
        )
