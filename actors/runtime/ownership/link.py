"""The dialling end of a link: asking things of one other member."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import trio

from cellkeep.actors.runtime.ownership import networks
from cellkeep.actors.runtime.ownership.forwarding import LinkLostError
from cellkeep.actors.runtime.ownership.frames import BROKEN, Frames, Kind
from cellkeep.actors.runtime.ownership.members import Member
from cellkeep.actors.runtime.session.notifier import Notifier
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import WrongNodeError, describe, error_from_wire, first_in

T = TypeVar("T")


class Replies:
    """What comes back for one request. A stream's next item is asked for as this one is taken."""

    def __init__(self, link: "Link", number: int) -> None:
        self._link, self.number = link, number
        self._items = collections.deque[bytes]()
        self._error: Exception | None = None
        self._arrivals = Notifier()
        self._has_begun = False

    async def next(self) -> bytes:
        await self.wait()
        self._has_begun = True
        self._link.frames.send(Kind.MORE, self.number)
        return self._items.popleft()

    async def last(self) -> bytes:
        await self.wait()
        return self._items.popleft()

    async def wait(self) -> None:
        while not self._items:
            if self._has_begun and isinstance(self._error, LinkLostError):
                raise WrongNodeError("The process that had the session is gone.")
            if self._error is not None:
                raise self._error
            await self._arrivals.wait()

    def give(self, item: bytes | Exception) -> None:
        if isinstance(item, bytes):
            self._items.append(item)
        else:
            self._error = self._error or item
        self._arrivals.notify()

    def close(self) -> None:
        if self._link.open_requests.pop(self.number, None):
            self._link.frames.send(Kind.CLOSE, self.number)


class Link:
    """A `Peer`. Once it has broken, a new one takes its place."""

    def __init__(self, member: Member, network: networks.Network) -> None:
        self.member, self._network = member, network
        self.frames = Frames(network.silence_seconds)
        self.open_requests: dict[int, Replies] = {}
        self.life = trio.CancelScope()
        # Why it broke before anything was sent, if it did.
        self.refusal: str | None = "it does not answer"
        self._numbers = itertools.count(1)

    def open(self, name: str, session_id: str, arguments: Sequence[Any]) -> Replies:
        body = codec.encode([name, session_id, arguments])
        number = next(self._numbers)
        replies = self.open_requests[number] = Replies(self, number)
        self.frames.send(Kind.ASK, number, body)
        return replies

    async def call(
        self, name: str, session_id: str, arguments: Sequence[Any], decode: Callable[[bytes], T]
    ) -> T:
        with contextlib.closing(self.open(name, session_id, arguments)) as replies:
            body = await replies.last()
            self.open_requests.pop(replies.number, None)
        return decode(body)

    async def run(self) -> None:
        try:
            with self.life:
                await self._converse()
        except* BROKEN as errors:
            self.refusal = self.refusal and describe(first_in(errors).__cause__ or errors)
        finally:
            for replies in self.open_requests.values():
                unsent = WrongNodeError(f"Cannot reach {self.member.address}: {self.refusal}.")
                replies.give(unsent if self.refusal else LinkLostError())
            self.open_requests.clear()

    async def _converse(self) -> None:
        with trio.fail_after(self._network.silence_seconds):
            stream = await self._network.dial(self.member.address)
        try:
            with trio.fail_after(self._network.silence_seconds):
                sealed = await networks.introduce(self._network, stream, self.member)
            self.refusal = None
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.frames.write_to, sealed)
                nursery.start_soon(self.frames.keep_a_pulse)
                async for kind, number, body in self.frames.read_from(sealed):
                    if (replies := self.open_requests.get(number)) is not None:
                        is_result = kind == Kind.RESULT
                        replies.give(body if is_result else error_from_wire(codec.decode(body)))
        finally:
            await trio.aclose_forcefully(stream)
