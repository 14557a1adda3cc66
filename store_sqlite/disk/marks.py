"""Marks as files, for a folder that several processes share.

A process that froze while it wrote to the index would keep all others from marking a session, and
so from writing at all. A mark that is a file of its own needs no lock. It overrides the index.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder

_HAS_FILE, _MAY_LACK_FILE = b"+", b"?"


def put(folder: Folder, session_id: str, *, may_lack_file: bool, sync: bool) -> None:
    with durable.storage_errors(folder.marks):
        durable.make_directory(folder.marks)
        descriptor = os.open(_path_of(folder, session_id), os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb", buffering=0) as file:
            file.write((_MAY_LACK_FILE if may_lack_file else _HAS_FILE) + session_id.encode())
            if sync:
                durable.sync_file(descriptor)
                durable.sync_path(folder.marks)


def remove(folder: Folder, session_id: str) -> None:
    with durable.storage_errors(folder.marks):
        _path_of(folder, session_id).unlink(missing_ok=True)


def find(folder: Folder, session_id: str) -> bool | None:
    """Whether the session may lack a file, or `None` if it has no mark here."""
    return _read(folder, [_path_of(folder, session_id).name]).get(session_id)


def read(folder: Folder, without: Iterable[str] = ()) -> dict[str, bool]:
    """Each marked session, and whether it may lack a file. Read them before the index."""
    if not folder.marks.is_dir():
        return {}
    known = {_path_of(folder, session_id).name for session_id in without}
    with durable.storage_errors(folder.marks):
        return _read(folder, sorted(set(os.listdir(folder.marks)) - known))


def _read(folder: Folder, names: list[str]) -> dict[str, bool]:
    found = {}
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            content = (folder.marks / name).read_bytes()
            # One that was cut short came before its session's write, which was then never made.
            if _path_of(folder, session_id := content[1:].decode(errors="replace")).name == name:
                found[session_id] = content.startswith(_MAY_LACK_FILE)
    return found


def _path_of(folder: Folder, session_id: str) -> Path:
    return folder.marks / folder.session_name(session_id).removesuffix(".sqlite")
