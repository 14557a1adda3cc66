"""One session's websocket, kept connected while anyone uses it."""

import itertools
import random
import ssl
from typing import Any

import trio
import trio_websocket

from cellkeep.actors.background import open_background
from cellkeep.actors.runtime.session.mailbox import Answer
from cellkeep.actors.runtime.session.stream import Stream
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.cursors import parse_cursor
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    TooLargeError,
    TransportError,
    describe,
    error_from_wire,
    first_in,
)
from cellkeep.store_sqlite.values.events import Reset, event_from_wire
from cellkeep.transport import wire
from cellkeep.transport.client.endpoint import Endpoint, error_from_response

_HANDSHAKE_SECONDS = 10
_PULSE_SECONDS = 10
_LONGEST_BACKOFF = 2.0
_LARGEST_FRAME = 2**30


class ConnectionLostError(Exception):
    """The request was sent, and its answer never came."""


class NotBegunError(Exception):
    """The session has moved, and the server has said that it did nothing about the request."""


class Link:
    """`stream` mirrors the server's. After a gap, its readers catch up with `read_events`."""

    def __init__(self, endpoint: Endpoint, session_id: str) -> None:
        self.stream = Stream()
        self._endpoint = endpoint
        self._path = f"{wire.session_path(session_id)}/ws?after={wire.END}"
        self._path += "&presence=false" * endpoint.is_unseen
        self._websocket: trio_websocket.WebSocketConnection | None = None
        self._changed = trio.lowlevel.ParkingLot()
        self._unanswered: dict[int, Answer] = {}
        self._ids = itertools.count(1)
        self._callers = 0
        self._max_request_bytes = _LARGEST_FRAME
        self._life = trio.CancelScope()

    async def connected(self) -> trio_websocket.WebSocketConnection:
        while self._websocket is None or self.stream.error is not None:
            if self.stream.error is not None:
                raise self.stream.error
            self._callers += 1
            try:
                await self._changed.park()
            finally:
                self._callers -= 1
        return self._websocket

    async def request(self, name: str, arguments: dict[str, Any]) -> Any:
        websocket = await self.connected()
        frame = codec.encode({"id": (number := next(self._ids)), "op": name, "args": arguments})
        if len(frame) > self._max_request_bytes:
            raise TooLargeError(
                f"The request is {len(frame)} bytes; the limit is {self._max_request_bytes}."
            )
        answer = self._unanswered[number] = Answer()
        try:
            # Half a frame would spoil the socket for everyone who shares it.
            with trio.move_on_after(_HANDSHAKE_SECONDS, shield=True) as sending:
                await websocket.send_message(frame.decode())
            if sending.cancelled_caught:
                await trio.aclose_forcefully(websocket)
            return await answer.outcome()
        except trio_websocket.ConnectionClosed:
            return await answer.outcome()  # The reader has yet to say how the socket ended.
        finally:
            self._unanswered.pop(number, None)

    async def keep_connected(self) -> None:
        """Return when nobody uses the link, or when trying again cannot help."""
        farewell: CellkeepError = TransportError("The client has closed.", cause="closed")
        try:
            with self._life:
                failures = 0
                while True:
                    failures = 0 if await self._connect_once() else failures + 1
                    backoff = min(_LONGEST_BACKOFF, 0.05 * 2 ** min(failures, 10))
                    await trio.sleep(backoff * random.uniform(0.5, 1))
                    self._close_if_unused()
        except CellkeepError as error:
            farewell = error
        finally:
            self.stream.close(farewell)
            self._changed.unpark_all()

    def _close_if_unused(self) -> None:
        if not (self.stream.readers or self._unanswered or self._callers):
            self.stream.close(TransportError("The link was idle.", cause="closed"))
            self._life.cancel()

    async def _connect_once(self) -> bool:
        greeted, failure = False, None
        try:
            async with open_background() as nursery:
                with trio.fail_after(_HANDSHAKE_SECONDS):
                    websocket = await self._endpoint.open_websocket(
                        nursery, self._path, _LARGEST_FRAME
                    )
                try:
                    with trio.fail_after(_HANDSHAKE_SECONDS):
                        self._greet(websocket, codec.decode(await websocket.get_message())["hello"])
                    greeted = True
                    nursery.start_soon(self._check_pulse, websocket)
                    while True:
                        self._take(await websocket.get_message())
                finally:
                    self._disconnected()
                    await trio.aclose_forcefully(websocket)
        except* Exception as errors:
            failure = errors
        if failure is not None:
            self._raise_if_hopeless(failure)
        return greeted

    def _raise_if_hopeless(self, error: BaseException) -> None:
        error = first_in(error)
        if isinstance(error, trio_websocket.ConnectionRejected):
            error = error_from_response(error.status_code, error.body or b"")
        if isinstance(error, CellkeepError) and not error.retryable:
            raise error
        if not self._endpoint.was_reached or isinstance(error.__cause__, ssl.SSLError):
            # A mistyped address should not look like a long outage.
            if isinstance(error, CellkeepError):
                raise error
            if isinstance(error, trio.TooSlowError):
                raise self._endpoint.unreachable(f"no answer within {_HANDSHAKE_SECONDS} s")
            raise self._endpoint.unreachable(describe(error.__cause__ or error))

    def _greet(self, websocket: trio_websocket.WebSocketConnection, hello: dict[str, Any]) -> None:
        if hello["protocol"] != wire.PROTOCOL:
            raise TransportError(
                f"The server speaks protocol {hello['protocol']}. Upgrade cellkeep."
            )
        self._endpoint.note_reached()
        self._max_request_bytes = hello.get("max_request_bytes", _LARGEST_FRAME)
        self.stream.move_to(hello["epoch"], hello["seq"])
        self._websocket = websocket
        self._changed.unpark_all()

    def _disconnected(self, error: type[Exception] = ConnectionLostError) -> None:
        self._websocket = None
        unanswered, self._unanswered = self._unanswered, {}
        for answer in unanswered.values():
            answer.give(error())

    async def _check_pulse(self, websocket: trio_websocket.WebSocketConnection) -> None:
        while True:
            await trio.sleep(_PULSE_SECONDS)
            self._close_if_unused()
            with trio.fail_after(3 * _PULSE_SECONDS):
                await websocket.ping()

    def _take(self, text: str | bytes) -> None:
        frame, size = codec.decode(text), len(text)
        if "events" in frame:
            events = [event_from_wire(fields) for fields in frame["events"]]
            epoch, seq = parse_cursor(frame["cursor"])
            if isinstance(events[0], Reset):
                self.stream.move_to(epoch, seq)
            else:
                self.stream.move_to(epoch, self.stream.head[1] if self.stream.head else 0)
                self.stream.publish(events, size)
        elif answer := self._unanswered.pop(frame.get("id", 0), None):
            answer.give(error_from_wire(frame["error"]) if "error" in frame else frame["result"])
        elif "error" in frame and frame.get("id") is None:
            if (farewell := error_from_wire(frame["error"])).cause == "moved":
                self._disconnected(NotBegunError)
            raise farewell
