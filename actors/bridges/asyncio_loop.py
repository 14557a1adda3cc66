"""Running users' asyncio code from trio."""

import asyncio
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import trio

from cellkeep.actors.bridges.portal import Portal, embedding_loop
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.disk import forking

T = TypeVar("T")

_THREADS = 256
_SECONDS_TO_END = 3


async def run_on_asyncio(kernel: Kernel, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run on the embedding program's loop, where its pools live, or else on one of our own."""
    loop = embedding_loop.get() or await kernel.services.get(
        "asyncio", lambda: _own_loop(kernel.platform)
    )
    finished, token = trio.Event(), trio.lowlevel.current_trio_token()

    future = asyncio.run_coroutine_threadsafe(contained(function), loop)
    future.add_done_callback(lambda _: Portal(token).call_soon(finished.set))
    try:
        await finished.wait()
    finally:
        if not loop.is_closed():
            future.cancel()
    return future.result()


async def contained(function: Callable[[], Awaitable[T]]) -> T:
    """asyncio would stop its whole loop for these."""
    process = os.getpid()
    try:
        try:
            return await function()
        finally:
            if os.getpid() != process:
                forking.end_child(sys.exception())
    except SystemExit as error:
        raise RuntimeError(f"The function called exit({error.code!r}).") from error
    except (KeyboardInterrupt, GeneratorExit) as error:
        if threading.current_thread() is threading.main_thread():
            raise  # On the embedding program's loop, it may be a real Ctrl-C.
        raise RuntimeError(f"The function raised {error!r}.") from error


@contextlib.asynccontextmanager
async def _own_loop(platform: Platform) -> AsyncIterator[asyncio.AbstractEventLoop]:
    loop, closing, tasks_ended = asyncio.new_event_loop(), asyncio.Event(), threading.Event()
    # Every session's plain graph nodes and tools share these, and asyncio's own limit is about 6.
    loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(_THREADS, "cellkeep-asyncio"))

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(closing.wait())
            runner.run(_end_other_tasks())
            tasks_ended.set()

    threading.Thread(target=run, name="cellkeep-asyncio", daemon=True).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(closing.set)
        # The next runtime may share an object that they are still closing, such as an MCP client.
        with trio.CancelScope(shield=True), platform.working_elsewhere():
            await trio.to_thread.run_sync(tasks_ended.wait, _SECONDS_TO_END)


async def _end_other_tasks() -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
