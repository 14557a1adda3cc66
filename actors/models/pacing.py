"""Reading a provider's connection less often while the event loop is busy."""

import contextlib
import math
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
    if connection is not None and not isinstance(connection.read, _PacedRead):
        connection.read = _PacedRead(
            connection.read, connection.get_extra_info("ssl_object"), pause
        )


class _PacedRead:
    def __init__(self, read: Any, tls: ssl.SSLObject | None, pause: Callable[[], float]) -> None:
        self._read, self._tls, self._pause = read, tls, pause
        self._last_read_at = -math.inf

    async def __call__(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if (pause := self._pause()) and (due := self._last_read_at + pause) > trio.current_time():
            await trio.sleep_until(due)
        data: bytes = await self._read(max_bytes, timeout)
        if self._tls is not None:
            # A read gives one record, and each delta has its own. The next read meets any fault.
            with contextlib.suppress(ssl.SSLError):
                while 0 < len(data) < max_bytes and (more := self._tls.read(max_bytes - len(data))):
                    data += more
        self._last_read_at = trio.current_time() if len(data) < _PLENTY else -math.inf
        return data
