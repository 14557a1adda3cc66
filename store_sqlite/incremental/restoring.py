"""Bringing sessions back from a round of a backup, while its server may still be adding to it."""

import io
from pathlib import Path

import attrs

from cellkeep.store_sqlite.disk import blobs, deleted_ids, durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental import objects, ownership
from cellkeep.store_sqlite.incremental.catalog import Entry
from cellkeep.store_sqlite.incremental.history import History, in_utc
from cellkeep.store_sqlite.incremental.objects import Downloaded
from cellkeep.store_sqlite.incremental.targets import Target, check_is_apart
from cellkeep.store_sqlite.maintenance import adoption, backups
from cellkeep.store_sqlite.maintenance.copies import Progress, renew
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

_BATCH_SESSIONS = 500
_TRY_ANOTHER = "An earlier round may have it: see `cellkeep backup --list`."


@attrs.frozen
class Restored(backups.Copied):
    """`taken_at` is the moment of the round that was used."""

    taken_at: float


def restore_all(
    target: Target, folder: Folder, progress: Progress, at: float | None = None
) -> Restored:
    check_is_apart(target, folder)
    with backups.filling(folder) as (staged, expected):
        source = _Source(target, staged.root / "downloads", at)
        ids, count = sorted(source.round.sessions), 0
        expected += ids
        problems = [f"The round reported this: {each}" for each in source.round.contents.problems]
        if not source.round.is_whole:
            problems.append(f"The round's list of sessions is missing or damaged. {_TRY_ANOTHER}")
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
        problems += source.fetch_deleted_ids(staged)
        ownership.inherit(staged, source.history)
    return Restored(count, problems, source.taken_at)


def restore_one(
    target: Target,
    folder: Folder,
    session_id: str,
    progress: Progress,
    at: float | None = None,
    *,
    replace: bool,
) -> Restored:
    check_is_apart(target, folder)
    with adoption.staging(folder) as staged:
        source = _Source(target, staged.root / "downloads", at)
        place = f"{target.label} as of {in_utc(source.taken_at)}"
        ids, problems = adoption.fetch_family(source.fetch, session_id, staged, place)
        problems += adoption.adopt(staged, ids, folder, progress, replace=replace)
    return Restored(len(ids), problems, source.taken_at)


def history_of(target: Target, scratch: Path) -> History:
    if not (history := History(target, scratch)).rounds:
        raise InvalidRequestError(
            f"{target.label} is not a finished cellkeep backup. Check the address, and the password"
            " if it is encrypted."
        )
    return history


class _Source:
    def __init__(self, target: Target, scratch: Path, at: float | None) -> None:
        self._target, self._scratch = target, scratch
        self.history = history = history_of(target, scratch)
        if (listed := history.rounds[-1] if at is None else history.at(at)) is None:
            first = in_utc(history.rounds[0].taken_at)
            raise InvalidRequestError(f"The oldest round of {target.label} is from {first}.")
        self.taken_at, self.round = listed.taken_at, history.read(listed)

    def fetch(self, ids: list[str], into: Folder) -> list[str]:
        entries = {id: entry for id in ids if (entry := self.round.sessions.get(id))}
        names = [objects.name_of(key) for entry in entries.values() for key in entry.keys]
        with objects.downloaded(self._target, names, self._scratch) as got:
            lacking = [what for id, e in entries.items() for what in _unpack(got, id, e, into)]
        if not self.round.is_whole:
            lacking += [f"The entry for {id!r}" for id in ids if id not in entries]
        return [f"{what} is missing or damaged. {_TRY_ANOTHER}" for what in lacking]

    def fetch_deleted_ids(self, into: Folder) -> list[str]:
        files, problems = self.round.contents.deleted_ids, []
        names = [objects.name_of(key) for _, keys in files.values() for key in keys]
        with objects.downloaded(self._target, names, self._scratch) as got:
            for name, (_, keys) in files.items():
                if not got.write(keys, content := io.BytesIO()):
                    problems.append(f"The copy of {name} is missing or damaged.")
                deleted_ids.add_lines(into.root / name, content.getvalue())
        return problems


def _unpack(got: Downloaded, id: str, entry: Entry, into: Folder) -> list[str]:
    """Say what could not be written."""
    if not _write(got, entry.database, path := into.session_path(id)):
        return [f"The copy of {id!r}"]
    return [
        f"The copy of artifact {hash} of {id!r}"
        for hash, keys in entry.artifacts
        if not _write(got, keys, blobs.folder_for(path) / hash)
    ]


def _write(got: Downloaded, keys: tuple[str, ...], path: Path) -> bool:
    durable.make_directory(path.parent)
    with open(path, "wb", opener=durable.private_opener) as file:
        is_whole = got.write(keys, file)
    if not is_whole:
        path.unlink()
        return False
    durable.sync_path(path)
    durable.sync_path(path.parent)
    return True
