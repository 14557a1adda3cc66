"""Bringing sessions back from an incremental backup, while its server may still be adding to it."""

import shutil
from pathlib import Path

import attrs

from cellkeep.store_sqlite.disk import blobs, durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental import catalog, ownership, packing
from cellkeep.store_sqlite.incremental.catalog import Catalog
from cellkeep.store_sqlite.incremental.targets import Target
from cellkeep.store_sqlite.maintenance import adoption, backups
from cellkeep.store_sqlite.maintenance.copies import Progress, renew
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

_BATCH_SESSIONS = 500
_MOST_TRIES = 5


@attrs.frozen
class Restored(backups.Copied):
    """`taken_at` is when the last round that changed the backup began."""

    taken_at: float


def restore_all(target: Target, folder: Folder, progress: Progress) -> Restored:
    with backups.filling(folder) as staged:
        source = _Source(target, staged.root / "downloads")
        first, ids, count, problems = source.catalog, sorted(source.catalog.sessions), 0, []
        for start in range(0, len(ids), _BATCH_SESSIONS):
            problems += source.fetch(batch := ids[start : start + _BATCH_SESSIONS], staged)
            for path in filter(Path.exists, map(staged.session_path, batch)):
                try:
                    renew(path)
                    count += 1
                except StorageError as error:
                    if error.retryable:
                        raise
                    problems.append(f"Left out: {error.message}")
                    durable.remove_database(path)
                durable.sync_path(path.parent)
            progress(start + len(batch), len(ids))
        problems += [f"{name} is damaged, so an earlier one was used." for name in first.unreadable]
        if not problems:  # Or its first round would delete the copies that it failed to get.
            ownership.inherit(staged, first)
    return Restored(count, first.problems + problems, first.taken_at)


def restore_one(
    target: Target, folder: Folder, session_id: str, progress: Progress, *, replace: bool
) -> Restored:
    with adoption.staging(folder) as staged:
        source = _Source(target, staged.root / "downloads")
        ids, problems = adoption.fetch_family(source.fetch, session_id, staged, target.label)
        adoption.adopt(staged, ids, folder, progress, replace=replace)
    return Restored(len(ids), problems, source.catalog.taken_at)


class _Source:
    def __init__(self, target: Target, scratch: Path) -> None:
        self._target, self._scratch = target, scratch
        self.catalog = self._read()

    def _read(self) -> Catalog:
        if not (listed := catalog.list_pages(self._target)):
            raise InvalidRequestError(f"{self._target.label} is not a finished cellkeep backup.")
        return catalog.read(self._target, listed, self._scratch)

    def fetch(self, ids: list[str], into: Folder) -> list[str]:
        problems = self._try_to_fetch(ids, into)
        for _ in range(_MOST_TRIES):
            if not problems or catalog.list_pages(self._target) == self.catalog.listed:
                break
            self.catalog = self._read()  # A newer round has replaced those copies.
            for path in map(into.session_path, problems):
                durable.remove_database(path)
                blobs.sweep(blobs.folder_for(path), set())
            problems = self._try_to_fetch(list(problems), into)
        return [problem for found in problems.values() for problem in found]

    def _try_to_fetch(self, ids: list[str], into: Folder) -> dict[str, list[str]]:
        entries = {id: entry for id in ids if (entry := self.catalog.sessions.get(id))}
        names = [name for id, entry in entries.items() for name in catalog.names_in(id, entry)]
        self._target.download(names, self._scratch)
        found = {id: packing.unpack(self._scratch, id, each, into) for id, each in entries.items()}
        shutil.rmtree(self._scratch, ignore_errors=True)
        return {id: problems for id, problems in found.items() if problems}
