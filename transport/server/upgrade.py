"""A connection that has become a websocket, as ASGI has it.

trio-websocket does the handshake, the reading and the control frames. Its way of sending a message
takes several rounds of the event loop, which costs more than the message did to make.
"""

import contextlib
import email.utils
import os
import struct

import trio
import trio_websocket
from starlette.types import ASGIApp, Message, Scope

from cellkeep.actors.background import open_background
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.transport.server.request_heads import websocket_head
from cellkeep.transport.wire import StreamWrapper

_GOING_AWAY = 1001
_WHOLE_TEXT, _CLOSE = 0x81, 0x88
_SECONDS_TO_CLOSE = 0.2


async def serve_websocket(
    app: ASGIApp,
    limits: Limits,
    socket: trio.socket.SocketType | None,
    scope: Scope,
    stream: trio.abc.Stream,
    rest: bytes,
) -> None:
    """`rest` is what was read from the stream after the request's head."""
    outlet = _Outlet(_Replay(stream, websocket_head(scope) + rest), socket)
    with contextlib.suppress(trio_websocket.ConnectionClosed):
        async with open_background() as nursery:
            with trio.fail_after(min(2, limits.stall_seconds)):
                handshake = await trio_websocket.wrap_server_stream(
                    nursery,
                    outlet,
                    # A little over the limit earns an error; far over it, a closed socket.
                    max_message_size=2 * limits.request_bytes,
                    receive_buffer_size=32 * 1024,
                )
            messages = _Messages(handshake, outlet)
            nursery.start_soon(messages.check_pulse, limits.stall_seconds)
            scope["type"], scope["subprotocols"] = "websocket", handshake.proposed_subprotocols
            scope["extensions"] = {"websocket.http.response": {}}
            try:
                await app(scope, messages.receive, messages.send)
            finally:
                if messages.websocket is not None and messages.websocket.closed is None:
                    await outlet.send_close(_GOING_AWAY)


class _Messages:
    def __init__(self, handshake: trio_websocket.WebSocketRequest, outlet: "_Outlet") -> None:
        self.websocket: trio_websocket.WebSocketConnection | None = None
        self._handshake, self._outlet = handshake, outlet
        self._refusal: Message = {}

    async def receive(self) -> Message:
        if self.websocket is None:
            return {"type": "websocket.connect"}
        try:
            frame = await self.websocket.get_message()
        except trio_websocket.ConnectionClosed:
            return {"type": "websocket.disconnect"}
        return {"type": "websocket.receive", "text" if isinstance(frame, str) else "bytes": frame}

    async def send(self, message: Message) -> None:
        kind, websocket = message["type"], self.websocket
        if websocket is not None and websocket.closed is not None:
            raise trio_websocket.ConnectionClosed(websocket.closed)
        if kind == "websocket.send":
            await self._outlet.send_text(message["text"].encode())
        elif kind == "websocket.accept":
            self.websocket = await self._handshake.accept(subprotocol=message["subprotocol"])
        elif websocket is not None:
            await websocket.aclose(message["code"], message["reason"])
        elif kind == "websocket.http.response.start":
            self._refusal = message
        else:
            headers = [each for each in self._refusal["headers"] if each[0] != b"content-length"]
            headers.append((b"date", email.utils.formatdate(usegmt=True).encode()))
            status = self._refusal["status"]
            await self._handshake.reject(status, extra_headers=headers, body=message["body"])

    async def check_pulse(self, stall_seconds: float) -> None:
        while True:
            await trio.sleep(stall_seconds)
            if self.websocket is not None:
                with trio.fail_after(2 * stall_seconds):
                    await self.websocket.ping()


class _Outlet(StreamWrapper):
    """Give it to trio-websocket as its stream, so that no two frames are ever mixed."""

    def __init__(self, stream: trio.abc.Stream, socket: trio.socket.SocketType | None) -> None:
        """`socket` is the one under `stream`, unless there is TLS between them."""
        super().__init__(stream)
        self._socket = socket
        self._writing = trio.StrictFIFOLock()
        self._is_amid_a_frame = False

    async def send_close(self, code: int) -> None:
        """Even in a task that is cancelled, and without waiting for the peer's answer."""
        with (
            trio.move_on_after(_SECONDS_TO_CLOSE, shield=True),
            contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError),
        ):
            if not self._is_amid_a_frame:
                await self.send_all(struct.pack("!BBH", _CLOSE, 2, code))

    async def send_text(self, text: bytes) -> None:
        """As RFC 6455 frames it for a server: one frame, with no mask."""
        if (size := len(text)) < 126:
            head = struct.pack("!BB", _WHOLE_TEXT, size)
        elif size < 2**16:
            head = struct.pack("!BBH", _WHOLE_TEXT, 126, size)
        else:
            head = struct.pack("!BBQ", _WHOLE_TEXT, 127, size)
        await self.send_all(head + text)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        """It is no checkpoint if the kernel has room for all of `data`."""
        if self._socket is None or self._writing.locked():
            await self._writing.acquire()
        else:
            try:
                sent = os.write(self._socket.fileno(), data)
            except OSError:
                sent = 0  # The stream below waits, or raises what trio-websocket expects.
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            self._writing.acquire_nowait()
        try:
            self._is_amid_a_frame = True
            await self._stream.send_all(data)
            self._is_amid_a_frame = False
        finally:
            self._writing.release()


class _Replay(StreamWrapper):
    """A stream that first gives back the bytes that h11 took from it."""

    def __init__(self, stream: trio.abc.Stream, taken: bytes) -> None:
        super().__init__(stream)
        self._taken = taken

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        taken, self._taken = self._taken, b""
        return taken or await self._stream.receive_some(max_bytes)
