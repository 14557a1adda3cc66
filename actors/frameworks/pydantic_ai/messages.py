"""Between cellkeep's messages and Pydantic AI's."""

from collections.abc import Sequence
from typing import Any, Literal

import pydantic_ai as ai

from cellkeep.actors.frameworks.json_values import as_json
from cellkeep.actors.frameworks.mirror import Draft, Said
from cellkeep.actors.frameworks.past import Past
from cellkeep.actors.frameworks.requests import as_text, call_as_text
from cellkeep.actors.models.conversation import result_text
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.values.records import FinishReason, Message, Outcome, ToolCall, Usage

_FINISH_REASONS: dict[str | None, FinishReason] = {
    "length": "length",
    "content_filter": "filtered",
    "tool_call": "tool_calls",
}
_OUTCOMES: dict[str, Outcome] = {"success": "ok", "denied": "denied", "skipped": "not_executed"}
_THEIR_OUTCOMES: dict[str | None, Literal["success", "denied"]] = {
    "ok": "success",
    "denied": "denied",
}


def said_by(response: ai.ModelResponse, key: str, draft: Draft | None) -> Said:
    parts = response.parts
    return Said(
        key=key,
        text="".join(part.content for part in parts if isinstance(part, ai.TextPart)),
        reasoning="".join(part.content for part in parts if isinstance(part, ai.ThinkingPart)),
        calls=[
            ToolCall(id=call.tool_call_id, name=call.tool_name, arguments=call.args)
            for call in response.tool_calls
        ],
        usage=usage_of(response),
        finish_reason=finish_reason_of(response),
        draft=draft,
        files=[artifacts.file_of(file.data, file.media_type, None) for file in response.files],
    )


def usage_of(spender: ai.ModelResponse | ai.RunContext[Any]) -> Usage:
    spent = spender.usage
    return Usage(
        spent.input_tokens,
        spent.output_tokens,
        spent.cache_read_tokens,
        spent.output_reasoning_tokens,
    )


def as_sent(message: ai.ModelMessage) -> tuple[str, list[str]]:
    role = "assistant" if isinstance(message, ai.ModelResponse) else "user"
    pieces = []
    for part in message.parts:
        if isinstance(part, ai.ToolCallPart):
            pieces.append(call_as_text(part.tool_name, part.args))
        elif isinstance(part, ai.ToolReturnPart):
            role = "tool"
            pieces.append(part.model_response_str())
        elif isinstance(part, ai.UserPromptPart) and not isinstance(part.content, str):
            pieces += [each if isinstance(each, str) else "(A file.)" for each in part.content]
        elif not isinstance(part, ai.FilePart):
            pieces.append(as_text(getattr(part, "content", "")))
    return role, pieces


def finish_reason_of(response: ai.ModelResponse) -> FinishReason:
    return _FINISH_REASONS.get(response.finish_reason, "stop")


def ending_of(part: ai.ToolReturnPart) -> tuple[Outcome, Any]:
    return _OUTCOMES.get(part.outcome, "error"), as_json(part.content, fallback=repr)


def history_from(messages: Sequence[Message], past: Past) -> list[ai.ModelMessage]:
    """For messages that Pydantic AI has no record of, such as another agent's."""
    history: list[ai.ModelMessage] = []
    for message in messages:
        if message.role == "assistant":
            text = [ai.TextPart(message.text)] if message.text else []
            calls = [ai.ToolCallPart(c.name, c.arguments, c.id) for c in message.tool_calls]
            history.append(ai.ModelResponse([*text, *calls] or [ai.TextPart("(A file.)")]))
        elif history and isinstance(last := history[-1], ai.ModelRequest):
            last.parts = [*last.parts, _request_part(message, past)]
        else:
            history.append(ai.ModelRequest([_request_part(message, past)]))
    return history


def prompt_from(message: Message, past: Past) -> str | list[ai.UserContent]:
    if not any(part.type == "file" for part in message.parts):
        return message.text
    return [
        past.text_of(part)
        or ai.BinaryContent(past.files[part.artifact_id], media_type=part.media_type or "")
        if part.type == "file"
        else part.text
        for part in message.parts
    ]


def _request_part(message: Message, past: Past) -> ai.ModelRequestPart:
    if message.role == "system":
        return ai.SystemPromptPart(message.text)
    if message.role == "user":
        return ai.UserPromptPart(prompt_from(message, past))
    content = message.result if message.outcome == "ok" else result_text(message)
    outcome = _THEIR_OUTCOMES.get(message.outcome) or "failed"
    return ai.ToolReturnPart(message.name or "", content, message.call_id or "", outcome=outcome)
