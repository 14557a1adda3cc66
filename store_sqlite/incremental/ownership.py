"""Which data folder may write to a backup.

A backup follows its folder. Without this check, a server that came back with an empty folder, or
with last week's copy of it, would take the backup there too.
"""

import itertools
import secrets

import msgspec

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.catalog import Catalog
from cellkeep.store_sqlite.values.errors import InvalidRequestError


class Identity(msgspec.Struct):
    id: str
    # For each target: its newest page, and the page that the folder then began to send.
    pages: dict[str, list[str]] = {}
    # For a restored folder: the page that it came from, and the stamp of the index that it got.
    inherits: str | None = None
    first_index: int = 0


def claim(folder: Folder, catalog: Catalog, label: str) -> Identity:
    """Return the folder's identity, if the backup is its own to write."""
    identity, newest = _read(folder), catalog.newest
    if not catalog.listed:
        return identity or _write(folder, Identity(secrets.token_hex(16)))
    # Under any label, since one target may be spelled in several ways.
    if identity and catalog.listed[-1] in itertools.chain(
        [identity.inherits], *identity.pages.values()
    ):
        return identity
    if identity and newest and identity.id == newest.writer:
        if label in identity.pages and catalog.listed[-1] < identity.pages[label][0]:
            return identity  # The target has lost its newest pages.
        whose = "is newer than this data folder, which must be an old copy"
    else:
        whose = "holds the backup of another data folder"
    raise refusal(label, whose)


def refusal(label: str, reason: str, otherwise: str = "") -> InvalidRequestError:
    return InvalidRequestError(
        f"{label} {reason}, and was left as it is. To go on from the backup, stop the server and"
        " restore it into an empty folder. To keep this folder, or if its restore reported"
        f" problems, back up to a new target.{otherwise}",
        cause="backup_of_another_folder",
    )


def name_a_page(folder: Folder, identity: Identity, catalog: Catalog, label: str) -> str:
    """The name is noted before the page is sent, since it may land and seem to fail."""
    name = catalog.new_name(after=identity.pages.get(label, []))
    identity.pages[label] = [*catalog.listed[-1:], name]
    _write(folder, identity)
    return name


def inherit(restored: Folder, catalog: Catalog, index: int) -> None:
    """Let a restored folder take the backup over, unless the old folder writes to it first."""
    _write(restored, Identity(secrets.token_hex(16), {}, catalog.listed[-1], index))


def _read(folder: Folder) -> Identity | None:
    try:
        return msgspec.json.decode(folder.backup_identity.read_bytes(), type=Identity)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _write(folder: Folder, identity: Identity) -> Identity:
    durable.write_new_file(folder.backup_identity, msgspec.json.encode(identity))
    return identity
