"""Which data folder may write to a backup.

A backup follows its folder's deletions. Without this check, a server that lost its disk and started
again with an empty folder would empty the backup too.
"""

import secrets
from pathlib import Path

import msgspec

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.catalog import Catalog
from cellkeep.store_sqlite.values.errors import InvalidRequestError


class _Identity(msgspec.Struct):
    id: str
    # For a restored folder, the backup that it came from, as it was then.
    inherits: str | None = None


def claim(folder: Folder, catalog: Catalog, label: str) -> str:
    """Return the folder's id, if the backup is its own to write."""
    identity = _read(folder.backup_identity)
    if catalog.writer is None:
        return (identity or _write(folder, None)).id
    if identity and (identity.id == catalog.writer or identity.inherits == _version_of(catalog)):
        return identity.id
    raise InvalidRequestError(
        f"{label} holds the backup of another data folder, and was left as it is. If this folder"
        " replaces a lost one, stop its server and run `cellkeep restore`. Otherwise back up to"
        " a new address.",
        cause="backup_of_another_folder",
    )


def inherit(restored: Folder, catalog: Catalog) -> None:
    """Let a restored folder take the backup over, unless the old folder writes to it first."""
    _write(restored, _version_of(catalog))


def _version_of(catalog: Catalog) -> str:
    return f"{catalog.writer} {catalog.in_force[-1]}"


def _read(path: Path) -> _Identity | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Identity)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _write(folder: Folder, inherits: str | None) -> _Identity:
    identity = _Identity(secrets.token_hex(16), inherits)
    durable.write_new_file(folder.backup_identity, msgspec.json.encode(identity))
    return identity
