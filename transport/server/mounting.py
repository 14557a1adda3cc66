"""The app inside an asyncio program's own server.

Each request crosses to the runtime's trio thread. Its `receive`, its `send` and the program's
`authenticate` cross back, and run with the context variables of the request.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import urllib.parse
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

import trio
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount
from starlette.types import Message, Receive, Scope, Send

from cellkeep.actors.awaiting import resolved
from cellkeep.actors.bridges.portal import AsyncioPortal
from cellkeep.actors.bridges.user_code import is_async
from cellkeep.actors.logs import log
from cellkeep.actors.opening import Runtime
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    ForbiddenError,
    OverloadedError,
    TransportError,
    UnauthorizedError,
)
from cellkeep.transport import wire
from cellkeep.transport.access import Access, Grant, grant_of
from cellkeep.transport.server import sockets
from cellkeep.transport.server.app import build_app
from cellkeep.transport.server.gate import Authenticate, Gate, bearer_in
from cellkeep.transport.server.responses import error_response

T = TypeVar("T")

_EXCHANGE = "cellkeep.exchange"
# A request whose client has gone may still be on its way to the mailbox.
_SECONDS_AFTER_HANG_UP = 2
_REFUSALS: dict[int, type[CellkeepError]] = {401: UnauthorizedError, 429: OverloadedError}


class MountedApp:
    def __init__(
        self,
        runtime: Runtime,
        portal: AsyncioPortal,
        authenticate: Authenticate,
        allowed_origins: Iterable[str],
        recheck_seconds: float,
    ) -> None:
        self.portal, self.authenticate = portal, authenticate
        self.gate = Gate.for_a_mount(runtime, _identify, allowed_origins, recheck_seconds)
        self.app = build_app(self.gate)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            while (kind := (await receive())["type"]) != "lifespan.shutdown":
                await send({"type": f"{kind}.complete"})
            await send({"type": "lifespan.shutdown.complete"})
        else:
            await _Exchange(self._newest(scope), scope, receive, send).run()

    def _newest(self, scope: Scope) -> "MountedApp":
        """A lifespan that runs again, as in tests, mounts its runtime behind the closed one."""
        mounts = [
            each for each in getattr(scope.get("app"), "routes", ()) if isinstance(each, Mount)
        ]
        paths = {each.path for each in mounts if each.app is self}
        apps = [each.app for each in mounts if each.path in paths]
        return [self, *(app for app in apps if isinstance(app, MountedApp))][-1]


async def _identify(connection: HTTPConnection, session_id: str | None) -> Grant:
    exchange: _Exchange = connection.scope[_EXCHANGE]
    return await exchange.on_asyncio(functools.partial(exchange.grant_for, session_id))


def _prefix_and_path(scope: Scope) -> tuple[str, str]:
    """Starlette leaves the prefix on the path. Litestar takes it off, and adds a final slash."""
    prefix, path = scope.get("root_path", "").rstrip("/"), scope["path"]
    asked = urllib.parse.unquote_to_bytes((scope.get("raw_path") or b"").partition(b"?")[0])
    if f"{path}/".startswith(f"{prefix}/"):
        path = path[len(prefix) :]
    if asked and not asked.endswith(b"/"):
        path = path.removesuffix("/")
    if not prefix and asked.endswith(path.encode(errors="replace")):
        return urllib.parse.quote(asked.removesuffix(path.encode(errors="replace"))), path
    return urllib.parse.quote(prefix), path


class _Exchange:
    """One request, or one websocket."""

    def __init__(self, mount: MountedApp, scope: Scope, receive: Receive, send: Send) -> None:
        self._mount, self._scope, self._receive, self._send = mount, scope, receive, send
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._received = asyncio.Queue[Message](1)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._has_answered = self._is_over = False
        self._refusal_s_headers: Mapping[str, str] = {}
        self._life, self._sending = trio.CancelScope(), trio.StrictFIFOLock()

    # On asyncio.

    async def run(self) -> None:
        scope, (prefix, path) = self._scope, _prefix_and_path(self._scope)
        if not path and scope["type"] == "http":
            await RedirectResponse(f"{prefix}/")(scope, self._receive, self._send)
            return
        names = ("type", "method", "raw_path", "query_string", "subprotocols", "extensions")
        inner = {name: scope[name] for name in names if scope.get(name) is not None}
        inner |= {"path": path, "headers": list(scope["headers"]), _EXCHANGE: self}
        inner |= {wire.PREFIX: prefix, "asgi": {"version": "3.0", "spec_version": "2.4"}}
        self._tasks.add(asyncio.create_task(self._read()))
        try:
            await self._mount.portal.run(functools.partial(self._serve, inner))
            if not self._has_answered and scope["type"] == "http":
                # The client has gone, but some middleware takes no answer for a bug.
                await Response(status_code=499)(scope, self._receive, self._send)
        except TransportError as closed:
            await self._refuse(TransportError(closed.message, cause="closed", retryable=True))
        finally:
            self._is_over = True
            for task in self._tasks:
                task.cancel()

    async def _refuse(self, error: CellkeepError) -> None:
        if not self._has_answered and self._scope["type"] == "http":
            await error_response(error)(self._scope, self._receive, self._send)
        elif not self._has_answered:
            await sockets.refuse(self._scope, self._send, error)

    async def _read(self) -> None:
        """It reads ahead by one message, to see a client hang up on a stream."""
        kind = ""
        while not kind.endswith(".disconnect"):
            try:
                message = await self._receive()
            except Exception:
                message = {"type": f"{self._scope['type']}.disconnect"}
            if (kind := message["type"]) == "http.disconnect":
                self._mount.portal.call_soon(self._note_hang_up)
            await self._received.put(message)

    async def _write(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(raw=list(message["headers"]))
            headers.update({"x-content-type-options": "nosniff", **self._refusal_s_headers})
            message = {**message, "headers": headers.raw}
        self._has_answered = True
        try:
            await self._send(message)
        except Exception as error:  # Each server has its own, for a client that has gone.
            raise trio.BrokenResourceError from error

    async def grant_for(self, session_id: str | None) -> Grant:
        authenticate, connection = self._mount.authenticate, self._connection()
        try:
            if is_async(authenticate):
                access = await resolved(authenticate(connection, session_id))
            else:
                access = await resolved(
                    await asyncio.to_thread(authenticate, connection, session_id)
                )
            if not isinstance(access, Access | None):
                raise TypeError(f"it must return an Access or None, not {type(access).__name__}")
        except (UnauthorizedError, ForbiddenError):
            raise
        except Exception as error:
            if isinstance(error, HTTPException) and 400 <= error.status_code < 500:
                self._refusal_s_headers = error.headers or {}
                kind = _REFUSALS.get(error.status_code, ForbiddenError)
                raise kind(str(error.detail), cause="authenticate") from None
            log.exception("authenticate failed, so a request was refused.")
            message = "The server could not check who you are. Its log says why."
            raise CellkeepError(message, cause="authenticate", retryable=True) from None
        if access is None:
            raise UnauthorizedError("Sign in as a user who may open this.", cause="authenticate")
        return grant_of(access, session_id)

    def _connection(self) -> HTTPConnection:
        """A browser's socket carries its token in a subprotocol. The app sees the usual header."""
        given = HTTPConnection(self._scope)
        if "authorization" in given.headers or (token := bearer_in(given.headers)) is None:
            return given
        header = b"authorization", f"Bearer {token}".encode(errors="replace")
        return HTTPConnection({**self._scope, "headers": [*self._scope["headers"], header]})

    def _start(self, job: Callable[[], Awaitable[T]], future: concurrent.futures.Future[T]) -> None:
        async def work() -> None:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                try:
                    result = await job()
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)

        def cancel_too(_: object) -> None:
            if future.cancelled():
                with contextlib.suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(task.cancel)

        if self._is_over:
            future.cancel()
            return
        self._tasks.add(task := asyncio.create_task(work()))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: future.cancel())
        future.add_done_callback(cancel_too)

    # On trio.

    async def _serve(self, scope: Scope) -> None:
        gate = self._mount.gate
        gate.metrics.connections += 1
        try:
            with self._life:
                await self._mount.app(scope, self._receive_here, self._send_here)
        except* (trio.BrokenResourceError, trio.TooSlowError):
            pass
        finally:
            gate.metrics.connections -= 1

    def _note_hang_up(self) -> None:
        self._life.deadline = trio.current_time() + _SECONDS_AFTER_HANG_UP

    async def _receive_here(self) -> Message:
        if self._scope["type"] == "websocket":
            return await self.on_asyncio(self._received.get)
        with trio.fail_after(self._mount.gate.host.limits.stall_seconds):
            return await self.on_asyncio(self._received.get)

    async def _send_here(self, message: Message) -> None:
        async with self._sending:
            with trio.fail_after(3 * self._mount.gate.host.limits.stall_seconds):
                await self.on_asyncio(functools.partial(self._write, message))

    async def on_asyncio(self, job: Callable[[], Awaitable[T]]) -> T:
        future, ended = concurrent.futures.Future[T](), trio.Event()
        future.add_done_callback(lambda _: self._mount.portal.call_soon(ended.set))
        try:
            self._loop.call_soon_threadsafe(self._start, job, future, context=self._context)
        except RuntimeError:  # The loop has closed.
            future.cancel()
        try:
            await ended.wait()
        finally:
            future.cancel()
        if future.cancelled():
            raise trio.BrokenResourceError
        return future.result()
