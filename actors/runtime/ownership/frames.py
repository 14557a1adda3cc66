"""The frames of a link between two members. Many requests share it, each under its own number."""

import enum
import math
import struct
from collections.abc import AsyncIterator

import trio

from cellkeep.actors.runtime.session.notifier import Notifier

BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError, OSError)

_HEAD = struct.Struct("!BQI")
_READ_SIZE = 256 * 1024


class Kind(enum.IntEnum):
    # From the member that dialled.
    ASK = enum.auto()
    MORE = enum.auto()
    CLOSE = enum.auto()
    NEWS = enum.auto()
    # From the other.
    RESULT = enum.auto()
    ERROR = enum.auto()
    # From either.
    PULSE = enum.auto()


class Frames:
    """Frames may be sent before there is a stream. They leave in order, and many at once."""

    def __init__(self, silence_seconds: float) -> None:
        self._silence_seconds = silence_seconds
        self._unsent: list[bytes] = []
        self._ready = Notifier()

    def send(self, kind: Kind, number: int = 0, body: bytes = b"") -> None:
        self._unsent += _HEAD.pack(kind, number, len(body)), body
        if self._ready.waiting:
            self._ready.notify()

    async def write_to(self, stream: trio.abc.Stream) -> None:
        while True:
            while not self._unsent:
                await self._ready.wait()
            data, self._unsent = b"".join(self._unsent), []
            await stream.send_all(data)

    async def keep_a_pulse(self) -> None:
        while self._silence_seconds < math.inf:
            await trio.sleep(self._silence_seconds / 4)
            self.send(Kind.PULSE)

    async def read_from(self, stream: trio.abc.Stream) -> AsyncIterator[tuple[int, int, bytes]]:
        buffer = bytearray()
        while True:
            while len(buffer) >= _HEAD.size:
                kind, number, size = _HEAD.unpack_from(buffer)
                if len(buffer) < (end := _HEAD.size + size):
                    break
                body = bytes(memoryview(buffer)[_HEAD.size : end])
                del buffer[:end]
                yield kind, number, body
            with trio.fail_after(self._silence_seconds):
                data = await stream.receive_some(_READ_SIZE)
            if not data:
                raise trio.BrokenResourceError("the connection closed")
            buffer += data
