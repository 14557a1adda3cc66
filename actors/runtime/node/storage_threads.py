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
from typing import Any, TypeVar

import trio

from cellkeep.actors.runtime.session.mailbox import Answer

T = TypeVar("T")

_MOST = 64
# How long the loop stands still for a group in which no job ends.
_PATIENCE_SECONDS = 0.005
_LARGEST_GROUP = 64


class Grouping(enum.IntEnum):
    """How many jobs of a group share a thread."""

    NONE = 0
    # Commits mostly wait, and a disk syncs several files at once in hardly more time than one.
    WAITING = 6
    # Jobs that need the GIL would only get in each other's way.
    COMPUTING = _LARGEST_GROUP


class _Group:
    def __init__(self) -> None:
        self.waiting = collections.deque[tuple[Callable[[], Any], Answer]]()
        self.size, self.finished = 0, list[None]()
        (all_done := threading.Lock()).acquire()
        self.all_done = all_done


class StorageThreads:
    def __init__(self, start_thread: Callable[..., None] = trio.lowlevel.start_thread_soon) -> None:
        self.under_way = 0
        self.is_loop_standing = False
        self._start_thread = start_thread
        self._slots = trio.Semaphore(_MOST)
        self._gathering: dict[Grouping, _Group] = {}
        self._finished: collections.deque[tuple[Answer, Any]] = collections.deque()
        self._is_loop_woken = False
        self._token: trio.lowlevel.TrioToken | None = None

    async def run(self, work: Callable[[], T], grouping: Grouping = Grouping.NONE) -> T:
        """Not cancellable once begun. `trio.to_thread` does the same at twice the cost."""
        if not grouping:
            try:
                self._slots.acquire_nowait()
            except trio.WouldBlock:
                await self._slots.acquire()
        self.under_way += 1
        try:
            if not (answer := await self.start(work, grouping)).is_given:
                await answer.given.wait(is_cancellable=False)
            result: T = answer.unwrap()
            return result
        finally:
            self.under_way -= 1
            if not grouping:
                self._slots.release()

    async def start(
        self, work: Callable[[], Any], grouping: Grouping, *, is_alone: bool = False
    ) -> Answer:
        """It takes no slot, so the work may last for ever. A group's first job runs the group."""
        answer, group = Answer(), self._gathering.get(grouping)
        if is_first := group is None or group.size == _LARGEST_GROUP:
            group = _Group()
        assert group is not None
        group.waiting.append((work, answer))
        group.size += 1
        self._token = self._token or trio.lowlevel.current_trio_token()
        if not grouping:
            self._work_through(group)
        elif is_first:
            if not is_alone:
                self._gathering[grouping] = group
                await trio.lowlevel.cancel_shielded_checkpoint()
                if self._gathering.get(grouping) is group:
                    del self._gathering[grouping]
            self._run_group(group, math.ceil(group.size / grouping))
        return answer

    def _run_group(self, group: _Group, threads: int) -> None:
        self._is_loop_woken, self.is_loop_standing, done = True, True, 0
        for _ in range(threads):
            self._work_through(group)
        while not group.all_done.acquire(timeout=_PATIENCE_SECONDS):
            if done == (done := len(group.finished)):
                break
        self.is_loop_standing = False
        for _ in range(len(group.waiting)):
            self._work_through(group)
        self._deliver_finished()

    def _work_through(self, group: _Group) -> None:
        try:
            self._start_thread(functools.partial(self._work, group), _ignore)
        except RuntimeError as error:  # The system refuses a thread. That is a job's error.
            with contextlib.suppress(IndexError):
                self._hand_back(group, group.waiting.popleft()[1], error)

    def _work(self, group: _Group) -> None:
        while group.waiting:
            try:
                work, answer = group.waiting.popleft()
            except IndexError:  # Another thread took the last.
                return
            try:
                self._hand_back(group, answer, work())
            except BaseException as error:
                self._hand_back(group, answer, error)

    def _hand_back(self, group: _Group, answer: Answer, result: Any) -> None:
        """In the thread. Waking the loop gives up the GIL, so it is not woken twice."""
        self._finished.append((answer, result))
        group.finished.append(None)
        if len(group.finished) == group.size:
            with contextlib.suppress(RuntimeError):  # Two threads may each find itself the last.
                group.all_done.release()
        if not self._is_loop_woken and self._token is not None:
            self._is_loop_woken = True
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._deliver_finished)

    def _deliver_finished(self) -> None:
        self._is_loop_woken = False
        while self._finished:
            answer, result = self._finished.popleft()
            answer.give(result)


def _ignore(_: object) -> None:
    pass
