"""The runtime's contact with clocks, threads and chance. The test kit replaces it."""

import collections
import contextlib
import functools
import os
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from cellkeep.actors.runtime.node.storage_threads import Grouping, StorageThreads
from cellkeep.actors.runtime.session.mailbox import Answer
from cellkeep.store_sqlite.disk.session_file import Batch, SessionFile

T = TypeVar("T")

_QUICK_COMMIT_SECONDS = 0.005
# A quick commit adds one to the trust in the disk, and a slow one takes five away.
_FULL_TRUST = 30
# Among many threads, most commits seem slow on any disk. On a slow disk, all do.
_SLOW_IN_A_ROW = 20
_OWN_COMMITS_IN_A_ROW = 3


class Platform:
    # trio's clock ignores a wall clock that jumps, so long waits look again this often.
    longest_sleep = 5.0

    def __init__(self) -> None:
        self._storage_threads = StorageThreads()
        self._trust, self._slow_in_a_row = 0, 0
        self._last_writers: collections.deque[str] = collections.deque(maxlen=_OWN_COMMITS_IN_A_ROW)

    def now(self) -> float:
        return time.time()

    def new_id(self) -> str:
        return os.urandom(8).hex()

    def jitter(self) -> float:
        return random.random()

    async def in_storage_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self._storage_threads.run(functools.partial(function, *arguments))

    def may_commit_on_the_loop(self, session_id: str) -> bool:
        """For a small batch, when no other run is at work.

        A thread is there so that others need not wait for the disk. While the disk is quick, the
        hop costs more than the wait.
        """
        is_sure = self._trust == _FULL_TRUST and not self._storage_threads.under_way
        return is_sure and self._is_only_writer(session_id)

    def in_a_group(self, function: Callable[[], T], grouping: Grouping) -> Awaitable[T]:
        """For work that is likely to be short. While the disk is slow, it gets its own thread."""
        is_slow = self._slow_in_a_row >= _SLOW_IN_A_ROW
        return self._storage_threads.run(function, Grouping.NONE if is_slow else grouping)

    async def start_method(
        self, function: Callable[[], Any], is_likely_quick: bool, alone: str | None
    ) -> Answer:
        """For work that may never end, and so must take no slot from other sessions.

        `alone` is the session's id, if no other run is at work.
        """
        grouping = Grouping.COMPUTING if is_likely_quick else Grouping.NONE
        is_alone = alone is not None and self._is_only_writer(alone)
        return await self._storage_threads.start(function, grouping, is_alone=is_alone)

    @property
    def is_loop_standing(self) -> bool:
        """Whether a job that starts now has the process to itself, so that its time is its own."""
        return self._storage_threads.is_loop_standing

    def _is_only_writer(self, session_id: str) -> bool:
        return self._last_writers.count(session_id) == _OWN_COMMITS_IN_A_ROW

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
        began, is_first = time.perf_counter(), not file.exists
        file.commit(batch)
        # Making the file takes several syncs, so it says nothing of the disk.
        self.note_commit(batch, None if is_first else time.perf_counter() - began)

    def note_commit(self, batch: Batch, seconds: float | None) -> None:
        if seconds is not None:
            is_quick = seconds < _QUICK_COMMIT_SECONDS
            self._trust = min(_FULL_TRUST, self._trust + 1) if is_quick else max(0, self._trust - 5)
            self._slow_in_a_row = 0 if is_quick else self._slow_in_a_row + 1
        self._last_writers.append(batch.view.head.id)
