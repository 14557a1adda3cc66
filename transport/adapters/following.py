"""What the adapters share: starting a turn, starting it again, and following it."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, TypeVar

import attrs
import msgspec

from cellkeep.actors.api.handles import Session, Turn
from cellkeep.store_sqlite.rules.reads import FoundMessage
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import InputMessage
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    NotFoundError,
)
from cellkeep.store_sqlite.values.events import Event
from cellkeep.store_sqlite.values.records import Message, Snapshot

T = TypeVar("T")
Chunk = dict[str, Any]

HISTORY_LIMIT = 1000


def read_request(body: Any, kind: type[T], protocol: str) -> T:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"This is not a request of {protocol}: {error}.") from None


def without(fields: Chunk, *names: str) -> Chunk:
    return {name: value for name, value in fields.items() if name not in names}


def kept_for(source: str, message: Message) -> Chunk:
    """What the adapter `source` stored with a message that came through it."""
    kept = message.source_data or {}
    return kept if kept.get("source") == source else {}


def kept_parts(source: str, message: Message) -> list[Chunk]:
    """Any caller may have written `source_data`, so its shape is not trusted."""
    parts = kept_for(source, message).get("parts")
    return parts if isinstance(parts, list) and all(isinstance(p, dict) for p in parts) else []


def reasoning_of(message: Message) -> str:
    return "".join(part.text for part in message.parts if part.type == "reasoning")


async def find(session: Session, message_id: str) -> FoundMessage | None:
    with contextlib.suppress(NotFoundError):
        return await session.find_message(message_id)
    return None


async def start_again(
    session: Session, found: FoundMessage, edit: InputMessage | None, on_busy: Any, **options: Any
) -> None:
    """Rewind to a user's message, and answer it anew, or answer its edited form."""
    checkpoint_id = found.checkpoint_before if edit else found.checkpoint_after
    if found.message.role != "user" or checkpoint_id is None:
        raise InvalidRequestError(
            f"The session cannot be rewound to the message {found.message.id!r}, because it has no"
            " checkpoint there. Send it as a new message."
        )
    if on_busy in ("interrupt", "supersede"):
        options["on_busy"] = on_busy
    await session.resume([edit] if edit else None, checkpoint_id=checkpoint_id, **options)


async def send(
    session: Session, agent: str, messages: list[InputMessage], on_busy: Any, **options: Any
) -> Turn:
    """Start a turn under the last message's id, so that sending it again is a replay."""
    run_id = messages[-1]["id"]
    return await session.execute(messages, agent=agent, run_id=run_id, on_busy=on_busy, **options)


async def until_started(turn: Turn | None) -> None:
    """This may take days behind an approval, so let go of the request's body first."""
    if turn is not None and turn.run.status == "queued":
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
