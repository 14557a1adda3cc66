"""What outlives a session's deletion: digests of the ids that it has used, to recognise repeats.

They are lines in one of 256 files, which only grow. A session that is made anew starts with them.
"""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values.session_ids import digest_of_used_id, is_alarm_s_run_id

_RUN_IDS = """SELECT id FROM _ck_runs
    WHERE json_extract(body, '$.entry') IN ('execute', 'resume', 'retry')
    UNION SELECT run_id FROM _ck_tombstones"""


class _Used(msgspec.Struct, array_like=True):
    runs: list[str]
    receipts: list[str]
    senders: list[tuple[str, int]]


def used_in(db: sqlite3.Connection, session_id: str) -> bytes:
    run_ids = [id for (id,) in db.execute(_RUN_IDS) if not is_alarm_s_run_id(id)]
    used = _Used(
        [digest_of_used_id(session_id, id) for id in run_ids],
        [id for (id,) in db.execute("SELECT id FROM _ck_receipts WHERE digest != ''")],
        db.execute("SELECT epoch, number FROM _ck_senders").fetchall(),
    )
    return msgspec.json.encode(used) if used.runs or used.receipts or used.senders else b""


def remember(used: bytes, session_path: Path, session_id: str) -> bool:
    """`False` if the disk is full, which must not prevent a deletion."""
    path, key = _place_of(session_path, session_id)
    try:
        if used:
            _append(path, key + used)
    except OSError as error:
        if durable.storage_error(error, path).cause != "disk_full":
            raise
        return False
    return True


def recall(db: sqlite3.Connection, session_path: Path, session_id: str) -> None:
    """Into a session that has no file yet."""
    path, key = _place_of(session_path, session_id)
    content = path.read_bytes() if path.exists() else b""
    take_in(db, [rest.partition(b"\n")[0] for rest in content.split(b"\n" + key)[1:]])


def take_in(db: sqlite3.Connection, lines: Iterable[bytes]) -> None:
    for used in _decoded(lines):
        db.executemany("REPLACE INTO _ck_deleted_runs VALUES (?)", zip(used.runs))
        db.executemany("REPLACE INTO _ck_receipts VALUES (?, 9e999, '', '')", zip(used.receipts))
        db.executemany(
            "INSERT INTO _ck_senders VALUES (?1, ?2)"
            " ON CONFLICT DO UPDATE SET number = max(number, ?2)",
            used.senders,
        )


def paths_in(folder: Folder) -> list[Path]:
    return sorted(folder.root.glob("sessions/?/deleted-??"))


def merge(source: Folder, target: Folder) -> None:
    for path in paths_in(source):
        add_lines(target.root / path.relative_to(source.root), path.read_bytes())


def add_lines(path: Path, content: bytes) -> None:
    known = set(path.read_bytes().splitlines() if path.exists() else ())
    if new := [line for line in content.splitlines() if line and line not in known]:
        _append(path, b"\n".join(new))


def key_of(session_id: str) -> str:
    return hashlib.sha256(session_id.encode()).hexdigest()[:26]


def all_in(folder: Folder) -> list[tuple[str, bytes]]:
    """Each key, with ids that its session has used."""
    lines = [(p, line) for p in paths_in(folder) for line in p.read_bytes().splitlines()]
    return [(p.name[-2:] + line[:24].decode(), line[24:]) for p, line in lines if line[24:]]


def add(folder: Folder, key: str, used: bytes) -> None:
    _append(folder.root / "sessions" / key[0] / f"deleted-{key[:2]}", key[2:].encode() + used)


def _place_of(session_path: Path, session_id: str) -> tuple[Path, bytes]:
    key = key_of(session_id)
    return session_path.with_name(f"deleted-{key[:2]}"), key[2:].encode()


def _append(path: Path, lines: bytes) -> None:
    is_new = not path.exists()
    durable.make_directory(path.parent)
    with open(path, "ab", opener=durable.private_opener) as file:
        # The break comes first, in case a crash has cut the last line short.
        file.write(b"\n" + lines)
        file.flush()
        durable.sync_file(file.fileno())
    if is_new:
        durable.sync_path(path.parent)


def _decoded(lines: Iterable[bytes]) -> Iterator[_Used]:
    for line in lines:
        # A line that was cut short is written again when the deletion goes on.
        with contextlib.suppress(msgspec.DecodeError):
            yield msgspec.json.decode(line, type=_Used)
