"""The threads that touch the disk. They are apart from users' code, so it never holds up a commit.

A thread that wants the GIL while the loop runs is woken in vain at each of the loop's SQL
statements. So short jobs may start *together*, while the loop stands still for a moment.
"""

import collections
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import outcome
import trio

T = TypeVar("T")

_MOST = 64
# How long the loop may stand still: so much, and so much more for each job.
_STILL_SECONDS, _STILL_SECONDS_EACH = 0.002, 0.0003


class StorageThreads:
    def __init__(self) -> None:
        self._slots = trio.Semaphore(_MOST)
        self._unstarted: list[Callable[[], None]] = []
        self._finished: collections.deque[tuple[Any, Any]] = collections.deque()
        self._is_loop_woken = False
        self._awaited: tuple[int, threading.Event] | None = None

    @property
    def are_idle(self) -> bool:
        return self._slots.value == _MOST

    async def run(self, job: Callable[[], T], *, together: bool = False) -> T:
        """Not cancellable once begun. `trio.to_thread` does the same at twice the cost."""
        try:
            self._slots.acquire_nowait()
        except trio.WouldBlock:
            await self._slots.acquire()
        task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
        try:
            # Unnamed, since trio would rename the thread before and after every commit.
            deliver = functools.partial(self._hand_back, token, task)
            start = functools.partial(trio.lowlevel.start_thread_soon, job, deliver)
            if together:
                self._unstarted.append(functools.partial(self._start_or_fail, start, task))
                if len(self._unstarted) == 1:
                    token.run_sync_soon(self._start_together)
            else:
                start()
            result: T = await trio.lowlevel.wait_task_rescheduled(
                lambda _: trio.lowlevel.Abort.FAILED
            )
            return result
        finally:
            self._slots.release()

    def _start_or_fail(self, start: Callable[[], None], task: trio.lowlevel.Task) -> None:
        """The system may refuse a thread. That is the task's error, and not the loop's."""
        if isinstance(started := outcome.capture(start), outcome.Error):
            self._finished.append((task, started))

    def _start_together(self) -> None:
        starts, self._unstarted = self._unstarted, []
        all_done = threading.Event()
        self._is_loop_woken, self._awaited = True, (len(self._finished) + len(starts), all_done)
        for start in starts:
            start()
        all_done.wait(_STILL_SECONDS + _STILL_SECONDS_EACH * len(starts))
        self._awaited = None
        self._resume_finished()

    def _hand_back(self, token: trio.lowlevel.TrioToken, task: Any, result: Any) -> None:
        """In the thread. Waking the loop gives up the GIL, so it is not woken twice."""
        self._finished.append((task, result))
        if (awaited := self._awaited) is not None and len(self._finished) >= awaited[0]:
            awaited[1].set()
        if not self._is_loop_woken:
            self._is_loop_woken = True
            token.run_sync_soon(self._resume_finished)

    def _resume_finished(self) -> None:
        self._is_loop_woken = False
        while self._finished:
            trio.lowlevel.reschedule(*self._finished.popleft())
