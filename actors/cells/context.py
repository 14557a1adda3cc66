"""What a cell's method can reach."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType
from typing import Any, Protocol
from uuid import UUID

import attrs

from cellkeep.actors.api.signatures import arguments_of
from cellkeep.actors.bridges import user_code
from cellkeep.store_sqlite.cells import methods
from cellkeep.store_sqlite.cells.frames import Frame
from cellkeep.store_sqlite.rules import state
from cellkeep.store_sqlite.rules.delivery import sends
from cellkeep.store_sqlite.rules.runs import entries
from cellkeep.store_sqlite.rules.waits import alarms, schedules, signals
from cellkeep.store_sqlite.sandbox import Row
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Input
from cellkeep.store_sqlite.values.cell_code import Addressed, Connection
from cellkeep.store_sqlite.values.errors import InvalidRequestError, MethodError
from cellkeep.store_sqlite.values.events import Broadcast, CustomEvent
from cellkeep.store_sqlite.values.identities import checked_subject
from cellkeep.store_sqlite.values.limits import checked_for_storing
from cellkeep.store_sqlite.values.session_ids import check_session_id
from cellkeep.store_sqlite.values.user import user_values

_ALARM_ARGUMENTS = arguments_of(alarms.set_alarm, hidden=["tx", "input", "agent"])
_SIGNAL_ARGUMENTS = arguments_of(signals.signal, hidden=["tx"])
_TURN_ARGUMENTS = arguments_of(entries.execute, hidden=["tx"])
_Listener = Connection | str | int | UUID
_Audience = _Listener | Iterable[_Listener] | None


class _Named(Protocol):
    @property
    def name(self) -> str: ...


class CellContext:
    """A method's first argument. All that it does is one transaction, which ends with the method.

    session_id: the session that the method runs in.
    now: the Unix time, which stands still during the method.
    caller: the subject of the token that the request came with, or `None`.
    claims: what the back end signed into that token, or an empty dict.
    context: the turn's context if the method runs as a tool, and otherwise `None`.
    deps: what `open_runtime` was given.
    """

    def __init__(self, frame: Frame, deps: Any) -> None:
        self._frame = frame
        self.session_id: str = frame.tx.head.id
        self.now: float = frame.tx.now
        self.caller: str | None = frame.origin.subject
        self.claims: dict[str, Any] = codec.copy(frame.origin.claims) if frame.origin.claims else {}
        self.context: Any = codec.copy(frame.origin.context)
        self.deps: Any = deps

    def sql(self, query: str, /, *parameters: Any) -> list[Row]:
        """Run one statement, and return its rows. A row gives a column by name or by position.

        Each `?` takes the next parameter. For names such as `:city`, pass one dict. SQLite's
        errors are raised as they are, and the method may catch them and go on.
        """
        if not isinstance(query, str):
            raise InvalidRequestError(f"sql takes a statement as text, not {query!r:.80}.")
        is_collected = len(parameters) == 1 and isinstance(parameters[0], tuple | list | Mapping)
        return self._frame.sql(query, parameters[0] if is_collected else parameters)

    @property
    def state(self) -> Any:
        """A copy of the session's state, with this method's changes."""
        self._frame.check()
        return state.current(self._frame.tx).value()

    def update_state(self, change: Callable[[Any], Any]) -> None:
        """Apply `change` to the state now. It may change its argument, or return a new state."""
        if not callable(change) or user_code.is_async(change):
            raise InvalidRequestError("update_state takes a plain function of the state.")
        run_id = self._frame.origin.run_id
        try:
            self._frame.apply(lambda tx: state.update(tx, change, run_id))
        except InvalidRequestError as error:
            if isinstance(error.__cause__, MethodError):
                raise error.__cause__ from None
            raise

    def emit(self, name: str, data: Any = None) -> None:
        """Store a `custom` event. Subscribers get it after the commit, or when they catch up."""
        origin, (name, data) = self._frame.origin, self._event(name, data)
        event = CustomEvent(
            run_id=origin.run_id,
            name=name,
            data=data,
            call_id=origin.call_id,
            cell=self._frame.cell,
        )
        self._frame.apply(lambda tx: tx.emit(event))

    def broadcast(self, name: str, data: Any = None, *, to: _Audience | EllipsisType = ...) -> None:
        """Send a `broadcast` event to present subscribers after the commit. It is not stored.

        to: only these get it. Give connections, or a caller, or a list of either.
        """
        name, data = self._event(name, data)
        self._frame.check()
        event, tx = Broadcast(name=name, data=data), self._frame.tx
        if to is ...:
            tx.broadcasts.append(event)
            return
        wanted = list(to) if isinstance(to, Iterable) and not isinstance(to, str) else [to]
        if others := [each for each in wanted if not isinstance(each, _Listener)]:
            raise InvalidRequestError(
                f"to takes connections or callers, not {others[0]!r:.80}. To reach everyone, leave"
                " it out."
            )
        ids = {each.id for each in wanted if isinstance(each, Connection)}
        names = {str(checked_subject(each)) for each in wanted if not isinstance(each, Connection)}
        ids |= names & {socket.connection.id for socket in tx.sockets}
        tx.broadcasts.append(Addressed(event, frozenset(ids), frozenset(names - ids)))

    @property
    def connections(self) -> list[Connection]:
        """The session's open websockets, oldest first. In `on_connect`, the new one is there."""
        own = self._frame.origin.socket
        return [s.connection for s in self._frame.tx.sockets if s.is_admitted or s is own]

    def set_alarm(
        self,
        name: str,
        method: _Named | str,
        arguments: dict[str, Any] | None = None,
        *,
        at: datetime.datetime | str | float | None = None,
        delay: float | datetime.timedelta | None = None,
        every: float | datetime.timedelta | None = None,
        cron: str | None = None,
        timezone: str | None = None,
    ) -> None:
        """Call a method of this cell later. An alarm replaces any other of the same name.

        The schedule is given as for `Session.set_alarm`.
        """
        method, arguments = self._call_of(method, arguments or {}, with_secrets=False)
        if method.partition(".")[0] != self._frame.cell:
            raise InvalidRequestError(f"An alarm calls its own cell. Use send to call {method}.")
        when = schedules.in_plain_terms(
            at=at, delay=delay, every=every, cron=cron, timezone=timezone
        )
        given = _ALARM_ARGUMENTS.check(
            self._checked({"name": name, **when}, "The alarm"), "The alarm"
        )
        alarm = schedules.first_ring(self.now, **given)
        alarm = attrs.evolve(alarm, method=method, arguments=arguments)

        def store(tx: Transaction) -> None:
            alarms.check_room(tx, {alarm.name})
            alarms.put(tx, alarm, self._frame.origin.run_id)

        self._frame.apply(store)

    def cancel_alarm(self, name: str) -> bool:
        """Remove an alarm, and say whether there was one."""
        name, run_id = codec.repair(str(name)), self._frame.origin.run_id
        return self._frame.apply(lambda tx: alarms.remove(tx, name, run_id))

    def send(self, session_id: str, method: _Named | str, /, **arguments: Any) -> None:
        """Call a method of another session, after this one commits. Its result is dropped.

        It is applied exactly once, and after this session's earlier sends to that one. If it is
        refused there, this session gets a `send_refused` event.
        """
        call = (check_session_id(session_id), *self._call_of(method, arguments, with_secrets=True))
        masked = self._checked(arguments, "") if user_values.find_secret(arguments) else None
        self._frame.apply(lambda tx: sends.post(tx, *call, masked))

    def execute(
        self, input: Input, *, agent: _Named | str | None = None, context: Any = None
    ) -> str:
        """Queue a turn in this session, and return its id. It starts once no other is live."""
        name = getattr(agent, "name", agent)
        given = {"input": input, "agent": name, "on_busy": "enqueue", "context": context}
        checked = _TURN_ARGUMENTS.check(self._checked(given, "The input"), "The input")
        return self._frame.apply(lambda tx: entries.execute(tx, **checked)).run.turn_id

    def signal(self, name: str, data: Any = None) -> None:
        """Store a signal for this session's workflow, as `Session.signal` does."""
        user_values.check_is_json(data, "The signal's data")
        given = self._checked({"name": name, "data": data}, "The signal")
        checked = _SIGNAL_ARGUMENTS.check(given, "The signal")
        self._frame.apply(lambda tx: signals.store(tx, checked["name"], checked["data"]))

    def _call_of(
        self, method: _Named | str, arguments: Any, *, with_secrets: bool
    ) -> tuple[str, dict[str, Any]]:
        """Check a later call now, while its author can still be told."""
        name = getattr(method, "name", method)
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise InvalidRequestError("Give a cell's method or its name, and arguments by name.")
        code = methods.find(self._frame.tx, name if "." in name else f"{self._frame.cell}.{name}")
        plain = code.to_json(arguments, with_secrets)
        code.check(plain := self._checked(plain, f"The arguments of {code.name}"))
        return code.name, plain

    def _event(self, name: str, data: Any) -> tuple[str, Any]:
        if not isinstance(name, str):
            raise InvalidRequestError("An event takes a name and then the data, as in ('step', 1).")
        name, data = self._checked([name, data], "The event")
        return name, data

    def _checked(self, value: Any, what: str) -> Any:
        return checked_for_storing(value, what, self._frame.tx.env.limits)
