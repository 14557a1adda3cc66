"""A nursery for context managers that yield to the user's code."""

import contextlib
from collections.abc import AsyncIterator

import trio

from cellkeep.store_sqlite.values.errors import InvalidRequestError


@contextlib.asynccontextmanager
async def open_background(*, waits: bool = False) -> AsyncIterator[trio.Nursery]:
    """Unless it `waits`, cancel the tasks when the body ends. A lone exception loses its group."""
    if not trio.lowlevel.in_trio_task():
        raise InvalidRequestError("This runs on trio. Under asyncio, use the one in cellkeep.aio.")
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            if not waits:
                nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        lone = group.exceptions[0]
    else:
        return
    try:
        raise lone
    finally:
        del lone  # Its traceback holds this frame.
