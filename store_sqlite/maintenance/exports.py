"""One session, with its children and artifacts, as a zip file."""

import functools
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from cellkeep.store_sqlite.disk import blobs, census, durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.maintenance import adoption, verification
from cellkeep.store_sqlite.maintenance.copies import Progress, reading
from cellkeep.store_sqlite.rules.transcript import message_log
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, NotFoundError, StorageError
from cellkeep.store_sqlite.values.session_ids import check_session_id

_MANIFEST = "sessions.json"
_MEMBER = re.compile(r"sessions/[0-9a-f]/[a-z0-9-]+\.(sqlite|artifacts/[0-9a-f]{64})")


def transcript_lines(folder: Folder, session_id: str) -> Iterator[bytes]:
    with reading(_existing(folder, session_id)) as tx:
        messages = message_log.between(tx, 0, tx.head.message_count)
    return (codec.encode(message) + b"\n" for message in messages)


def export_session(folder: Folder, session_id: str, file: Path, progress: Progress) -> list[str]:
    """Return the ids of the sessions that went in."""
    _existing(folder, session_id)
    with durable.storage_errors(file), tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        staged, fetch = Folder(Path(scratch)), functools.partial(adoption.fetch_from, folder)
        ids, problems = adoption.fetch_family(fetch, session_id, staged, folder.root)
        if problems:
            raise StorageError(f"Not exported: {problems[0]}", cause="damaged")
        packed = staged.root / "export.zip"
        packed.touch(mode=0o600)
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.writestr(_MANIFEST, codec.encode(ids))
            archive.writestr("transcript.jsonl", b"".join(transcript_lines(staged, session_id)))
            for done, id in enumerate(ids, 1):
                path = staged.session_path(id)
                for member in (path, *sorted(blobs.folder_for(path).glob("*"))):
                    archive.write(member, member.relative_to(staged.root))
                progress(done, len(ids))
        durable.sync_path(packed)
        packed.rename(file)
        durable.sync_path(file.parent)
    return ids


def import_session(folder: Folder, file: Path, progress: Progress) -> list[str]:
    with adoption.staging(folder) as staged:
        with durable.storage_errors(file):
            ids = _unpack(file, staged)
        for id in ids:
            if problems := verification.check_session(staged, staged.session_path(id)):
                raise InvalidRequestError(f"{file} is damaged: {problems[0]}")
        adoption.adopt(staged, ids, folder, progress)
    return ids


def _existing(folder: Folder, session_id: str) -> Path:
    folder.require()
    if not (path := folder.session_path(check_session_id(session_id))).exists():
        if census.is_lost(folder, session_id):
            raise StorageError(census.loss_of(session_id), cause="damaged")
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
