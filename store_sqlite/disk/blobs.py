"""Artifacts' bytes: a folder for each session, and in it a file for each content hash.

Sessions share bytes by hard links, so the file system counts the references.
"""

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.errors import StorageError

# A live session can drop an artifact after its reference was read, and add it again later.
# So bytes count as lost only if they are missing after this many looks at the references.
LOOKS = 8


def folder_for(session_path: Path) -> Path:
    return session_path.with_suffix(".artifacts")


def place(folder: Path, hash: str, content: bytes | Path) -> None:
    """Make `content`, which is bytes or an already synced file, durable under its hash."""
    if isinstance(content, bytes):
        durable.write_new_file(folder / hash, content)
        return
    durable.make_directory(folder)
    staged = folder / f"{hash}.tmp"
    staged.unlink(missing_ok=True)
    _link(content, staged)
    staged.rename(folder / hash)
    durable.sync_path(folder)


def hold(folder: Path, artifacts: Iterable[Artifact], into: Path) -> None:
    """Give the bytes a second name, which lasts if their session drops them."""
    for artifact in artifacts:
        if not try_hold(folder, artifact.hash, into):
            raise _damaged(artifact) from FileNotFoundError(folder / artifact.hash)


def try_hold(folder: Path, hash: str, into: Path) -> bool:
    """`False` if the folder lacks them."""
    with durable.storage_errors(into):
        durable.make_directory(into.parent)
        into.mkdir(0o700, exist_ok=True)  # It need not outlast a crash.
        try:
            if not (into / hash).exists():
                _link(folder / hash, into / hash)
        except FileNotFoundError:
            return False
    return True


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP):
            raise
        copy(source, target)


def copy(source: Path, target: Path, *, named: bool = True) -> None:
    """Without `named`, the bytes are durable and their name is not yet."""
    durable.make_directory(target.parent)
    target.unlink(missing_ok=True)
    with open(source, "rb") as reader, open(target, "wb", opener=durable.private_opener) as writer:
        shutil.copyfileobj(reader, writer)
    durable.sync_path(target)
    if named:
        durable.sync_path(target.parent)


def sweep(folder: Path, referenced: set[str]) -> None:
    with contextlib.suppress(FileNotFoundError):
        for path in list(folder.iterdir()):
            if path.name not in referenced:
                path.unlink()
        if not referenced:
            folder.rmdir()


def open_checked(folder: Path, artifact: Artifact) -> BinaryIO:
    """Open an artifact's file, once its bytes have been seen to match their hash."""
    with durable.storage_errors(f"artifact {artifact.id}"), contextlib.ExitStack() as on_failure:
        try:
            file = on_failure.enter_context(open(folder / artifact.hash, "rb"))
        except FileNotFoundError as error:
            raise _damaged(artifact) from error
        if hashlib.file_digest(file, "sha256").hexdigest() != artifact.hash:
            raise _damaged(artifact)
        file.seek(0)
        on_failure.pop_all()
    return file


def is_intact(path: Path) -> bool:
    """Whether the file's bytes have the hash that names it."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == path.name
    return False


def is_missing(error: StorageError) -> bool:
    """Whether it is about a file that is gone, and so worth another of the `LOOKS`."""
    return isinstance(error.__cause__, FileNotFoundError)


def _damaged(artifact: Artifact) -> StorageError:
    return StorageError(
        f"The bytes of artifact {artifact.id} are missing or damaged. Add them again.",
        cause="damaged",
    )


class Upload:
    """Bytes on their way in. Whatever a crash leaves of one is cleared at the next start."""

    def __init__(self, staging: Path) -> None:
        self._path = staging / secrets.token_hex(16)
        self.size = 0
        self._hash = hashlib.sha256()
        with durable.storage_errors("an upload"):
            durable.make_directory(staging)
            self._file = open(self._path, "wb", buffering=0, opener=durable.private_opener)  # noqa: SIM115

    def write(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self.size += len(chunk)
        with durable.storage_errors("an upload"):
            while chunk:
                chunk = chunk[self._file.write(chunk) :]

    def finish(self) -> str:
        """Give the hash, which from now on is the file's name."""
        with durable.storage_errors("an upload"):
            durable.sync_file(self._file.fileno())
            self._path.rename(self._path.with_name(hash := self._hash.hexdigest()))
        return hash

    def close(self) -> None:
        self._file.close()


def read_range(path: Path, offset: int, size: int) -> bytes:
    with durable.storage_errors("an artifact"), open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)
