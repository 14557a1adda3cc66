"""Working out what a backup holds from its copies alone, when its catalog is damaged."""

import contextlib
import gzip
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.incremental.catalog import Catalog, Entry, database_name, prefix_in
from cellkeep.store_sqlite.incremental.packing import decompress
from cellkeep.store_sqlite.incremental.targets import Target
from cellkeep.store_sqlite.maintenance.copies import reading
from cellkeep.store_sqlite.values.errors import StorageError

_BATCH = 100
_UNREADABLE = (StorageError, FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error)


def has_lost_a_page(catalog: Catalog, copies: set[str]) -> bool:
    """Only a round whose page has landed removes a copy that it has replaced."""
    named = {database_name(id, entry.database) for id, entry in catalog.sessions.items()}
    others = {prefix_in(name) for name in _databases(copies - named)}
    return any(prefix_in(name) in others for name in named - copies)


def _databases(copies: Iterable[str]) -> list[str]:
    return [name for name in copies if name.endswith(".sqlite.gz")]


def sessions_among(copies: Iterable[str], target: Target, scratch: Path) -> dict[str, Entry]:
    """The newest copy of each. This downloads every session's file."""
    names = _databases(copies)
    found: dict[str, Entry] = {}
    for start in range(0, len(names), _BATCH):
        target.download(batch := names[start : start + _BATCH], scratch)
        for name in batch:
            with contextlib.suppress(*_UNREADABLE):
                decompress(scratch / name, plain := scratch / "copies/plain.sqlite")
                with reading(plain, frozen=True) as tx:
                    id, time, hash = tx.head.id, tx.head.updated_at, name.split(".")[-3]
                    is_newest = id not in found or (found[id].updated_at or 0) < time
                    if is_newest and name == database_name(id, hash):
                        found[id] = Entry(time, hash, tuple(sorted(artifacts.hashes(tx))))
        shutil.rmtree(scratch / "copies", ignore_errors=True)
    return found
