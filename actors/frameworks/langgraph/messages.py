"""Between cellkeep's messages and LangChain's."""

import base64
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from cellkeep.actors.frameworks.mirror import Draft, Said
from cellkeep.actors.frameworks.past import REFUSED_RESULT, Past, origin_of
from cellkeep.actors.frameworks.requests import call_as_text
from cellkeep.actors.models.conversation import call_arguments, in_order, result_text
from cellkeep.actors.tools.invoking import MAY_HAVE_HAPPENED
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.records import FinishReason, Message, ToolCall, Usage

# It starts the key of a message that has no id yet when its node writes it.
UNNAMED = "unnamed "

_FINISH_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "content_filter": "filtered",
    "refusal": "refusal",
}


def said_by(message: AIMessage, key: str, draft: Draft | None) -> Said:
    return Said(
        key=key,
        text=text_of(message),
        reasoning=reasoning_of(message),
        calls=[
            ToolCall(id=call["id"] or "", name=call["name"], arguments=call["args"])
            for call in message.tool_calls
        ],
        usage=usage_of(message) if message.usage_metadata else None,
        finish_reason=finish_reason_of(message),
        draft=draft,
        files=list(_pictures_in(message)),
    )


def _pictures_in(message: BaseMessage) -> Iterator[tuple[Artifact, bytes]]:
    for block in () if isinstance(message.content, str) else message.content_blocks:
        if block["type"] == "image":
            encoded = block.get("base64") or block.get("url", "").partition(";base64,")[2]
            if encoded:
                yield artifacts.file_of(base64.b64decode(encoded), block.get("mime_type"), None)


def _without_pictures(message: Any) -> Any:
    if not (isinstance(message, AIMessage) and any(_pictures_in(message))):
        return message
    note = "[A picture was left out, because the model's provider refused the request.]"
    return message.model_copy(update={"content": f"{text_of(message)}\n{note}".lstrip()})


def text_of(message: BaseMessage) -> str:
    return content if isinstance(content := message.content, str) else str(message.text)


def as_sent(message: BaseMessage) -> tuple[str, list[str]]:
    calls = [
        call_as_text(call["name"], call["args"]) for call in getattr(message, "tool_calls", ())
    ]
    role = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}.get(message.type)
    return role or message.type, [text_of(message), *calls]


def reasoning_of(message: BaseMessage) -> str:
    if isinstance(message.content, str) and not message.additional_kwargs:
        return ""
    blocks = message.content_blocks
    return "".join(block.get("reasoning", "") for block in blocks if block["type"] == "reasoning")


def usage_of(message: BaseMessage) -> Usage:
    spent = getattr(message, "usage_metadata", None) or {}
    return Usage(
        spent.get("input_tokens", 0),
        spent.get("output_tokens", 0),
        spent.get("input_token_details", {}).get("cache_read") or 0,
        spent.get("output_token_details", {}).get("reasoning") or 0,
    )


def finish_reason_of(message: BaseMessage) -> FinishReason:
    told = message.response_metadata
    reason = _FINISH_REASONS.get(str(told.get("finish_reason") or told.get("stop_reason")))
    return reason or ("tool_calls" if getattr(message, "tool_calls", None) else "stop")


def without_refused(past: Past, in_state: list[Any], refused: Collection[str]) -> list[Any]:
    """The state's messages, less the refused ones. Middleware may have given those other ids."""
    start = len(in_state)
    while start and isinstance(in_state[start - 1], HumanMessage | SystemMessage | ToolMessage):
        start -= 1
    ours = [message for message in past.messages if message.id in refused]
    others = {message.id for message in past.messages} - set(refused)
    calls = {message.call_id for message in past.as_the_framework_names_them(ours)}
    has_input, mended = any(message.role == "user" for message in ours), in_state[:start]
    mended = list(map(_without_pictures, mended)) if refused else mended
    for message in in_state[start:]:
        if isinstance(message, ToolMessage) and message.tool_call_id in calls:
            mended.append(message.model_copy(update={"content": REFUSED_RESULT}))
        elif not (has_input and isinstance(message, HumanMessage)) or message.id in others:
            mended.append(message)
    return mended


def unheard(
    past: Past, in_state: Sequence[Any], number_had: int, refused: Collection[str]
) -> list[BaseMessage]:
    """The messages of the transcript that the graph's own list lacks at its end.

    Beside the new input, these are another agent's messages, and what a stopped turn left out:
    above all the results of its calls, without which a provider refuses the history.
    What the graph has had and removed stays removed.
    """
    ids = {getattr(message, "id", None) for message in in_state} - {None}
    ordered = [message for message in in_order(past.messages) if message.id]
    newest = {
        _gist(said_by(m, "", None)) for m in in_state[-len(ordered) :] if isinstance(m, AIMessage)
    }

    def is_there(message: Message) -> bool:
        if (origin := origin_of(message)) is not None and origin.key.startswith(UNNAMED):
            return (message.text, origin.call_ids) in newest
        return _id_of(message) in ids

    gone = {message.id for message in past.messages[: max(0, number_had)]} | set(refused)
    last = max((number for number, message in enumerate(ordered) if is_there(message)), default=-1)
    recent = past.as_the_framework_names_them(ordered[last + 1 :])
    leading = list(itertools.takewhile(lambda message: message.role == "tool", recent))
    results = {message.call_id: message for message in leading}
    owed = [results.get(call["id"]) or _lost_result(call) for call in unanswered_calls(in_state)]
    rest, asked = [], set[str | None]()
    for message in recent[len(leading) :]:
        if message.call_id in asked or (message.role != "tool" and message.id not in gone):
            rest.append(message)
            asked.update(call.id for call in message.tool_calls)
    return [_converted(message, past) for message in (*owed, *rest)]


def amended_reply(stored: str, in_state: Sequence[Any], input_id: str | None) -> str | None:
    """What stands in place of the last stored reply, if a later node changed or removed that."""
    latest = list(
        itertools.takewhile(lambda m: getattr(m, "id", None) != input_id, reversed(in_state))
    )
    replies = [text_of(message) for message in latest if isinstance(message, AIMessage)]
    has_only_the_input = bool(in_state) and not latest
    if stored in replies or not (replies or has_only_the_input):
        return None
    return replies[0] if replies else ""


def _lost_result(call: Any) -> Message:
    said = f"Retention has dropped this call's result. {MAY_HAVE_HAPPENED}"
    return Message(
        id="", role="tool", call_id=call["id"], name=call["name"], outcome="unknown", result=said
    )


def unanswered_calls(in_state: Sequence[Any]) -> list[Any]:
    """The calls of the last reply that have no result."""
    answered = set()
    for message in reversed(in_state):
        if not isinstance(message, ToolMessage):
            calls = getattr(message, "tool_calls", ())
            return [call for call in calls if call["id"] not in answered]
        answered.add(message.tool_call_id)
    return []


def _result_from(message: Message) -> ToolMessage:
    return ToolMessage(
        result_text(message),
        id=message.id or None,
        name=message.name,
        tool_call_id=message.call_id,
        status="success" if message.outcome == "ok" else "error",
    )


def _gist(said: Said) -> tuple[str, tuple[str, ...]]:
    return said.text, tuple(call.id for call in said.calls)


def _id_of(message: Message) -> str:
    return origin.key if (origin := origin_of(message)) else message.id


def _converted(message: Message, past: Past) -> BaseMessage:
    if message.role == "tool":
        return _result_from(message)
    if message.role == "system":
        return SystemMessage(message.text, id=message.id)
    if message.role == "assistant":
        calls = [
            {"id": c.id, "name": c.name, "args": call_arguments(c)} for c in message.tool_calls
        ]
        return AIMessage(message.text, id=_id_of(message), tool_calls=calls)
    if not any(part.type == "file" for part in message.parts):
        return HumanMessage(message.text, id=message.id)
    blocks: list[str | dict[str, Any]] = []
    for part in message.parts:
        if part.type != "file":
            blocks.append({"type": "text", "text": part.text})
            continue
        if (text := past.text_of(part)) is not None:
            blocks.append({"type": "text", "text": text})
            continue
        data, media_type = past.files[part.artifact_id], part.media_type or ""
        family = media_type.partition("/")[0]
        kind = family if family in ("image", "audio", "video") else "file"
        encoded, named = base64.b64encode(data).decode(), {"filename": part.name or "file"}
        blocks.append({"type": kind, "base64": encoded, "mime_type": media_type, "extras": named})
    return HumanMessage(blocks, id=message.id)
