"""Which data folder may write to a backup.

A backup follows its folder. Without this check, a server that came back with an empty folder, or
with last week's copy of it, would take the backup there too.
"""

import contextlib
import secrets

import msgspec

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.catalog import Catalog, in_utc
from cellkeep.store_sqlite.values.errors import InvalidRequestError

_MOST_SERIES = _MOST_PAGES = 100


class Identity(msgspec.Struct):
    id: str
    # The newest pages that the folder has begun to send, in one series for each catalog. Targets
    # are not named, since one can be spelled in several ways, and two disks can share a path.
    series: list[list[str]] = []
    # For a restored folder: the page that it came from, and the stamp of the index that it got.
    inherits: str | None = None
    first_index: int = 0

    def is_taking_over(self, catalog: Catalog) -> bool:
        """Whether the newest page is still the one that the folder was restored from."""
        return catalog.listed[-1:] == [self.inherits]

    def series_with(self, page: str) -> list[str] | None:
        return next((names for names in self.series if page in names), None)


def claim(folder: Folder, catalog: Catalog, label: str) -> Identity:
    """Return the folder's identity, if the backup is its own to write."""
    identity, newest = _read(folder), catalog.newest
    if not catalog.listed:
        return identity or _write(folder, Identity(secrets.token_hex(16)))
    if identity and (identity.is_taking_over(catalog) or identity.series_with(catalog.listed[-1])):
        return identity
    if identity and newest and identity.id == newest.writer:
        raise refusal(
            label,
            f"was last written at {in_utc(newest.taken_at)}, either by another copy of this data"
            f" folder or over {_MOST_PAGES} rounds ago",
        )
    raise refusal(label, "holds the backup of another data folder")


def refusal(label: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{label} {reason}, and was left as it is. If the backup has the data that you want, stop"
        " the server and restore it into an empty folder. To keep this folder, or if its restore"
        " reported problems, back up to a new target.",
        cause="backup_of_another_folder",
    )


def name_a_page(folder: Folder, identity: Identity, catalog: Catalog) -> str:
    """The name is noted before the page is sent, since it may land and seem to fail."""
    name, before = catalog.new_name(), catalog.listed[-1:]
    own = identity.series_with(before[0]) if before else None
    others = [names for names in identity.series if names is not own]
    older = [page for page in own or () if page not in before]
    identity.series = [*others, [*older, *before, name][-_MOST_PAGES:]][-_MOST_SERIES:]
    _write(folder, identity)
    return name


def inherit(restored: Folder, catalog: Catalog, index: int) -> None:
    """Let a restored folder take the backup over, unless the old folder writes to it first."""
    _write(restored, Identity(secrets.token_hex(16), [], catalog.listed[-1], index))


def _read(folder: Folder) -> Identity | None:
    with (
        durable.storage_errors(folder.backup_identity),
        contextlib.suppress(FileNotFoundError, msgspec.DecodeError),
    ):
        return msgspec.json.decode(folder.backup_identity.read_bytes(), type=Identity)
    return None


def _write(folder: Folder, identity: Identity) -> Identity:
    durable.write_new_file(folder.backup_identity, msgspec.json.encode(identity))
    return identity
