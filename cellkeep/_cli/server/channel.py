"""What a supervisor and a worker tell each other. Each word is said once."""

import contextlib
import json
from typing import Literal

import trio

from cellkeep.store_sqlite.disk.forking import keep_from_children

# From a worker: its code is loaded, it lets others join, it has its share, it has no session left.
Report = Literal["loaded", "shared", "ready", "left", "failed"]
# To a worker: take your share, let others join, take connections, print the address, hand over
# and go, shut down, and do that at once.
Order = Literal["go", "share", "serve", "announce", "leave", "stop", "hurry"]


class Channel:
    def __init__(self, socket: trio.socket.SocketType) -> None:
        self.stream = trio.SocketStream(keep_from_children(socket))
        # Each word, with its text.
        self.heard: dict[str, str] = {}
        self.is_closed = False
        self._news = trio.lowlevel.ParkingLot()
        self._sending = trio.Lock()

    async def say(self, word: Report | Order, text: str = "") -> None:
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async with self._sending:
                await self.stream.send_all(json.dumps([word, text]).encode() + b"\n")

    async def listen(self) -> None:
        """Until the other end has gone."""
        unread = b""
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in self.stream:
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    self.note(*json.loads(line))
        self.is_closed = True
        self._news.unpark_all()

    def note(self, word: Report | Order, text: str = "") -> None:
        self.heard[word] = text
        self._news.unpark_all()

    async def until(self, *words: Report | Order) -> bool:
        """`False` if the other end has gone without saying any of them."""
        while self.heard.keys().isdisjoint(words):
            if self.is_closed:
                return False
            await self._news.park()
        return True
