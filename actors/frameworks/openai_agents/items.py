"""Between cellkeep's messages and the SDK's items, which are those of OpenAI's Responses API."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any

import agents
from openai.types import responses

from cellkeep.actors.frameworks.mirror import Draft, Said
from cellkeep.actors.frameworks.past import Past
from cellkeep.actors.frameworks.requests import Request, as_text, call_as_text, newest_of
from cellkeep.actors.models.conversation import result_text
from cellkeep.actors.models.model import ToolSpec
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Message, Part, ToolCall, Usage

Item = dict[str, Any]


def items_from(messages: Sequence[Message], past: Past) -> Iterator[Item]:
    """For messages that the SDK has no record of, such as the input, or another agent's."""
    for message in messages:
        if message.role == "tool":
            output = result_text(message)
            yield {"type": "function_call_output", "call_id": message.call_id, "output": output}
        elif message.role == "user" and any(part.type == "file" for part in message.parts):
            yield {"role": "user", "content": [_content(part, past) for part in message.parts]}
        elif message.text or not message.tool_calls:
            yield {"role": message.role, "content": message.text or "(A file.)"}
        for call in message.tool_calls:
            given = call.arguments
            arguments = given if isinstance(given, str) else codec.to_text(given)
            yield {
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": arguments,
            }


def _content(part: Part, past: Past) -> Item:
    if (text := past.text_of(part) if part.type == "file" else part.text) is not None:
        return {"type": "input_text", "text": text}
    url = f"data:{part.media_type};base64,{base64.b64encode(past.files[part.artifact_id]).decode()}"
    if (part.media_type or "").startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "file_data": url, "filename": part.name or "file"}


def said_by(response: agents.ModelResponse, key: str, draft: Draft | None) -> Said:
    text, reasoning, calls, files = "", "", [], []
    for item in response.output:
        if isinstance(item, responses.ResponseOutputMessage):
            text += "".join(getattr(part, "text", "") for part in item.content)
        elif isinstance(item, responses.ResponseReasoningItem):
            reasoning += "".join(part.text for part in item.summary)
        elif isinstance(item, responses.ResponseFunctionToolCall):
            calls.append(ToolCall(id=item.call_id, name=item.name, arguments=item.arguments))
        elif item.type == "image_generation_call" and item.result:
            files.append(artifacts.file_of(base64.b64decode(item.result), None, None))
    usage = usage_of(response.usage)
    return Said(
        key=key, text=text, reasoning=reasoning, calls=calls, usage=usage, draft=draft, files=files
    )


def usage_of(spent: Any) -> Usage:
    """From the SDK's usage, or a response's."""
    if spent is None:
        return Usage()
    cached = getattr(spent.input_tokens_details, "cached_tokens", 0)
    reasoning = getattr(spent.output_tokens_details, "reasoning_tokens", 0)
    return Usage(spent.input_tokens or 0, spent.output_tokens or 0, cached or 0, reasoning or 0)


def record_of(output: Sequence[Any], usage: Any, id: str | None) -> Item:
    """A reply, as the journal keeps it."""
    dumped = [item.model_dump(mode="json", exclude_unset=True, warnings=False) for item in output]
    return dict(codec.copy({"output": dumped, "usage": usage_of(usage), "id": id}))


def response_from(record: Item) -> agents.ModelResponse:
    """It builds items as the OpenAI client does, which takes any that a server may send."""
    built = responses.Response.model_construct(output=record["output"])
    return agents.ModelResponse(built.output, as_sdk_usage(Usage(**record["usage"])), record["id"])


def as_sdk_usage(spent: Usage, requests: int = 1) -> agents.Usage:
    details = responses.ResponseUsage.model_construct(
        input_tokens_details={"cached_tokens": spent.cached_tokens},
        output_tokens_details={"reasoning_tokens": spent.reasoning_tokens},
    )
    return agents.Usage(
        requests=requests,
        input_tokens=spent.input_tokens,
        input_tokens_details=details.input_tokens_details,
        output_tokens=spent.output_tokens,
        output_tokens_details=details.output_tokens_details,
        total_tokens=spent.input_tokens + spent.output_tokens,
    )


def up_to_the_user_s_last(given: Any) -> Any:
    users = [
        n for n, item in enumerate(given) if isinstance(item, dict) and item.get("role") == "user"
    ]
    return given[: users[-1] + 1] if users else given


def request_of(
    model: agents.Model, instructions: str | None, tools: Sequence[ToolSpec], given: Sequence[Any]
) -> Request:
    name = getattr(model, "model", None)
    return Request(
        model=name if isinstance(name, str) else type(model).__name__,
        provider="openai",
        instructions=instructions or "",
        tools=tools,
        message_count=len(given),
        newest=newest_of(given, _as_sent),
        size=lambda: len(instructions or "") + sum(map(_size_of, given)),
    )


def _as_sent(item: Item) -> tuple[str, list[str]]:
    if item.get("type") == "function_call":
        return "assistant", [call_as_text(item.get("name"), item.get("arguments"))]
    role = item.get("role") or ("tool" if "output" in item else str(item.get("type")))
    if isinstance(content := item.get("content") or item.get("output") or "", list):
        return role, [part.get("text") or "(A file.)" for part in content if isinstance(part, dict)]
    return role, [as_text(content)]


def _size_of(item: Item) -> int:
    """About how many characters it has, without any files."""
    content = item.get("content") or item.get("output") or item.get("arguments") or ""
    if isinstance(content, list):
        return sum(len(part.get("text") or "") for part in content if isinstance(part, dict))
    return len(str(content))
