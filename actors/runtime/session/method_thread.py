"""Applying a batch that may call users' methods, which may take any time, or never return.

Python cannot stop a thread. So a shutdown waits a little, and then leaves the thread behind. That
is safe, because the thread only applies the batch, and the actor commits it.
"""

import math
import threading
import time
from collections.abc import Callable

import trio

from cellkeep.actors.runtime.node.dependencies import Dependencies
from cellkeep.actors.runtime.session.mailbox import Answer
from cellkeep.store_sqlite.disk.session_file import Batch, SessionFile

_SECONDS_AT_SHUTDOWN = 2.0
# After a batch that took longer, the session's batches get threads of their own for a while.
_QUICK_SECONDS, _SECONDS_APART = 0.01, 1.0


class AbandonedError(Exception):
    """The batch will never commit, and its thread still has the file."""


class MethodThread:
    def __init__(self, shared: Dependencies, session_id: str) -> None:
        self._shared = shared
        self._session_id = session_id
        self._patience = math.inf
        self._waiting: trio.CancelScope | None = None
        self._apart_until = 0.0
        self.was_abandoned = False

    @property
    def is_quick(self) -> bool:
        return time.perf_counter() >= self._apart_until

    def hurry(self) -> None:
        self._patience = _SECONDS_AT_SHUTDOWN
        if self._waiting is not None:
            self._waiting.deadline = trio.current_time() + self._patience

    async def run(self, file: SessionFile, apply: Callable[[], Batch], is_alone: bool) -> Batch:
        # Whoever takes this lock first decides who closes the file.
        kernel, decided = self._shared.kernel, threading.Lock()

        def work() -> Batch:
            began, is_timed = time.perf_counter(), kernel.platform.is_loop_standing
            try:
                return apply()
            finally:
                if is_timed and (now := time.perf_counter()) - began > _QUICK_SECONDS:
                    self._apart_until = now + _SECONDS_APART
                if not decided.acquire(blocking=False):
                    file.close()

        alone = self._session_id if is_alone else None
        answer = await kernel.platform.start_method(work, self.is_quick, alone)
        try:
            if not answer.is_given:
                await self._wait(answer)
        finally:
            self.was_abandoned = decided.acquire(blocking=False)
        if self.was_abandoned:
            raise AbandonedError
        batch: Batch = answer.unwrap() if answer.is_given else await answer.outcome()
        return batch

    async def _wait(self, answer: Answer) -> None:
        # A little more than the limit, at which a query is stopped without any fuss.
        patience = min(self._patience, self._shared.kernel.limits.method_seconds + 1)
        with trio.move_on_after(patience) as self._waiting:
            await answer.wait()
        if not answer.is_given and self._patience == math.inf:
            self._shared.observer.method_overran(self._session_id)
            with trio.CancelScope() as self._waiting:
                await answer.wait()
