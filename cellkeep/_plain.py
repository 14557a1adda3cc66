"""`open_runtime` and `connect` for scripts and threaded servers."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, ParamSpec

from cellkeep.actors.blocking import BlockingSessions
from cellkeep.actors.runtime.runtime import open_runtime
from cellkeep.actors.trio_thread import held_blocking
from cellkeep.transport.client.client import connect

P = ParamSpec("P")


def _blocking(
    opener: Callable[P, AbstractAsyncContextManager[Any]],
) -> Callable[P, AbstractContextManager[BlockingSessions]]:
    def blocking(*arguments: P.args, **named: P.kwargs) -> AbstractContextManager[BlockingSessions]:
        return held_blocking(lambda: opener(*arguments, **named))

    blocking.__doc__ = (
        f"`{opener.__name__}` for code with no event loop: use `with`, and no `await`."
    )
    return blocking


open_runtime_blocking = _blocking(open_runtime)
connect_blocking = _blocking(connect)
