"""A platform with no storage threads, a clock that follows trio's, and crashes on demand."""

import concurrent.futures
import contextlib
import gc
import random
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import trio
import trio.testing

from cellkeep.actors.runtime.node.storage_threads import Grouping
from cellkeep.actors.runtime.platform import Platform
from cellkeep.actors.runtime.session.mailbox import Answer
from cellkeep.store_sqlite.disk.session_file import Batch, SessionFile

T = TypeVar("T")

_NEW_YEAR_2030 = 1_893_456_000.0
# How long, in real seconds, a tool's thread may work before virtual time moves on without it.
_THREAD_PATIENCE = 0.25


class _ExcuseCollections(trio.abc.Instrument):
    """A full garbage collection can stop a thread for long, so the wait for it starts again."""

    def start(self) -> None:
        self._is_collecting = self._has_collected = False
        gc.callbacks.append(self._note)
        trio.lowlevel.add_instrument(self)

    def stop(self) -> None:
        gc.callbacks.remove(self._note)
        trio.lowlevel.remove_instrument(self)

    def _note(self, phase: str, details: dict[str, int]) -> None:
        if details["generation"] == 2:
            self._is_collecting, self._has_collected = phase == "start", True

    def after_io_wait(self, timeout: float) -> None:
        if self._has_collected:
            self._has_collected = self._is_collecting  # Finalizers let trio run in the midst of it.
            trio.lowlevel.spawn_system_task(trio.lowlevel.checkpoint)  # Trio is then not idle.


class VirtualPlatform(Platform):
    longest_sleep = float("inf")

    def __init__(self, seed: int | None = None) -> None:
        super().__init__()
        self.commits = 0
        self.crash_plan: tuple[int, str] | None = None
        self.halt: Callable[[], None] = lambda: None
        self._random = random.Random(seed)
        self._clock = trio.lowlevel.current_clock()  # Threads ask for the time too.
        self._offset = _NEW_YEAR_2030 - trio.current_time()
        self._tool_threads = 0
        self._usual_threshold = 0.0
        self._excuse = _ExcuseCollections()

    def now(self) -> float:
        return self._clock.current_time() + self._offset

    def new_id(self) -> str:
        return f"{self._random.getrandbits(64):016x}"

    def jitter(self) -> float:
        return self._random.random()

    async def in_storage_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        await trio.lowlevel.checkpoint()
        try:
            return function(*arguments)
        finally:
            await trio.lowlevel.checkpoint()

    def in_a_group(self, function: Callable[[], T], grouping: Grouping) -> Awaitable[T]:
        return self.in_storage_thread(function)

    async def start_method(
        self, function: Callable[[], Any], is_likely_quick: bool, alone: str | None
    ) -> Answer:
        answer = Answer()
        try:
            answer.give(function())
        except Exception as error:
            answer.give(error)
        return answer

    def wait_from_thread(
        self, function: Callable[[], Awaitable[T]], token: trio.lowlevel.TrioToken
    ) -> T:
        # What would be a thread is the loop itself here, so the function gets another loop.
        clock = trio.testing.MockClock(autojump_threshold=0)
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: trio.run(function, clock=clock)).result()

    @contextlib.contextmanager
    def working_elsewhere(self) -> Iterator[None]:
        if not isinstance(clock := self._clock, trio.testing.MockClock):
            yield
            return
        if not self._tool_threads:
            self._usual_threshold = clock.autojump_threshold
            clock.autojump_threshold = max(self._usual_threshold, _THREAD_PATIENCE)
            self._excuse.start()
        self._tool_threads += 1
        try:
            yield
        finally:
            self._tool_threads -= 1
            if not self._tool_threads:
                clock.autojump_threshold = self._usual_threshold
                self._excuse.stop()

    def commit(self, file: SessionFile, batch: Batch) -> None:
        if self.crash_plan != (self.commits + 1, "before"):
            file.commit(batch)
            self.commits += 1
            if self.crash_plan != (self.commits, "after"):
                return
        self.crash_plan = None
        self.halt()
