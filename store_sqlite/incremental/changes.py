"""Which sessions differ from their copies. The index says, so no sleeping session is opened."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.connections import connect
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import is_mark
from cellkeep.store_sqlite.incremental.catalog import Entry
from cellkeep.store_sqlite.maintenance.copies import reading
from cellkeep.store_sqlite.values.errors import StorageError


def changed_sessions(folder: Folder, copied: Mapping[str, Entry]) -> list[str]:
    """Those that are new, written to or gone. Times are only compared for equality."""
    changed, unlisted, marked, listed = [], set(copied), {}, 0
    with _index_of(folder) as index:
        for id, updated_at, wake_at in index.execute(
            "SELECT id, updated_at, wake_at FROM sessions"
        ):
            unlisted.discard(id)
            listed += 1
            if (entry := copied.get(id)) is not None and is_mark(wake_at):
                marked[id] = entry.updated_at  # Its file may be ahead of the index.
            elif entry is None or entry.updated_at != updated_at:
                changed.append(id)
    changed += [
        id for id, time in marked.items() if not time or _last_written_at(folder, id) != time
    ]
    # In a replicated folder a deletion leaves an emptied file, which spoils the count.
    if folder.replicated_mark.exists() or folder.count_sessions() < listed:
        changed += [id for id in copied if not folder.session_path(id).exists()]
    return sorted({*changed, *unlisted})


def newer_than_the_folder(folder: Folder, copied: Mapping[str, Entry]) -> list[str]:
    """The sessions that the folder has only from an earlier time."""
    times = ((id, _last_written_at(folder, id), entry.updated_at) for id, entry in copied.items())
    return [id for id, own, copy in times if own is not None and copy is not None and own < copy]


def wake_times(folder: Folder, ids: list[str]) -> dict[str, float | None]:
    """For those of the sessions that the index lists now."""
    query = "SELECT id, wake_at FROM sessions WHERE id = ?"
    with _index_of(folder) as index:
        return dict(row for id in ids for row in index.execute(query, (id,)))


def stamp_of_index(folder: Folder) -> int:
    """It changes when the index is rebuilt, which forgets any session whose file was lost."""
    with _index_of(folder) as index:
        return int(index.execute("PRAGMA application_id").fetchone()[0])


def _last_written_at(folder: Folder, session_id: str) -> float | None:
    with contextlib.suppress(StorageError), reading(folder.session_path(session_id)) as tx:
        return tx.head.updated_at
    return None


@contextlib.contextmanager
def _index_of(folder: Folder) -> Iterator[sqlite3.Connection]:
    unusable = StorageError(
        f"The index of {folder.root} is missing or being rebuilt, so the backup was left as it is."
        " A server rebuilds it when it starts.",
        cause="damaged_index",
    )
    if not folder.index_path.exists():
        raise unusable
    with (
        durable.storage_errors(folder.index_path),
        contextlib.closing(connect(folder.index_path, read_only=True)) as index,
    ):
        index.execute("BEGIN")
        if not index.execute("PRAGMA user_version").fetchone()[0]:
            raise unusable
        yield index
