"""cellkeep for asyncio programs. The handles are the same; the runtime has a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, ParamSpec

import trio

import cellkeep
from cellkeep.actors.asyncio_side import AsyncioPortal
from cellkeep.actors.bridge import BridgedBackend
from cellkeep.actors.handles import Sessions
from cellkeep.actors.runtime.host import embedding_loop
from cellkeep.actors.trio_thread import TrioThread
from cellkeep.store_sqlite.disk.archive import Archive, open_archive

__all__ = ["Archive", "Sessions", "connect", "open_archive", "open_runtime", "serve"]

_P = ParamSpec("_P")


class _Bridged(Sessions):
    def __init__(self, inner: Sessions, portal: AsyncioPortal) -> None:
        super().__init__(BridgedBackend(inner._backend, portal))
        self._inner, self._portal = inner, portal


def _for_asyncio(
    opener: Callable[_P, AbstractAsyncContextManager[Any]],
) -> Callable[_P, AbstractAsyncContextManager[Sessions]]:
    @contextlib.asynccontextmanager
    async def bridged(*arguments: _P.args, **named: _P.kwargs) -> AsyncIterator[Sessions]:
        loop = asyncio.get_running_loop()

        @contextlib.asynccontextmanager
        async def open_there() -> AsyncIterator[Sessions]:
            embedding_loop.set(loop)
            async with opener(*arguments, **named) as inner:
                yield inner

        thread = TrioThread(open_there)
        try:
            inner, token = await asyncio.wrap_future(thread.entered)
            yield _Bridged(inner, AsyncioPortal(token))
        finally:
            thread.leave()
            await asyncio.wrap_future(thread.exited)

    bridged.__doc__ = opener.__doc__
    return bridged


open_runtime = _for_asyncio(cellkeep.open_runtime)
connect = _for_asyncio(cellkeep.connect)


@contextlib.asynccontextmanager
async def serve(runtime: Sessions, **options: Any) -> AsyncIterator[cellkeep.Server]:
    """Serve a runtime from `aio.open_runtime` while the block runs. See `cellkeep.serve`."""
    if not (isinstance(runtime, _Bridged) and isinstance(runtime._inner, cellkeep.Runtime)):
        raise cellkeep.InvalidRequestError("aio.serve takes what aio.open_runtime gives.")
    started = concurrent.futures.Future[cellkeep.Server]()
    started.set_running_or_notify_cancel()
    start = functools.partial(cellkeep.serve, runtime._inner, **options)

    async def keep_serving() -> None:
        async with trio.open_nursery() as nursery:
            try:
                started.set_result(await nursery.start(start))
            except Exception as error:
                started.set_exception(error)

    serving = asyncio.create_task(runtime._portal.run(keep_serving))
    try:
        yield await asyncio.wrap_future(started)
    finally:
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)
