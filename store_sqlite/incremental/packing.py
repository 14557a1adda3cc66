"""One session as the files that a target keeps, and back again."""

import contextlib
import gzip
import hashlib
import shutil
from pathlib import Path

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import blobs, durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.catalog import Entry, artifact_name, database_name, prefix_of
from cellkeep.store_sqlite.maintenance.copies import copy_with_artifacts, reading
from cellkeep.store_sqlite.values.errors import StorageError


def pack(folder: Folder, id: str, held: set[str], into: Path) -> tuple[Entry, list[str]]:
    """Put in `into` the copies that are not `held`. Also name the artifacts that are damaged."""
    source, plain, packed = folder.session_path(id), into / "plain.sqlite", into / "packed"

    def take(file: Path) -> None:
        if (name := artifact_name(id, file.name)) not in held:
            shutil.copyfile(file, into / name)

    (into / prefix_of(id)).parent.mkdir(parents=True, exist_ok=True)
    copy_with_artifacts(source, plain, take)
    with reading(plain, frozen=True) as tx:
        # A file that has rotted must not take the place of its last good copy.
        if tx.value("PRAGMA quick_check(1)") != "ok" or tx.head.id != id:
            raise StorageError(f"{source} is damaged. Restore it from a backup.", cause="damaged")
        updated_at, hashes = tx.head.updated_at, sorted(artifacts.hashes(tx))
    with (
        open(plain, "rb") as reader,
        open(packed, "wb") as file,
        gzip.GzipFile("", "wb", 3, file, mtime=0) as writer,
    ):
        shutil.copyfileobj(reader, writer)
    plain.unlink()
    packed.rename(into / database_name(id, digest := _hash_of(packed)))
    new = [hash for hash in hashes if artifact_name(id, hash) not in held]
    missing = [hash for hash in new if not _is_intact(into / artifact_name(id, hash), hash)]
    present = tuple(hash for hash in hashes if hash not in missing)
    return Entry(None if missing else updated_at, digest, present), missing


def unpack(source: Path, id: str, entry: Entry, into: Folder) -> list[str]:
    """Make the session's files from its downloaded copies, and say what was wrong with those."""
    path, packed, problems = into.session_path(id), source / database_name(id, entry.database), []
    if not _is_intact(packed, entry.database):
        return [f"Left out: the copy of {id!r} is missing or damaged."]
    durable.make_directory(path.parent)
    durable.remove_database(path)
    decompress(packed, path)
    durable.sync_path(path)
    for hash in entry.artifacts:
        if _is_intact(copy := source / artifact_name(id, hash), hash):
            blobs.copy(copy, blobs.folder_for(path) / hash)
        else:
            problems.append(f"The copy of artifact {hash} of {id!r} is missing or damaged.")
    return problems


def decompress(packed: Path, path: Path) -> None:
    with gzip.open(packed) as reader, open(path, "wb", opener=durable.private_opener) as writer:
        shutil.copyfileobj(reader, writer)


def _is_intact(path: Path, hash: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return _hash_of(path) == hash
    return False


def _hash_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
