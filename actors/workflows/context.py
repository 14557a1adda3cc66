"""What a workflow can reach: a tool's context, with text, recorded steps, waits and calls."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple, overload

from cellkeep.actors.tools.context import Invocation, OptionalAwait, ToolContext
from cellkeep.actors.workflows import attempts, durable_waits, fingerprints
from cellkeep.actors.workflows.durable_waits import Duration, seconds_in, time_in
from cellkeep.actors.workflows.places import Step
from cellkeep.actors.workflows.position import Position
from cellkeep.actors.workflows.recorder import Recorder
from cellkeep.actors.workflows.tool_calls import ToolCalls
from cellkeep.store_sqlite.rules import steps
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.records import Message

# The types that come back from JSON as they went in.
_Json = TypeVar("_Json", bound=str | int | float | bool | list[Any] | dict[str, Any] | None)
_Arguments = TypeVarTuple("_Arguments")
_Key = str | int | None


class RunContext(ToolContext):
    """What a workflow gets. After a crash or a wait, its function starts again from the top.

    Changes to state and alarms land with the next step to finish, the next wait or call to begin,
    or the end of the run.
    """

    def __init__(self, recorder: Recorder, calls: ToolCalls, messages: tuple[Message, ...]) -> None:
        super().__init__(recorder.port, recorder.invocation, None)
        self.messages = messages
        self._recorder = recorder
        self._replay = recorder.replay
        self._calls = calls

    @property
    def _here(self) -> Position:
        return self._recorder.here

    @property
    def _is_between_steps(self) -> bool:
        return not self._here.within

    @property
    def _invocation(self) -> Invocation:
        return self._here.invocation

    @property
    def state(self) -> Any:
        """A copy of the state, with this run's changes. A replay reads what was read before."""
        return self._read("", self._current_state)

    @property
    def version(self) -> int:
        """The version that `state` was read at. In a replay, a changed state makes it stale."""
        version, state = self._invocation.version, codec.digest(self._invocation.state_json)
        version_then, state_then = self._read("version ", lambda: [version, state])
        # A crash or a suspension raises the version too, and is no conflict.
        return version if state_then == state else int(version_then)

    def _read(self, what: str, current: Callable[[], Any]) -> Any:
        here, recorder = self._here, self._recorder
        if recorder.is_beside and here.task is not recorder.tasks.current():
            return current()  # Nothing tells this task's readings from a neighbour's.
        return recorder.readings.read(here.within, what + here.after, current)

    async def text(self, text: str) -> None:
        """Stream text. It becomes a message when the run calls a tool, is suspended, or ends."""
        here, speech = self._here, self._recorder.speech
        if here.within:
            await speech.write_in(here.enclosing, text)
        elif self._recorder.is_beside:
            await speech.write_once(codec.digest(here.after, ascii(text)), text)
        else:
            await speech.write_once(here.after, text)

    def emit(self, name: str, data: Any = None) -> OptionalAwait:
        """Put a `custom` event on the stream. Outside a step, a replay does not repeat it."""
        if self._here.within:
            return super().emit(name, data)
        # Neighbours start from one place, so there the data must tell their events apart.
        said = self._checked([name, data if self._recorder.is_beside else None], "The event")
        mark = codec.digest("event", self._here.after, said)
        replay = self._replay
        is_stored = replay.take_mark(mark) or (replay.is_from_first_release and replay.is_behind)
        return OptionalAwait() if is_stored else self._emit(name, data, mark)

    def _changes(self, change: Any) -> steps.Effects:
        effects, here = self._effects(), self._here
        # Beside other tasks, changes come in any order, so their data must tell them apart.
        has_company = self._recorder.tasks.has_company(here.owner)
        place = fingerprints.of_change(change) if has_company else here.after
        if self._replay.take_mark(mark := codec.digest("change", here.within, place)):
            return steps.Effects()
        effects.marks.append(mark)
        return effects

    @overload
    async def step(
        self,
        name: str,
        function: Callable[[*_Arguments], Awaitable[_Json]],
        /,
        *arguments: *_Arguments,
        key: _Key = None,
        retries: int = 0,
        backoff: Duration = 1.0,
    ) -> _Json: ...
    @overload
    async def step(
        self,
        name: str,
        function: Callable[[*_Arguments], _Json],
        /,
        *arguments: *_Arguments,
        key: _Key = None,
        retries: int = 0,
        backoff: Duration = 1.0,
    ) -> _Json: ...
    @overload
    async def step(
        self,
        name: str,
        function: Callable[[*_Arguments], object],
        /,
        *arguments: *_Arguments,
        key: _Key = None,
        retries: int = 0,
        backoff: Duration = 1.0,
    ) -> Any: ...
    async def step(
        self,
        name: str,
        function: Callable[[*_Arguments], object],
        /,
        *arguments: *_Arguments,
        key: _Key = None,
        retries: int = 0,
        backoff: Duration = 1.0,
    ) -> Any:
        """Call a plain or async function once per turn, and return its result as JSON.

        After a crash a recorded step returns, or raises, as it did before. One that was cut off
        runs again, with the same `idempotency_key`. A name that is used again is a further step.
        Steps of one name are told apart by their order and arguments, or else by `key`.

        retries: how often to try again if it raises. The count and the pauses survive restarts.
        backoff: seconds before the first retry. Each pause is twice the last, up to an hour.
        """
        here, recorder, name = self._here, self._recorder, codec.repair(str(name))
        if not callable(function):
            raise InvalidRequestError(
                f"The step {name!r} needs a function, and got a {type(function).__name__}."
                f" Write ctx.step({name!r}, function, argument), not function(argument)."
            )
        if type(retries) is not int or retries < 0:
            raise InvalidRequestError(f"retries must be 0 or more, not {retries!r:.80}.")
        if here.may_retry:
            raise InvalidRequestError(
                f"The step {name!r} is inside a step that has retries, and would not be tried"
                " again with it. Give retries to the inner steps instead."
            )
        pause = seconds_in(backoff, "backoff") if retries else 0
        step = Step(
            name, here.within, function, arguments, key, recorder.is_beside, may_retry=retries > 0
        )
        work = functools.partial(attempts.until_one_succeeds, recorder, step, here, retries, pause)
        return await recorder.take(step, work)

    async def sleep(self, seconds: Duration, /, *, key: _Key = None) -> None:
        """Wait, through any restarts. The time to wake is stored once, when the sleep begins."""
        await durable_waits.sleep(
            self._recorder, seconds, lambda now: now + seconds_in(seconds, "A sleep"), key
        )

    async def sleep_until(
        self, when: datetime.datetime | str | float, /, *, key: _Key = None
    ) -> None:
        """`sleep` until a datetime with an offset, a time in ISO 8601, or a Unix time."""
        await durable_waits.sleep(self._recorder, when, lambda now: time_in(when, now), key)

    async def wait_for(
        self, name: str, /, *, timeout: Duration | None = None, key: _Key = None
    ) -> Any:
        """Return the data of the session's oldest unread signal of this name, once there is one.

        Raises `TimeoutError` if none has come after `timeout` seconds.
        """
        return await durable_waits.wait_for(self._recorder, name, timeout, key)

    async def call(self, tool: object, /, *, _key: _Key = None, **arguments: Any) -> Any:
        """Call one of the agent's tools or sub-agents as a model would, and return its result.

        `tool` is the tool, the sub-agent, or its name. If it needs an approval or runs on the
        client, the run waits. Raises `ToolCallError` for any outcome but "ok". `_key` is as `key`
        in `step`.
        """
        return await self._calls.call(tool, arguments, _key)
