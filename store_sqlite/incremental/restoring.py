"""Bringing sessions back from an incremental backup, while its server may still be adding to it."""

import shutil
from pathlib import Path

import attrs

from cellkeep.store_sqlite.disk import blobs, durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental import catalog, changes, ownership, packing, salvage
from cellkeep.store_sqlite.incremental.catalog import Catalog
from cellkeep.store_sqlite.incremental.targets import Target, check_is_apart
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
    check_is_apart(target, folder)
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
    # With problems, its first round would delete the copies that it failed to get.
    if first.in_force and not problems:
        with durable.storage_errors(folder.root):
            ownership.inherit(folder, first, changes.stamp_of_index(folder))
    earlier = [f"The backup's last round reported this: {problem}" for problem in first.problems]
    return _outcome(count, [*earlier, *problems], first)


def _outcome(count: int, problems: list[str], used: Catalog) -> Restored:
    if used.newest and used.in_force:
        return Restored(count, problems, used.newest.taken_at)
    warning = (
        "The backup's catalog is missing or damaged, so the newest copy of each session was used."
        " If the first backup never finished, some sessions are missing."
    )
    newest = max(entry.updated_at or 0 for entry in used.sessions.values())
    return Restored(count, [warning, *problems], newest)


def restore_one(
    target: Target, folder: Folder, session_id: str, progress: Progress, *, replace: bool
) -> Restored:
    check_is_apart(target, folder)
    with adoption.staging(folder) as staged:
        source = _Source(target, staged.root / "downloads")
        ids, problems = adoption.fetch_family(source.fetch, session_id, staged, target.label)
        problems += adoption.adopt(staged, ids, folder, progress, replace=replace)
    return _outcome(len(ids), problems, source.catalog)


class _Source:
    def __init__(self, target: Target, scratch: Path) -> None:
        self._target, self._scratch = target, scratch
        self.catalog = self._read()

    def _read(self) -> Catalog:
        found = catalog.read(self._target, catalog.list_pages(self._target), self._scratch)
        copies = set(self._target.names("copies"))
        # The same shows if a round has ended since the catalog was read.
        if salvage.has_lost_a_page(found, copies) and self._is_current(found):
            found.in_force = []
        if not found.in_force:
            found.sessions = salvage.sessions_among(copies, self._target, self._scratch)
            if not found.sessions:
                raise InvalidRequestError(
                    f"{self._target.label} is not a finished cellkeep backup. Check the address,"
                    " and the password if it is encrypted."
                )
        return found

    def _is_current(self, known: Catalog) -> bool:
        return catalog.list_pages(self._target) == known.listed

    def fetch(self, ids: list[str], into: Folder) -> list[str]:
        problems = self._try_to_fetch(ids, into)
        for _ in range(_MOST_TRIES):
            if not problems or self._is_current(self.catalog):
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
