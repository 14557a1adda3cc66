"""What a workflow can reach: a tool's context, with text, recorded steps, waits and calls."""

from __future__ import annotations

import contextlib
import datetime
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple, overload

from cellkeep.actors.api.board import Board
from cellkeep.actors.bridges import user_code
from cellkeep.actors.bridges.blocking import BlockingBoard
from cellkeep.actors.tasks.tasks import Branch
from cellkeep.actors.tools.call_state import Invocation
from cellkeep.actors.tools.context import OptionalAwait, ToolContext
from cellkeep.actors.workflows.boards import RecordedBoard
from cellkeep.actors.workflows.identity import Operation
from cellkeep.actors.workflows.recorder import Recorder
from cellkeep.actors.workflows.steps import Policy, Steps
from cellkeep.actors.workflows.tool_calls import ToolCalls
from cellkeep.actors.workflows.waits import Duration, Waits, seconds_in, time_in
from cellkeep.actors.workflows.writes import Write
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    RunSupersededError,
)
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.state import states
from cellkeep.store_sqlite.values.state.states import Change, State

T = TypeVar("T")
_Arguments = TypeVarTuple("_Arguments")
_Key = str | int | None
_LONGEST_BACKOFF_SECONDS = 3600


class RunContext(ToolContext):
    """What a workflow gets. After a crash or a wait, its function starts again from the top.

    All that it reads or writes is recorded. Changes to state and alarms land once, by the time that
    the next step ends, the next wait or call begins, or the function ends.
    """

    def __init__(
        self,
        recorder: Recorder,
        steps: Steps,
        waits: Waits,
        calls: ToolCalls,
        messages: tuple[Message, ...],
    ) -> None:
        super().__init__(recorder.port, recorder.root.invocation, None)
        self.messages = messages
        self._recorder, self._steps, self._waits, self._calls = recorder, steps, waits, calls
        # The digest of the state at each version that was read between steps.
        self._versions: dict[int, str] = {}

    @property
    def _branch(self) -> Branch | None:
        """A thread that a step started itself belongs to that step, if no other is running."""
        if (branch := self._recorder.branch) is not None:
            return branch
        return running[0] if len(running := list(self._steps.running)) == 1 else None

    @property
    def _is_between_steps(self) -> bool:
        return (branch := self._recorder.branch) is not None and not branch.enclosing

    @property
    def _invocation(self) -> Invocation:
        return (self._branch or self._recorder.root).invocation

    @property
    def idempotency_key(self) -> str:
        """Inside a step, the same for every attempt at it, and different for every other step."""
        if (branch := self._recorder.branch) is None:
            raise InvalidRequestError(
                "ctx.idempotency_key was read in a thread that does not know which step it works"
                " for. Read it in the step, and pass it to the thread."
            )
        return branch.invocation.key

    @property
    def state(self) -> Any:
        """A copy of the state, with this run's changes. A replay reads what was read before."""
        if (branch := self._recorder.branch) is None:
            return super().state
        states.check_is_not_editing()
        state = self._recorder.reads.read(branch, "", lambda: self._state_for(branch))
        branch.last_read = state.digest, branch.last_result
        return state.value()

    @property
    def version(self) -> int:
        """The version that `state` was read at. A replay reads what was read before."""
        if (branch := self._recorder.branch) is None or branch.enclosing:
            return super().version

        def current() -> State:
            return State(
                codec.encode([branch.invocation.version, self._state_for(branch).digest()])
            )

        version, digest = self._recorder.reads.read(branch, "version ", current).value()
        self._versions[version] = digest
        return int(version)

    def _state_for(self, branch: Branch) -> State:
        state = branch.invocation.state
        if branch.enclosing:
            return state
        with contextlib.suppress(CellkeepError):  # It fails the run when it is no longer held.
            state, _ = states.applied(state, self._recorder.writes.held_changes())
        return state

    def update_state(self, change: Callable[[Any], Any]) -> OptionalAwait:
        """As in a tool. Outside a step, a replay does not repeat it."""
        branch = self._recorder.branch
        if branch and branch.last_read and branch.last_read[1] == branch.last_result:
            branch.last_read = None  # It knows what it has done to what it has just read.
        return super().update_state(change)

    def _replacement(self, json: bytes, version: int | None) -> Change:
        """A suspension raises the version too, so between steps the state itself is compared."""
        branch, depth = self._recorder.branch, self._port.kernel.limits.json_depth
        if branch is None or branch.enclosing or version not in (None, *self._versions):
            return super()._replacement(json, version)
        basis = self._versions[version] if version is not None else None
        if branch.last_read is not None:
            basis = basis or branch.last_read[0]()
            branch.last_read = State(json).digest, branch.last_result
        return states.replacement(json, depth, None, basis)

    def _write(
        self, data: Any, make: Callable[[Invocation, bool], None], change: Change | None = None
    ) -> None:
        recorder, invocation = self._recorder, self._open_invocation()
        if (branch := self._branch) is None:
            make(invocation, True)
            return
        is_now = True

        def make_with(mark: str) -> None:
            try:
                make(invocation, is_now)
            except CellkeepError as error:
                if branch.enclosing:
                    raise
                recorder.replay.refuse(error)  # A replay could not raise it at the same point.
            invocation.effects.marks.append(mark)

        write = Write(functools.partial(codec.digest, "change", branch.within), make_with, change)
        recorder.writes.add(
            branch, write, recorder.older.change_mark(branch, data) if recorder.older else None
        )
        is_now = False

    def _open_invocation(self) -> Invocation:
        """A step that a stop could not cancel goes on, and may yet have its result recorded."""
        if (branch := self._branch) is not None and branch.enclosing and branch.invocation.is_open:
            return branch.invocation
        self._recorder.check_is_open()
        self._recorder.tasks.check_fence()
        return super()._open_invocation()

    def _emit(self, name: str, data: Any) -> None:
        recorder, invocation = self._recorder, self._open_invocation()
        if (branch := self._branch) is None:
            self._store_event(name, data, None)
            return

        def mark_at(place: str) -> str:
            if branch.enclosing:  # A step that runs again may have other things to say.
                return f"in {branch.within} {codec.digest(place, name, data)}"
            return codec.digest("event", place, [name, None])

        def make(mark: str) -> None:
            try:
                self._store_event(name, data, mark)
            except RunSupersededError:
                if not branch.enclosing:
                    raise
                invocation.effects.events.append((name, data))

        older = recorder.older.event_mark(branch, name, data) if recorder.older else None
        recorder.writes.add(branch, Write(mark_at, make), older)

    def _board(self, id: str | None) -> Board | BlockingBoard:
        def unrecorded(write_id: str | None = None) -> Any:
            # A thread that knows no step has no key, so its requests get ids of their own.
            invocation = self._invocation if self._recorder.branch else None
            return self._board_for(invocation, id, lambda usual: write_id or usual())

        board = RecordedBoard(self._recorder, self._steps, unrecorded)
        if not isinstance(unrecorded(), BlockingBoard):
            return board
        if self._is_between_steps:
            raise InvalidRequestError("A thread can use a board only inside a step.")
        return BlockingBoard(board)

    async def text(self, text: str) -> None:
        """Stream text. It becomes a message when the run calls a tool, is suspended, or ends."""
        self._recorder.check_is_open()
        branch, older = self._branch or self._recorder.root, self._recorder.older
        if not self._recorder.writes.take_mark(older.text_mark(branch, text) if older else None):
            await self._recorder.text.write(branch, text)

    @overload
    async def step(
        self,
        name: str,
        function: Callable[[*_Arguments], Awaitable[T]],
        /,
        *arguments: *_Arguments,
        key: _Key = None,
        retries: int = 0,
        backoff: Duration = 1.0,
        max_backoff: Duration | None = None,
        retry_if: Callable[[Exception], object] | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        function: Callable[[*_Arguments], T],
        /,
        *arguments: *_Arguments,
        key: _Key = None,
        retries: int = 0,
        backoff: Duration = 1.0,
        max_backoff: Duration | None = None,
        retry_if: Callable[[Exception], object] | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    async def step(
        self,
        name: str,
        function: Callable[[*_Arguments], object],
        /,
        *arguments: *_Arguments,
        key: _Key = None,
        retries: int = 0,
        backoff: Duration = 1.0,
        max_backoff: Duration | None = None,
        retry_if: Callable[[Exception], object] | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Call a plain or async function once per turn, and return a copy of its result.

        After a crash a recorded step returns, or raises, as it did before. One that was cut off
        runs again, with the same `idempotency_key`. A name that is used again is a further step.

        key: what the step is known by, in place of its order and its arguments.
        retries: how often to try again if it raises. The count and the pauses survive restarts.
        backoff: seconds before the first retry. Each pause is twice the last.
        max_backoff: the longest pause. It is an hour, or `backoff` if that is longer.
        retry_if: a plain function of the error, which says whether to try again.
        timeout: seconds that one attempt may take, after which it raises `TimeoutError`.
        """
        name, branch = codec.repair(str(name)), self._recorder.branch
        if not callable(function):
            raise InvalidRequestError(
                f"The step {name!r} needs a function, and got a {type(function).__name__}."
                f" Write ctx.step({name!r}, function, argument), not function(argument)."
            )
        policy = _policy(retries, backoff, max_backoff, retry_if, timeout)
        if branch is not None and branch.may_retry:
            raise InvalidRequestError(
                f"The step {name!r} is inside a step that has retries, and would not be tried"
                " again with it. Give retries to the inner steps instead."
            )
        operation = Operation("step", name, arguments, key, function)
        return await self._steps.take(operation, policy)

    async def sleep(self, seconds: Duration, /, *, key: _Key = None) -> None:
        """Wait, through any restarts. The time to wake is stored once, when the sleep begins."""
        await self._waits.sleep(seconds, lambda now: now + seconds_in(seconds, "A sleep"), key)

    async def sleep_until(
        self, when: datetime.datetime | str | float, /, *, key: _Key = None
    ) -> None:
        """`sleep` until a datetime with an offset, a time in ISO 8601, or a Unix time."""
        await self._waits.sleep(when, lambda now: time_in(when, now), key)

    async def wait_for(
        self, name: str, /, *, timeout: Duration | None = None, key: _Key = None
    ) -> Any:
        """Return the data of the session's oldest unread signal of this name, once there is one.

        Raises `TimeoutError` if none has come after `timeout` seconds.
        """
        return await self._waits.wait_for(name, timeout, key)

    async def call(self, tool: object, /, *, _key: _Key = None, **arguments: Any) -> Any:
        """Call one of the agent's tools or sub-agents as a model would, and return its result.

        `tool` is the tool, the sub-agent, or its name. If it needs an approval or runs on the
        client, the run waits. Raises `ToolCallError` for any outcome but "ok". `_key` is as `key`
        in `step`.
        """
        return await self._calls.call(tool, arguments, _key)


def _policy(
    retries: int,
    backoff: Duration,
    max_backoff: Duration | None,
    retry_if: Any,
    timeout: Duration | None,
) -> Policy:
    if type(retries) is not int or retries < 0:
        raise InvalidRequestError(f"retries must be 0 or more, not {retries!r:.80}.")
    if retry_if is not None:
        if isinstance(retry_if, type) or not callable(retry_if) or user_code.is_async(retry_if):
            raise InvalidRequestError(
                "retry_if takes a plain function of the error, such as"
                f" lambda error: isinstance(error, OSError), not {retry_if!r:.80}."
            )
        if not retries:
            raise InvalidRequestError("retry_if needs retries, which says how often to try again.")
    seconds = None if timeout is None else seconds_in(timeout, "A step's timeout")
    if seconds == 0:
        raise InvalidRequestError("A step's timeout must be more than 0 seconds.")
    first = seconds_in(backoff, "backoff") if retries else 0
    longest = max(first, _LONGEST_BACKOFF_SECONDS)
    if max_backoff is not None:
        longest = seconds_in(max_backoff, "max_backoff")
    return Policy(retries, first, longest, retry_if, seconds)
