"""A caller's input, as messages that keep the transcript valid."""

import base64
import urllib.parse
from typing import Any

import msgspec

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Input, InputMessage
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.records import Message


def take_files(input: Input | None) -> tuple[Input | None, tuple[tuple[Artifact, bytes], ...]]:
    """Replace each file that came inline with a reference, and return the files."""
    if not isinstance(input, list):
        return input, ()
    files, input = [], codec.copy(input)
    for part in (part for message in input for part in message.get("parts", ())):
        if part.get("type") == "file" and ("data" in part) == bool(part.get("artifact_id")):
            raise InvalidRequestError("A file part needs either data or an artifact_id.")
        if "data" in part:
            media_type, data = _decode_file(part.pop("data"))
            kind = part.get("media_type") or media_type
            if media_type.startswith(f"{kind};charset="):  # Only the data URL names the charset.
                kind = media_type
            artifact = artifacts.describe_bytes(data, kind, None, part.get("name"))
            part["type"], part["artifact_id"] = "file", artifact.id
            files.append((artifact, data))
    return input, tuple(files)


def _decode_file(text: str) -> tuple[str, bytes]:
    """Plain base64, or a data URL as a browser makes it."""
    prefix, _, encoded = text.partition(",") if text.startswith("data:") else text.rpartition(",")
    media_type = prefix.removeprefix("data:").removesuffix(";base64") or artifacts.BYTES
    if prefix.startswith("data:") and not prefix.endswith(";base64"):
        return media_type, urllib.parse.unquote_to_bytes(encoded)
    try:
        encoded = "".join(encoded.split()).rstrip("=")
        return media_type, base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", True)
    except ValueError:
        raise InvalidRequestError("A file's data must be base64, or a data URL.") from None


def messages_from(input: Input | None) -> tuple[Message, ...]:
    """The messages have no ids yet unless the caller gave them."""
    if input is None:
        return ()
    if isinstance(input, str) and input.strip():
        return (Message(id="", role="user", text=input),)
    given: list[InputMessage] = [{"text": input}] if isinstance(input, str) else input
    if not given:
        raise InvalidRequestError("The input is an empty list. Send text or some messages.")
    messages = tuple(_message_from(fields) for fields in given)
    ids = [message.id for message in messages if message.id]
    if len(set(ids)) < len(ids):
        raise InvalidRequestError("Two input messages have the same id.")
    _check_calls_are_answered(messages)
    return messages


def _message_from(given: InputMessage) -> Message:
    fields: dict[str, Any] = {"id": "", "role": "user", **given, "run_id": None}
    if content := fields.pop("content", None):
        fields.setdefault("text", content)
    fields["parts"] = [{"type": "text", **part} for part in fields.get("parts", ())]
    fields["tool_calls"] = [{"arguments": {}, **call} for call in fields.get("tool_calls", ())]
    if fields["role"] == "tool":
        fields.setdefault("result", fields.pop("text", None))
        fields["outcome"] = fields.get("outcome") or "ok"
    message = msgspec.convert(fields, Message)
    if fields.get("text") and not message.text:
        message = message.replace(text=fields["text"])  # It came beside files.
    if message.tool_calls and message.role != "assistant":
        raise InvalidRequestError(f"A {message.role} message cannot have tool_calls.")
    has_file = any(part.type == "file" for part in message.parts)
    if message.role in ("user", "system") and not (message.text.strip() or has_file):
        raise InvalidRequestError(f"A {message.role} message is empty. Send some text or a file.")
    return message


def _check_calls_are_answered(messages: tuple[Message, ...]) -> None:
    unanswered: list[str] = []
    for message in messages:
        if message.role == "tool":
            if message.call_id not in unanswered:
                raise InvalidRequestError(
                    f"The result for {message.call_id!r} does not follow a call with that id."
                )
            unanswered.remove(message.call_id)
        elif unanswered:
            break
        else:
            unanswered = [call.id for call in message.tool_calls]
            if len(set(unanswered)) < len(unanswered):
                raise InvalidRequestError("Two tool calls of one message have the same id.")
    if unanswered:
        raise InvalidRequestError(f"The tool call {unanswered[0]!r} has no result after it.")
