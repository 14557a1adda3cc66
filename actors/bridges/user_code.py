"""Calling the user's functions: async ones on the loop, plain ones in a thread."""

from __future__ import annotations

import functools
import inspect
import re
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import trio

from cellkeep.actors import logs
from cellkeep.actors.awaiting import resolved
from cellkeep.actors.bridges.portal import embedding_loop
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.store_sqlite.disk.forking import unless_forked
from cellkeep.store_sqlite.values.errors import describe

T = TypeVar("T")

_BLOCKING_SECONDS = 0.25
_NEEDS_ASYNCIO = re.compile("no (running|current) event loop|unrecognized yield message")


class contained:
    """Make `SystemExit`, a raised `KeyboardInterrupt` and the like ordinary errors of one run."""

    def __enter__(self) -> None:
        self._task = _current_task()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, Exception):
            return
        passing, foreign = BaseExceptionGroup("", [error]).split(lambda each: self._is_ours(each))
        if foreign is not None and passing is not None:
            raise passing from None
        if foreign is not None:
            raise RuntimeError(describe(error)) from error

    def _is_ours(self, error: BaseException) -> bool:
        if isinstance(error, KeyboardInterrupt):
            # A real Ctrl-C is raised by trio's signal handler, inside whatever code was running.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            return str(frame.f_globals.get("__name__")).startswith("trio.")
        # The garbage collector closes an abandoned coroutine from outside its task.
        is_closing = isinstance(error, GeneratorExit) and _current_task() is not self._task
        return is_closing or isinstance(error, trio.Cancelled)


def _current_task() -> trio.lowlevel.Task | None:
    return trio.lowlevel.current_task() if trio.lowlevel.in_trio_task() else None


def is_async(function: Any) -> bool:
    target = getattr(function, "func", function)
    return inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(type(target).__call__)


def needs_asyncio(error: BaseException) -> bool:
    """Whether it is what code that was written for asyncio raises on trio."""
    return bool(_NEEDS_ASYNCIO.search(describe(error)))


async def on_asyncio(kernel: Kernel, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Call an async function that was written for asyncio."""
    # Programs that never use asyncio are spared loading it.
    from cellkeep.actors.bridges.asyncio_loop import run_on_asyncio

    with kernel.platform.working_elsewhere():
        return await run_on_asyncio(kernel, function)


async def on_the_program_s_loop(kernel: Kernel, returned: Any) -> Any:
    """What a callback returned, awaited on asyncio if the program uses that, and else on trio."""
    if inspect.isawaitable(returned) and embedding_loop.get() is not None:
        return await on_asyncio(kernel, functools.partial(resolved, returned))
    return await resolved(returned)


async def _no_check() -> None:
    pass


async def call(
    kernel: Kernel,
    session_id: str,
    name: str,
    function: Callable[[], Any],
    before_start: Callable[[], Awaitable[None]] = _no_check,
) -> Any:
    """`before_start` runs last thing before the function, after any wait for a thread."""
    with contained():
        if is_async(function):
            await before_start()
            result = function()
        else:
            threads = kernel.services.limiter(("threads", session_id), kernel.limits.tool_threads)
            slot = _ThreadSlot(threads, before_start)
            # In a tuple, since trio refuses the coroutine that a plain decorator may pass on.
            (result,) = await kernel.platform.in_user_thread(
                lambda: (unless_forked(function),), slot
            )
        return await watched(result, session_id, name) if inspect.iscoroutine(result) else result


class _ThreadSlot:
    """The limiter that trio takes before it starts a thread, and gives back when that ends."""

    def __init__(
        self, limiter: trio.CapacityLimiter, before_start: Callable[[], Awaitable[None]]
    ) -> None:
        self._limiter = limiter
        self._before_start = before_start

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        await self._limiter.acquire_on_behalf_of(borrower)
        try:
            await self._before_start()
        except BaseException:
            self._limiter.release_on_behalf_of(borrower)
            raise

    def release_on_behalf_of(self, borrower: object) -> None:
        self._limiter.release_on_behalf_of(borrower)


class _Watched:
    """Awaits a coroutine, and names it in the log if it keeps the loop to itself."""

    def __init__(self, coroutine: Any, session_id: str, name: str) -> None:
        self._coroutine, self._session_id, self._name = coroutine, session_id, name
        self.close = coroutine.close

    def __getattr__(self, name: str) -> Any:
        """So that whoever asks what a task awaits sees through this."""
        return getattr(self._coroutine, name)

    def __await__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        box, value = [value], None  # An exception's traceback would hold this frame, and so itself.
        return self._resume(self._coroutine.send, box)

    def throw(self, error: Any, *_: object) -> Any:
        box, error = [error], None
        return self._resume(self._coroutine.throw, box)

    def _resume(self, resume: Callable[[Any], Any], value: list[Any]) -> Any:
        began = time.perf_counter()
        try:
            return unless_forked(resume, value.pop())
        finally:
            if (held := time.perf_counter() - began) > _BLOCKING_SECONDS:
                logs.about(self._session_id).warning(
                    "%s blocked every session for %.1f s. Make it a plain function, which runs"
                    " in a thread, or in a workflow move what blocks into a plain step.",
                    self._name,
                    held,
                )


def watched(coroutine: Any, session_id: str, name: str) -> Awaitable[Any]:
    return _Watched(coroutine, session_id, name)
