"""What a tool can reach."""

from __future__ import annotations

import datetime
import typing
from collections.abc import Callable, Generator
from typing import Any

import trio

from cellkeep.actors.api.board import Board
from cellkeep.actors.api.run_backend import RunBackend, WriteId
from cellkeep.actors.api.signatures import arguments_of
from cellkeep.actors.bridges import user_code
from cellkeep.actors.bridges.blocking import BlockingBoard
from cellkeep.actors.bridges.way_back import WayBack, as_blocking
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.call_state import Invocation
from cellkeep.store_sqlite.rules.runs import run_writes
from cellkeep.store_sqlite.rules.waits import alarms, schedules
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    InvalidRequestError,
)
from cellkeep.store_sqlite.values.limits import checked_for_storing
from cellkeep.store_sqlite.values.state import states
from cellkeep.store_sqlite.values.state.states import Change
from cellkeep.store_sqlite.values.user import user_values

_ALARM_ARGUMENTS = arguments_of(alarms.set_alarm, hidden=["tx", "agent"])


class OptionalAwait:
    """What the context's writes return, so that you can call them with or without `await`."""

    def __await__(self) -> Generator[Any, None, None]:
        if trio.lowlevel.in_trio_task():
            yield from trio.lowlevel.checkpoint().__await__()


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
        states.check_is_not_editing()
        return self._invocation.state.value()

    @property
    def version(self) -> int:
        """The version that `state` was read at."""
        return self._invocation.version

    def update_state(self, change: Callable[[Any], Any]) -> OptionalAwait:
        """Call `change` on the state now. The change is stored with this call's result.

        It either edits its argument, or returns a new state. If the state has changed by the time
        that it is stored, it runs again on the latest one, with its variables as they are now. So
        keep it quick and free of effects.
        """
        if not callable(change) or user_code.is_async(change):
            raise InvalidRequestError("update_state takes a plain function of the state.")
        depth = self._port.kernel.limits.json_depth
        frozen = states.update(change, freezer := self._invocation.freezer, depth)
        itself = None if freezer.has_an_iterator else change

        def make(invocation: Invocation, is_now: bool) -> None:
            invocation.change(frozen, depth, itself if is_now else None)

        self._write(change, make, frozen)
        return OptionalAwait()

    def save_state(self, new_state: Any, /, version: int | None = None) -> OptionalAwait:
        """Replace the state with this call's result. A `version` stale by then fails the run."""
        user_values.check_is_json(new_state, "The state")
        checked = self._checked(new_state, "The state")
        change = self._replacement(codec.encode(checked), version)
        self._write(checked, lambda invocation, _: invocation.change(change, 0, None), change)
        return OptionalAwait()

    def _replacement(self, json: bytes, version: int | None) -> Change:
        version = self._invocation.version if version is None else version
        return states.replacement(json, self._port.kernel.limits.json_depth, version)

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
        self._write(name, lambda invocation, _: invocation.effects.alarms.update({name: alarm}))
        return OptionalAwait()

    def cancel_alarm(self, name: str) -> OptionalAwait:
        """Remove an alarm of this session, with this call's result."""
        gone = codec.repair(str(name))
        self._write(name, lambda invocation, _: invocation.effects.cancel_alarm(gone))
        return OptionalAwait()

    def emit(self, name: str, data: Any = None) -> OptionalAwait:
        """Put a `custom` event on the stream now. It is stored, so it costs a commit."""
        if not isinstance(name, str):
            raise InvalidRequestError("emit takes a name and then the data, as in emit('step', 1).")
        self._emit(*self._checked([name, data], "The event"))
        return OptionalAwait()

    def _emit(self, name: str, data: Any) -> None:
        self._open_invocation()
        self._store_event(name, data, None)

    def _store_event(self, name: str, data: Any, mark: str | None) -> None:
        self._port.check_fence()
        self._way_back.commit(
            self._port,
            lambda tx, run_id: run_writes.emit(tx, run_id, name, data, self.call_id, mark),
        )

    def board(self, id: str | None = None) -> Board:
        """The shared state of the session `id`, or of this one. Writes carry this run's id.

        A plain function gets a `BlockingBoard`, which `blocking_board` tells a type checker.
        """
        return typing.cast("Board", self._board(id))

    def blocking_board(self, id: str | None = None) -> BlockingBoard:
        """`board`, for a plain function."""
        return as_blocking(self._board(id))

    def _board(self, id: str | None) -> Board | BlockingBoard:
        return self._board_for(self._invocation, id, None)

    def _board_for(
        self, invocation: Invocation | None, id: str | None, write_id: WriteId | None
    ) -> Board | BlockingBoard:
        own = invocation or Invocation.begin(self._port, self._port.kernel.platform.new_id())
        backend = RunBackend(self._port, own.check_is_open, own.id_for, write_id, own.reads)
        return self._way_back.board(backend, self.session_id if id is None else id)

    def _write(
        self, data: Any, make: Callable[[Invocation, bool], None], change: Change | None = None
    ) -> None:
        """`make` is told whether it runs at once. `data` and `change` say what it does."""
        make(self._open_invocation(), True)

    def _open_invocation(self) -> Invocation:
        self._port.check_fence()
        (invocation := self._invocation).check_is_open()
        return invocation

    def _checked(self, value: Any, what: str) -> Any:
        return checked_for_storing(value, what, self._port.kernel.limits)
