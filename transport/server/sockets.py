"""The websocket: a session's events out, and operations in."""

import contextlib
import email.utils
import re
from typing import Any

import trio
import trio_websocket
from starlette.requests import HTTPConnection

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.background import open_background
from cellkeep.actors.runtime.session.stream import Item, position_after
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.cursors import format_cursor, parse_cursor
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    NotFoundError,
    TooLargeError,
    UnauthorizedError,
)
from cellkeep.transport import wire
from cellkeep.transport.server.connection import AsgiMessage
from cellkeep.transport.server.gate import Access, Gate
from cellkeep.transport.server.outlet import Outlet
from cellkeep.transport.server.responses import error_body, error_response

_PATH = re.compile(r"/v1/sessions/([^/]+)/ws")
_REQUESTS_AT_ONCE = 64
_FRAME_BYTES = 1000 * 1000
_FRAME = b'{"events":[%b],"cursor":"%b"}'
_GOING_AWAY = 1001
_POLICY_VIOLATION = 1008
_TRY_AGAIN_LATER = 1013


async def serve_socket(
    gate: Gate, socket: trio.socket.SocketType | None, scope: AsgiMessage, stream: trio.abc.Stream
) -> None:
    """An error that is raised before the handshake becomes an HTTP response."""
    request = HTTPConnection(scope)
    gate.check_site(request.headers)
    access = gate.admit(request.headers)
    access.is_welcome = True  # It is sent nothing until `present` has admitted it.
    if (match := _PATH.fullmatch(scope["path"])) is None:
        raise NotFoundError("The websocket is at /v1/sessions/{id}/ws.")
    query = request.query_params
    session_id, after = match[1], query.get("after")
    feed = await access.subscribe(session_id, None if after == wire.END else after)
    events = gate.host.stream(session_id)
    if events.head is None:
        await access.session(session_id).read_events(limit=0)
    epoch, seq = events.head or (None, 0)
    if after == wire.END:
        feed.close()
        feed = await access.subscribe(session_id, format_cursor(epoch, seq))
    limits = gate.host.limits
    hello = {
        "protocol": wire.PROTOCOL,
        "epoch": epoch,
        "seq": seq,
        "max_request_bytes": limits.request_bytes,
    }
    outlet = Outlet(stream, socket)
    with contextlib.closing(feed), contextlib.suppress(trio_websocket.ConnectionClosed):
        async with open_background() as nursery:
            with trio.fail_after(min(2, limits.stall_seconds)):
                handshake = await trio_websocket.wrap_server_stream(
                    nursery,
                    outlet,
                    # A little over the limit earns an error; far over it, a closed socket.
                    max_message_size=2 * limits.request_bytes,
                    receive_buffer_size=32 * 1024,
                )
            protocol = "cellkeep" if "cellkeep" in handshake.proposed_subprotocols else None
            async with contextlib.AsyncExitStack() as presence:
                try:
                    # An operator's tools look on without being seen, or refused.
                    if query.get("presence") != "false" or access.grant.session_id is not None:
                        cell = query.get("cell") or None
                        await presence.enter_async_context(access.present(session_id, cell))
                except CellkeepError as error:
                    await _refuse(handshake, protocol, error)
                    return
                websocket = await handshake.accept(subprotocol=protocol)
                await outlet.send_text(codec.encode({"hello": hello}))
                await _Socket(gate, access, session_id, websocket, outlet).serve(feed)


async def _refuse(
    handshake: trio_websocket.WebSocketRequest, protocol: str | None, error: CellkeepError
) -> None:
    if protocol is not None:
        # A browser hides from its page why a handshake failed.
        await _say_farewell(await handshake.accept(subprotocol=protocol), error)
        return
    response = error_response(error)
    headers = [each for each in response.raw_headers if each[0] != b"content-length"]
    headers.append((b"date", email.utils.formatdate(usegmt=True).encode()))
    await handshake.reject(response.status_code, extra_headers=headers, body=bytes(response.body))


async def _say_farewell(
    websocket: trio_websocket.WebSocketConnection, error: CellkeepError
) -> None:
    with trio.move_on_after(1):
        await websocket.send_message(codec.to_text({"id": None, **error_body(error)}))
        await websocket.aclose(
            _TRY_AGAIN_LATER if error.retryable else _POLICY_VIOLATION, error.code
        )


class _Socket:
    def __init__(
        self,
        gate: Gate,
        access: Access,
        session_id: str,
        websocket: trio_websocket.WebSocketConnection,
        outlet: Outlet,
    ) -> None:
        self._outlet = outlet
        self._gate = gate
        self._visitor = access
        self._session_id = session_id
        self._websocket = websocket
        self._reading = trio.Lock()
        self._slots = trio.Semaphore(_REQUESTS_AT_ONCE)

    async def serve(self, feed: Feed) -> None:
        farewell: CellkeepError = UnauthorizedError("The token has expired.", cause="expired")
        try:
            with self._visitor.until_expiry():
                async with open_background() as nursery:
                    nursery.start_soon(self._read_requests, nursery)
                    nursery.start_soon(self._check_pulse)
                    try:
                        await self._send_events(feed)
                    except CellkeepError as error:
                        farewell = error
            await _say_farewell(self._websocket, farewell)
        finally:
            if self._websocket.closed is None:
                await self._outlet.send_close(_GOING_AWAY)

    async def _send(self, text: bytes) -> None:
        if self._websocket.closed is not None:
            raise trio_websocket.ConnectionClosed(self._websocket.closed)
        await self._outlet.send_text(text)

    async def _send_events(self, feed: Feed) -> None:
        cursor = feed.cursor
        while True:
            items, before, cursor = await feed.receive(), cursor, feed.cursor
            for frame in _frames(items, before, cursor):
                await self._send(frame)

    async def _check_pulse(self) -> None:
        stall_seconds = self._gate.host.limits.stall_seconds
        while True:
            await trio.sleep(stall_seconds)
            with trio.fail_after(2 * stall_seconds):
                await self._websocket.ping()

    async def _read_requests(self, nursery: trio.Nursery) -> None:
        while True:
            frame = await self._websocket.get_message()
            try:
                self._slots.acquire_nowait()
            except trio.WouldBlock:
                await self._slots.acquire()
            # Each task reaches the mailbox before the next is started, which keeps their order.
            nursery.start_soon(self._answer, frame)
            del frame

    async def _answer(self, frame: str | bytes) -> None:
        held: list[trio.Lock | trio.Semaphore] = [self._slots]
        try:
            reply = await self._perform(frame, held)
            # A client that does not read keeps this task waiting; it must not keep the request too.
            del frame
            await self._send(reply)
        finally:
            for each in held:
                each.release()

    async def _perform(self, frame: str | bytes, held: list[trio.Lock | trio.Semaphore]) -> bytes:
        reply: dict[str, Any] = {"id": None}
        try:
            request = codec.parse(frame, "The frame")
            if isinstance(request, dict) and isinstance(request.get("id"), (str, int, float)):
                reply["id"] = request["id"]
            if len(frame) > (limit := self._gate.host.limits.request_bytes):
                raise TooLargeError(f"The frame is over the limit of {limit} bytes.")
            name, arguments = _operation(request)
            with self._gate.holding(len(frame)):
                if find_operation(name).is_read:
                    # Its answer may be large, so one is sent before the next is made.
                    await self._reading.acquire()
                    held.append(self._reading)
                reply["result"] = await self._visitor.call(self._session_id, name, arguments)
        except Exception as error:
            reply |= error_body(error)
            # Its frames hold the request, in a cycle that would wait for the collector.
            error.__traceback__ = None
        return codec.encode(reply)


def _frames(items: list[Item], before: str, after: str) -> list[bytes]:
    """All that is ready in one frame, unless a stock client would find that too large."""
    events = b",".join([item.json for item in items])
    if len(events) <= _FRAME_BYTES:
        return [_FRAME % (events, after.encode())]
    frames, epoch, seq = [], parse_cursor(after)[0], parse_cursor(before)[1]
    for item in items:
        epoch, seq = position_after(item.event, epoch, seq)
        frames.append(_FRAME % (item.json, format_cursor(epoch, seq).encode()))
    return frames


def _operation(request: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(request, dict) and request.keys() <= {"id", "op", "args"}:
        name, arguments = request.get("op"), request.get("args")
        if isinstance(name, str) and isinstance(arguments, dict | None):
            return name, arguments or {}
    raise InvalidRequestError('A request is {"id": ..., "op": "NAME", "args": {...}}.')
