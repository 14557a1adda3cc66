"""The websocket: a session's events out, and operations in."""

import contextlib
import re
from collections.abc import Awaitable
from typing import Any

import trio
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.api.feeds import end_of_log
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.background import open_background
from cellkeep.actors.runtime.session.stream import Item, position_after
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.cursors import format_cursor, parse_cursor
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    TooLargeError,
    WrongNodeError,
)
from cellkeep.transport import wire
from cellkeep.transport.server.gate import Gate
from cellkeep.transport.server.responses import error_body, error_response
from cellkeep.transport.server.visitor import Visitor

PATH = re.compile(r"/v1/sessions/([^/]+)/ws")
_REQUESTS_AT_ONCE = 64
_FRAME_BYTES = 1000 * 1000
_FRAME = b'{"events":[%b],"cursor":"%b"}'
# A client that hears of the move in an answer sends nothing that the farewell could cross.
_SECONDS_TO_REFUSE = 0.02
_POLICY_VIOLATION = 1008
_TRY_AGAIN_LATER = 1013


async def serve_socket(gate: Gate, scope: Scope, receive: Receive, send: Send) -> None:
    request = HTTPConnection(scope)
    visitor, query = Visitor(gate, request), request.query_params
    protocol = "cellkeep" if "cellkeep" in scope.get("subprotocols", ()) else None
    async with contextlib.AsyncExitStack() as stack:
        try:
            match = PATH.fullmatch(scope["path"])
            await visitor.sign_in(match[1] if match else None)
            if match is None:
                raise NotFoundError("The websocket is at /v1/sessions/{id}/ws.")
            visitor.is_welcome = True  # It is sent nothing until `present` has admitted it.
            session_id, after = match[1], query.get("after")
            feed, hello = await _follow(gate, visitor, session_id, after)
        except CellkeepError as error:
            await refuse(scope, send, error)
            return
        stack.callback(feed.close)
        try:
            # An operator's tools look on without being seen, or refused.
            if query.get("presence") != "false" or not visitor.grant.is_admin:
                cell = query.get("cell") or None
                await stack.enter_async_context(visitor.present(session_id, cell))
        except CellkeepError as error:
            if protocol is None:
                await refuse(scope, send, error)
            else:  # A browser hides from its page why a handshake failed.
                await send({"type": "websocket.accept", "subprotocol": protocol})
                await _say_farewell(send, error)
            return
        await send({"type": "websocket.accept", "subprotocol": protocol})
        await send({"type": "websocket.send", "text": codec.to_text({"hello": hello})})
        await _Socket(gate, visitor, session_id, receive, send).serve(feed)


async def _follow(
    gate: Gate, visitor: Visitor, session_id: str, after: str | None
) -> tuple[Feed, dict[str, Any]]:
    """A socket ends when its session moves, since it is present only at the old owner."""
    feed = await visitor.subscribe(session_id, None if after == wire.END else after, lambda: False)
    with contextlib.ExitStack() as first:
        first.callback(feed.close)
        epoch, seq = await end_of_log(gate.host, session_id)
        if after == wire.END:
            feed = await visitor.subscribe(session_id, format_cursor(epoch, seq), lambda: False)
        else:
            first.pop_all()
    most = gate.host.limits.request_bytes
    return feed, {"protocol": wire.PROTOCOL, "epoch": epoch, "seq": seq, "max_request_bytes": most}


async def refuse(scope: Scope, send: Send, error: CellkeepError) -> None:
    """Before the handshake. A server that cannot send a response of ours sends a 403."""
    if "websocket.http.response" not in (scope.get("extensions") or ()):
        await send({"type": "websocket.close", "code": _POLICY_VIOLATION, "reason": error.code})
        return
    response, kind = error_response(error), "websocket.http.response"
    status, headers = response.status_code, response.raw_headers
    await send({"type": f"{kind}.start", "status": status, "headers": headers})
    await send({"type": f"{kind}.body", "body": bytes(response.body)})


async def _say_farewell(send: Send, error: CellkeepError) -> None:
    text = codec.to_text({"id": None, **error_body(error)})
    code = _TRY_AGAIN_LATER if error.retryable else _POLICY_VIOLATION
    with trio.move_on_after(1):
        await send({"type": "websocket.send", "text": text})
        await send({"type": "websocket.close", "code": code, "reason": error.code})


class _Socket:
    def __init__(
        self, gate: Gate, visitor: Visitor, session_id: str, receive: Receive, send: Send
    ) -> None:
        self._gate = gate
        self._visitor = visitor
        self._session_id = session_id
        self._receive, self._send_message = receive, send
        self._reading = trio.Lock()
        self._slots = trio.Semaphore(_REQUESTS_AT_ONCE)
        self._is_closing = False

    async def serve(self, feed: Feed) -> None:
        try:
            async with self._visitor.while_allowed(), open_background() as nursery:
                nursery.start_soon(self._read_requests, nursery)
                try:
                    await self._send_events(feed)
                except WrongNodeError:
                    await self._finish_requests()
                    raise
        except CellkeepError as error:
            await _say_farewell(self._send_message, error)

    async def _finish_requests(self) -> None:
        """So that the client knows that whatever has no answer by the farewell was not begun."""
        self._is_closing = True
        await trio.sleep(_SECONDS_TO_REFUSE)
        for _ in range(_REQUESTS_AT_ONCE):
            await self._slots.acquire()

    def _send(self, text: bytes) -> Awaitable[None]:
        return self._send_message({"type": "websocket.send", "text": text.decode()})

    async def _send_events(self, feed: Feed) -> None:
        cursor = feed.cursor
        while True:
            items, before, cursor = await feed.receive(), cursor, feed.cursor
            for frame in _frames(items, before, cursor):
                await self._send(frame)

    async def _read_requests(self, nursery: trio.Nursery) -> None:
        while (message := await self._receive())["type"] == "websocket.receive":
            frame = message.pop("text", None) or message.pop("bytes", None) or ""
            try:
                self._slots.acquire_nowait()
            except trio.WouldBlock:
                await self._slots.acquire()
            # Each task reaches the mailbox before the next is started, which keeps their order.
            nursery.start_soon(self._answer, frame)
            del frame
        nursery.cancel_scope.cancel()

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
            if self._is_closing:
                raise OverloadedError("This socket is closing. Try again.", cause="shutting_down")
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
