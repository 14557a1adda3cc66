"""Applying a batch that may call users' methods, which may take any time, or never return.

Python cannot stop a thread. So a shutdown waits a little, and then leaves the thread behind. A
lock decides between the two outcomes: either the thread commits, or it never will.
"""

import math
import threading
from collections.abc import Callable

import trio

from cellkeep.actors.runtime.node.dependencies import Dependencies
from cellkeep.store_sqlite.disk.session_file import Batch, SessionFile

_SECONDS_AT_SHUTDOWN = 2.0


class AbandonedError(Exception):
    """The batch will never commit, and its thread still has the file."""


class MethodThread:
    def __init__(self, shared: Dependencies, session_id: str) -> None:
        self._shared = shared
        self._session_id = session_id
        self._patience = math.inf
        self._waiting = trio.CancelScope()
        self.was_abandoned = False

    def hurry(self) -> None:
        self._patience = _SECONDS_AT_SHUTDOWN
        self._waiting.deadline = trio.current_time() + self._patience

    async def run(
        self, file: SessionFile, apply: Callable[[], Batch], commit: Callable[[Batch], Batch]
    ) -> Batch:
        kernel, decided = self._shared.kernel, threading.Lock()

        def work() -> Batch:
            try:
                batch = apply()
            finally:
                if not decided.acquire(blocking=False):
                    file.close()
                    raise AbandonedError
            return commit(batch)

        await trio.lowlevel.checkpoint_if_cancelled()
        answer = kernel.platform.start_own_thread(work)
        try:
            with trio.move_on_after(self._patience) as self._waiting:
                # A little more than the limit, at which a query is stopped without any fuss.
                with trio.move_on_after(kernel.limits.method_seconds + 1):
                    await answer.wait()
                if not answer.is_given:
                    self._shared.observer.method_overran(self._session_id)
                    await answer.wait()
        finally:
            self.was_abandoned = decided.acquire(blocking=False)
            if not (self.was_abandoned or answer.is_given):
                with trio.CancelScope(shield=True):
                    await answer.wait()
        if self.was_abandoned:
            raise AbandonedError
        batch: Batch = answer.unwrap()
        return batch
