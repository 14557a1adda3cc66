"""One round of a backup: check some of what the target has, copy what changed, add the round."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import attrs
import msgspec

from cellkeep.store_sqlite.disk import blobs, deleted_ids, durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental import catalog, objects, ownership, upkeep
from cellkeep.store_sqlite.incremental.catalog import Contents, Entry, Listed, Round
from cellkeep.store_sqlite.incremental.history import DEFAULT_KEEP, History
from cellkeep.store_sqlite.incremental.objects import Uploader
from cellkeep.store_sqlite.incremental.targets import Target, check_is_apart
from cellkeep.store_sqlite.incremental.workplace import Workplace
from cellkeep.store_sqlite.maintenance.copies import Progress
from cellkeep.store_sqlite.maintenance.moment import Copier, Stamp, has_changes
from cellkeep.store_sqlite.values.errors import StorageError


@attrs.frozen
class BackedUp:
    """How many sessions the newest round holds, and how many it copied and dropped."""

    sessions: int
    copied: int
    deleted: int
    problems: list[str]


class Backup:
    """It remembers the newest round, so one that finds no change need not reach for the target.

    `keep` is in seconds. By default it stays as the target has it.
    """

    def __init__(
        self,
        folder: Folder,
        target: Target,
        keep: float | None = None,
        now: Callable[[], float] = time.time,
    ) -> None:
        check_is_apart(target, folder)
        self.target = target
        self._folder, self._keep, self._now = folder, keep, now
        self._place = Workplace(folder, target)
        self._known: tuple[History, Round] | None = None
        self._unchanged_since: object = None

    def run(self, progress: Progress) -> BackedUp:
        """A session that cannot be copied is reported, and keeps its last good copy."""
        self._folder.require()
        with durable.storage_errors(self._folder.backup_work), self._place.locked():
            began_at = self._now()
            # If this round fails, only the target knows whether it landed.
            known, self._known = self._known, None
            is_upkeep_due = self._place.is_upkeep_due(began_at)
            if known and not is_upkeep_due and self._is_unchanged(known[1]):
                outcome = BackedUp(len(known[1].sessions), 0, 0, [])
            else:
                self._unchanged_since = None
                history, last = self._catch_up(known)
                work = _NewRound(self._folder, self._place, history, last, self._keep)
                try:
                    outcome = work.run(began_at, self._now, progress)
                except StorageError:
                    self._place.note_upkeep(0)  # What this round has sent may fill the target.
                    raise
                known = history, work.round
            if not outcome.problems:
                self._place.note_good(began_at)
                self._known = known
            return outcome

    def _is_unchanged(self, last: Round) -> bool:
        if (signs := self._folder.signs_of_change()) is None or signs != self._unchanged_since:
            held = {id: entry.stamp for id, entry in last.sessions.items()}
            is_changed, has_awake = has_changes(self._folder, held)
            self._unchanged_since = None if is_changed or has_awake else signs
            return not is_changed
        return True

    def _catch_up(self, known: tuple[History, Round] | None) -> tuple[History, Round]:
        if known is not None and known[0].is_as_listed():
            return known
        history = History(self.target, self._place.downloads)
        return history, history.read(history.rounds[-1]) if history.rounds else Round()


class _NewRound:
    """It is the `Keeper` of a `Copier`."""

    def __init__(
        self, folder: Folder, place: Workplace, history: History, last: Round, keep: float | None
    ) -> None:
        self._folder, self._place, self._history, self._last = folder, place, history, last
        self._identity = ownership.claim(folder, history)
        self._uploader = Uploader(history.target, place.uploads)
        self._keep = keep or last.contents.keep or DEFAULT_KEEP
        self.round = Round(Contents(keep=self._keep), dict(last.sessions))
        # The keys that the last round names, and whose objects are missing or damaged.
        self._bad: set[str] = set()
        self._copied: set[str] = set()

    def run(self, began_at: float, now: Callable[[], float], progress: Progress) -> BackedUp:
        last, new, history = self._last, self.round, self._history
        is_upkeep_due = self._place.is_upkeep_due(began_at)
        if is_upkeep_due and last.is_whole and not self._identity.is_taking_over(history):
            # First, since what it removes may be what fills the target.
            self._bad |= upkeep.tidy(history, last, self._place, began_at, self._keep)
        damaged, is_file_damaged = upkeep.check_a_share(history, last, self._place, began_at)
        self._bad |= damaged
        held = {
            id: entry.stamp if self._bad.isdisjoint(entry.keys) else Stamp(None, 0)
            for id, entry in last.sessions.items()
        }
        copier = Copier(self._folder, held, self, self._place.scratch, progress, now)
        new.contents.problems = copier.run(is_exact=is_upkeep_due)
        self._add_deleted_ids()
        usable = set(last.contents.pages if last.is_whole else ()) - self._bad
        new.contents.pages = catalog.add_pages(new.sessions, self._uploader, usable)
        self._uploader.flush()
        is_same = new.contents == last.contents and not is_file_damaged
        if not is_same or self._identity.is_taking_over(history):
            self._add_the_round(Listed.after(history.rounds, copier.moment))
        deleted = len(last.sessions.keys() - new.sessions)
        return BackedUp(len(new.sessions), len(self._copied), deleted, new.contents.problems)

    def keep(self, id: str, file: Path, stamp: Stamp, hashes: set[str]) -> set[str]:
        old = self.round.sessions.get(id)
        held = set(old.keys if old else ()) - self._bad
        with open(file, "rb") as content:
            database = self._uploader.add_file(content, objects.DATABASE_PIECE, held)
        kept = {h: keys for h, keys in old.artifacts if held.issuperset(keys)} if old else {}
        for hash in sorted(hashes - kept.keys()):
            path = blobs.folder_for(self._folder.session_path(id)) / hash
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as content:
                if blobs.is_intact(path):
                    keys = self._uploader.add_file(content, objects.ARTIFACT_PIECE, held)
                    kept[hash] = tuple(keys)
        lacking, present = hashes - kept.keys(), sorted(hashes & kept.keys())
        self.round.sessions[id] = Entry(
            None if lacking else stamp.updated_at,
            stamp.exchanges,
            tuple(database),
            tuple((hash, kept[hash]) for hash in present),
        )
        self._copied.add(id)
        return lacking

    def drop(self, id: str) -> None:
        self.round.sessions.pop(id, None)
        self._copied.discard(id)

    def _add_deleted_ids(self) -> None:
        for path in deleted_ids.paths_in(self._folder):
            name = path.relative_to(self._folder.root).as_posix()
            size, keys = self._last.contents.deleted_ids.get(name, (0, ()))
            if size != path.stat().st_size or not self._bad.isdisjoint(keys):
                with open(path, "rb") as file:
                    held = set(keys) - self._bad
                    keys = tuple(self._uploader.add_file(file, objects.DATABASE_PIECE, held))
                    size = file.tell()
            self.round.contents.deleted_ids[name] = size, keys

    def _add_the_round(self, listed: Listed) -> None:
        """Of two writers that each add a round and then look, at least one sees the other."""
        history = self._history
        if is_alone := history.is_as_listed():
            ownership.note_round(self._folder, self._identity, history, listed.name)
            for name in listed.files:
                self._uploader.add_as(name, msgspec.json.encode(self.round.contents))
            self._uploader.flush()
            if not (is_alone := history.is_as_listed(listed)):
                history.target.remove(listed.files)
        if not is_alone:
            raise StorageError(
                f"Something else wrote to {history.target.label} during this backup, which was"
                " given up. Only one data folder may use a target.",
                cause="backup_target",
            )
        history.rounds.append(listed)
