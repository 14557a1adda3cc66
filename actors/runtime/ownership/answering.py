"""The other end of a link: doing what another member asks."""

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec
import trio

from cellkeep.actors.logs import log
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.ownership.forwarding import BY_NAME, Handler
from cellkeep.actors.runtime.ownership.frames import BROKEN, Frames, Kind
from cellkeep.actors.runtime.ownership.slots import Slots
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError, WrongNodeError, error_to_wire

_REQUEST = msgspec.json.Decoder(tuple[str, str, msgspec.Raw])


class Answering:
    def __init__(self, kernel: Kernel, slots: Slots, silence_seconds: float) -> None:
        self._kernel, self._slots = kernel, slots
        self._frames = Frames(silence_seconds)
        # Each stream's life, and the items that its reader has asked for.
        self._streams: dict[int, tuple[trio.CancelScope, trio.Semaphore]] = {}

    async def serve(self, stream: trio.abc.Stream, start: Callable[..., None]) -> None:
        """`start` runs a task that outlives the link, since a write that has begun must end."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._frames.write_to, stream)
                nursery.start_soon(self._frames.keep_a_pulse)
                async for kind, number, body in self._frames.read_from(stream):
                    if kind == Kind.ASK:
                        self._begin(number, body, start)
                        # It reaches its mailbox before the next begins, which keeps their order.
                        await trio.lowlevel.checkpoint()
                    elif kind == Kind.NEWS:
                        self._slots.hurry()
                    elif kind == Kind.MORE and number in self._streams:
                        self._streams[number][1].release()
                    elif kind == Kind.CLOSE and number in self._streams:
                        self._streams[number][0].cancel()
        except* BROKEN:
            pass
        finally:
            for life, _ in self._streams.values():
                life.cancel()

    def _begin(self, number: int, body: bytes, start: Callable[..., None]) -> None:
        name, session_id, arguments = _REQUEST.decode(body)
        if (handler := BY_NAME[name]).is_a_stream:
            self._streams[number] = trio.CancelScope(), trio.Semaphore(0)
        start(self._answer, number, handler, session_id, arguments)

    async def _answer(self, number: int, handler: Handler, session_id: str, given: Any) -> None:
        slots, send = self._slots, self._frames.send
        try:
            is_out_of_play = slots.roster.doubt or self._kernel.is_closed
            if handler.needs_the_session and (is_out_of_play or not slots.owns(session_id)):
                slots.hurry()
                raise WrongNodeError(f"The session {session_id!r} is between two processes.")
            work = handler.function(self._kernel, session_id, *handler.arguments.decode(given))
            if not handler.is_a_stream:
                send(Kind.RESULT, number, codec.encode(await work))
                return
            life, wanted = self._streams[number]
            with life:
                async with contextlib.aclosing(work):
                    async for item in work:
                        send(Kind.RESULT, number, codec.encode(item))
                        await wanted.acquire()
        except CellkeepError as error:
            send(Kind.ERROR, number, codec.encode(error_to_wire(error)))
        except Exception:
            log.exception("A request from another process failed.")
            failure = CellkeepError("The server failed. Its log says why.")
            send(Kind.ERROR, number, codec.encode(error_to_wire(failure)))
        finally:
            self._streams.pop(number, None)
