"""The way from a framework's threads to its run.

Whatever is posted happens on the trio loop, in order. Writes gather until someone waits for them,
or for a moment at most, and then share one commit. If a commit fails, the run fails, however the
framework treats errors: it sees only that it was cancelled.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import trio

from cellkeep.actors.bridges.portal import Portal, is_on_asyncio
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.rules.runs import mirroring
from cellkeep.store_sqlite.rules.runs.mirroring import Write
from cellkeep.store_sqlite.rules.transcript import framework_history

T = TypeVar("T")
Action = Callable[..., Awaitable[None] | None]
Job = Callable[[], Awaitable[T]]

_LONGEST_DELAY = 0.02
_LARGE_BYTES = 64 * 1024


class Link:
    """Make it on the trio loop, and keep `serve` running there."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self.after_commit: Callable[[], None] = lambda: None
        self._portal = Portal(trio.lowlevel.current_trio_token())
        self._lock = threading.Lock()
        self._inbox: collections.deque[Action] = collections.deque()
        self._unanswered: set[concurrent.futures.Future[Any]] = set()
        self._is_idle = self._is_closed = False
        self._wakes_at = math.inf
        self._idling = trio.CancelScope()
        self._writes: list[Write] = []
        self._rows: list[framework_history.Row] = []
        self._bytes = 0
        self._due = math.inf

    # From any thread.

    def post(self, action: Action, *arguments: Any) -> None:
        """Waking trio costs more than a piece of text does, so asyncio first ends its round."""
        self._post(functools.partial(action, *arguments), 0)

    def post_write(self, action: Action, *arguments: Any) -> None:
        """`post`, for what nobody sees before the next commit."""
        self._post(functools.partial(action, *arguments), _LONGEST_DELAY)

    def _post(self, action: Action, delay: float) -> None:
        now, loop = time.monotonic(), asyncio.get_running_loop() if is_on_asyncio() else None
        with self._lock:
            if self._is_closed:
                return
            self._inbox.append(action)
            if not self._is_idle:
                return
            if loop is not None and now + delay < self._wakes_at:
                self._wakes_at = now + delay
                _ = loop.call_later(delay, self._wake) if delay else loop.call_soon(self._wake)
        # The second case is code that blocks asyncio's loop.
        if loop is None or now > self._wakes_at + _LONGEST_DELAY:
            self._wake()

    def _wake(self) -> None:
        with self._lock:
            self._wakes_at = math.inf
            if not (self._is_idle and self._inbox):
                return
            self._is_idle = False
        self._portal.call_soon(lambda: self._idling.cancel())

    async def call(self, job: Job[T]) -> T:
        return await asyncio.wrap_future(self._start(job))

    def call_from_thread(self, job: Job[T]) -> T:
        return self._start(job).result()

    def _start(self, job: Job[T]) -> concurrent.futures.Future[T]:
        future = concurrent.futures.Future[T]()

        async def answer() -> None:
            result = await job()
            self._unanswered.discard(future)
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                future.set_result(result)

        self._unanswered.add(future)
        self.post_write(answer)
        self._wake()
        if self._is_closed:
            future.cancel()
        return future

    # On the trio loop.

    def stage(self, rule: Callable[..., object], *arguments: Any, size: int = 0) -> None:
        """Have the next commit apply `rule(tx, *arguments)`."""
        self._writes.append(lambda tx: rule(tx, *arguments))
        self._note_staged(size)

    def stage_rows(self, rows: Iterable[framework_history.Row]) -> None:
        for row in rows:
            self._rows.append(row)
            self._note_staged(len(row.body))

    async def commit(self, ending: Write | None = None) -> None:
        writes, rows, size = self._writes, self._rows, self._bytes
        self._writes, self._rows, self._bytes, self._due = [], [], 0, math.inf
        if writes or rows or ending:
            commit = self.port.commit_large if size > _LARGE_BYTES else self.port.commit
            await commit(mirroring.apply, writes, rows, ending)
            self.after_commit()

    async def serve(self) -> None:
        try:
            while True:
                await self.catch_up()
                self._idling = trio.CancelScope(deadline=self._due)
                with self._lock:
                    self._is_idle = not self._inbox
                with self._idling:
                    await (trio.sleep_forever() if self._is_idle else trio.lowlevel.checkpoint())
                if trio.current_time() >= self._due:
                    await self.catch_up()
                    await self.commit()
        finally:
            with self._lock:
                self._is_closed = True
            self._inbox.clear()
            for future in list(self._unanswered):
                future.cancel()

    async def catch_up(self) -> None:
        # Only what is there now, so that a fast model cannot keep the loop to itself.
        for _ in range(len(self._inbox)):
            if (waiting := self._inbox.popleft()()) is not None:
                await waiting

    def _note_staged(self, size: int) -> None:
        self._bytes += size
        self._due = min(self._due, trio.current_time() + _LONGEST_DELAY)
