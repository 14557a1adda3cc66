"""One round of a backup: add copies, add a page to the catalog, remove what is outdated."""

import collections
import time
from collections.abc import Iterable

import attrs

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.connections import EmptiedError
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.session_file import AT_ONCE
from cellkeep.store_sqlite.incremental import catalog, changes, ownership, packing, salvage
from cellkeep.store_sqlite.incremental.catalog import Catalog, Entry, Page
from cellkeep.store_sqlite.incremental.targets import Target, check_is_apart
from cellkeep.store_sqlite.incremental.workplace import Workplace
from cellkeep.store_sqlite.maintenance.copies import Progress
from cellkeep.store_sqlite.values.errors import StorageError

# Copies wait on the local disk until there are this many, or this many bytes.
_BATCH_FILES = 500
_BATCH_BYTES = 32 * 1024 * 1024
_SECONDS_BETWEEN_AUDITS = 3600
_NO_INDEX = -1


@attrs.frozen
class BackedUp:
    """How many sessions the backup holds, and how many this round copied and deleted."""

    sessions: int
    copied: int
    deleted: int
    problems: list[str]


class Backup:
    """It remembers the catalog, so a round that finds no change need not reach for the target.

    The first round, one each hour, and any after trouble is an *audit*, which compares the catalog
    with what the target really holds.
    """

    def __init__(self, folder: Folder, target: Target) -> None:
        check_is_apart(target, folder)
        self.target = target
        self._folder = folder
        self._place = Workplace(folder, target)
        self._known: Catalog | None = None
        self._audit_due = 0.0

    def run(self, progress: Progress, *, forget_missing: bool = False) -> BackedUp:
        """A session that cannot be copied is reported, and keeps its last good copy."""
        self._folder.require()
        with durable.storage_errors(self._folder.backup_work), self._place.locked():
            began_at = time.time()
            # If this round fails, only the target knows whether its page landed.
            known, self._known = self._known, None
            if time.monotonic() >= self._audit_due or (known and known.problems):
                known = None
            changed = changes.changed_sessions(self._folder, known.sessions) if known else None
            if known and not changed:
                outcome = BackedUp(len(known.sessions), 0, 0, [])
            else:
                listed = catalog.list_pages(self.target)
                if known is None or listed != known.listed:
                    known, changed = self._read(listed), None
                work = _Round(self._folder, self.target, self._place, known, began_at)
                outcome = work.run(changed, forget_missing, progress)
            if not outcome.problems:
                self._place.note_good(began_at)
            self._known = known
            return outcome

    def _read(self, listed: list[str]) -> Catalog:
        self._audit_due = time.monotonic() + _SECONDS_BETWEEN_AUDITS
        self._place.clear_scratch()
        return catalog.read(self.target, listed, self._place.scratch)


class _Round:
    def __init__(
        self, folder: Folder, target: Target, place: Workplace, known: Catalog, began_at: float
    ) -> None:
        self._folder, self._target, self._place = folder, target, place
        self._catalog, self._began_at = known, began_at
        self._identity = ownership.claim(folder, known, target.label)
        self._changes: dict[str, Entry | None] = {}
        self._problems: list[str] = []
        # Copies that the catalog names and the target lacks.
        self._lost: set[str] = set()
        # What earlier rounds uploaded and never put in the catalog, by its session's prefix.
        self._leftovers: dict[str, set[str]] = collections.defaultdict(set)
        self._batch: set[str] = set()
        self._batch_bytes = 0
        self._absent: list[str] = []
        self._was_salvaged = False

    def run(self, changed: list[str] | None, forget_missing: bool, progress: Progress) -> BackedUp:
        """Without `changed`, it begins with an audit."""
        known = self._catalog
        self._place.clear_scratch()
        changed = self._audit() if changed is None else changed
        for done, session_id in enumerate(changed, 1):
            self._stage(session_id)
            if len(self._batch) >= _BATCH_FILES or self._batch_bytes >= _BATCH_BYTES:
                self._upload_batch()
            progress(done, len(changed))
        self._upload_batch()
        index = self._account_for_the_absent(changed, forget_missing)
        outdated = set().union(*self._leftovers.values())
        for session_id, entry in self._changes.items():
            old = catalog.names_in(session_id, known.sessions.get(session_id))
            outdated |= set(old).difference(catalog.names_in(session_id, entry))
        is_same = known.newest and (known.newest.index, known.problems) == (index, self._problems)
        if self._changes or not (is_same and known.in_force):
            self._add_page(index)
        self._target.remove(outdated | set(known.listed).difference(known.in_force))
        known.listed = list(known.in_force)
        deleted = sum(entry is None for entry in self._changes.values())
        return BackedUp(len(known.sessions), len(self._changes) - deleted, deleted, self._problems)

    def _audit(self) -> list[str]:
        """Find the copies that are lost or left over, and return the sessions to copy."""
        names, known = set(self._target.names("copies")), self._catalog
        if names and not (known.listed or self._place.has_begun):
            raise ownership.refusal(
                self._target.label, "holds copies from another data folder, with no catalog"
            )
        self._place.note_begun()
        if self._is_catalog_damaged(names):
            self._salvage(names)
        if self._identity.is_taking_over(known):
            # The old folder may be in mid-round. It must see this before anything is removed.
            self._add_page(self._identity.first_index)
        changed = set(changes.changed_sessions(self._folder, known.sessions))
        for session_id, entry in known.sessions.items():
            needed = set(catalog.names_in(session_id, entry))
            if lost := needed - names:
                self._lost |= lost
                changed.add(session_id)
            names -= needed
        for found in filter(None, map(catalog.COPY_NAME.fullmatch, names)):
            self._leftovers[found[1]].add(found[0])
        if self._leftovers:
            self._check_is_alone()
            # The others may spare an upload, so that a long backup gets further each time.
            useless = self._leftovers.keys() - map(catalog.prefix_of, changed)
            self._target.remove(self._take_leftovers(useless))
        return sorted(changed)

    def _is_catalog_damaged(self, copies: set[str]) -> bool:
        if not (known := self._catalog).listed:
            return bool(copies) and self._place.has_had_a_catalog
        return not known.in_force or salvage.has_lost_a_page(known, copies)

    def _salvage(self, copies: set[str]) -> None:
        """Keep the newest copy of each session. The lost pages may have been another folder's."""
        known, label = self._catalog, self._target.label
        self._check_is_alone()
        if self._identity.is_taking_over(known):
            raise ownership.refusal(label, "has changed since this folder was restored from it")
        found = salvage.sessions_among(copies, self._target, self._place.scratch)
        if ahead := changes.newer_than_the_folder(self._folder, found):
            newer = f"a copy of {min(ahead)!r} that is newer than this folder's"
            raise ownership.refusal(label, f"has a damaged catalog, and {newer}")
        known.sessions, known.in_force, self._was_salvaged = found, [], True

    def _take_leftovers(self, prefixes: Iterable[str]) -> set[str]:
        return set().union(*(self._leftovers.pop(prefix, ()) for prefix in prefixes))

    def _stage(self, id: str) -> None:
        old, scratch = self._catalog.sessions.get(id), self._place.scratch
        held = set(catalog.names_in(id, old)) - self._lost
        try:
            with durable.storage_errors(f"the session {id!r}"):
                entry, missing = packing.pack(self._folder, id, held, scratch)
        except StorageError as error:
            if isinstance(error, EmptiedError) or not self._folder.session_path(id).exists():
                self._absent.append(id)
            else:
                self._problems.append(f"{id!r} was not copied: {error.message}")
            return
        self._problems += [f"{id!r} was copied without its damaged artifact {h}." for h in missing]
        new = set(catalog.names_in(id, entry)) - held
        if new or entry != old:
            self._changes[id] = entry
            self._batch |= new
            self._batch_bytes += sum((scratch / name).stat().st_size for name in new)

    def _upload_batch(self) -> None:
        names, self._batch, self._batch_bytes = self._batch, set(), 0
        # These go first, since they may be what fills the target.
        self._target.remove(self._take_leftovers(map(catalog.prefix_in, names)) - names)
        self._upload(names)

    def _upload(self, names: set[str]) -> None:
        self._target.upload(self._place.scratch, names)
        for name in names:
            # rclone passes over a file that has vanished, as these do if the data folder is lost.
            (self._place.scratch / name).stat()
        self._place.clear_scratch()

    def _account_for_the_absent(self, changed: list[str], forget_missing: bool) -> int:
        """A session with no file was deleted only if the index saw it go. Return the stamp."""
        listed = changes.wake_times(self._folder, self._absent)
        for id, wake_at in listed.items():
            # With that mark, it is being made or deleted just now.
            if wake_at != AT_ONCE and not self._folder.session_path(id).exists():
                self._problems.append(
                    f"{id!r} is in the index, and its file is gone. Restore it, or give it up"
                    " with `cellkeep verify --rebuild-index`."
                )
        gone = [id for id in self._absent if id not in listed and id in self._catalog.sessions]
        stamp, newest = changes.stamp_of_index(self._folder), self._catalog.newest
        agreed = newest.index if newest and not self._was_salvaged else _NO_INDEX
        if gone and agreed != stamp and not forget_missing:
            self._problems.append(
                f"The folder lacks {len(gone)} of the backup's sessions, such as {gone[0]!r}. Its"
                " index or the backup's catalog was rebuilt, so they may be lost rather than"
                " deleted. Restore them, or delete their copies: run one backup with"
                " --forget-missing."
            )
            return agreed
        self._changes |= dict.fromkeys(gone)
        kept = set(changed).intersection(self._catalog.sessions).difference(gone)
        return stamp if agreed == stamp or self._does_index_vouch_for(kept) else agreed

    def _does_index_vouch_for(self, ids: set[str]) -> bool:
        """A rebuilt index lacks a damaged session, whose file may go at any later time."""
        is_listed = ids <= changes.wake_times(self._folder, list(ids)).keys()
        return is_listed and ids.isdisjoint(self._absent)

    def _add_page(self, index: int) -> None:
        known, sessions, follows = self._catalog, self._changes, None
        if known.needs_a_full_page:
            sessions = {id: entry for id, entry in (known.sessions | sessions).items() if entry}
        else:
            follows = known.in_force[-1]
        self._check_is_alone()
        name = ownership.name_a_page(self._folder, self._identity, known)
        page = Page(
            format=catalog.FORMAT,
            follows=follows,
            writer=self._identity.id,
            index=index,
            taken_at=self._began_at,
            sessions=sessions,
            problems=list(self._problems),
        )
        path = self._place.scratch / name
        path.parent.mkdir()
        path.write_bytes(catalog.encode(page))
        self._upload({name})
        known.listed.append(name)
        self._check_is_alone(or_take_back=name)
        known.add(name, page)
        self._place.note_catalog()

    def _check_is_alone(self, or_take_back: str | None = None) -> None:
        """Of two writers that each add a page and then look, at least one sees the other."""
        if catalog.list_pages(self._target) != self._catalog.listed:
            self._target.remove([or_take_back] if or_take_back else [])
            raise StorageError(
                f"Something else wrote to {self._target.label} during this backup, which was"
                " given up. Only one data folder may use a target.",
                cause="backup_target",
            )
