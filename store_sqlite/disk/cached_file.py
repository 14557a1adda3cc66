"""A session's file as a cache of what a cluster stores: an *image* of it, and a log of commits.

An entry of the log is a commit's frames of SQLite's write-ahead log, whose layout is that of
sqlite.org/fileformat2.html#walformat. Both are compressed.
"""

import io
import os
import shutil
import sqlite3
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import blobs, deleted_ids, durable
from cellkeep.store_sqlite.disk.session_file import Batch, SessionFile
from cellkeep.store_sqlite.transaction import Environment, Transaction
from cellkeep.store_sqlite.values.errors import StorageError

# The page size and the salts.
_LOG_HEAD = struct.Struct(">8xI4x8s8x")
# The page's number, the file's pages if it ends a commit, and the salts.
_FRAME_HEAD = struct.Struct(">II8s8x")
_FRAMES_AT_ONCE = 16
_FASTEST = 1


def pack(content: bytes) -> bytes:
    return zlib.compress(content, _FASTEST)


def rebuild(path: Path, entries: Sequence[bytes]) -> None:
    """Write the file of an image and the commits that followed it. It is not synced."""
    with durable.storage_errors(path):
        try:
            image = _replayed(entries)
        except (zlib.error, struct.error) as error:
            raise StorageError(
                f"Its log in Postgres is damaged ({error}).", cause="damaged"
            ) from None
        durable.remove_database(path)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(path, "wb", opener=durable.private_opener) as file:
            file.write(image.getbuffer())


def _replayed(entries: Sequence[bytes]) -> io.BytesIO:
    image = io.BytesIO(first := zlib.decompress(entries[0]))
    page_size = struct.unpack_from(">H", first, 16)[0]
    for frames in map(zlib.decompress, entries[1:]):
        for start in range(_FRAME_HEAD.size, len(frames), _FRAME_HEAD.size + page_size):
            page, pages, _ = _FRAME_HEAD.unpack_from(frames, start - _FRAME_HEAD.size)
            image.seek((page - 1) * page_size)
            image.write(frames[start : start + page_size])
            if pages:
                image.truncate(pages * page_size)
    return image


def discard(path: Path) -> None:
    durable.remove_database(path)
    shutil.rmtree(blobs.folder_for(path), ignore_errors=True)


class CachedFile(SessionFile):
    def __init__(self, path: Path, session_id: str, env: Environment) -> None:
        super().__init__(path, session_id, env, sync=False)
        self.path = path
        # What deleted namesakes have used. It is `None` until the file is known to be current.
        self.used_ids: Sequence[bytes] | None = None
        # Whether the file has changes that its log may no longer show.
        self.needs_an_image = False
        # As of its last commit.
        self.size = 0
        self._salts, self._read_up_to = b"", 0

    def open(self, *, may_write: bool = True) -> None:
        if self.used_ids is None:
            raise StorageError("The node's disk is full.", cause="io_error", retryable=True)
        super().open(may_write=may_write)

    def _recall(self, db: sqlite3.Connection) -> None:
        deleted_ids.take_in(db, self.used_ids or ())

    def _connect(self) -> sqlite3.Connection:
        (db := super()._connect()).execute("PRAGMA synchronous = OFF")
        return db

    def _begin(self, db: sqlite3.Connection) -> None:
        self.needs_an_image |= self._is_outdated
        super()._begin(db)

    def commit_and_read(self, batch: Batch) -> bytes | None:
        """Give the commit's entry for the log, or `None` if it takes a new image."""
        self.needs_an_image |= not self.exists or self._is_exclusive
        self.commit(batch)
        with self._storage_errors:
            return None if self.needs_an_image else pack(self._new_frames())

    def image(self) -> bytes:
        with self._storage_errors:
            self.needs_an_image = False
            self.size = len(image := (self._db or self._connect()).serialize())
            if os.path.exists(f"{self.path}-wal"):
                self._new_frames()
            return pack(image)

    def _new_frames(self) -> bytes:
        """SQLite locks nothing in this file, so closing it drops no lock."""
        descriptor = os.open(f"{self.path}-wal", os.O_RDONLY)
        try:
            if len(head := os.pread(descriptor, _LOG_HEAD.size, 0)) < _LOG_HEAD.size:
                return b""
            page_size, salts = _LOG_HEAD.unpack(head)
            if salts != self._salts:  # The log has been checkpointed, and has begun again.
                self._salts, self._read_up_to = salts, _LOG_HEAD.size
            size, found = _FRAME_HEAD.size + page_size, []
            while True:
                chunk, end = os.pread(descriptor, _FRAMES_AT_ONCE * size, self._read_up_to), 0
                while end + size <= len(chunk) and chunk[end + 8 : end + 16] == salts:
                    end += size
                if end and (pages := _FRAME_HEAD.unpack_from(chunk, end - size)[1]):
                    self.size = pages * page_size
                found.append(chunk[:end])
                self._read_up_to += end
                if end < _FRAMES_AT_ONCE * size:
                    return b"".join(found)
        finally:
            os.close(descriptor)

    def artifact_hashes(self) -> set[str]:
        with self._storage_errors:
            db = self._db or self._connect()
            return artifacts.hashes(Transaction(db, self._env, 0, self.view.head, None))

    def close_and_measure(self) -> int:
        """Give its size, with its artifacts."""
        self.tidy_up_and_close()
        with self._storage_errors:
            files = self.path, *blobs.folder_for(self.path).glob("*")
            return sum(each.stat().st_size for each in files)

    @property
    def has_retention(self) -> bool:
        return self._has_retention
