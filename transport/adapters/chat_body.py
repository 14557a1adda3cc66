"""The body of a chat's request, in which a stock client posts its whole history every time.

Only the newest messages are ever read. So a large body waits on disk, and older messages are
reduced to their outlines.
"""

import contextlib
import itertools
import mmap
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from typing import IO, Any, TypeVar

import msgspec
import trio
from starlette.requests import Request

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, OverloadedError, TooLargeError
from cellkeep.transport.server.gate import Gate
from cellkeep.transport.server.responses import json_body
from cellkeep.transport.server.visitor import Visitor

M = TypeVar("M", bound=Mapping[str, Any])

# As multiples of the limit on one request.
_NEWEST_MESSAGES, _LARGEST_BODY, _ALL_BODIES = 4, 128, 512
_SMALL_PART = 64 * 1024


class _Outline(msgspec.Struct):
    id: str
    role: str
    toolCallId: str = ""
    parts: list[msgspec.Raw] = []


@contextlib.asynccontextmanager
async def chat_body(
    request: Request, visitor: Visitor, id_field: str
) -> AsyncIterator[dict[str, Any]]:
    """It signs the visitor in for the session that `id_field` names, if that is still to do."""
    gate: Gate = request.app.state.gate
    limit, size = gate.host.limits.request_bytes, request.headers.get("content-length")
    if size is not None and int(size) <= limit:
        async with json_body(request) as body:
            await _sign_in(visitor, body, id_field)
            yield body
        return
    _check_size(int(size or 0), limit)
    staging = gate.host.folder.staging
    with durable.storage_errors(staging):
        durable.make_directory(staging)
        file = tempfile.TemporaryFile(dir=staging)  # noqa: SIM115
    with file:
        await _receive(request, gate, file, visitor, id_field)
        with gate.holding(room := min(file.tell(), _NEWEST_MESSAGES * limit)):
            body = await trio.to_thread.run_sync(_newest_in, file, room)
            file.close()
            await _sign_in(visitor, body, id_field)
            yield body
            body.clear()


def whole(message: M) -> M:
    if message.get("isOutline"):
        raise TooLargeError(
            "The message is too large. Send fewer files at once, or upload them as artifacts, as"
            " the manual's page on front ends shows."
        )
    return message


async def _sign_in(visitor: Visitor, body: Mapping[str, Any], id_field: str) -> None:
    if not visitor.is_signed_in:
        if not isinstance(session_id := body.get(id_field), str):
            raise InvalidRequestError(f"The request needs the session's id, as {id_field}.")
        await visitor.sign_in(session_id)


def _fields_before_the_messages(start: bytes, id_field: str) -> dict[str, Any]:
    """Stock clients put the id first. So a stranger is refused before filling the disk."""
    for found in itertools.islice(re.finditer(rb',\s*"messages"\s*:', start), 8):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(start[: found.start()] + b"}", type=dict[str, Any])
    raise TooLargeError(f"In a chat of this size, {id_field} must come before the messages.")


async def _receive(
    request: Request, gate: Gate, file: IO[bytes], visitor: Visitor, id_field: str
) -> None:
    limits, size, start = gate.host.limits, 0, b""
    try:
        with trio.fail_after(limits.stall_seconds) as patience:
            async for chunk in request.stream():
                size, gate.bytes_on_disk = size + len(chunk), gate.bytes_on_disk + len(chunk)
                _check_size(size, limits.request_bytes)
                start += chunk[: _SMALL_PART - len(start)]
                if size > limits.request_bytes and not visitor.is_signed_in:
                    await _sign_in(visitor, _fields_before_the_messages(start, id_field), id_field)
                if gate.bytes_on_disk > _ALL_BODIES * limits.request_bytes:
                    raise OverloadedError("Too many long chats at once. Try again.", cause="memory")
                patience.deadline += limits.stall_seconds * len(chunk) / limits.request_bytes
                with durable.storage_errors("the disk"):
                    await trio.to_thread.run_sync(file.write, chunk)
    finally:
        gate.bytes_on_disk -= size


def _check_size(size: int, limit: int) -> None:
    if size > _LARGEST_BODY * limit:
        raise TooLargeError(
            f"The chat is over {_LARGEST_BODY * limit} bytes. Load its messages again, or send only"
            " the last, as the manual's page on front ends shows."
        )


def _newest_in(file: IO[bytes], room: int) -> dict[str, Any]:
    with durable.storage_errors("the disk"):
        file.write(b" ")  # An empty file cannot be mapped.
        file.flush()
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    try:
        fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        messages = msgspec.json.decode(fields.pop("messages", b"[]"), type=list[msgspec.Raw])
        if (left := room - sum(map(len, fields.values()))) < 0:
            raise TooLargeError(f"Without its messages, the request is still over {room} bytes.")
        kept: list[Any] = []
        for message in reversed(messages):
            left -= len(message)
            is_last = not kept
            kept.append(msgspec.json.decode(message) if left >= 0 else _outline(message, is_last))
        return {name: codec.decode(bytes(raw)) for name, raw in fields.items()} | {
            "messages": kept[::-1]
        }
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequestError(f"The request body is not a chat's JSON ({error}).") from None


def _outline(message: msgspec.Raw, is_last: bool) -> dict[str, Any]:
    """The last may be a reply with pictures, whose other parts hold the user's answers."""
    found = msgspec.json.decode(message, type=_Outline)
    parts = [part for part in found.parts if is_last and len(part) <= _SMALL_PART]
    return msgspec.structs.asdict(found) | {
        "parts": list(map(msgspec.json.decode, parts[-64:])),
        "isOutline": True,
    }
