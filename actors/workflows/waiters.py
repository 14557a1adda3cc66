"""The tasks of a workflow that are in durable waits: waking them, and suspending the run.

Waits are woken one at a time, in the order in which they became ready. So the first of several
that race can cancel the others before any of them reads a signal.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import attrs

from cellkeep.actors.workflows.replay import Replay
from cellkeep.actors.workflows.tasks import Event, Tasks
from cellkeep.store_sqlite.rules import waiting
from cellkeep.store_sqlite.rules.open_waits import Ready
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.stored import OpenWait

# A wait that is due this soon is not worth a suspension and a replay.
_SOON_SECONDS = 1.0
_LONGEST_LINGER_SECONDS = 30.0

TIMEOUT_AROUND_A_WAIT = (
    "A durable wait cannot be inside a timeout of trio or asyncio, which every replay would start"
    " again. Use wait_for(timeout=), a tool's own timeout, or a ctx.sleep in another task."
)


@attrs.define
class _Waiter:
    wait: OpenWait
    task: Any
    woken: Event
    keeps_the_run_awake: bool
    is_for_a_caller: bool
    ready: Ready | None = None


class Waiters:
    def __init__(
        self, tasks: Tasks, replay: Replay, take_unstored: Callable[[], waiting.Unstored]
    ) -> None:
        # How many steps, waits and calls have begun and not ended.
        self.under_way = 0
        self._arriving = 0
        self._tasks = tasks
        self._replay = replay
        self._take_unstored = take_unstored
        self._waiters: dict[str, _Waiter] = {}
        self._news = tasks.event()
        self._last_news_at = 0.0
        # The wait that was woken last, until it has stored what it found.
        self._woken: tuple[str, Event] | None = None

    async def until_ready(self, wait: OpenWait, *, is_for_a_caller: bool = False) -> Ready:
        """No other wait is woken until `release` is called for this one."""
        tasks = self._tasks
        self.release(wait.path)
        has_timeout = tasks.deadline() < math.inf
        waiter = _Waiter(wait, tasks.current(), tasks.event(), has_timeout, is_for_a_caller)
        self._waiters[wait.path] = waiter
        tasks.port.on_change = lambda: tasks.from_trio_soon(self.look_again)
        self.look_again()
        try:
            with self._replay.waiting():
                await tasks.wait(waiter.woken)
        finally:
            self._waiters.pop(wait.path, None)
        assert waiter.ready is not None
        return waiter.ready

    @contextlib.contextmanager
    def arriving(self) -> Iterator[None]:
        """None is woken while a wait is being stored, since that may have been ready first."""
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1
            self.look_again()

    def release(self, path: str) -> None:
        if self._woken is not None and self._woken[0] == path:
            self._woken[1].set()
        self.look_again()

    def look_again(self) -> None:
        if self._waiters:
            self._news.set()

    async def watch(self) -> NoReturn:
        tasks, patience = self._tasks, math.inf
        while True:
            await tasks.wait(self._news, patience)
            if self._news.is_set():
                self._news, self._last_news_at = tasks.event(), tasks.now()
            await tasks.settle()  # A task that has just woken may cancel its rivals, or end.
            patience = math.inf
            if (
                self._waiters
                and not self._arriving
                and not await self._wake_one()
                and not self._news.is_set()
            ):
                patience = await self._suspend_if_idle()

    async def _wake_one(self) -> bool:
        await self._replay.catch_up()
        await self._tasks.settle()
        ready = await self._tasks.commit(waiting.first_ready, self._waiters)
        if ready is None:
            return False
        if (waiter := self._waiters.pop(ready.path, None)) is not None:
            waiter.ready, self._woken = ready, (ready.path, self._tasks.event())
            waiter.woken.set()
            await self._tasks.wait(self._woken[1])
        self.look_again()
        return True

    async def _suspend_if_idle(self) -> float:
        """Say how long to wait before looking again, if nothing happens meanwhile."""
        tasks, waiters = self._tasks, list(self._waiters.values())
        if not waiters or self.under_way > len(waiters):
            return math.inf
        quiet = tasks.now() - self._last_news_at
        if not self._only_waits(waiters):
            if quiet >= _SOON_SECONDS and tasks.port.check_fence().recoveries:
                await tasks.commit(waiting.note_progress)  # It has not crashed the process.
            return max(0.001, quiet)  # A task may end without a word, so keep looking.
        if self._replay.divergence is not None:  # The function has caught it.
            raise self._replay.divergence
        linger = self._seconds_to_linger(waiters)
        dues = [waiter.wait.due for waiter in waiters if waiter.wait.due is not None]
        if dues and min(dues) - tasks.port.kernel.platform.now() <= max(_SOON_SECONDS, linger):
            return max(_SOON_SECONDS, linger)
        if quiet < linger:
            return max(0.001, linger - quiet)
        self._replay.check_doubts()
        await tasks.commit(waiting.suspend, set(self._waiters), self._take_unstored())
        self.look_again()
        return math.inf

    def _only_waits(self, waiters: list[_Waiter]) -> bool:
        if any(waiter.keeps_the_run_awake for waiter in waiters):
            return False
        if not self._tasks.all_wait({waiter.task for waiter in waiters}):
            return False
        has_timeout = self._tasks.any_has_a_timeout()
        if has_timeout and not any(waiter.wait.failures for waiter in waiters):
            raise InvalidRequestError(TIMEOUT_AROUND_A_WAIT)
        return not has_timeout

    def _seconds_to_linger(self, waiters: list[_Waiter]) -> float:
        """A long run stays awake a little, or a burst of signals would replay it for each."""
        if any(w.is_for_a_caller for w in waiters) or self._tasks.port.check_fence().recoveries:
            return 0
        return min(self._replay.twins.ends // 100 * 0.1, _LONGEST_LINGER_SECONDS)
