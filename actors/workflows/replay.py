"""Bringing a run back to where it was, and making sure that it got there before it acts again.

Results are handed out one at a time, in the order of the journal, whether they are old or new. So
the tasks act in the same order in every replay. While any record has not been asked for, the replay
is *behind*, and holds every operation that would have an effect.

If all tasks are then blocked, the replay has *stalled*. The code may have changed. But it may only
have gained a step, or a held task may have a lock that the missing one needs. A *trial* finds out:
the held operations get made-up results, and nothing runs or is stored. If every record is asked for
even so, the function starts again, and this time they run. If not, the replay has diverged.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from typing import Any, Literal, NoReturn

import attrs

from cellkeep.actors.tasks.tasks import Branch, Event, Tasks
from cellkeep.actors.workflows.identity import Identities, Operation
from cellkeep.store_sqlite.disk.older_journals import OlderJournal
from cellkeep.store_sqlite.rules.waits.journal import Journal, Record, name_in
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    RunFailedError,
    RunSupersededError,
)

# How long a stall must last if a task is busy with something that cannot be seen, such as a sleep.
_PATIENCE_SECONDS = 60
_MOST_SHUFFLES, _SECONDS_TO_SHUFFLE = 32, 5
_MOST_MADE_UP_RESULTS = 10_000
_WHAT_TO_DO = (
    "Keep what varies inside steps, and leave the code that a turn has passed as it is. For this"
    " turn, check what happened; then put the old code back and retry, or start a new turn."
)


@attrs.frozen
class Knowledge:
    """What the run's earlier replays have found."""

    shuffles: int = 0
    first_shuffle_at: float = math.inf
    has_passed_a_trial: bool = False


class StartAgain(Exception):
    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge = knowledge


@attrs.define(eq=False)
class Hold:
    """An operation that waits for the replay's leave to go on."""

    operation: Operation
    released: Event
    record: Record | None = None
    # A new result is not handed out until it is on disk.
    is_ready: bool = True
    position: float = 0
    verdict: Literal["run", "pretend"] = "run"


class Replay:
    def __init__(
        self,
        journal: Journal,
        tasks: Tasks,
        identities: Identities,
        older: OlderJournal | None,
        knowledge: Knowledge,
    ) -> None:
        # Once set, it ends the run, even if the function catches it.
        self.refusal: Exception | None = None
        self.is_trial = False
        # The path of the latest result that has been handed out.
        self.last_path = ""
        self._tasks, self._identities, self._older = tasks, identities, older
        self._knowledge = knowledge
        self._unclaimed = dict(journal.records)
        self._positions = journal.positions()
        # What must be asked for, or must end again, before anything that follows it.
        self._due = OrderedDict.fromkeys(journal.required(self._positions))
        # Steps that a deploy added keep their order, but the next deploy may take them out again.
        self._added = {path for path in self._due if "added" in journal.records[path].note}
        self._names = {name_in(path) for path in self._due.keys() - self._added}
        self._serial = itertools.count(len(self._positions) + 1)
        self._results: list[tuple[float, int, Hold]] = []
        # Held until the replay has caught up; until it is cancelled again; until a stall.
        self._new: dict[Hold, None] = {}
        self._cancelled: dict[Hold, None] = {}
        self._doubtful: dict[Hold, None] = {}
        self._ignored: set[Branch] = set()
        self._made_up = 0
        self._has_freed_a_lock = False
        self._is_closed = False
        self._furthest = -1.0
        self._progress_at: float | None = None
        slowest = max((each.note.get("took", 0) for each in journal.records.values()), default=0)
        self._patience = _PATIENCE_SECONDS + 2 * slowest

    @property
    def is_behind(self) -> bool:
        return bool(self._due or self._cancelled or self._doubtful or self.is_trial)

    @property
    def has_new_results(self) -> bool:
        """They must be handed out before any wait is woken, since they may cancel it."""
        return bool(self._results) and not self._due

    def refuse(self, error: Exception) -> NoReturn:
        self.refusal = self.refusal or error
        self._tasks.news.set()
        raise self.refusal

    def diverge(self, why: str) -> NoReturn:
        self.refuse(RunFailedError(f"{why}. {_WHAT_TO_DO}", cause="replay_diverged"))

    def check_end(self, *, has_raised: bool = False) -> None:
        """The function has returned, or a trial has raised."""
        required = (path for path in self._due if path not in self._added)
        missing = next((path for path in required if path in self._unclaimed), None)
        # If a made-up result broke the code, nothing is known against it. It only took a lock late.
        if has_raised and self._has_freed_a_lock:
            missing = None
        if missing is not None and self._older is None:
            self._diverge_without(missing)
        if self.is_trial:
            self._start_again(has_passed_a_trial=True)

    # What a task asks.

    def claim(self, operation: Operation) -> Record | None:
        """Give the operation its path, and find its record."""
        if not self._identities.identify(operation) and not self.is_trial:
            self.refuse(_alike(operation))
        while (record := self._unclaimed.pop(operation.path, None)) is not None:
            if not self._identities.differs(operation, record.note):
                break
            if not record.is_optional:
                what = (
                    "another length" if operation.kind in ("sleep", "signal") else "other arguments"
                )
                self.diverge(f"{operation.name!r} was recorded with {what}, or in another place")
            operation.path += "'"  # It followed a failure that a retry has forgotten.
        has_ended = record and (record.has_result or _will_time_out(operation, record))
        if record is not None and not has_ended:
            self._pass(operation.path)
        return record

    async def clear_doubt(self, operation: Operation, record: Record) -> None:
        if operation.branch.origin and self._identities.is_in_doubt(operation, record.note):
            hold = Hold(operation, self._tasks.event())
            with self._tasks.shield():
                await self._wait_in(self._doubtful, hold, self._share_of_timeout(operation, 0.1))
            if self.refusal is not None or self._is_closed:
                await self._tasks.raise_if_cancelled()
                raise self.refusal or RunSupersededError("The run has ended.")

    async def admit(self, operation: Operation, record: Record | None) -> bool:
        """Wait until an operation that has no result may run. `False` means: only pretend to."""
        hold = Hold(operation, self._tasks.event(), record)
        if record is not None and record.was_cancelled:
            if operation.branch.enclosing and not _will_time_out(operation, record):
                return True
            try:
                await self._wait_in(self._cancelled, hold)
            except self._tasks.cancelled:
                if operation.path in self._due and self.refusal is None:
                    await self.take_turn(self.line_up(operation))
                raise
        elif self.is_behind and not operation.branch.enclosing:
            # Being held must not use up the user's own timeout.
            if operation.deadline < math.inf and self._knowledge.has_passed_a_trial:
                return True
            if self._older is not None and operation.kind == "board":
                return not self.is_trial  # It was not recorded, and what follows needs its answer.
            if not await self._wait_in(self._new, hold, self._share_of_timeout(operation, 0.1)):
                self._let_go([hold])
        return hold.verdict == "run"

    def line_up(self, operation: Operation, *, is_new: bool = False) -> Hold:
        """Give a result its place. A new one must be committed with no await in between."""
        hold, serial = Hold(operation, self._tasks.event(), is_ready=not is_new), next(self._serial)
        hold.position = serial if is_new else self._positions[operation.path]
        if operation.branch.enclosing or (is_new and "added" in operation.note):
            hold.position -= 2**40  # Nothing that is due comes before these.
        heapq.heappush(self._results, (hold.position, serial, hold))
        return hold

    async def take_turn(self, hold: Hold) -> None:
        """The operation has ended, so no cancellation may part it from its result."""
        tasks, branch, hold.is_ready = self._tasks, hold.operation.branch, True
        if len(tasks.branches) == 1 and not branch.origin and self._next_result() is hold:
            self._hand_out(heapq.heappop(self._results)[2])
            return
        patience = self._share_of_timeout(hold.operation, 0.5)
        with tasks.shield():
            if not await self._wait_in({}, hold, patience):
                self._hand_out(hold)

    def close(self) -> None:
        """The run is over, and a task behind a shield would wait for ever."""
        self._is_closed = True
        for hold in (*(each for _, _, each in self._results), *self._doubtful):
            hold.released.set()

    async def _wait_in(
        self, holds: dict[Hold, None], hold: Hold, seconds: float = math.inf
    ) -> bool:
        branch, holds[hold], self._progress_at = hold.operation.branch, None, None
        branch.is_held = True
        self._tasks.news.set()
        try:
            if not self._is_closed:
                await self._tasks.wait(hold.released, seconds)
        finally:
            branch.is_held = False
            holds.pop(hold, None)
            self._tasks.news.set()
        return hold.released.is_set()

    def _share_of_timeout(self, operation: Operation, share: float) -> float:
        left = operation.deadline - self._tasks.now()
        return left * share if left > 0 else math.inf

    # What happens between the tasks' turns.

    def go_on(self) -> float | None:
        """Let someone go on, if anyone may. Say how long to wait for news, if that matters."""
        if self.is_trial and not self._due:
            self._start_again(has_passed_a_trial=True)
        if self._next_result() is not None:
            self._hand_out(heapq.heappop(self._results)[2])
        elif self.is_behind:
            return self._look_for_a_stall()
        elif self._new:
            self._let_go(list(self._new))
        else:
            return None
        return 0

    def _next_result(self) -> Hold | None:
        while self._results and self._results[0][2].released.is_set():
            heapq.heappop(self._results)
        if not self._results:
            return None
        position, _, hold = self._results[0]
        is_next = not self._due or position <= self._positions[next(iter(self._due))]
        return hold if is_next and hold.is_ready else None

    def _hand_out(self, hold: Hold) -> None:
        operation = hold.operation
        if hold.position > self._furthest and "added" not in operation.note:
            self.last_path, self._furthest = operation.path, hold.position
        self._pass(operation.path)
        hold.released.set()

    def _pass(self, path: str) -> None:
        self._due.pop(path, None)
        self._progress_at = None

    def _look_for_a_stall(self) -> float | None:
        tasks, blocked = self._tasks, {}
        if not any(branch.is_held for branch in tasks.branches) and not self._doubtful:
            return None
        if any(_will_time_out(hold.operation, hold.record) for hold in self._cancelled):
            return None
        for branch in tasks.branches:
            if branch.operation is None:
                blocked[branch] = "lock" if branch in self._ignored else tasks.blocked_on(branch)
            elif not (branch.is_held or self._doubtful):
                return None  # It is at work.
        self._progress_at = tasks.now() if self._progress_at is None else self._progress_at
        waited = tasks.now() - self._progress_at
        if busy := [branch for branch in blocked if blocked[branch] == "other"]:
            if waited < self._patience and not any(
                h.operation.branch.enclosing for h in self._doubtful
            ):
                return min(max(0.001, waited), self._patience - waited + 0.001)
            self._ignored.update(busy)
        has_lock = bool(busy) or "lock" in blocked.values()
        if self._break_the_stall(has_lock):
            return 0
        if has_lock and waited < self._patience:  # Another session may have it.
            return max(0.001, waited)
        return self._diverge_without(next(iter(self._due)))

    def _break_the_stall(self, has_lock: bool) -> bool:
        known, new = self._knowledge, list(self._new)
        since = min(known.first_shuffle_at, now := self._tasks.now())
        has_tries_left = known.shuffles < _MOST_SHUFFLES and now - since < _SECONDS_TO_SHUFFLE
        may_shuffle = self._tasks.shuffles and has_tries_left and not self._ignored
        if self._doubtful:
            min(self._doubtful, key=lambda h: self._positions[h.operation.path]).released.set()
        elif not self._due:
            self._let_go(list(self._cancelled))  # Nothing cancels them this time.
        elif (first := next(iter(self._due))) in self._added:
            self._pass(first)
        elif has_lock and may_shuffle and not (self.is_trial or known.has_passed_a_trial):
            # trio may yet give out the lock in the first order, and keep that of the results.
            self._start_again(shuffles=known.shuffles + 1, first_shuffle_at=since)
        elif has_lock and self._results:
            self._hand_out(heapq.heappop(self._results)[2])
        elif has_lock and (holds := new or list(self._cancelled)):
            self._has_freed_a_lock = True
            self._let_go(holds)
        elif self._older is not None and not has_lock:
            return self._older.skip(
                self._due, [hold.operation for hold in new], bool(self._results)
            )
        elif added := [hold for hold in new if self._may_be_added(hold)]:
            for hold in added:
                hold.operation.note.setdefault("added", self.last_path)
            self._let_go(added)
        else:
            return False
        return True

    def _may_be_added(self, hold: Hold) -> bool:
        """A wait would shift the times of those behind it, and a known name the steps' order."""
        operation = hold.operation
        if "added" in operation.note or hold.record is not None:
            return "added" in operation.note
        is_known = operation.key is None and operation.name in self._names
        return not (operation.is_wait or is_known)

    def _let_go(self, holds: list[Hold]) -> None:
        self.is_trial |= bool(self._due) and not self._knowledge.has_passed_a_trial
        self._made_up += self.is_trial
        if self._made_up > _MOST_MADE_UP_RESULTS:
            self._diverge_without(next(iter(self._due)))
        for hold in holds:
            hold.verdict = "pretend" if self.is_trial else "run"
            hold.released.set()

    def _start_again(self, **found: Any) -> NoReturn:
        self.refuse(StartAgain(attrs.evolve(self._knowledge, **found)))

    def _diverge_without(self, path: str) -> NoReturn:
        others = [hold.operation.name for hold in (*self._new, *(h for _, _, h in self._results))]
        instead = f", and comes to {others[0]!r} without it" if others else ""
        self.diverge(f"The function no longer comes to {name_in(path)!r} where it did{instead}")


def _will_time_out(operation: Operation, record: Record | None) -> bool:
    return record is not None and record.timed_out and operation.deadline < math.inf


def _alike(operation: Operation) -> CellkeepError:
    how = {"call": "a _key=", "board": "a step with a key="}.get(operation.kind, "a key=")
    return InvalidRequestError(
        f"Two tasks ask for {operation.name!r}, and neither its arguments nor a key tell them"
        f" apart, so a replay could not. Give each {how} of its own.",
        cause="replay_diverged",
    )
