"""Which data folder may write to a backup: the one that wrote its newest round, or came from it.

Without this check, a server that came back with an empty folder, or with last week's copy of it,
would in time take the backup there too.
"""

import contextlib

import msgspec

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.history import History
from cellkeep.store_sqlite.values.errors import InvalidRequestError

_MOST_SERIES = _MOST_ROUNDS = 100


class Identity(msgspec.Struct):
    # The newest rounds that the folder has begun to send, in one series for each target. Targets
    # are not named, since one can be spelled in several ways, and two disks can share a path.
    series: list[list[str]] = []
    # For a restored folder: the newest round that its backup had.
    inherits: str | None = None

    def is_taking_over(self, history: History) -> bool:
        return any(each.name == self.inherits for each in history.rounds[-1:])

    def series_of(self, history: History) -> list[str] | None:
        newest = history.rounds[-1].name if history.rounds else None
        return next((names for names in self.series if newest in names), None)


def claim(folder: Folder, history: History) -> Identity:
    """Return the folder's identity, if the backup is its own to write."""
    identity = _read(folder)
    if history.rounds and not (identity.is_taking_over(history) or identity.series_of(history)):
        raise InvalidRequestError(
            f"{history.target.label} was last written by another data folder, or another copy of"
            " this one, and was left as it is. If the backup has the data that you want, stop the"
            " server and restore it into an empty folder. To keep this folder, use a new target.",
            cause="backup_of_another_folder",
        )
    return identity


def note_round(folder: Folder, identity: Identity, history: History, name: str) -> None:
    """Before the round is sent, since it may land and seem to fail."""
    own, before = identity.series_of(history), [each.name for each in history.rounds[-1:]]
    others = [names for names in identity.series if names is not own]
    older = [each for each in own or () if each not in before]
    identity.series = [*others, [*older, *before, name][-_MOST_ROUNDS:]][-_MOST_SERIES:]
    durable.write_new_file(folder.backup_identity, msgspec.json.encode(identity))


def inherit(restored: Folder, history: History) -> None:
    """Let a restored folder take the backup over, unless the old folder writes to it first."""
    identity = Identity([], history.rounds[-1].name)
    durable.write_new_file(restored.backup_identity, msgspec.json.encode(identity))


def _read(folder: Folder) -> Identity:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(folder.backup_identity.read_bytes(), type=Identity)
    return Identity()
