"""Durable waits for a time or a signal: beginning them, waking them, and suspending the run.

Waits are woken one at a time, in the order in which they became ready. So the first of several
that race can cancel the others before any of them reads a signal.
"""

import datetime
import math
from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from cellkeep.actors.tasks.tasks import Event
from cellkeep.actors.workflows.identity import Operation
from cellkeep.actors.workflows.recorder import Recorder, Result, Work
from cellkeep.store_sqlite.rules.waits import schedules, workflow_writes
from cellkeep.store_sqlite.rules.waits.journal import Record
from cellkeep.store_sqlite.rules.waits.wait_table import Ready
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Name, Seconds
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.stored import OpenWait

Duration = float | datetime.timedelta

# A wait that is due this soon is not worth a suspension and a replay.
_SOON_SECONDS = 1.0
_LONGEST_LINGER_SECONDS = 30.0
_TIMEOUT_AROUND_A_WAIT = (
    "A durable wait cannot be inside a timeout of trio or asyncio, which every replay would start"
    " again. Use wait_for(timeout=), a tool's own timeout, or a ctx.sleep in another task. Nor can"
    " it be inside claimed() or hold(), since a suspended run renews nothing."
)


def seconds_in(duration: object, what: str) -> float:
    given = duration.total_seconds() if isinstance(duration, datetime.timedelta) else duration
    try:
        seconds: float = codec.convert(given, Seconds)
    except msgspec.ValidationError:
        raise InvalidRequestError(
            f"{what} must be a number of seconds or a timedelta, from 0 to 100 years,"
            f" not {duration!r:.80}."
        ) from None
    return seconds


def time_in(when: Any, now: float) -> float:
    at = schedules.in_plain_terms(at=when)["at"]
    if isinstance(at, str | datetime.datetime) and not isinstance(when, bool):
        due = schedules.unix_time(at, "when", None, remedy="Add one, such as Z or datetime.UTC.")
        seconds_in(max(0, due - now), f"The sleep until {when}")
        return due
    raise InvalidRequestError(
        f"sleep_until takes a datetime, a time in ISO 8601 or a Unix time, not {when!r:.80}."
    )


@attrs.define
class _Waiter:
    operation: Operation
    wait: OpenWait
    woken: Event
    is_for_a_caller: bool
    ready: Ready | None = None


class Waits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._tasks, self._port = recorder, recorder.tasks, recorder.port
        self._waiters: dict[str, _Waiter] = {}
        # While one is being stored, or has been woken and has not acted yet, no other is woken.
        self._unsettled: set[Operation] = set()

    async def take(self, operation: Operation, work: Work) -> Any:
        if (branch := self._recorder.branch) is not None and branch.enclosing:
            raise InvalidRequestError(
                f"{operation.name} cannot be inside a step, which would start again when the run"
                " wakes. Move it out of the step."
            )
        # Only trio's timeouts are sure to be around the task that sees them.
        if branch and self._tasks.shuffles and -math.inf < self._tasks.deadline(branch) < math.inf:
            raise InvalidRequestError(_TIMEOUT_AROUND_A_WAIT)
        try:
            return await self._recorder.take(operation, work)
        finally:
            self.settle(operation)

    async def sleep(self, asked: object, due: Callable[[float], float], key: object) -> None:
        """`due` checks what was asked, which matters only the first time."""

        async def work(operation: Operation, _: Record | None) -> Result:
            await self._wait(operation, None, due)
            return Result(None, None)

        await self.take(Operation("sleep", "ctx.sleep", (self._length(asked),), key), work)

    async def wait_for(self, name: str, timeout: Duration | None, key: object) -> Any:
        try:
            name = codec.convert(codec.repair(name), Name)
        except msgspec.ValidationError:
            raise InvalidRequestError(
                f"A signal's name is 1 to 256 characters of text, not {name!r:.80}."
            ) from None

        def due(now: float) -> float | None:
            return None if timeout is None else now + seconds_in(timeout, "The timeout of wait_for")

        async def work(operation: Operation, _: Record | None) -> Result:
            if (ready := await self._wait(operation, name, due)).has_signal:
                return Result(ready.data, ready.data)
            raise TimeoutError(f"The signal {name!r} did not come in time.")

        operation = Operation("signal", f"ctx.wait_for {name}", (self._length(timeout),), key)
        return await self.take(operation, work)

    def _length(self, asked: object) -> object:
        """One length is the same however it is written."""
        if self._recorder.older is None and isinstance(asked, datetime.timedelta | int):
            return asked.total_seconds() if isinstance(asked, datetime.timedelta) else float(asked)
        return asked

    async def _wait(
        self, operation: Operation, signal: str | None, due: Callable[[float], float | None]
    ) -> Ready:
        if (wait := self._recorder.journal.waits.get(operation.path)) is None:
            wait = OpenWait(
                path=operation.path,
                kind="time" if signal is None else "signal",
                name=signal,
                due=due(self._port.kernel.platform.now()),
                note=operation.note,
            )
            self._unsettled.add(operation)
            await self._recorder.commit(operation, workflow_writes.begin, wait)
        return await self.until_ready(operation, wait)

    async def until_ready(
        self, operation: Operation, wait: OpenWait, *, is_for_a_caller: bool = False
    ) -> Ready:
        """No other wait is woken until `settle` is called for this one."""
        tasks = self._tasks
        self._waiters[wait.path] = waiter = _Waiter(operation, wait, tasks.event(), is_for_a_caller)
        self._port.on_change = lambda: tasks.from_trio_soon(self._look_again)
        self.settle(operation)
        try:
            await tasks.wait(waiter.woken)
        finally:
            self._waiters.pop(wait.path, None)
        assert waiter.ready is not None
        return waiter.ready

    def settle(self, operation: Operation) -> None:
        self._unsettled.discard(operation)
        self._look_again()

    def _look_again(self) -> None:
        if self._waiters:
            self._tasks.news.set()

    async def go_on(self, quiet: float) -> float:
        """Wake a wait, or suspend the run. Say how long to wait for news, after `quiet` seconds."""
        if not self._waiters or self._unsettled:
            return math.inf
        ready = await self._tasks.commit(workflow_writes.first_ready, set(self._waiters))
        if self._unsettled or (ready is None and self._tasks.news.is_set()):
            return math.inf
        if ready is None:
            return await self._suspend_if_idle(quiet)
        if (waiter := self._waiters.pop(ready.path, None)) is not None:
            waiter.ready = ready
            self._unsettled.add(waiter.operation)
            waiter.woken.set()
        return 0

    async def _suspend_if_idle(self, quiet: float) -> float:
        tasks, waiters = self._tasks, list(self._waiters.values())
        under_way = [branch for branch in tasks.branches if branch.operation is not None]
        if not waiters or len(under_way) > len(waiters) or self._recorder.replay.is_behind:
            return math.inf
        if not self._only_waits(waiters):
            if quiet >= _SOON_SECONDS and self._port.check_fence().recoveries:
                await tasks.commit(workflow_writes.note_progress)  # It has not crashed the process.
            if quiet >= _SOON_SECONDS and any(each.is_for_a_caller for each in waiters):
                await tasks.commit(workflow_writes.note_blocked)
            return max(0.001, quiet)  # A task may become blocked without a word, so keep looking.
        linger = self._seconds_to_linger(waiters)
        dues = [waiter.wait.due for waiter in waiters if waiter.wait.due is not None]
        if dues and min(dues) - self._port.kernel.platform.now() <= max(_SOON_SECONDS, linger):
            return max(_SOON_SECONDS, linger)
        if quiet < linger:
            return max(0.001, linger - quiet)
        await self._recorder.commit(
            None, workflow_writes.suspend, set(self._waiters), with_text=True
        )
        return 0

    def _only_waits(self, waiters: list[_Waiter]) -> bool:
        tasks = self._tasks
        if any(not each.operation and tasks.blocked_on(each) != "tasks" for each in tasks.branches):
            return False
        # A step's pause before a retry may be inside a timeout.
        pauses = [each.operation for each in waiters if not each.operation.is_wait]
        if not any(map(tasks.has_timeout, tasks.branches)):
            return all(each.deadline == math.inf for each in pauses)
        if not pauses:
            raise InvalidRequestError(_TIMEOUT_AROUND_A_WAIT)
        return False

    def _seconds_to_linger(self, waiters: list[_Waiter]) -> float:
        """A long run stays awake a little, or a burst of signals would replay it for each."""
        if any(each.is_for_a_caller for each in waiters) or self._port.check_fence().recoveries:
            return 0
        return min(self._recorder.ends // 100 * 0.1, _LONGEST_LINGER_SECONDS)
