"""Reading a provider's connection less often while the event loop is busy."""

import contextlib
import math
import os
import ssl
from collections.abc import Callable
from typing import Any

import trio

# A read of this many bytes was worth its wake-up, and more may be waiting behind it.
_PLENTY = 8 * 1024


def pace(connection: Any, pause: Callable[[], float]) -> None:
    """`connection` is a response's `network_stream`, and stays paced for later requests.

    httpx has no hook between its reads, and only there is it known that no delta is in hand.
    """
    if connection is None or isinstance(connection.read, _PacedRead):
        return
    tls, encrypted = connection.get_extra_info("ssl_object"), _buffer_of_encrypted_bytes(connection)
    if tls is None or encrypted is not None:
        connection.read = _PacedRead(connection, pause, tls, encrypted)


def _buffer_of_encrypted_bytes(connection: Any) -> ssl.MemoryBIO | None:
    """Neither httpx nor trio promises these names. Without them, TLS is not paced."""
    stream = getattr(connection, "_stream", None)
    # Through an HTTPS proxy, what the socket gives is wrapped in a second TLS.
    is_direct = isinstance(getattr(stream, "transport_stream", None), trio.SocketStream)
    return getattr(stream, "_incoming", None) if is_direct else None


class _PacedRead:
    def __init__(
        self, connection: Any, pause: Callable[[], float], tls: ssl.SSLObject | None, encrypted: Any
    ) -> None:
        self._read, self._pause = connection.read, pause
        self._socket = connection.get_extra_info("socket")
        self._tls, self._encrypted = tls, encrypted
        self._last_due = -math.inf

    async def __call__(self, max_bytes: int, timeout: float | None = None) -> bytes:
        data = b""
        if (due := self._last_due + self._pause()) > trio.current_time():
            await trio.sleep_until(due)
            data = self._read_without_waiting(max_bytes)
        if not data:
            data = self._with_whole_records(await self._read(max_bytes, timeout), max_bytes)
            due = trio.current_time()
        # From when it was due, so that the lag of a busy loop is not added to the next pause.
        self._last_due = due if len(data) < _PLENTY else -math.inf
        return data

    def _read_without_waiting(self, max_bytes: int) -> bytes:
        """httpx's read costs a round of the loop even if bytes are there. Faults are left to it."""
        with contextlib.suppress(OSError):
            arrived = os.read(self._socket.fileno(), max_bytes)
            if self._tls is None:
                return arrived
            self._encrypted.write(arrived)
            return self._with_whole_records(self._tls.read(max_bytes), max_bytes)
        return b""

    def _with_whole_records(self, data: bytes, max_bytes: int) -> bytes:
        """Under TLS a read gives one record, and each delta has its own."""
        if self._tls is not None:
            with contextlib.suppress(ssl.SSLError):
                while 0 < len(data) < max_bytes and (more := self._tls.read(max_bytes - len(data))):
                    data += more
        return data
