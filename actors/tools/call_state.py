"""One tool call or step: its key, the state that it sees, and what it has asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import attrs

from cellkeep.actors.api.repeatable_reads import RepeatableReads
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.rules.runs.run_writes import Effects
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError, RunSupersededError
from cellkeep.store_sqlite.values.state import states
from cellkeep.store_sqlite.values.state.states import Change, State
from cellkeep.store_sqlite.values.user.closures import Freezer


@attrs.define
class Invocation:
    key: str
    # The state without the changes that it has yet to see committed.
    base: State
    version: int
    effects: Effects = attrs.Factory(Effects)
    is_open: bool = True
    # The work item that a step last claimed. The same request for another item is another request.
    claimed: str = ""
    # Set if it may run again after it is cut off.
    reads: RepeatableReads | None = None
    _freezer: Freezer | None = None
    _state: State | None = None
    # The changes of each commit that is on its way, by a rising number.
    _sent: dict[int, list[Change]] = attrs.Factory(dict)
    _commits: int = 0
    _requests: dict[str, int] = attrs.Factory(dict)

    @classmethod
    def begin(cls, port: Port, key: str, *, may_run_again: bool = False) -> Invocation:
        view, reads = port.view, RepeatableReads(port, key) if may_run_again else None
        return cls(key, view.state, view.head.version, reads=reads)

    def inner(self, port: Port, key: str) -> Invocation:
        """For a step, which sees what was changed before it even if that is not stored yet."""
        if self.effects.state_changes or any(self._sent.values()):
            return Invocation(key, self.state, self.version)
        return Invocation.begin(port, key)

    @property
    def freezer(self) -> Freezer:
        self._freezer = self._freezer or Freezer()
        return self._freezer

    @property
    def state(self) -> State:
        if self._state is None:
            state = self.base
            with contextlib.suppress(CellkeepError):  # Their commit will say so.
                for changes in (*self._sent.values(), self.effects.state_changes):
                    state, _ = states.applied(state, changes)
            self._state = state
        return self._state

    def change(self, change: Change, depth: int, function: Callable[[Any], Any] | None) -> None:
        """Make the change now. `function` is the user's own, of which `change` has a copy."""
        state = self.state
        if function is None:
            later, patch = change.edit(state, self.freezer)
        else:
            later, patch = states.edited(state, function, depth)
        self.effects.state_changes.append(states.made(change, state, later, patch))
        self._state = later

    def take_effects(self) -> tuple[Effects, Callable[[State, int], None]]:
        """For a commit. Call the function with the state and the version that this leaves."""
        effects, self.effects = self.effects, Effects()
        number = self._commits = self._commits + 1
        self._sent[number] = effects.state_changes

        def confirm(state: State, version: int) -> None:
            while self._sent and (first := next(iter(self._sent))) <= number:
                del self._sent[first]
                self.base, self.version, self._state = state, version, None

        return effects, confirm

    def check_is_open(self) -> None:
        if not self.is_open:
            raise RunSupersededError("This call has ended, so it can no longer write.")

    def id_for(self, request: str) -> str:
        """An id for the next such request, which is the same in every attempt."""
        request += self.claimed
        self._requests[request] = self._requests.get(request, 0) + 1
        return codec.digest(self.key, request, self._requests[request])
