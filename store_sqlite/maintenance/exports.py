"""One session, with its children and artifacts, as a zip file."""

import contextlib
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.connections import EmptiedError
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index
from cellkeep.store_sqlite.disk.session_file import AT_ONCE, View
from cellkeep.store_sqlite.disk.shard import Shard
from cellkeep.store_sqlite.maintenance import replicas, verification
from cellkeep.store_sqlite.maintenance.copies import Progress, copy_session, reading, renew
from cellkeep.store_sqlite.rules import transcript
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, NotFoundError, StorageError
from cellkeep.store_sqlite.values.session_ids import check_session_id

_MANIFEST = "sessions.json"
_MEMBER = re.compile(r"sessions/[0-9a-f]/[a-z0-9-]+\.(sqlite|artifacts/[0-9a-f]{64})")


def transcript_lines(folder: Folder, session_id: str) -> Iterator[bytes]:
    with reading(_existing(folder, session_id)) as tx:
        messages = transcript.between(tx, 0, tx.head.message_count)
    return (codec.encode(message) + b"\n" for message in messages)


def export_session(folder: Folder, session_id: str, file: Path, progress: Progress) -> list[str]:
    """Return the ids of the sessions that went in."""
    _existing(folder, session_id)
    ids = [session_id]
    with durable.storage_errors(file), tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        staged = Folder(Path(scratch))
        for done, id in enumerate(ids, 1):
            if problems := copy_session(folder.session_path(id), staged.session_path(id)):
                raise StorageError(f"Not exported: {problems[0]}", cause="damaged")
            with reading(staged.session_path(id)) as tx:
                children = tx.values("SELECT id FROM _ck_children")
            ids += [child for child in children if folder.session_path(child).exists()]
            progress(done, len(ids))
        packed = staged.root / "export.zip"
        packed.touch(mode=0o600)
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.writestr(_MANIFEST, codec.encode(ids))
            archive.writestr("transcript.jsonl", b"".join(transcript_lines(staged, session_id)))
            for path in sorted(staged.root.rglob("*")):
                if _MEMBER.fullmatch(name := path.relative_to(staged.root).as_posix()):
                    archive.write(path, name)
        durable.sync_path(packed)
        packed.rename(file)
        durable.sync_path(file.parent)
    return ids


def import_session(folder: Folder, file: Path, progress: Progress) -> list[str]:
    """Check everything first, and put the session itself in last, so that it can be run again."""
    with folder.locked(), durable.storage_errors(file), contextlib.closing(Index(folder)) as index:
        staged = Folder(folder.staging)
        ids = _unpack(file, staged)
        for id in ids:
            if (shard := Shard.load(folder.root)) is not None:
                shard.check(id)
            if problems := verification.check_session(staged, staged.session_path(id)):
                raise InvalidRequestError(f"{file} is damaged: {problems[0]}")
            _check_place_is_free(folder, id, ids)
        index.open()
        for done, id in enumerate(reversed(ids), 1):
            index.store(id, View(renew(staged.session_path(id))), AT_ONCE)
            if folder.replicated_mark.exists():
                replicas.copy_artifacts_in(staged.session_path(id))
            copy_session(staged.session_path(id), folder.session_path(id))
            progress(done, len(ids))
        shutil.rmtree(staged.root)
    return ids


def _existing(folder: Folder, session_id: str) -> Path:
    folder.require()
    if not (path := folder.session_path(check_session_id(session_id))).exists():
        raise NotFoundError(f"There is no session {session_id!r} in {folder.root}.")
    return path


def _unpack(file: Path, staged: Folder) -> list[str]:
    try:
        with zipfile.ZipFile(file) as archive:
            ids = codec.unpack(archive.read(_MANIFEST).decode(), list[str])
            archive.extractall(staged.root, [n for n in archive.namelist() if _MEMBER.fullmatch(n)])
        return [check_session_id(id) for id in [ids[0], *ids[1:]]]
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError):
        raise InvalidRequestError(f"{file} is not a whole zip from `cellkeep export`.") from None


def _check_place_is_free(folder: Folder, id: str, ids: list[str]) -> None:
    if not (path := folder.session_path(id)).exists():
        return
    with contextlib.suppress(EmptiedError), reading(path) as tx:
        left_by_an_earlier_try = id != ids[0] and tx.head.parent in ids
        if not left_by_an_earlier_try:
            raise InvalidRequestError(f"{folder.root} already has {id!r}. Delete it first.")
