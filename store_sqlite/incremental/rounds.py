"""One round of a backup: add copies, add a page to the catalog, remove what is outdated."""

import collections
import time
from collections.abc import Iterable

import attrs

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.connections import EmptiedError
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.session_file import AT_ONCE
from cellkeep.store_sqlite.incremental import catalog, changes, ownership, packing
from cellkeep.store_sqlite.incremental.catalog import Catalog, Entry, Page
from cellkeep.store_sqlite.incremental.targets import FolderTarget, Target
from cellkeep.store_sqlite.incremental.workplace import Workplace
from cellkeep.store_sqlite.maintenance.copies import Progress
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

# Copies wait on the local disk until there are this many, or this many bytes.
_BATCH_FILES = 500
_BATCH_BYTES = 32 * 1024 * 1024


@attrs.frozen
class BackedUp:
    """How many sessions the backup holds, and how many this round copied and deleted."""

    sessions: int
    copied: int
    deleted: int
    problems: list[str]


class Backup:
    """It remembers the catalog, so a round that finds no change does not reach for the target."""

    def __init__(self, folder: Folder, target: Target) -> None:
        if isinstance(target, FolderTarget):
            if target.root.resolve().is_relative_to(folder.root.resolve()):
                raise InvalidRequestError(f"{target.label} is inside the data folder.")
            if Folder(target.root).exists:
                raise InvalidRequestError(
                    f"{target.label} is a data folder or a full backup. Choose another folder."
                )
        self.target = target
        self._folder = folder
        self._place = Workplace(folder, target)
        self._known: Catalog | None = None

    def run(self, progress: Progress) -> BackedUp:
        """A session that cannot be copied is reported, and keeps its last good copy."""
        self._folder.require()
        with durable.storage_errors(self._folder.backup_work), self._place.locked():
            began_at = time.time()
            # If this round fails, only the target knows whether its page landed.
            known, self._known = self._known, None
            known, changed = self._plan(known)
            if changed is None:
                outcome = BackedUp(len(known.sessions), 0, 0, [])
            else:
                work = _Round(self._folder, self.target, self._place, known, began_at)
                outcome = work.run(changed, progress)
            if not outcome.problems:
                self._place.note_good(began_at)
            self._known = known
            return outcome

    def _plan(self, known: Catalog | None) -> tuple[Catalog, list[str] | None]:
        """The catalog as the target has it, and the sessions to look at, if there is work."""
        if known is not None:
            changed = changes.changed_sessions(self._folder, known.sessions)
            if not (changed or known.problems or self._place.has_loose_ends):
                return known, None
        listed = catalog.list_pages(self.target)
        if known is None or listed != known.listed:
            self._place.clear_scratch()
            known = catalog.read(self.target, listed, self._place.scratch)
            changed = changes.changed_sessions(self._folder, known.sessions)
        return known, changed


class _Round:
    def __init__(
        self, folder: Folder, target: Target, place: Workplace, known: Catalog, began_at: float
    ) -> None:
        self._folder, self._target, self._place = folder, target, place
        self._catalog, self._began_at = known, began_at
        self._writer = ownership.claim(folder, known, target.label)
        self._changes: dict[str, Entry | None] = {}
        self._problems: list[str] = []
        # What earlier rounds uploaded and never put in the catalog, by its session's prefix.
        self._leftovers: dict[str, set[str]] = collections.defaultdict(set)
        self._batch: set[str] = set()
        self._batch_bytes = 0
        self._absent: list[str] = []

    def run(self, changed: list[str], progress: Progress) -> BackedUp:
        is_new_writer = self._catalog.writer != self._writer
        if is_new_writer or self._place.has_loose_ends:
            self._find_leftovers(changed)
        self._place.note_unfinished()
        self._place.clear_scratch()
        for done, session_id in enumerate(changed, 1):
            self._stage(session_id)
            if len(self._batch) >= _BATCH_FILES or self._batch_bytes >= _BATCH_BYTES:
                self._upload_batch()
            progress(done, len(changed))
        self._upload_batch()
        self._account_for_the_absent()
        outdated = set().union(*self._leftovers.values())
        for session_id, entry in self._changes.items():
            old = catalog.names_in(session_id, self._catalog.sessions.get(session_id))
            outdated |= set(old).difference(catalog.names_in(session_id, entry))
        if self._changes or is_new_writer or self._problems != self._catalog.problems:
            self._add_page()
        self._remove(outdated)
        deleted = sum(entry is None for entry in self._changes.values())
        copied = len(self._changes) - deleted
        return BackedUp(len(self._catalog.sessions), copied, deleted, self._problems)

    def _find_leftovers(self, changed: list[str]) -> None:
        """Keep those that may spare an upload, so that a long backup gets further each time."""
        names = set(self._target.names("copies"))
        for session_id, entry in self._catalog.sessions.items():
            names.difference_update(catalog.names_in(session_id, entry))
        for found in filter(None, map(catalog.COPY_NAME.fullmatch, names)):
            self._leftovers[found[1]].add(found[0])
        useless = self._leftovers.keys() - map(catalog.prefix_of, changed)
        self._target.remove(self._take_leftovers(useless))

    def _take_leftovers(self, prefixes: Iterable[str]) -> set[str]:
        return set().union(*(self._leftovers.pop(prefix, ()) for prefix in prefixes))

    def _stage(self, id: str) -> None:
        old, scratch = self._catalog.sessions.get(id), self._place.scratch
        try:
            with durable.storage_errors(f"the session {id!r}"):
                entry, missing = packing.pack(self._folder, id, old, scratch)
        except StorageError as error:
            if isinstance(error, EmptiedError) or not self._folder.session_path(id).exists():
                self._absent.append(id)
            else:
                self._problems.append(f"{id!r} was not copied: {error.message}")
            return
        self._problems += [f"{id!r} was copied without its missing artifact {h}." for h in missing]
        if entry != old:
            self._changes[id] = entry
            new = set(catalog.names_in(id, entry)).difference(catalog.names_in(id, old))
            self._batch |= new
            self._batch_bytes += sum((scratch / name).stat().st_size for name in new)

    def _upload_batch(self) -> None:
        names, self._batch, self._batch_bytes = self._batch, set(), 0
        prefixes = {name.partition(".")[0] for name in names}
        # These go first, since they may be what fills the target.
        self._target.remove(self._take_leftovers(prefixes) - names)
        self._upload(names)

    def _upload(self, names: set[str]) -> None:
        self._target.upload(self._place.scratch, names)
        for name in names:
            # rclone passes over a file that has vanished, as these do if the data folder is lost.
            (self._place.scratch / name).stat()
        self._place.clear_scratch()

    def _account_for_the_absent(self) -> None:
        """A session with no file was deleted only if the index agrees."""
        listed = changes.wake_times(self._folder, self._absent)
        for id in self._absent:
            if id not in listed:
                if id in self._catalog.sessions:
                    self._changes[id] = None
            # A marked session is being made or deleted just now.
            elif listed[id] != AT_ONCE and not self._folder.session_path(id).exists():
                self._problems.append(f"{id!r} is in the index, and its file is gone.")

    def _add_page(self) -> None:
        known, sessions = self._catalog, self._changes
        if is_full := known.needs_a_full_page:
            sessions = {id: entry for id, entry in (known.sessions | sessions).items() if entry}
        page = Page(catalog.FORMAT, self._writer, self._began_at, is_full, sessions, self._problems)
        path = self._place.scratch / (name := known.next_name)
        path.parent.mkdir()
        path.write_bytes(catalog.encode(page))
        self._upload({name})
        known.listed.append(name)
        known.add(name, page)

    def _remove(self, outdated: set[str]) -> None:
        known = self._catalog
        self._target.remove(outdated | set(known.listed).difference(known.in_force))
        known.listed = list(known.in_force)
        self._place.note_finished()
