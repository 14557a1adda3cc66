"""Reading a provider's answer, which every protocol sends as JSON in server-sent events."""

from __future__ import annotations

import contextlib
import json
import urllib.parse
from typing import TYPE_CHECKING, Any, Protocol

import trio

from cellkeep.actors.models.model import Reply
from cellkeep.actors.models.providers import refusals
from cellkeep.actors.models.providers.refusals import Keys
from cellkeep.actors.models.providers.sse import EventData
from cellkeep.store_sqlite.disk.forking import keep_from_children
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import ModelError, describe
from cellkeep.store_sqlite.values.records import NO_USAGE, FinishReason, Usage

if TYPE_CHECKING:
    import httpx2

# The type of the event that stands for the line with which a Chat Completions stream ends.
DONE = "[DONE]"
_CONNECT_SECONDS = 30
_SECONDS_TO_HANG_UP = 1
_LAST_EVENTS = ("response.completed", "response.incomplete", "message_stop")


class Reader(Protocol):
    """Turns one protocol's events into calls on a `Reply`."""

    async def take(self, event: dict[str, Any]) -> None: ...
    async def finish(self) -> None: ...


def timeout(silence: float) -> httpx2.Timeout:
    """It counts from the last byte, so a keep-alive comment or a ping is not silence."""
    import httpx2

    return httpx2.Timeout(silence, connect=min(silence, _CONNECT_SECONDS), pool=None)


async def read(response: httpx2.Response, reader: Reader, keys: Keys) -> None:
    import httpx2

    if (connection := response.extensions.get("network_stream")) is not None:
        # Or a stop would not reach the provider, which would go on writing.
        keep_from_children(connection.get_extra_info("socket"))
    if not response.is_success:
        detail = (await response.aread()).decode(errors="replace")
        raise refusals.from_response(response.status_code, detail, response.headers, keys)
    if "text/event-stream" not in (kind := response.headers.get("content-type", "nothing").lower()):
        raise ModelError(
            f"The model's server sent {kind}, not a stream. Does its base URL lack a /v1?",
            cause="not_a_stream",
        )
    try:
        await _take_all(response, reader, keys)
        await take(None, reader, keys)
    except httpx2.TransportError as error:
        if response.headers.get("x-should-retry") != "false":
            raise
        said = refusals.without_keys(describe(error), keys)
        raise ModelError(f"The model's server failed: {said}", cause="connection") from None


async def _take_all(response: httpx2.Response, reader: Reader, keys: Keys) -> None:
    """It reads on after the last event only so that the connection can be used again."""
    import httpx2

    events, is_over = EventData(), False
    try:
        with trio.CancelScope() as reading:
            async with contextlib.aclosing(response.aiter_bytes()) as pieces:
                async for piece in pieces:
                    for data in events.feed(piece):
                        if await take(data, reader, keys) and not is_over:
                            is_over, reading.relative_deadline = True, _SECONDS_TO_HANG_UP
    except httpx2.TransportError:
        if not is_over:
            raise


async def take(data: bytes | None, reader: Reader, keys: Keys) -> bool:
    """Give the reader one event's data, or `None` at the end. Say whether the event is the last."""
    try:
        if data is None:
            await reader.finish()
        elif (text := data.strip()) == b"[DONE]":
            await reader.take({"type": DONE})
            return True
        elif text:
            try:
                event = codec.decode(data)
            except ValueError:
                # A server may split an emoji's surrogate pair between two chunks.
                event = json.loads(data.decode(errors="replace"))
            if error := _error_in(event):
                raise refusals.from_stream(error, keys)
            await reader.take(event)
            return event.get("type") in _LAST_EVENTS
        return False
    except (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError):
        shown = refusals.without_keys((data or b"").decode(errors="replace"), keys)[:200]
        raise ModelError(
            f"The model's server sent a malformed chunk: {shown!r}",
            cause="malformed",
            retryable=True,
        ) from None


def _error_in(event: Any) -> Any:
    if isinstance(event, list):  # Gemini wraps its errors in one.
        return event[0]["error"]
    if event.get("type") == "response.failed":
        return event["response"].get("error") or "It gave no reason."
    is_error = "error" in (event.get("type"), event.get("object"))
    return event.get("error") or (event if is_error else None)


async def count(reply: Reply, usage: Usage) -> None:
    """If the server has reported none, the call's record makes an estimate."""
    if usage != NO_USAGE:
        await reply.usage(
            usage.input_tokens,
            usage.output_tokens,
            cached_tokens=usage.cached_tokens,
            reasoning_tokens=usage.reasoning_tokens,
        )


async def conclude(reply: Reply, calls: list[tuple[str, Any, str]], reason: FinishReason) -> None:
    """Hand over the calls, each a name, arguments and an id, and how the reply ended."""
    for name, arguments, id in calls:
        await reply.tool_call(name, arguments, id=id)
    await reply.finish(reason)


def keep(reply: Reply, source: str, explanation: str = "", **data: Any) -> None:
    """Store with the message what the provider `source` needs back, and its words on a refusal."""
    reply._keep(source, explanation, data)


def unsupported(kind: str) -> ModelError:
    message = f"The model's reply has a {kind!r:.80}, which cellkeep cannot act on."
    return ModelError(f"{message} Take out the setting that asks for it.", cause="unsupported")


def unknown_ending(name: str) -> ModelError:
    message = f"The model's reply ended with {name!r:.80}, so it may not be whole. No call was run."
    return ModelError(message, cause="unknown_ending")


def broken_off(reason: str) -> ModelError:
    message = f"The model's server broke off its reply ({reason:.80})."
    return ModelError(message, cause="cut_short", retryable=True)


def cut_short() -> ModelError:
    message = "The model's stream ended before the reply was finished."
    return ModelError(message, cause="cut_short", retryable=True)


def broken(error: BaseException, url: str, silence: float, keys: Keys) -> ModelError:
    """For an error of the HTTP client."""
    import httpx2

    if isinstance(error, httpx2.ReadTimeout):
        message = f"The model sent nothing for {silence:g} s."
        return ModelError(message, cause="silent", retryable=True)
    host = urllib.parse.urlsplit(url).netloc.rpartition("@")[2]
    message = f"The model's server at {host} failed: {refusals.without_keys(describe(error), keys)}"
    return ModelError(message, cause="connection", retryable=True)
