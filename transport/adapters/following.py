"""What the adapters share: following a turn from a snapshot, and files in a client's message."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, TypeVar

import attrs
import msgspec

from cellkeep.actors.handles import Session, Turn
from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import CellkeepError, InvalidRequestError
from cellkeep.store_sqlite.events import Event
from cellkeep.store_sqlite.records import Snapshot
from cellkeep.store_sqlite.rules.arguments import InputMessage

T = TypeVar("T")
Chunk = dict[str, Any]

HISTORY_LIMIT = 1000


def read_request(body: dict[str, Any], kind: type[T], protocol: str) -> T:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"This is not a request of {protocol}: {error}.") from None


async def send(session: Session, agent: str, message: InputMessage, on_busy: Any) -> None:
    """Start a turn under the message's id, so that sending it again is a replay."""
    turn = await session.execute([message], agent=agent, run_id=message["id"], on_busy=on_busy)
    if turn.run.status == "queued":
        async with contextlib.aclosing(turn.events()) as events:  # type: ignore[type-var]
            await anext(events)


async def rest_of_turn(session: Session, snapshot: Snapshot) -> AsyncIterator[Event]:
    """The current turn's events after the snapshot, until it ends or needs an answer."""
    run = snapshot.run
    if run is None or not run.live:
        return
    settled_at = (await session.read_turn(run.id)).result.seq
    if settled_at is None or settled_at > snapshot.seq:
        async for event in Turn(
            session, attrs.evolve(run, start_seq=snapshot.seq + 1), True
        ).events():
            yield event


async def as_frames(
    chunks: AsyncIterator[list[Chunk]], on_error: Callable[[CellkeepError], Chunk], end: bytes = b""
) -> AsyncGenerator[bytes, None]:
    try:
        async for ready in chunks:
            if ready:
                yield b"".join([b"data: %s\n\n" % codec.encode(chunk) for chunk in ready])
    except CellkeepError as error:
        yield b"data: %s\n\n" % codec.encode(on_error(error))
    yield end


def refuse_url() -> InvalidRequestError:
    return InvalidRequestError(
        "Send a file's content, not its address: the server fetches nothing."
    )
