"""One TCP connection: h11 reads each request, and hands it to the ASGI app, or to `upgrade`."""

import contextlib
import email.utils
import functools
import http
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import h11
import trio
from starlette.datastructures import Headers
from starlette.types import ASGIApp

from cellkeep.actors.background import open_background
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.transport.server import request_heads
from cellkeep.transport.server.responses import error_response

AsgiMessage = MutableMapping[str, Any]
# It gets the request's scope, its head as it came, and what followed that.
Upgrade = Callable[[AsgiMessage, bytes, bytes], Awaitable[None]]

_LARGEST_HEAD = 64 * 1024
_READ_SIZE = 64 * 1024
_LINGER_SECONDS = 2


class Connection:
    def __init__(
        self, stream: trio.abc.Stream, app: ASGIApp, upgrade: Upgrade, stall_seconds: float
    ) -> None:
        self._stream = stream
        self._app = app
        self._upgrade = upgrade
        self._stall_seconds = stall_seconds
        self._http = h11.Connection(h11.SERVER, _LARGEST_HEAD)
        self._method = b""
        self._unsent = b""
        self._body_read = trio.Event()
        # With it, the next answer is the last.
        self.is_closing = False
        # While it waits for a request, of which it has read nothing. Cancel it to have `serve` end.
        self.idle: trio.CancelScope | None = None
        self.was_idle = False

    async def serve(self, taken: bytes = b"") -> None:
        """`taken` is what another process has read from the stream."""
        self.was_idle = False
        if taken:
            self._http.receive_data(taken)
        try:
            while await self._serve_one():
                self._http.start_next_cycle()
        except h11.RemoteProtocolError as error:
            # h11's own message may quote a header, and a header may hold a token.
            status = error.error_status_hint
            if status == 431 and b"\n" not in self._rest():
                status = 414
            message = "The request is not valid HTTP/1.1, or its head is too long."
            await self.refuse(request_heads.refusal(status, message))
        except CellkeepError as error:
            await self.refuse(error)

    async def refuse(self, error: CellkeepError) -> None:
        if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            response = error_response(error)
            is_upgrade = "upgrade" in response.headers
            response.headers["connection"] = "upgrade, close" if is_upgrade else "close"
            await response({"type": "http"}, self._receive, self._send)
        await self._linger()

    async def _serve_one(self) -> bool:
        self._method = b""
        with trio.fail_after(self._stall_seconds):
            await self._skip_empty_lines()
            if self.was_idle:
                return False
            request = await self._next_event()
        if not isinstance(request, h11.Request):
            return False
        self._method, self._body_read = request.method, trio.Event()
        scope = request_heads.scope_of(request)
        headers = Headers(scope=scope)
        if request_heads.asks_for_a_websocket(scope) or request_heads.is_from_a_member(scope):
            await self._upgrade(scope, h11.Connection(h11.CLIENT).send(request), self._rest())
            return False
        if "transfer-encoding" not in headers and not int(headers.get("content-length", 0)):
            self._http.next_event()
            self._body_read.set()
        async with open_background() as nursery:
            nursery.start_soon(self._cancel_on_hang_up, nursery.cancel_scope)
            await self._app(scope, self._receive, self._send)
        if self._http.their_state is h11.SEND_BODY:
            await self._linger()
        return self._http.our_state is h11.DONE and self._http.their_state is h11.DONE

    async def _skip_empty_lines(self) -> None:
        """Some clients send one after a body, and h11 would take it for a request."""
        waiting, is_closed = self._http.trailing_data
        if is_closed or waiting[:1] not in (b"", b"\r", b"\n"):
            return
        self._http = h11.Connection(h11.SERVER, _LARGEST_HEAD)
        while not (waiting := waiting.lstrip(b"\r\n")):
            with trio.CancelScope() as self.idle:
                waiting = bytes(await self._stream.receive_some(_READ_SIZE))
            self.was_idle, self.idle = self.idle.cancelled_caught, None
            if self.was_idle:
                return
            if not waiting:
                break
        self._http.receive_data(waiting)

    def _rest(self) -> bytes:
        return self._http.trailing_data[0]

    async def _next_event(self) -> h11.Event | type[h11.PAUSED]:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if self._http.they_are_waiting_for_100_continue:
                await self._write(h11.InformationalResponse(status_code=100, headers=[]))
            self._http.receive_data(bytes(await self._stream.receive_some(_READ_SIZE)))
        return event  # type: ignore[return-value]

    async def _receive(self) -> AsgiMessage:
        if self._body_read.is_set():
            return {"type": "http.request"}
        with trio.fail_after(self._stall_seconds):
            event = await self._next_event()
        if isinstance(event, h11.Data):
            return {"type": "http.request", "body": bytes(event.data), "more_body": True}
        self._body_read.set()
        return {"type": "http.request"}

    async def _cancel_on_hang_up(self, scope: trio.CancelScope) -> None:
        """A stream or a long wait must not outlive its reader."""
        await self._body_read.wait()
        data = await self._stream.receive_some(_READ_SIZE)
        self._http.receive_data(bytes(data))
        if not data:
            # A client may close only its sending side and still read a prompt answer.
            scope.relative_deadline = _LINGER_SECONDS

    async def _send(self, message: AsgiMessage) -> None:
        if message["type"] == "http.response.start":
            status, headers = message["status"], list(message["headers"])
            headers += [(b"x-content-type-options", b"nosniff"), (b"date", _date(int(time.time())))]
            is_last = self.is_closing or not self._body_read.is_set()
            if is_last and all(name != b"connection" for name, _ in headers):
                headers.append((b"connection", b"close"))
            head = h11.Response(
                status_code=status, headers=headers, reason=http.HTTPStatus(status).phrase
            )
            # Held back, to leave in one packet with the start of the body.
            self._unsent = self._http.send(head)
            return
        events: list[h11.Event] = []
        if message.get("body") and self._method != b"HEAD":
            events.append(h11.Data(message["body"]))
        if not message.get("more_body"):
            events.append(h11.EndOfMessage())
        await self._write(*events)

    async def _write(self, *events: h11.Event) -> None:
        data = b"".join([self._unsent, *(self._http.send(event) or b"" for event in events)])
        self._unsent = b""
        for start in range(0, len(data), _READ_SIZE):
            with trio.fail_after(self._stall_seconds):
                await self._stream.send_all(data[start : start + _READ_SIZE])

    async def _linger(self) -> None:
        """Closing with unread input resets the connection, and the client would lose the answer."""
        with trio.move_on_after(_LINGER_SECONDS), contextlib.suppress(trio.BrokenResourceError):
            if isinstance(self._stream, trio.abc.HalfCloseableStream):
                await self._stream.send_eof()
            while await self._stream.receive_some(_READ_SIZE):
                pass


@functools.lru_cache(maxsize=1)
def _date(second: int) -> bytes:
    return email.utils.formatdate(second, usegmt=True).encode()
