"""The transcript as AG-UI's messages, and one of its user messages as input."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

from cellkeep.actors.models.conversation import result_text
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import InputMessage, InputPart
from cellkeep.store_sqlite.values.records import Message, Part
from cellkeep.transport.adapters import files, following
from cellkeep.transport.adapters.chat_body import whole
from cellkeep.transport.adapters.following import Chunk

_SOURCE = "ag-ui"


class _Part(TypedDict, total=False):
    type: str
    text: str
    source: dict[str, str | None]
    metadata: Any
    # Before version 1 of the protocol, a file was a "binary" part with these.
    data: str
    url: str
    mimeType: str
    filename: str


class ClientMessage(TypedDict):
    id: str
    role: str
    content: NotRequired[str | list[dict[str, Any]] | dict[str, Any] | None]
    toolCallId: NotRequired[str]
    error: NotRequired[str | None]
    name: NotRequired[str | None]
    encryptedValue: NotRequired[str | None]
    metadata: NotRequired[Any]
    isOutline: NotRequired[bool]


class _Tool(TypedDict):
    name: str
    description: NotRequired[str | None]
    parameters: NotRequired[Any]


class Resume(TypedDict):
    interruptId: str
    status: Literal["resolved", "cancelled"]
    payload: NotRequired[Any]


class RunInput(TypedDict):
    threadId: str
    runId: str
    messages: list[ClientMessage]
    tools: NotRequired[list[_Tool] | None]
    state: NotRequired[Any]
    context: NotRequired[Any]
    forwardedProps: NotRequired[dict[str, Any] | None]
    resume: NotRequired[list[Resume] | None]


def as_input(session_id: str, message: ClientMessage, run_id: str) -> InputMessage:
    """The message's own fields go into `source_data`, so that it can come back as it was sent."""
    content = whole(message).get("content")
    kept: dict[str, Any] = {"source": _SOURCE, "run": run_id}
    kept["fields"] = {
        key: value for key in ("name", "encryptedValue") if (value := message.get(key))
    }
    given: InputMessage = {
        "id": message["id"],
        "metadata": message.get("metadata"),
        "source_data": kept,
    }
    if not isinstance(content, list):
        return {**given, "text": content if isinstance(content, str) else ""}
    kept["parts"] = [following.without(part, "text", "source", "data", "url") for part in content]
    parts = following.read_request(content, list[_Part], "AG-UI")
    return {**given, "parts": [_as_part(session_id, part) for part in parts]}


def _as_part(session_id: str, part: _Part) -> InputPart:
    if part.get("type") == "text":
        return {"type": "text", "text": part.get("text", "")}
    source, metadata = part.get("source", {}), part.get("metadata")
    value = source.get("value") or part.get("data") or part.get("url") or ""
    if (source.get("type") == "data" or "data" in part) and not value.startswith("data:"):
        value = f"data:;base64,{value}"
    name = metadata.get("filename") if isinstance(metadata, dict) else None
    name = name if isinstance(name, str) else part.get("filename")
    return files.as_input(session_id, value, source.get("mimeType") or part.get("mimeType"), name)


def text_of(message: ClientMessage) -> str:
    content = whole(message).get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if part.get("type") == "text")
    return content if isinstance(content, str) else ""


def sent_in(message: Message) -> Any:
    """The id of the client's run that brought a stored message."""
    return following.kept_for(_SOURCE, message).get("run")


async def history(messages: Sequence[Message], stored_files: files.Files) -> list[Chunk]:
    shown: list[Chunk] = []
    for message in reversed(messages):  # The newest files are the first to get room.
        translated = translate(message)
        has_files = any(part.type == "file" for part in message.parts)
        extras = following.kept_parts(_SOURCE, message)
        if message.role == "user" and (extras or has_files):
            # By kind, since middleware may have joined the texts or removed a file.
            of_texts = (extra for extra in extras if extra.get("type") == "text")
            of_files = (extra for extra in extras if extra.get("type") != "text")
            translated[-1]["content"] = [
                await _part(p, next(of_files if p.type == "file" else of_texts, {}), stored_files)
                for p in message.parts
            ]
        elif made := await stored_files.made_by_the_model(message):
            # The protocol gives a reply only text.
            translated[-1]["metadata"] = {"files": made, **translated[-1].get("metadata", {})}
        shown += reversed(translated)
    return shown[::-1]


async def _part(part: Part, extra: Chunk, stored_files: files.Files) -> Chunk:
    if part.type != "file":
        return {**extra, "type": "text", "text": part.text}
    content = await stored_files.content(part)
    kind, value = ("url", stored_files.address(part)) if content is None else ("data", content)
    if extra.get("type") == "binary":
        return {**extra, kind: value}
    family = (part.media_type or "").partition("/")[0]
    named = {"metadata": {"filename": part.name}} if part.name else {}
    return {
        "type": family if family in ("image", "audio", "video") else "document",
        **(extra or named),
        "source": {"type": kind, "value": value, "mimeType": part.media_type},
    }


def translate(message: Message) -> list[Chunk]:
    """A reply's reasoning is a message of its own, just before it."""
    shown: Chunk = {"id": message.id, "role": message.role, "content": message.text}
    if isinstance(fields := following.kept_for(_SOURCE, message).get("fields"), dict):
        shown = fields | shown
    if isinstance(message.metadata, dict):  # The protocol allows nothing else.
        shown["metadata"] = message.metadata
    if message.role == "tool":
        shown |= {"toolCallId": message.call_id, "content": result_text(message)}
        shown |= {"error": str(message.result)} if message.outcome != "ok" else {}
    if message.tool_calls:
        shown["toolCalls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": codec.to_text(call.arguments)},
            }
            for call in message.tool_calls
        ]
    thought = following.reasoning_of(message) if message.role == "assistant" else ""
    return [reasoning(message.id, thought), shown] if thought else [shown]


def reasoning(message_id: str, text: str) -> Chunk:
    return {"id": f"{message_id}-reasoning", "role": "reasoning", "content": text}
