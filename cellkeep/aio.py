"""cellkeep for asyncio programs. The handles are the same; the runtime has a thread of its own."""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Iterable

from starlette.types import ASGIApp

import cellkeep
from cellkeep.actors.api.handles import Sessions
from cellkeep.actors.bridges.openers import AsyncioSessions, for_asyncio, started_beside
from cellkeep.store_sqlite.disk.archive import Archive, open_archive
from cellkeep.transport import wire
from cellkeep.transport.server.gate import Authenticate, Authorize
from cellkeep.transport.server.serving import FilePath

__all__ = ["Archive", "Sessions", "asgi", "connect", "open_archive", "open_runtime", "serve"]

open_runtime = for_asyncio(cellkeep.open_runtime)
connect = for_asyncio(cellkeep.connect)


@contextlib.asynccontextmanager
async def serve(
    runtime: Sessions,
    host: str = "127.0.0.1",
    port: int = wire.DEFAULT_PORT,
    *,
    token: str | None = None,
    allowed_origins: Iterable[str] = (),
    allowed_hosts: Iterable[str] = (),
    authorize: Authorize | None = None,
    tls_cert: FilePath | None = None,
    tls_key: FilePath | None = None,
) -> AsyncIterator[cellkeep.Server]:
    """Serve a runtime from `aio.open_runtime` while the block runs. See `cellkeep.serve`."""
    runtime, inner = _opened(runtime, "serve")
    start = functools.partial(
        cellkeep.serve,
        inner,
        host,
        port,
        token=token,
        allowed_origins=allowed_origins,
        allowed_hosts=allowed_hosts,
        authorize=authorize,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )
    async with started_beside(runtime, start) as server:
        yield server


def asgi(
    runtime: Sessions,
    *,
    authenticate: Authenticate,
    allowed_origins: Iterable[str] = (),
    recheck_seconds: float = 30,
) -> ASGIApp:
    """Every route of the server, with websockets and the inspector, to mount in your own app.

    authenticate: a plain or async function of Starlette's `HTTPConnection` and a session's id,
        which is `None` for routes that span sessions. It returns an `Access`, or `None` to refuse.
    allowed_origins: other sites whose pages may call it, with the user's cookies.
    recheck_seconds: the longest that a socket or a stream goes on once `authenticate` refuses it.
    """
    from cellkeep.transport.server.mounting import MountedApp

    runtime, inner = _opened(runtime, "asgi")
    if not callable(authenticate):
        raise cellkeep.InvalidRequestError(
            "authenticate takes a function of a connection and an id."
        )
    if not 0 < recheck_seconds < math.inf:
        raise cellkeep.InvalidRequestError("recheck_seconds takes a positive number.")
    return MountedApp(inner, runtime._portal, authenticate, allowed_origins, recheck_seconds)


def _opened(runtime: Sessions, name: str) -> tuple[AsyncioSessions, cellkeep.Runtime]:
    if not (isinstance(runtime, AsyncioSessions) and isinstance(runtime._inner, cellkeep.Runtime)):
        raise cellkeep.InvalidRequestError(f"aio.{name} takes what aio.open_runtime gives.")
    return runtime, runtime._inner
