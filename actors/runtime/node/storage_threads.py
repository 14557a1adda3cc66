"""The threads that touch the disk. They are apart from users' code, so it never holds up a commit.

A thread that wants the GIL while another runs is woken in vain at each of that one's SQL
statements. So jobs that should be short run as a *group*: a few threads work through all those of
one round of the loop, while the loop stands still. If they stop making progress, the loop goes on,
and each job that has not begun gets a thread of its own. So a job that hangs holds up no other.
"""

import collections
import contextlib
import enum
import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import outcome
import trio

T = TypeVar("T")
Deliver = Callable[[outcome.Outcome[Any]], object]

_MOST = 64
# How long the loop stands still for a group in which no job ends.
_PATIENCE_SECONDS = 0.003
_LARGEST_GROUP = 64


class Grouping(enum.IntEnum):
    """How many jobs of a group share a thread."""

    NONE = 0
    # Commits mostly wait, and a disk syncs several files at once in hardly more time than one.
    WAITING = 8
    # Jobs that need the GIL would only get in each other's way.
    COMPUTING = _LARGEST_GROUP


class _Job(NamedTuple):
    work: Callable[[], Any]
    # It is called on the loop.
    deliver: Deliver


class _Group:
    def __init__(self, jobs: list[_Job]) -> None:
        self.waiting = collections.deque(jobs)
        self.size, self.finished = len(jobs), list[None]()
        (all_done := threading.Lock()).acquire()
        self.all_done = all_done


class StorageThreads:
    def __init__(self) -> None:
        self._slots = trio.Semaphore(_MOST)
        self._under_way = 0
        self._gathered: dict[Grouping, list[_Job]] = {}
        self._finished: collections.deque[tuple[Deliver, Any]] = collections.deque()
        self._is_loop_woken = False
        self._token: trio.lowlevel.TrioToken

    @property
    def are_idle(self) -> bool:
        return not self._under_way

    async def run(self, work: Callable[[], T], grouping: Grouping = Grouping.NONE) -> T:
        """Not cancellable once begun. `trio.to_thread` does the same at twice the cost."""
        if not grouping:
            try:
                self._slots.acquire_nowait()
            except trio.WouldBlock:
                await self._slots.acquire()
        self._under_way += 1
        try:
            resume = functools.partial(trio.lowlevel.reschedule, trio.lowlevel.current_task())
            self.start(work, resume, grouping)
            result: T = await trio.lowlevel.wait_task_rescheduled(_cannot_be_cancelled)
            return result
        finally:
            self._under_way -= 1
            if not grouping:
                self._slots.release()

    def start(self, work: Callable[[], Any], deliver: Deliver, grouping: Grouping) -> None:
        """It takes no slot, so the work may last for ever."""
        self._token = trio.lowlevel.current_trio_token()
        if not grouping:
            self._work_through(_Group([_Job(work, deliver)]))
            return
        jobs = self._gathered.get(grouping)
        if jobs is None or len(jobs) == _LARGEST_GROUP:
            jobs = self._gathered[grouping] = []
            trio.lowlevel.spawn_system_task(self._run_group, jobs, grouping, name="storage")
        jobs.append(_Job(work, deliver))

    async def _run_group(self, jobs: list[_Job], grouping: Grouping) -> None:
        if self._gathered.get(grouping) is jobs:
            del self._gathered[grouping]
        group, self._is_loop_woken, done = _Group(jobs), True, 0
        for _ in range(math.ceil(group.size / grouping)):
            self._work_through(group)
        while not group.all_done.acquire(timeout=_PATIENCE_SECONDS):
            if done == (done := len(group.finished)):
                for _ in range(len(group.waiting)):
                    self._work_through(group)
                break
        self._deliver_finished()

    def _work_through(self, group: _Group) -> None:
        try:
            # Unnamed, since trio would rename the thread before and after.
            trio.lowlevel.start_thread_soon(functools.partial(self._work, group), _ignore)
        except RuntimeError as error:  # The system refuses a thread. That is a job's error.
            with contextlib.suppress(IndexError):
                self._hand_back(group, group.waiting.popleft(), outcome.Error(error))

    def _work(self, group: _Group) -> None:
        with contextlib.suppress(IndexError):
            while True:
                job = group.waiting.popleft()
                self._hand_back(group, job, outcome.capture(job.work))

    def _hand_back(self, group: _Group, job: _Job, result: outcome.Outcome[Any]) -> None:
        """In the thread. Waking the loop gives up the GIL, so it is not woken twice."""
        self._finished.append((job.deliver, result))
        group.finished.append(None)
        if len(group.finished) == group.size:
            with contextlib.suppress(RuntimeError):  # Two threads may each find itself the last.
                group.all_done.release()
        if not self._is_loop_woken:
            self._is_loop_woken = True
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._deliver_finished)

    def _deliver_finished(self) -> None:
        self._is_loop_woken = False
        while self._finished:
            deliver, result = self._finished.popleft()
            deliver(result)


def _cannot_be_cancelled(_: object) -> trio.lowlevel.Abort:
    return trio.lowlevel.Abort.FAILED


def _ignore(_: object) -> None:
    pass
