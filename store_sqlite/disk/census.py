"""Which sessions a folder has, by its index and by its files. A server may be running."""

import contextlib
from pathlib import Path

import attrs

from cellkeep.store_sqlite.disk import durable, marks
from cellkeep.store_sqlite.disk.connections import connect
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import is_mark
from cellkeep.store_sqlite.disk.session_file import AT_ONCE
from cellkeep.store_sqlite.values.errors import StorageError


@attrs.frozen
class Census:
    # When each session was last written, or `None` if its file may be ahead of the index.
    listed: dict[str, float | None]
    lost: list[str]
    unlisted: list[Path]


def take(folder: Folder, *, is_exact: bool = True) -> Census:
    """Unless it `is_exact`, files are matched with the index only if their numbers differ."""
    marked = dict.fromkeys(marks.read(folder))
    listed = {id: None if is_mark(due) else time for id, time, due in _rows(folder)} | marked
    files = folder.session_names()
    # One that has yet to get its file would make up the number for a file that is not listed.
    awake = (folder.session_path(id) for id, time in listed.items() if time is None)
    if not is_exact and len(files) == len(listed) and all(map(Path.exists, awake)):
        return Census(listed, [], [])
    absent = [id for id in listed if files.pop(folder.session_name(id), None) is None]
    unlisted = [part / name for name, part in sorted(files.items())]
    return Census(listed, [id for id in absent if is_lost(folder, id)], unlisted)


def is_lost(folder: Folder, session_id: str) -> bool:
    """It is not if it has been deleted, or has yet to get its file."""

    def is_expected() -> bool:
        if (may_lack_file := marks.find(folder, session_id)) is not None:
            return not may_lack_file
        return bool(_rows(folder, "WHERE id = ? AND wake_at IS NOT ?", session_id, AT_ONCE))

    return is_expected() and not folder.session_path(session_id).exists() and is_expected()


def loss_of(session_id: str) -> str:
    return (
        f"The session {session_id!r} is damaged: its file is gone. Restore it from a backup, or"
        " delete it."
    )


def _rows(
    folder: Folder, where: str = "", *values: object
) -> list[tuple[str, float, float | None]]:
    """None at all, if the index is missing, damaged or being rebuilt."""
    try:
        with (
            durable.storage_errors(folder.index_path),
            contextlib.closing(connect(folder.index_path, read_only=True)) as index,
        ):
            if not index.execute("PRAGMA user_version").fetchone()[0]:
                return []
            query = f"SELECT id, updated_at, wake_at FROM sessions {where}"
            return index.execute(query, values).fetchall()
    except StorageError as error:
        if error.cause != "damaged" and folder.index_path.exists():
            raise
        return []
