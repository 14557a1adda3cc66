"""What a workflow reads and writes without waiting: its state, alarms and events.

Each is known by its task's place, which is the task's last operation, and by its order there.
A write is stored with a *mark* that says so, and a replay leaves out those whose marks it finds.
A reading is stored with the next commit that might depend on it, and a replay reads that.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import attrs

from cellkeep.actors.tasks.tasks import Branch
from cellkeep.actors.workflows.replay import Replay
from cellkeep.store_sqlite.rules.waits.journal import Journal
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.state.states import Change, State


@attrs.frozen
class Write:
    """`mark_at` gives its mark for a place, and `make` does it, given that mark."""

    mark_at: Callable[[str], str]
    make: Callable[[str], None]
    change: Change | None = None


class Writes:
    """A write is held while the replay is behind. So is that of a task which has no place of its
    own yet. Tasks may start in another order next time, so it is better known by what follows it.
    """

    def __init__(self, marks: list[str], replay: Replay) -> None:
        self._marks = Counter(marks)
        self._replay = replay
        self._serial = itertools.count()
        # Each write with its number, and its mark unless that is yet to be chosen.
        self._held: dict[Branch, list[tuple[int, Write, str | None]]] = {}

    def has_mark(self, mark: str) -> bool:
        return mark in self._marks

    def take_mark(self, mark: str | None) -> bool:
        """Whether an earlier attempt stored what `mark` names."""
        if is_stored := mark is not None and self._marks.get(mark, 0) > 0:
            self._marks[mark or ""] -= 1
        return is_stored

    def add(self, branch: Branch, write: Write, older_mark: str | None) -> None:
        if self.take_mark(older_mark) or self.take_mark(mark := write.mark_at(branch.place)):
            return
        # A write that came with an added step goes by that step, wherever later code puts them.
        if branch.after_added and self.take_mark(mark := write.mark_at(branch.after_added)):
            return
        if self._held and not (self._replay.is_behind or branch.enclosing):
            self.release(but=branch if branch.is_new else None)
        if branch.enclosing or not (self._replay.is_behind or branch.is_new):
            write.make(mark)
        else:
            held = (
                next(self._serial),
                write,
                None if branch.is_new and not branch.after_added else mark,
            )
            self._held.setdefault(branch, []).append(held)
            branch.tasks.news.set()

    def held_changes(self) -> list[Change]:
        held = sorted(itertools.chain(*self._held.values()), key=lambda each: each[0])
        return [write.change for _, write, _ in held if write.change]

    def place_before(self, branch: Branch, path: str, has_landed: bool) -> None:
        """The task has come to an operation. If that has a result, all before it is stored."""
        held = [
            (serial, write, mark or own)
            for serial, write, mark in self._held.pop(branch, ())
            if mark or not self.take_mark(own := write.mark_at(f"before {path}"))
        ]
        if held and not has_landed:
            self._held[branch] = list(held)

    def release(self, but: Branch | None = None) -> None:
        if not self._held:
            return
        held = [
            (serial, write, mark or write.mark_at(branch.place))
            for branch in list(self._held)
            for serial, write, mark in (self._held.pop(branch) if branch is not but else ())
        ]
        for _, write, mark in sorted(held, key=lambda each: each[0]):
            write.make(mark)


class RecordedReads:
    def __init__(self, journal: Journal, depth: int) -> None:
        self._stored, self._depth = journal.reads, depth
        self._counts = Counter[tuple[str, str]]()
        # By the path of the step that they were made in.
        self._unsaved: dict[str, dict[str, State]] = {}
        # The last that was saved. The next is saved as a patch to it.
        self._last: tuple[str, State] | None = None

    def read(self, branch: Branch, what: str, current: Callable[[], State]) -> State:
        key = branch.within, what + branch.place
        self._counts[key] += 1
        name = codec.digest("reading", *key, self._counts[key])
        if (state := self._stored.pop(name, None)) is None:
            self._unsaved.setdefault(branch.within, {})[name] = state = current()
        return state

    def keep(self, name: str, value: Any) -> None:
        self._unsaved.setdefault("", {})[name] = State(codec.encode(value))

    def drop(self, path: str) -> None:
        """A step that has ended does not run again."""
        self._unsaved.pop(path, None)

    def take_around(self, path: str) -> dict[str, str]:
        """The rows to store with the operation at `path`."""
        rows: dict[str, str] = {}
        for within in list(self._unsaved):
            if not within or (path.startswith(within) and path != within):
                for name, state in self._unsaved.pop(within).items():
                    rows |= self._row(name, state)
        return rows

    def _row(self, name: str, state: State) -> dict[str, str]:
        if len(json := state.json()) < 200:
            return {f"{name} is": json.decode()}
        last, self._last = self._last, (name, state)
        if last is None:
            self._last = name, State(json)  # Its own working copy, apart from the session's.
            return {f"{name} is": json.decode()}
        later, patch = last[1].replaced(state.value(), self._depth)
        self._last = name, later
        return {f"{name} follows {last[0]}": patch.decode()}
