"""The runtime's contact with clocks, threads and chance. The test kit replaces it."""

import collections
import contextlib
import functools
import random
import secrets
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import trio

from cellkeep.actors.runtime.load import Load
from cellkeep.actors.runtime.mailbox import Answer
from cellkeep.store_sqlite.disk.session_file import Batch, SessionFile

T = TypeVar("T")

_STORAGE_THREADS = 64
_QUICK_COMMIT_SECONDS = 0.005
_QUICK_COMMITS_IN_A_ROW = 20
_OWN_COMMITS_IN_A_ROW = 3
_SWITCH_SECONDS = 0.0005

_switching = threading.Lock()
_intervals_to_restore: list[float] = []


@contextlib.contextmanager
def frequent_thread_switches() -> Iterator[None]:
    """Make a busy thread hand the interpreter over sooner than after the usual 5 ms.

    A request gives up the GIL dozens of times, and beside such a thread it waits at each.
    """
    with _switching:
        _intervals_to_restore.append(sys.getswitchinterval())
        sys.setswitchinterval(min(_intervals_to_restore[-1], _SWITCH_SECONDS))
    try:
        yield
    finally:
        with _switching:
            # Runtimes may close in any order, and the last to close restores the first interval.
            sys.setswitchinterval(max(_intervals_to_restore.pop(), sys.getswitchinterval()))


def result_or_error(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        return error


class Platform:
    # trio's clock ignores a wall clock that jumps, so long waits look again this often.
    longest_sleep = 5.0

    def __init__(self) -> None:
        # Apart from the threads of users' code, so that blocked code never holds up a commit.
        self._storage_threads = trio.Semaphore(_STORAGE_THREADS)
        self._finished: collections.deque[tuple[Any, Any]] = collections.deque()
        self._is_loop_woken = False
        self._load = Load()
        self._quick_commits = 0
        self._last_writers: collections.deque[str] = collections.deque([], _OWN_COMMITS_IN_A_ROW)

    def now(self) -> float:
        return time.time()

    def new_id(self) -> str:
        return secrets.token_hex(8)

    def jitter(self) -> float:
        return random.random()

    def pause_between_reads(self) -> float:
        return self._load.pause()

    async def in_storage_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """Not cancellable once begun. `trio.to_thread` does the same at twice the cost."""
        try:
            self._storage_threads.acquire_nowait()
        except trio.WouldBlock:
            await self._storage_threads.acquire()
        task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
        try:
            # Unnamed, since trio would rename the thread before and after every commit.
            trio.lowlevel.start_thread_soon(
                functools.partial(function, *arguments),
                functools.partial(self._hand_back, token, task),
            )
            result: T = await trio.lowlevel.wait_task_rescheduled(
                lambda _: trio.lowlevel.Abort.FAILED
            )
            return result
        finally:
            self._storage_threads.release()

    def _hand_back(self, token: trio.lowlevel.TrioToken, task: Any, outcome: Any) -> None:
        """In the thread. Waking the loop gives up the GIL, so it is not woken twice."""
        self._finished.append((task, outcome))
        if not self._is_loop_woken:
            self._is_loop_woken = True
            token.run_sync_soon(self._resume_finished)

    def _resume_finished(self) -> None:
        self._is_loop_woken = False
        while self._finished:
            trio.lowlevel.reschedule(*self._finished.popleft())

    def start_own_thread(self, function: Callable[[], Any]) -> Answer:
        """For work that may never end, and so must take no place from other sessions."""
        answer, token = Answer(), trio.lowlevel.current_trio_token()

        def deliver(outcome: Any) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(answer.give, outcome.unwrap())

        trio.lowlevel.start_thread_soon(lambda: result_or_error(function), deliver)
        return answer

    async def in_user_thread(self, function: Callable[[], T], limiter: Any) -> T:
        with self.working_elsewhere():
            return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)

    def wait_from_thread(
        self, function: Callable[[], Awaitable[T]], token: trio.lowlevel.TrioToken
    ) -> T:
        """For a storage thread or a method's, which needs the result of an async function."""
        return trio.from_thread.run(function, trio_token=token)

    def working_elsewhere(self) -> contextlib.AbstractContextManager[None]:
        """Users' code runs in another thread meanwhile, which a virtual clock must allow for."""
        return contextlib.nullcontext()

    def commit(self, file: SessionFile, batch: Batch) -> None:
        began = time.perf_counter()
        file.commit(batch)
        is_quick = time.perf_counter() - began < _QUICK_COMMIT_SECONDS
        self._quick_commits = self._quick_commits + 1 if is_quick else 0
        self._last_writers.append(batch.view.head.id)

    def has_a_quick_disk_to_itself(self, session_id: str) -> bool:
        return (
            self._quick_commits >= _QUICK_COMMITS_IN_A_ROW
            and self._last_writers.count(session_id) == _OWN_COMMITS_IN_A_ROW
            and self._storage_threads.value == _STORAGE_THREADS
        )
