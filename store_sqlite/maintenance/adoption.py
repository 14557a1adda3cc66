"""Adding a session and its children, from an export or a backup, to a stopped data folder."""

import contextlib
import shutil
from collections.abc import Callable, Iterator

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.connections import EmptiedError
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index
from cellkeep.store_sqlite.disk.session_file import AT_ONCE, View
from cellkeep.store_sqlite.maintenance.copies import (
    Progress,
    copy_session,
    reading,
    renew,
)
from cellkeep.store_sqlite.rules import deletion
from cellkeep.store_sqlite.values.errors import InvalidRequestError, NotFoundError, StorageError
from cellkeep.store_sqlite.values.session_ids import check_session_id

# Put those of the sessions that it has into the folder, and say what went wrong.
Fetch = Callable[[list[str], Folder], list[str]]


@contextlib.contextmanager
def staging(folder: Folder) -> Iterator[Folder]:
    """Take the data folder, and give a place inside it where sessions can wait to be checked."""
    with folder.locked(), durable.storage_errors(folder.root):
        durable.make_directory(folder.staging)
        try:
            yield Folder(folder.staging)
        finally:
            shutil.rmtree(folder.staging, ignore_errors=True)


def fetch_from(source: Folder, ids: list[str], into: Folder) -> list[str]:
    problems = []
    for id in ids:
        try:
            problems += copy_session(source.session_path(id), into.session_path(id))
        except StorageError:
            # Asked only now, because a server may delete it during the copy.
            if source.session_path(id).exists():
                raise
    return problems


def fetch_family(
    fetch: Fetch, session_id: str, into: Folder, source: object
) -> tuple[list[str], list[str]]:
    """Return the ids that were fetched, each parent before its children, and any problems."""
    ids: list[str] = []
    problems: list[str] = []
    wanted = [check_session_id(session_id)]
    while wanted:
        problems += fetch(wanted, into)
        found, wanted = [id for id in wanted if into.session_path(id).exists()], []
        ids += found
        for id in found:
            with reading(into.session_path(id), frozen=True) as tx:
                wanted += [child for child in deletion.children(tx) if child not in ids]
    if not ids and problems:
        raise StorageError(problems[0], cause="damaged")
    if not ids:
        raise NotFoundError(f"There is no session {session_id!r} in {source}.")
    return ids, problems


def adopt(
    staged: Folder, ids: list[str], folder: Folder, progress: Progress, *, replace: bool = False
) -> list[str]:
    """Check everything first, and put the session itself in last, so that it can be run again.

    Return a problem for each child that the sessions had here, and their copies do not know.
    """
    orphans = [child for id in ids for child in _children_of(folder, id) if child not in ids]
    for id in ids:
        if not (replace or _is_place_free(folder, id, ids)):
            raise InvalidRequestError(
                f"{folder.root} already has {id!r}. Delete it first.", cause="session_exists"
            )
    with contextlib.closing(Index(folder)) as index:
        index.open()
        for done, id in enumerate(reversed(ids), 1):
            view = View(renew(staged.session_path(id)))
            index.store(id, view, AT_ONCE, is_new=not index.expects_a_file(id))
            copy_session(staged.session_path(id), folder.session_path(id))
            index.store(id, view, AT_ONCE)  # From now on, a missing file is a lost one.
            progress(done, len(ids))
    return [
        f"The sub-agent's session {id!r} is newer than the copy, and now has no parent."
        " Remove it with `cellkeep delete`."
        for id in orphans
        if folder.session_path(id).exists()
    ]


def _children_of(folder: Folder, id: str) -> list[str]:
    with contextlib.suppress(StorageError), reading(folder.session_path(id)) as tx:
        return deletion.children(tx)
    return []


def _is_place_free(folder: Folder, id: str, ids: list[str]) -> bool:
    if not (path := folder.session_path(id)).exists():
        return True
    try:
        with reading(path) as tx:
            return id != ids[0] and tx.head.parent in ids  # An earlier try left it.
    except StorageError as error:
        if error.retryable:
            raise
        return isinstance(error, EmptiedError)
