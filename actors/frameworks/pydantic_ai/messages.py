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


def as_providers_get_them(history: Sequence[ai.ModelMessage]) -> list[Any]:
    """A reply is one message, and so is each part of a request."""
    return [
        each
        for message in history
        for each in (message.parts if isinstance(message, ai.ModelRequest) else [message])
    ]


def as_sent(sent: Any) -> tuple[str, list[str]]:
    if isinstance(sent, ai.ModelResponse):
        calls = [call_as_text(call.tool_name, call.args) for call in sent.tool_calls]
        return "assistant", [sent.text or "", *calls]
    if isinstance(sent, ai.ToolReturnPart):
        return "tool", [sent.model_response_str()]
    if isinstance(sent, ai.UserPromptPart) and not isinstance(sent.content, str):
        return "user", [each if isinstance(each, str) else "(A file.)" for each in sent.content]
    role = "tool" if getattr(sent, "tool_name", None) else "user"
    text = as_text(getattr(sent, "content", ""))
    return "system" if isinstance(sent, ai.SystemPromptPart) else role, [text]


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
