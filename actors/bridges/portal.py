"""Running async functions on the trio loop from somewhere else: a thread, or asyncio."""

import concurrent.futures
import contextlib
import contextvars
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from cellkeep.store_sqlite.values.errors import TransportError

T = TypeVar("T")

# The asyncio loop of the program that opened the runtime, if it has one.
embedding_loop = contextvars.ContextVar[Any]("loop", default=None)


def is_on_asyncio() -> bool:
    try:
        return bool(sys.modules["asyncio"].get_running_loop())
    except (KeyError, RuntimeError):
        return False


class Portal:
    """Runs async functions on a trio loop for another thread, which blocks until they end."""

    def __init__(self, token: trio.lowlevel.TrioToken) -> None:
        self._token = token

    def call_soon(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function)

    def start_soon(self, work: Callable[[], Awaitable[None]]) -> None:
        """Start work that raises nothing, unless the loop is closing."""

        def start() -> None:
            with contextlib.suppress(RuntimeError):
                self.spawn(work)

        self.call_soon(start)

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        future, scope = concurrent.futures.Future[T](), trio.CancelScope()
        closed = self.closed_error()

        async def work() -> None:
            try:
                with scope:
                    future.set_result(await function())
            except Exception as error:
                future.set_exception(error)
            finally:
                if not future.done():
                    future.set_exception(closed)

        def start() -> None:
            try:
                self.spawn(work)
            except RuntimeError:
                future.set_exception(closed)

        future.set_running_or_notify_cancel()
        try:
            self._token.run_sync_soon(start)
            return await self.wait(future)
        except trio.RunFinishedError:
            raise closed from None
        finally:
            if not future.done():
                self.call_soon(scope.cancel)

    def closed_error(self) -> BaseException:
        return TransportError("The runtime or client has closed.", cause="closed")

    def spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        trio.lowlevel.spawn_system_task(work)

    async def wait(self, future: concurrent.futures.Future[T]) -> T:
        return future.result()


class AsyncioPortal(Portal):
    """The caller is an asyncio task. Cancelling it cancels the work."""

    async def wait(self, future: concurrent.futures.Future[T]) -> T:
        import asyncio  # Programs that never use asyncio are spared loading it.

        return await asyncio.wrap_future(future)
