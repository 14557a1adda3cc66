"""Wakes sessions that have work: after a restart, at a due time, or to try again."""

import heapq
from collections.abc import Awaitable, Callable

import trio

from cellkeep.actors.runtime.observer import Observer
from cellkeep.actors.runtime.platform import Platform

_RETRY_SECONDS = 1.0
_SECONDS_IN_A_PLACE = 1.0


class Scheduler:
    def __init__(
        self, platform: Platform, wake: Callable[[str], Awaitable[None]], observer: Observer
    ) -> None:
        self._observer = observer
        self._platform = platform
        self._wake = wake
        self._due: dict[str, float] = {}
        # May hold entries that `_due` has since replaced; they are skipped.
        self._heap: list[tuple[float, str]] = []
        self._retries: set[str] = set()
        self._changed = trio.Event()

    def set(self, session_id: str, due: float | None) -> None:
        if due is None:
            self._due.pop(session_id, None)
        elif self._due.get(session_id) != due:
            self._due[session_id] = due
            heapq.heappush(self._heap, (due, session_id))
            if len(self._heap) > 2 * len(self._due) + 64:
                self._heap = sorted((time, name) for name, time in self._due.items())
            self._changed.set()

    def retry(self, session_id: str) -> None:
        self._retries.add(session_id)
        self._changed.set()

    async def run(self, at_once: int) -> None:
        slots = trio.Semaphore(at_once)
        retry_at = None
        async with trio.open_nursery() as nursery:
            while True:
                if retry_at is not None and trio.current_time() >= retry_at:
                    for session_id in sorted(self._retries):
                        self.set(session_id, 0)
                    self._retries, retry_at = set(), None
                while self._heap and self._heap[0][0] <= self._platform.now():
                    due, session_id = heapq.heappop(self._heap)
                    if self._due.get(session_id) == due:
                        del self._due[session_id]
                        await slots.acquire()
                        nursery.start_soon(self._wake_one, session_id, slots)
                if self._retries and retry_at is None:
                    retry_at = trio.current_time() + _RETRY_SECONDS
                await self._sleep(retry_at)

    async def _wake_one(self, session_id: str, slots: trio.Semaphore) -> None:
        # A session that is held up by a slow method must not keep its place from others.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._try_to_wake, session_id, done := trio.Event())
            with trio.move_on_after(_SECONDS_IN_A_PLACE):
                await done.wait()
            slots.release()

    async def _try_to_wake(self, session_id: str, done: trio.Event) -> None:
        try:
            await self._wake(session_id)
        except Exception as error:
            self.set(session_id, None)
            if getattr(error, "retryable", False):
                self.retry(session_id)
            else:
                self._observer.wake_failed(session_id, error)
        finally:
            done.set()

    async def _sleep(self, retry_at: float | None) -> None:
        self._changed = trio.Event()
        with trio.CancelScope() as scope:
            if self._heap:
                # The floor steps over the rounding between the two clocks.
                wait = max(self._heap[0][0] - self._platform.now(), 1e-4)
                scope.relative_deadline = min(wait, self._platform.longest_sleep)
            if retry_at is not None:
                scope.deadline = min(scope.deadline, retry_at)
            await self._changed.wait()
