"""The writing side of a websocket.

trio-websocket does the handshake, the reading and the control frames. Its way of sending a message
takes several rounds of the event loop, which costs more than the message did to make.
"""

import contextlib
import os
import struct

import trio

from cellkeep.transport.wire import StreamWrapper

_WHOLE_TEXT, _CLOSE = 0x81, 0x88
_SECONDS_TO_CLOSE = 0.2


class Outlet(StreamWrapper):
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
