"""The transcript as the AI SDK's UI messages, and a UI message as input."""

from typing import Any, NotRequired, TypedDict

from cellkeep.actors.models.conversation import result_text
from cellkeep.store_sqlite.values.arguments import InputMessage, InputPart
from cellkeep.store_sqlite.values.records import Message, Part, PendingCall, Snapshot
from cellkeep.transport.adapters import files, following
from cellkeep.transport.adapters.chat_body import whole
from cellkeep.transport.adapters.following import Chunk

_SOURCE = "ai-sdk"
# The fields that a stored part holds itself.
_STORED_FIELDS = {"text": ("text",), "file": ("url", "filename")}


class Approval(TypedDict, total=False):
    approved: bool
    reason: str | None


class UIPart(TypedDict, total=False):
    type: str
    text: str
    url: str
    mediaType: str
    filename: str | None
    toolCallId: str
    state: str
    output: Any
    errorText: str | None
    approval: Approval | None


class UIMessage(TypedDict):
    id: str
    role: str
    parts: list[dict[str, Any]]
    metadata: NotRequired[Any]
    isOutline: NotRequired[bool]


def parts_of(message: UIMessage) -> list[UIPart]:
    return following.read_request(message["parts"], list[UIPart], "the AI SDK's chat protocol")


def reply_id(user_message_id: str) -> str:
    """All that answers one user message is one UI message, so a replay replaces it."""
    return f"{user_message_id}-reply"


def as_input(session_id: str, message: UIMessage) -> InputMessage:
    """What no model reads, such as data parts, goes into `source_data` to come back later."""
    parts: list[InputPart] = []
    for part in parts_of(whole(message)):
        if part.get("type") == "text":
            parts.append({"type": "text", "text": part.get("text", "")})
        elif part.get("type") == "file":
            url, name = part.get("url", ""), part.get("filename")
            parts.append(files.as_input(session_id, url, part.get("mediaType"), name))
    rest = [
        following.without(part, *_STORED_FIELDS.get(part.get("type", ""), ()))
        for part in message["parts"]
    ]
    is_plain = all(part == {"type": "text"} for part in rest)
    return {
        "id": message["id"],
        "role": "user",
        "parts": parts,
        "metadata": message.get("metadata"),
        "source_data": None if is_plain else {"source": _SOURCE, "parts": rest},
    }


def answer_in(part: UIPart, pending: PendingCall) -> dict[str, Any] | None:
    if pending.kind == "approval":
        approval = part.get("approval") or {}
        return dict(approval) if "approved" in approval else None
    if part.get("state") == "output-error":
        return {"error": part.get("errorText") or "The tool failed."}
    return {"result": part.get("output")} if part.get("state") == "output-available" else None


def outcome_of(message: Message) -> Chunk:
    if message.outcome == "ok":
        return {"state": "output-available", "output": message.result}
    if message.outcome == "denied":
        return {"state": "output-denied"}
    return {"state": "output-error", "errorText": result_text(message)}


async def history(snapshot: Snapshot, stored_files: files.Files) -> list[Chunk]:
    shown: list[Chunk] = []
    calls: dict[str | None, Chunk] = {}
    # The newest files are the first to get room.
    parts = {m.id: await _parts(m, stored_files) for m in reversed(snapshot.messages) if m.parts}
    for message in snapshot.messages:
        if message.role == "user":
            shown.append({"id": message.id, "role": "user", "parts": parts.get(message.id, [])})
        elif message.role == "assistant":
            if not shown or shown[-1]["role"] == "user":
                id = reply_id(shown[-1]["id"]) if shown else message.id
                shown.append({"id": id, "role": "assistant", "parts": []})
            made = {
                call.id: _call_part(call.id, call.name, call.arguments)
                for call in message.tool_calls
            }
            calls.update(made.items())
            shown[-1]["parts"] += [
                {"type": "step-start"},
                *parts.get(message.id, ()),
                *made.values(),
            ]
        elif message.call_id in calls:
            calls[message.call_id] |= outcome_of(message)
            if message.outcome == "denied":
                answer = {"approved": False, "reason": str(message.result)}
                calls[message.call_id]["approval"] = {"id": message.call_id, **answer}
        if message.metadata is not None and message.role in ("user", "assistant"):
            shown[-1]["metadata"] = message.metadata
    for pending in snapshot.pending if shown else ():
        if (part := calls.get(pending.call_id)) is None:
            shown[-1]["parts"].append(
                part := _call_part(pending.call_id, pending.name, pending.arguments)
            )
        if pending.kind == "approval":
            part |= {"state": "approval-requested", "approval": {"id": pending.call_id}}
        else:
            part["providerExecuted"] = False
    return shown


async def _parts(message: Message, stored_files: files.Files) -> list[Chunk]:
    if message.role == "assistant":
        written = [
            await _part(p, stored_files) for p in message.parts if p.text or p.type == "file"
        ]
        return [part if part["type"] == "file" else part | {"state": "done"} for part in written]
    stored = [await _part(part, stored_files) for part in message.parts]
    merged = []
    for extra in following.kept_parts(_SOURCE, message):
        if stored and extra.get("type") == stored[0]["type"]:
            merged.append(stored.pop(0) | extra)
        elif extra.get("type") not in _STORED_FIELDS:  # Middleware may have removed a stored part.
            merged.append(extra)
    return merged + stored


async def _part(part: Part, stored_files: files.Files) -> Chunk:
    if part.type != "file":
        return {"type": part.type, "text": part.text}
    url = await stored_files.url(part)
    named = {"filename": part.name} if part.name else {}
    return {"type": "file", "mediaType": part.media_type, "url": url, **named}


def _call_part(call_id: str, name: str, arguments: Any) -> Chunk:
    return {
        "type": f"tool-{name}",
        "toolCallId": call_id,
        "state": "input-available",
        "input": arguments,
        "providerExecuted": True,
    }
