"""Files as objects at a target, and back again.

A file is cut into pieces of a fixed size, and each is an object. SQLite changes its pages in place,
so a large session that has changed a little shares most pieces with its last copy.
"""

import contextlib
import gzip
import hashlib
import shutil
import zlib
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from cellkeep.store_sqlite.incremental.targets import Target

DIRECTORY = "objects"
DATABASE_PIECE = 256 * 1024
ARTIFACT_PIECE = 4 * 1024 * 1024
# Objects wait on the local disk until there are this many, or this many bytes.
_BATCH_FILES = 1000
_BATCH_BYTES = 32 * 1024 * 1024
_UNREADABLE = (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error)


def name_of(key: str) -> str:
    """A key is a hash. Backups of format 1 have a whole name in its place."""
    return key if "/" in key else f"{DIRECTORY}/{key[0]}/{key}"


def key_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Uploader:
    """`scratch` is a folder of its own."""

    def __init__(self, target: Target, scratch: Path) -> None:
        self._target, self._scratch = target, scratch
        self._waiting: set[str] = set()
        self._bytes = 0

    def add_file(self, file: BinaryIO, piece_size: int, held: Container[str]) -> list[str]:
        return [self.add(piece, held) for piece in iter(lambda: file.read(piece_size), b"")]

    def add(self, content: bytes, held: Container[str]) -> str:
        """`held` are the keys that the target is known to have."""
        if (key := key_of(content)) not in held:
            self.add_as(name_of(key), content)
        return key

    def add_as(self, name: str, content: bytes) -> None:
        (path := self._scratch / name).parent.mkdir(parents=True, exist_ok=True)
        self._bytes += path.write_bytes(gzip.compress(content, compresslevel=3, mtime=0))
        self._waiting.add(name)
        if len(self._waiting) >= _BATCH_FILES or self._bytes >= _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        names, self._waiting, self._bytes = self._waiting, set(), 0
        self._target.upload(self._scratch, names)
        for name in names:
            # rclone passes over a file that has vanished, as these do if the data folder is lost.
            (self._scratch / name).unlink()


class Downloaded:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def unpacked(self, name: str) -> bytes | None:
        with contextlib.suppress(*_UNREADABLE):
            return gzip.decompress((self._folder / name).read_bytes())
        return None

    def read(self, key: str) -> bytes | None:
        """`None` if it is missing or damaged."""
        content = self.unpacked(name_of(key))
        return content if content is not None and key_of(content) == key else None

    def is_intact(self, key: str) -> bool:
        if "/" not in key:
            return self.read(key) is not None
        with contextlib.suppress(FileNotFoundError), open(self._folder / key, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == key.split(".")[1]
        return False

    def write(self, keys: Iterable[str], into: BinaryIO) -> bool:
        """`False` if any is missing or damaged."""
        for key in keys:
            if "/" not in key and (content := self.read(key)) is not None:
                into.write(content)
            elif self.is_intact(key):
                with (gzip.open if key.endswith(".gz") else open)(self._folder / key, "rb") as file:
                    shutil.copyfileobj(file, into)
            else:
                return False
        return True


@contextlib.contextmanager
def downloaded(target: Target, names: Iterable[str], scratch: Path) -> Iterator[Downloaded]:
    try:
        target.download(sorted(set(names)), scratch)
        yield Downloaded(scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
