"""Copying the sessions of a live folder so that they agree with each other.

Sessions affect each other only by exchanges. So copies that are made while exchanges are paused
fit together, as do those of sessions that have not changed since. An exchange that was already on
its way may still land. Each session counts those, and is copied again if its count has moved.

The pause is kept short: sleeping sessions are copied before it, and large files after it, from a
read that began in it.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import blobs, census, durable, pause
from cellkeep.store_sqlite.disk.connections import EmptiedError
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.maintenance.copies import Progress, copy_database, copy_pages, reading
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.store_sqlite.values.stored import Head

_FEW_SESSIONS = 20
_LARGE_BYTES = 4 * 1024 * 1024
_PASSES_BEFORE_THE_PAUSE = 5
_PASSES_IN_THE_PAUSE = 20


class Stamp(NamedTuple):
    """Which commit of a session a copy has. With no time, it must be made again."""

    updated_at: float | None
    exchanges: int


class Keeper(Protocol):
    """What the copies are for."""

    def keep(self, id: str, file: Path, stamp: Stamp, hashes: set[str]) -> set[str]:
        """Take a copy of a session's file, with its artifacts. Say which of those it lacks."""

    def drop(self, id: str) -> None: ...


class Copier:
    """`held` are the copies that the keeper has already."""

    def __init__(
        self,
        folder: Folder,
        held: Mapping[str, Stamp],
        keeper: Keeper,
        scratch: Path,
        progress: Progress,
        now: Callable[[], float] = time.time,
    ) -> None:
        # The copies have all that was stored before this time.
        self.moment, self._now = now(), now
        self._folder, self._keeper, self._progress = folder, keeper, progress
        self._held = dict(held)
        self._files = (scratch / f"{number}.sqlite" for number in itertools.count())
        self._problems: dict[object, str] = {}
        # A session that cannot be copied keeps the copy that it has.
        self._given_up: set[str] = set()

    @property
    def ids(self) -> tuple[str, ...]:
        """Of every session, whether or not it could be copied."""
        return tuple(sorted({*self._held, *self._given_up}))

    def run(self, *, is_exact: bool = True) -> list[str]:
        """Give the problems."""
        changed, is_awake = self._changed(is_exact)
        for _ in range(_PASSES_BEFORE_THE_PAUSE):
            if len(asleep := [id for id in changed if id not in is_awake]) <= _FEW_SESSIONS:
                break
            for done, id in enumerate(asleep, 1):
                self._hand_over(id, self._copy(id))
                self._progress(done, len(changed))
            changed, is_awake = self._changed()
        for _ in range(blobs.LOOKS if changed else 0):
            if self._copy_in_a_pause():
                break
        return list(self._problems.values())

    def _changed(self, is_exact: bool = False) -> tuple[list[str], set[str]]:
        """Those that differ from their copies, and those that may be awake."""
        found = census.take(self._folder, is_exact=is_exact)
        listed = found.listed
        for id in found.lost:
            self._give_up(id, census.loss_of(id))
        for path in found.unlisted:
            try:
                with reading(path) as tx:
                    listed[tx.head.id] = None
            except StorageError as error:
                if path.exists() and not isinstance(error, EmptiedError):
                    self._problems[path] = f"Not copied: {error.message}"
        changed = set(_differing(self._folder, listed, self._held)) - self._given_up
        return sorted(changed), {id for id, written in listed.items() if written is None}

    def _copy_in_a_pause(self) -> bool:
        """`False` if a session has dropped an artifact since, so that its copy is of no use."""
        copies: dict[str, Path | Transaction | None] = {}
        with contextlib.ExitStack() as reads:
            with pause.of_exchanges(self._folder):
                self.moment = self._now()
                wanted, _ = self._changed()
                for _ in range(_PASSES_IN_THE_PAUSE):
                    copies |= {id: self._copy(id, reads) for id in wanted}
                    if not (wanted := [id for id in self._changed()[0] if self._has_moved(id)]):
                        break
                else:
                    self._problems["pause"] = "Sessions kept changing each other, and may disagree."
            for id, copy in copies.items():
                if isinstance(copy, Transaction):
                    copies[id] = None
                    with self._unless_it_fails(id):
                        copy_pages(copy, file := next(self._files))
                        copies[id] = file
        is_whole = True
        for done, (id, copy) in enumerate(copies.items(), 1):
            assert not isinstance(copy, Transaction)
            is_whole &= self._hand_over(id, copy)
            self._progress(done, len(copies))
        return is_whole

    def _has_moved(self, id: str) -> bool:
        now, held = _stamp_now(self._folder, id), self._held.get(id)
        if now is None:
            return held is not None
        return now.exchanges != (held.exchanges if held else 0)

    def _copy(
        self, id: str, reads: contextlib.ExitStack | None = None
    ) -> Path | Transaction | None:
        """`None` if the session has been deleted, or is damaged."""
        source = self._folder.session_path(id)
        with self._unless_it_fails(id):
            if reads is not None and source.stat().st_size > _LARGE_BYTES:
                self._held[id] = _stamp_of((tx := reads.enter_context(reading(source))).head)
                return tx
            self._held[id] = _stamp_of(copy_database(source, file := next(self._files)))
            return file
        return None

    def _hand_over(self, id: str, file: Path | Transaction | None) -> bool:
        if not isinstance(file, Path):
            if id not in self._given_up:
                self._keeper.drop(id)
            return True
        hashes, stamp = None, self._held[id]
        with self._unless_it_fails(id), reading(file, frozen=True) as tx:
            # A file that has rotted must not take the place of its last good copy.
            if tx.value("PRAGMA quick_check(1)") != "ok" or tx.head.id != id:
                raise StorageError("Its file is damaged.", cause="damaged")
            hashes = artifacts.hashes(tx)
        self._problems.pop((id, "artifacts"), None)
        lacking = set() if hashes is None else self._keeper.keep(id, file, stamp, hashes)
        file.unlink(missing_ok=True)
        if lacking:
            said = f"{id!r} was copied without its damaged artifact {', '.join(sorted(lacking))}."
            self._problems[id, "artifacts"] = said
        return not lacking or _stamp_now(self._folder, id) == stamp

    @contextlib.contextmanager
    def _unless_it_fails(self, id: str) -> Iterator[None]:
        try:
            with durable.storage_errors(f"the session {id!r}"):
                yield
        except StorageError as error:
            if isinstance(error, EmptiedError) or not self._folder.session_path(id).exists():
                self._note_absent(id)
            elif error.cause == "disk_full":
                raise
            else:
                self._give_up(id, f"{id!r} was not copied: {error.message}")

    def _note_absent(self, id: str) -> None:
        if census.is_lost(self._folder, id):
            self._give_up(id, census.loss_of(id))
        else:
            self._held.pop(id, None)
            self._problems.pop((id, "artifacts"), None)

    def _give_up(self, id: str, problem: str) -> None:
        self._given_up.add(id)
        self._problems[self._folder.session_path(id)] = problem


def has_changes(folder: Folder, held: Mapping[str, Stamp]) -> tuple[bool, bool]:
    """Whether anything differs from the copies, and whether any session may be awake."""
    found = census.take(folder, is_exact=False)
    is_changed = found.lost or found.unlisted or any(_differing(folder, found.listed, held))
    return bool(is_changed), None in found.listed.values()


def _differing(
    folder: Folder, listed: Mapping[str, float | None], held: Mapping[str, Stamp]
) -> Iterator[str]:
    """Times are only compared for equality, so the clock may jump."""
    yield from held.keys() - listed
    for id, written in listed.items():
        if (stamp := held.get(id)) is None or (
            _stamp_now(folder, id) != stamp if written is None else written != stamp.updated_at
        ):
            yield id


def _stamp_now(folder: Folder, id: str) -> Stamp | None:
    with contextlib.suppress(StorageError), reading(folder.session_path(id)) as tx:
        return _stamp_of(tx.head)
    return None


def _stamp_of(head: Head) -> Stamp:
    return Stamp(head.updated_at, head.exchanges)
