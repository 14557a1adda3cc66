"""Backing up a whole folder, and restoring one."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs

from cellkeep.store_sqlite.disk import blobs, deleted_ids, durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index
from cellkeep.store_sqlite.disk.session_file import View
from cellkeep.store_sqlite.maintenance import adoption
from cellkeep.store_sqlite.maintenance.copies import Progress, copy_session, renew
from cellkeep.store_sqlite.maintenance.moment import Copier, Stamp
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError
from cellkeep.store_sqlite.values.stored import Head


@attrs.frozen
class Copied:
    sessions: int
    problems: list[str]


@attrs.frozen
class _Seal(Copied):
    """`ids` include those of sessions that were lost. The first backups listed none."""

    ids: tuple[str, ...] = ()


@attrs.frozen
class _IntoAFolder:
    source: Folder
    target: Folder

    def keep(self, id: str, file: Path, stamp: Stamp, hashes: set[str]) -> set[str]:
        path, lacking = self.target.session_path(id), set()
        theirs, ours = blobs.folder_for(self.source.session_path(id)), blobs.folder_for(path)
        for hash in hashes:
            try:
                if not (ours / hash).exists():
                    blobs.copy(theirs / hash, ours / hash)
            except FileNotFoundError:
                lacking.add(hash)
        blobs.sweep(ours, hashes)
        durable.make_directory(path.parent)
        durable.sync_path(file)
        durable.sync_path(file.rename(path).parent)
        return lacking | {hash for hash in hashes - lacking if not blobs.is_intact(ours / hash)}

    def drop(self, id: str) -> None:
        durable.remove_database(path := self.target.session_path(id))
        blobs.sweep(blobs.folder_for(path), set())


def back_up(folder: Folder, target: Folder, progress: Progress) -> Copied:
    """A damaged session is reported, and the rest are still copied."""
    folder.require()
    with durable.storage_errors(target.root):
        if target.root.exists() and any(target.root.iterdir()):
            raise InvalidRequestError(f"{target.root} is not empty. Back up into a new folder.")
        durable.make_directory(target.root / "sessions")
        with tempfile.TemporaryDirectory(dir=target.root) as scratch:
            copier = Copier(folder, {}, _IntoAFolder(folder, target), Path(scratch), progress)
            problems = copier.run()
        deleted_ids.merge(folder, target)
        copied = Copied(len(target.session_names()), problems)
        durable.write_new_file(
            target.backup_seal, codec.encode(_Seal(copied.sessions, problems, copier.ids))
        )
    return copied


def restore(backup: Folder, target: Folder, progress: Progress) -> Copied:
    sealed = _read_seal(backup)
    with filling(target) as (staged, expected):
        expected += sealed.ids
        copied = _copy_all(backup, staged, progress)
        lacking = [id for id in sealed.ids if not staged.session_path(id).exists()]
    problems = sealed.problems + copied.problems
    problems += [f"{backup.root} has no good copy of {id!r}." for id in lacking]
    if not sealed.ids and sealed.sessions != (found := len(backup.session_names())):
        problems.append(f"{backup.root} had {sealed.sessions} sessions, and has {found}.")
    return Copied(copied.sessions, list(dict.fromkeys(problems)))


def restore_one(
    backup: Folder, target: Folder, session_id: str, progress: Progress, *, replace: bool
) -> Copied:
    _read_seal(backup)
    with adoption.staging(target) as staged:
        fetch = functools.partial(adoption.fetch_from, backup)
        ids, problems = adoption.fetch_family(fetch, session_id, staged, backup.root)
        problems += adoption.adopt(staged, ids, target, progress, replace=replace)
    return Copied(len(ids), problems)


def _read_seal(backup: Folder) -> _Seal:
    with durable.storage_errors(backup.root):
        if not backup.backup_seal.is_file():
            raise InvalidRequestError(f"{backup.root} is not a finished cellkeep backup.")
        try:
            return codec.unpack(backup.backup_seal.read_text(), _Seal)
        except ValueError:
            raise InvalidRequestError(f"{backup.backup_seal} is damaged.") from None


@contextlib.contextmanager
def filling(target: Folder) -> Iterator[tuple[Folder, list[str]]]:
    """Give a folder to fill. Its sessions become those of the empty `target`, all at once.

    Also give a list, for the ids that it should have. Any that it lacks count as damaged.
    """
    expected: list[str] = []
    with adoption.staging(target) as staged:
        files = (path for path in target.root.glob("sessions/**/*") if path.is_file())
        if set(files) - {target.backup_identity, *deleted_ids.paths_in(target)}:
            raise InvalidRequestError(f"{target.root} has sessions. Restore into an empty folder.")
        durable.make_directory(staged.root / "sessions")
        yield staged, expected
        deleted_ids.merge(target, staged)
        durable.remove_database(target.index_path)
        shutil.rmtree(target.root / "sessions", ignore_errors=True)
        (staged.root / "sessions").rename(target.root / "sessions")
        with contextlib.closing(Index(target)) as index:
            index.rebuild()
            for id in expected:
                if not target.session_path(id).exists():
                    index.store(id, View(Head(id)), None)


def _copy_all(source: Folder, target: Folder, progress: Progress) -> Copied:
    paths, count, problems = sorted(source.session_paths()), 0, []
    for done, path in enumerate(paths, 1):
        copy = target.root / path.relative_to(source.root)
        try:
            problems += copy_session(path, copy)
            renew(copy)
            count += 1
        except StorageError as error:
            if path.exists() and error.cause != "deleted":
                if error.retryable:
                    raise
                problems.append(f"Left out: {error.message}")
            durable.remove_database(copy)
            blobs.sweep(blobs.folder_for(copy), set())
        progress(done, len(paths))
    deleted_ids.merge(source, target)
    return Copied(count, problems)
