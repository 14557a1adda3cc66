"""`open_runtime` and `connect` for programs that do not run trio: each gets a trio thread."""

import concurrent.futures
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, ParamSpec

import trio

from cellkeep.actors.api.handles import Sessions
from cellkeep.actors.bridges.blocking import BlockingSessions
from cellkeep.actors.bridges.bridged_backend import BridgedBackend
from cellkeep.actors.bridges.portal import AsyncioPortal, Portal, embedding_loop
from cellkeep.actors.bridges.trio_thread import TrioThread

P = ParamSpec("P")


def for_blocking(
    opener: Callable[P, AbstractAsyncContextManager[Any]],
) -> Callable[P, AbstractContextManager[BlockingSessions]]:
    @contextlib.contextmanager
    def blocking(*arguments: P.args, **named: P.kwargs) -> Iterator[BlockingSessions]:
        thread = TrioThread(lambda: opener(*arguments, **named))
        try:
            sessions, token = thread.entered.result()
            yield BlockingSessions(Sessions(BridgedBackend(sessions._backend, Portal(token))))
        finally:
            thread.leave()
            thread.exited.result()

    usage = f"`{opener.__name__}` for code with no event loop: use `with`, and no `await`."
    returns = AbstractContextManager[BlockingSessions]
    _describe(blocking, opener, f"{opener.__name__}_blocking", usage, returns)
    return blocking


def for_asyncio(
    opener: Callable[P, AbstractAsyncContextManager[Any]],
) -> Callable[P, AbstractAsyncContextManager[Sessions]]:
    @contextlib.asynccontextmanager
    async def bridged(*arguments: P.args, **named: P.kwargs) -> AsyncIterator[Sessions]:
        import asyncio  # Programs that never use asyncio are spared loading it.

        loop = asyncio.get_running_loop()

        @contextlib.asynccontextmanager
        async def open_there() -> AsyncIterator[Sessions]:
            embedding_loop.set(loop)
            async with opener(*arguments, **named) as inner:
                yield inner

        thread = TrioThread(open_there)
        try:
            inner, token = await asyncio.wrap_future(thread.entered)
            yield AsyncioSessions(inner, AsyncioPortal(token))
        finally:
            thread.leave()
            await asyncio.wrap_future(thread.exited)

    usage = f"`cellkeep.{opener.__name__}` for asyncio."
    _describe(bridged, opener, opener.__name__, usage, AbstractAsyncContextManager[Sessions])
    return bridged


class AsyncioSessions(Sessions):
    """A runtime or a client, as an asyncio program holds it."""

    def __init__(self, inner: Sessions, portal: AsyncioPortal) -> None:
        super().__init__(BridgedBackend(inner._backend, portal))
        self._inner, self._portal = inner, portal


@contextlib.asynccontextmanager
async def started_beside(
    sessions: AsyncioSessions, function: Callable[..., Awaitable[None]]
) -> AsyncIterator[Any]:
    """`nursery.start(function)` in the sessions' trio thread, for as long as the block runs."""
    import asyncio

    started = concurrent.futures.Future[Any]()
    started.set_running_or_notify_cancel()

    async def keep_running() -> None:
        async with trio.open_nursery() as nursery:
            try:
                started.set_result(await nursery.start(function))
            except Exception as error:
                started.set_exception(error)

    running = asyncio.create_task(sessions._portal.run(keep_running))
    try:
        yield await asyncio.wrap_future(started)
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


def _describe(wrapper: Any, opener: Any, name: str, usage: str, returns: Any) -> None:
    """Have `help()` and `inspect.signature` show the arguments that the wrapper passes on."""
    wrapper.__name__ = wrapper.__qualname__ = name
    wrapper.__doc__ = f"{usage}\n\n{inspect.getdoc(opener)}"
    wrapper.__signature__ = inspect.signature(opener).replace(return_annotation=returns)
