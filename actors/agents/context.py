"""What a tool or a custom run can reach."""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import attrs
import trio

from cellkeep.actors.agents import user_code
from cellkeep.actors.blocking import BlockingBoard
from cellkeep.actors.bridge import BridgedBackend, Portal
from cellkeep.actors.models.model import Reply
from cellkeep.actors.sharing.board import Board
from cellkeep.actors.sharing.run_backend import RunBackend
from cellkeep.actors.signatures import Arguments
from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import (
    CellkeepError,
    InvalidRequestError,
    RunSupersededError,
    TooLargeError,
)
from cellkeep.store_sqlite.records import Message
from cellkeep.store_sqlite.rules import alarms, state, steps

if TYPE_CHECKING:
    from cellkeep.actors.agents.run_task import RunTask

_ALARM_ARGUMENTS = Arguments(alarms.set_alarm, hidden=["tx", "agent"])


def _is_on_asyncio() -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None


class Noted:
    """What the context's writes return, so that an `await` in front of one does no harm."""

    def __await__(self) -> Generator[Any, None, None]:
        if trio.lowlevel.in_trio_task():
            yield from trio.lowlevel.checkpoint().__await__()


@attrs.define
class Scope:
    """One tool call or step: its key, the state that it began with, and what it asked for."""

    key: str
    state_json: bytes
    version: int
    effects: steps.Effects = attrs.Factory(steps.Effects)
    open: bool = True

    @classmethod
    def begin(cls, task: RunTask, key: str) -> Scope:
        view = task.actor.view
        return cls(key, view.state_json, view.head.version)


class ToolContext:
    """A tool gets this in a parameter of this type. It works in plain and async tools alike."""

    def __init__(self, task: RunTask, scope: Scope, call_id: str | None) -> None:
        self._task = task
        self._own_scope = scope
        self._loop_thread = threading.get_ident()
        self._trio_token = trio.lowlevel.current_trio_token()
        self.session_id: str = task.actor.session_id
        self.run_id: str = task.run.id
        self.call_id = call_id
        self.caller: str | None = task.run.caller
        self.deps: Any = task.host.deps

    @property
    def _scope(self) -> Scope:
        return self._own_scope

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this call, and different for every other call."""
        return self._scope.key

    @property
    def state(self) -> Any:
        """A copy of the state as it was when the call began, with this call's changes."""
        scope = self._scope
        return state.changed(codec.decode(scope.state_json), scope.effects.state_changes)

    @property
    def version(self) -> int:
        """The version that `state` was read at."""
        return self._scope.version

    def update_state(self, change: Callable[[Any], Any]) -> Noted:
        """Apply `change` to the latest state, in the commit that records this call's result.

        It may change its argument or return a new state. Keep it quick and free of effects.
        """
        if not callable(change) or user_code.is_async(change):
            raise InvalidRequestError("update_state takes a plain function of the state.")
        self._effects().state_changes.append(change)
        return Noted()

    def save_state(self, new_state: Any, /, version: int | None = None) -> Noted:
        """Replace the state with this call's result. A `version` stale by then fails the run."""
        checked = self._checked(new_state, "The state")
        change = state.Replace(checked, self.version if version is None else version)
        self._effects().state_changes.append(change)
        return Noted()

    def set_alarm(
        self,
        name: str,
        input: str,
        *,
        at: datetime.datetime | str | None = None,
        delay: float | None = None,
        every: float | None = None,
        cron: str | None = None,
        timezone: str | None = None,
    ) -> Noted:
        """Set an alarm on this session, with this call's result."""
        when = {"at": at, "delay": delay, "every": every, "cron": cron, "timezone": timezone}
        given = self._checked({"name": name, "input": input, **when}, "The alarm")
        alarm = alarms.plan(self._task.host.platform.now(), **_ALARM_ARGUMENTS.check(given, name))
        self._effects().alarms[name] = alarm
        return Noted()

    def cancel_alarm(self, name: str) -> Noted:
        """Remove an alarm of this session, with this call's result."""
        self._effects().alarms[codec.repair(str(name))] = None
        return Noted()

    def emit(self, name: str, data: Any = None) -> Noted:
        """Put a `custom` event on the stream now. It is stored, so it costs a commit."""
        if not isinstance(name, str):
            raise InvalidRequestError("emit takes a name and then the data, as in emit('step', 1).")
        name, data = self._checked([name, data], "The event")
        self._effects()
        if threading.get_ident() == self._loop_thread:
            self._task.post(steps.emit, name, data, self.call_id)
        elif _is_on_asyncio():
            Portal(self._trio_token).call_soon(functools.partial(self._post_event, name, data))
        else:
            self._on_loop(self._task.commit, steps.emit, name, data, self.call_id)
        return Noted()

    def _post_event(self, name: str, data: Any) -> None:
        with contextlib.suppress(CellkeepError):
            self._task.post(steps.emit, name, data, self.call_id)

    def board(self, id: str | None = None) -> Any:
        """The shared state of the session `id`, or of this one. Writes carry this run's id.

        An async function gets a `Board`, and a plain one a `BlockingBoard`.
        """
        backend: Any = RunBackend(self._task, self._effects)
        id = self.session_id if id is None else id
        if threading.get_ident() == self._loop_thread:
            return Board(backend, id)
        if _is_on_asyncio():
            from cellkeep.actors.asyncio_side import AsyncioPortal

            return Board(BridgedBackend(backend, AsyncioPortal(self._trio_token)), id)
        return BlockingBoard(Board(BridgedBackend(backend, Portal(self._trio_token)), id))

    def _effects(self) -> steps.Effects:
        self._task.check()
        if not self._scope.open:
            raise RunSupersededError("This call has ended, so it can no longer write.")
        return self._scope.effects

    def _checked(self, value: Any, what: str) -> Any:
        limits = self._task.host.limits
        checked = codec.checked(codec.repair(value), what, limits.json_depth)
        if len(codec.encode(checked)) > limits.request_bytes:
            raise TooLargeError(f"{what} is over the limit of {limits.request_bytes} bytes.")
        return checked

    def _on_loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return trio.from_thread.run(function, *arguments, trio_token=self._trio_token)
        except (trio.RunFinishedError, trio.Cancelled):
            raise RunSupersededError("The runtime has closed.") from None


_current_step: contextvars.ContextVar[tuple[RunContext, Scope] | None]
_current_step = contextvars.ContextVar("step", default=None)


class RunContext(ToolContext):
    """What a custom run gets. After a crash its function starts again from the top.

    Changes to state and alarms land with the next step to finish, or with the end of the run.
    """

    def __init__(
        self, task: RunTask, messages: tuple[Message, ...], recorded: dict[str, Any], reply: Reply
    ) -> None:
        key = codec.digest(task.actor.session_id, task.run.turn_id)
        super().__init__(task, Scope.begin(task, key), None)
        self.messages = messages
        self._recorded = recorded
        self._reply = reply
        self._uses: Counter[str] = Counter()

    @property
    def _scope(self) -> Scope:
        step = _current_step.get()
        return step[1] if step is not None and step[0] is self else self._own_scope

    async def text(self, text: str) -> None:
        """Stream text. All of it becomes one message when the run ends."""
        await self._reply.text(text)

    def emit(self, name: str, data: Any = None) -> Noted:
        """Put a `custom` event on the stream, unless an earlier attempt got past this point."""
        replaying = self._recorded and self._scope is self._own_scope
        return Noted() if replaying else super().emit(name, data)

    async def step(self, name: str, function: Callable[..., Any], /, *arguments: Any) -> Any:
        """Call a plain or async function once per turn, and return its result as JSON.

        A recorded step is not repeated after a crash. One that was cut off is, with the same
        `idempotency_key`. A name that is used again counts as a further step.
        """
        name = codec.repair(str(name))
        self._uses[name] += 1
        key = f"{name}#{self._uses[name]}"
        task, outer = self._task, self._own_scope
        if key in self._recorded:
            # They landed with this step the first time.
            outer.effects = steps.Effects()
            await trio.lowlevel.checkpoint()
            return self._recorded.pop(key)
        scope = Scope.begin(task, codec.digest(outer.key, key))
        token = _current_step.set((self, scope))
        try:
            bound = functools.partial(function, *arguments)
            result = await user_code.call(task.host, self.session_id, name, bound, task.admit)
        finally:
            scope.open = False
            _current_step.reset(token)
        result = self._checked(result, f"The result of step {name!r}")
        earlier, outer.effects = outer.effects, steps.Effects()
        await task.commit(steps.record_step, key, result, earlier + scope.effects)
        outer.state_json, outer.version = task.actor.view.state_json, task.actor.view.head.version
        return result
