"""What a tool can reach."""

from __future__ import annotations

import collections
import datetime
import typing
from collections.abc import Callable, Generator
from typing import Any

import attrs
import trio

from cellkeep.actors.api.board import Board
from cellkeep.actors.api.run_backend import RunBackend
from cellkeep.actors.api.signatures import arguments_of
from cellkeep.actors.bridges import user_code
from cellkeep.actors.bridges.blocking import BlockingBoard
from cellkeep.actors.bridges.way_back import WayBack, as_blocking
from cellkeep.actors.runtime.port import Port
from cellkeep.store_sqlite.rules import alarms, schedules, state_changes, steps
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    InvalidRequestError,
    RunSupersededError,
)
from cellkeep.store_sqlite.values.limits import checked_for_storing

_ALARM_ARGUMENTS = arguments_of(alarms.set_alarm, hidden=["tx", "agent"])


class OptionalAwait:
    """What the context's writes return, so that you can call them with or without `await`."""

    def __await__(self) -> Generator[Any, None, None]:
        if trio.lowlevel.in_trio_task():
            yield from trio.lowlevel.checkpoint().__await__()


@attrs.define
class Invocation:
    """One tool call or step: its key, the state that it began with, and what it asked for."""

    key: str
    state_json: bytes
    version: int
    effects: steps.Effects = attrs.Factory(steps.Effects)
    is_open: bool = True
    _requests: collections.Counter[str] = attrs.Factory(collections.Counter)

    @classmethod
    def begin(cls, port: Port, key: str) -> Invocation:
        view = port.view
        return cls(key, view.state_json, view.head.version)

    def id_for(self, request: str) -> str:
        """An id for the next such request, which is the same in every attempt."""
        self._requests[request] += 1
        return codec.digest(self.key, request, self._requests[request])


class ToolContext:
    """A tool gets this in a parameter of this type. It works in plain and async tools alike.

    session_id, run_id, call_id: which call this is.
    caller: the subject of the session token that started the turn, or `None`.
    claims: what the back end signed into that token, or an empty dict.
    context: the JSON that came with the turn's request, or `None`.
    deps: what `open_runtime` was given.
    """

    def __init__(self, port: Port, invocation: Invocation, call_id: str | None) -> None:
        self._port = port
        self._own_invocation = invocation
        self._way_back = WayBack()
        self.session_id: str = port.session_id
        self.run_id: str = port.run.id
        self.call_id = call_id
        self.caller: str | None = port.run.caller
        self.claims: dict[str, Any] = codec.copy(port.run.claims) if port.run.claims else {}
        self.context: Any = codec.copy(port.run.context)
        self.deps: Any = port.kernel.services.deps

    @property
    def _invocation(self) -> Invocation:
        return self._own_invocation

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this call, and different for every other call."""
        return self._invocation.key

    @property
    def state(self) -> Any:
        """A copy of the state as it was when the call began, with this call's changes."""
        return self._current_state()

    def _current_state(self) -> Any:
        invocation = self._invocation
        return state_changes.changed(
            codec.decode(invocation.state_json), invocation.effects.state_changes
        )

    @property
    def version(self) -> int:
        """The version that `state` was read at."""
        return self._invocation.version

    def update_state(self, change: Callable[[Any], Any]) -> OptionalAwait:
        """Apply `change` to the latest state, in the commit that records this call's result.

        It may change its argument, or return a new state that is not just a part of the old one.
        Keep it quick and free of effects.
        """
        if not callable(change) or user_code.is_async(change):
            raise InvalidRequestError("update_state takes a plain function of the state.")
        self._changes(change).state_changes.append(change)
        return OptionalAwait()

    def save_state(self, new_state: Any, /, version: int | None = None) -> OptionalAwait:
        """Replace the state with this call's result. A `version` stale by then fails the run."""
        checked = self._checked(new_state, "The state")
        version = self._invocation.version if version is None else version
        change = state_changes.Replace(checked, version)
        self._changes(checked).state_changes.append(change)
        return OptionalAwait()

    def set_alarm(
        self,
        name: str,
        input: str,
        *,
        at: datetime.datetime | str | float | None = None,
        delay: float | datetime.timedelta | None = None,
        every: float | datetime.timedelta | None = None,
        cron: str | None = None,
        timezone: str | None = None,
    ) -> OptionalAwait:
        """Set an alarm on this session, with this call's result."""
        when = schedules.in_plain_terms(
            at=at, delay=delay, every=every, cron=cron, timezone=timezone
        )
        given = self._checked({"name": name, "input": input, **when}, "The alarm")
        alarm = alarms.plan(self._port.kernel.platform.now(), **_ALARM_ARGUMENTS.check(given, name))
        self._port.needs_threads = self._port.run.agent in self._port.kernel.screener.agents
        self._changes(name).alarms[name] = alarm
        return OptionalAwait()

    def cancel_alarm(self, name: str) -> OptionalAwait:
        """Remove an alarm of this session, with this call's result."""
        self._changes(name).alarms[codec.repair(str(name))] = None
        return OptionalAwait()

    def emit(self, name: str, data: Any = None) -> OptionalAwait:
        """Put a `custom` event on the stream now. It is stored, so it costs a commit."""
        return self._emit(name, data, None)

    def _emit(self, name: str, data: Any, mark: str | None) -> OptionalAwait:
        if not isinstance(name, str):
            raise InvalidRequestError("emit takes a name and then the data, as in emit('step', 1).")
        name, data = self._checked([name, data], "The event")
        self._effects()
        self._way_back.commit(
            self._port, lambda tx, run_id: steps.emit(tx, run_id, name, data, self.call_id, mark)
        )
        return OptionalAwait()

    def board(self, id: str | None = None) -> Board:
        """The shared state of the session `id`, or of this one. Writes carry this run's id.

        A plain function gets a `BlockingBoard`, which `blocking_board` tells a type checker.
        """
        return typing.cast("Board", self._board(id))

    def blocking_board(self, id: str | None = None) -> BlockingBoard:
        """`board`, for a plain function."""
        return as_blocking(self._board(id))

    def _board(self, id: str | None) -> Board | BlockingBoard:
        backend = RunBackend(
            self._port, self._effects, lambda asked: self._invocation.id_for(asked)
        )
        return self._way_back.board(backend, self.session_id if id is None else id)

    def _changes(self, change: Any) -> steps.Effects:
        """Where to put one change: a function of the state, a new state, or an alarm's name."""
        return self._effects()

    def _effects(self) -> steps.Effects:
        self._port.check_fence()
        if not self._invocation.is_open:
            raise RunSupersededError("This call has ended, so it can no longer write.")
        return self._invocation.effects

    def _checked(self, value: Any, what: str) -> Any:
        return checked_for_storing(value, what, self._port.kernel.limits)
