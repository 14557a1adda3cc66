"""Writing a request in OpenAI's Responses protocol, with no state on the provider's side."""

import base64
import contextlib
from collections.abc import Mapping
from typing import Any

from cellkeep.actors.models import attachments, conversation
from cellkeep.actors.models.conversation import Target
from cellkeep.actors.models.model import ModelRequest
from cellkeep.actors.models.providers import chat_requests, schemas
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import NotFoundError
from cellkeep.store_sqlite.values.records import Message, Part, ToolCall

Item = dict[str, Any]

PATH = "responses"
# Each quirk, and the words with which a server asks for it.
COMPLAINTS = {
    "no encrypted reasoning": r"encrypted content is not supported|param\W+include\b",
    "no output schema": r"text\.format|response.?format|schema|grammar",
}
_ONLY_IN_CHAT = (
    *("audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs"),
    *("messages", "modalities", "n", "prediction", "presence_penalty", "seed", "stop"),
    "web_search_options",
)
_FEWEST_OUTPUT_TOKENS = 16


def only_in_chat(settings: Mapping[str, Any]) -> list[str]:
    """The names of the settings that this protocol has no way to say."""
    names = [name for name in _ONLY_IN_CHAT if settings.get(name) is not None]
    limits = [(name, settings.get(name)) for name in ("max_tokens", "max_completion_tokens")]
    return names + [name for name, n in limits if isinstance(n, int) and n < _FEWEST_OUTPUT_TOKENS]


def translate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that were written for Chat Completions, under their names here."""
    given = {name: value for name, value in settings.items() if name != "stream_options"}
    for name in ("max_tokens", "max_completion_tokens"):
        if (limit := given.pop(name, None)) is not None:
            given["max_output_tokens"] = limit
    for name, group, key in [
        ("reasoning_effort", "reasoning", "effort"),
        ("verbosity", "text", "verbosity"),
        ("response_format", "text", "format"),
    ]:
        if (value := given.pop(name, None)) is not None:
            given[group] = {**(given.get(group) or {}), key: _flat(value)}
    if "response_format" in settings:  # As `None`, it turns structured output off.
        given.setdefault("text", None)
    if given.get("tool_choice"):
        given["tool_choice"] = _flat(given["tool_choice"])
    if given.get("tools"):
        given["tools"] = [_flat(tool) for tool in given["tools"]]
    return given


def _flat(value: Any) -> Any:
    """Chat says {"type": "x", "x": {...}}, where Responses has the inner fields beside "type"."""
    if isinstance(value, dict) and isinstance(inner := value.get(value.get("type")), dict):
        return {"type": value["type"], **inner}
    return value


async def body(request: ModelRequest, target: Target) -> Item:
    items: list[Item] = []
    for message in conversation.in_order(request.messages, lambda m: target.verbatim(m, "items")):
        items += await _items(request, target, message)
    callers = {item.get("call_id"): item["caller"] for item in items if item.get("caller")}
    for item in items if callers else ():
        if item.get("type") == "function_call_output" and item["call_id"] in callers:
            item["caller"] = callers[item["call_id"]]
    tools = [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": schemas.for_tool(tool.parameters),
            # Strict is the default here, and it would make every optional argument required.
            "strict": False,
        }
        for tool in request.tools
    ]
    sent = target.body(tools, instructions=request.instructions or None, input=items, store=False)
    if "no encrypted reasoning" not in target.quirks and not target.leaves_out("include"):
        sent["include"] = sorted({"reasoning.encrypted_content", *sent.get("include", ())})
    if not target.leaves_out("text") and (shape := chat_requests.output_format(request, target)):
        sent["text"] = {"format": {"type": "json_schema", **shape}, **sent.get("text", {})}
    return sent


async def _items(request: ModelRequest, target: Target, message: Message) -> list[Item]:
    if message.role == "tool":
        output: Any = conversation.result_text(message)
        if files := [await _content(request, part) for part in conversation.result_parts(message)]:
            output = [{"type": "input_text", "text": output}, *files]
        return [{"type": "function_call_output", "call_id": _id(message.call_id), "output": output}]
    if message.role != "assistant":
        parts = [part for part in message.parts if part.type == "file" or part.text.strip()]
        content = [await _content(request, part) for part in parts]
        is_text = all(part.type != "file" for part in parts)
        return [{"role": message.role if is_text else "user", "content": content}]
    calls = [_call(call) for call in message.tool_calls]
    if items := target.verbatim(message, "items"):
        return _as_they_came(await _with_pictures(request, message, items), calls)
    said = {"type": "message", "role": "assistant", "content": message.text}
    return [said, *calls] if message.text else calls


async def _with_pictures(request: ModelRequest, message: Message, items: list[Item]) -> list[Item]:
    """A stored item has `True` where its picture was, since that is a file of the message."""
    files, whole = (part for part in message.parts if part.type == "file"), []
    for item in items:
        if item["type"] == "image_generation_call" and item.get("result") is True:
            part, item = next(files, None), {**item, "result": None}
            with contextlib.suppress(NotFoundError):
                if part is not None:
                    item["result"] = base64.b64encode(await request.read_file(part)).decode()
        whole.append(item)
    return whole


def _as_they_came(items: list[Item], calls: list[Item]) -> list[Item]:
    """The store may have given a call another id, and its result bears that one."""
    remaining = iter(calls)
    merged = []
    for item in items:
        if item["type"] == "function_call":
            call = next(remaining)
            item = {**item, "call_id": call["call_id"], "name": call["name"]}
        merged.append(item)
    # Reasoning without its content is only a reference to something that was not stored.
    whole = [item for item in merged if item["type"] != "reasoning" or _has_content(item)]
    if len(whole) == len(merged):
        return whole
    # And an item with an id is refused without the reasoning that led to it.
    return [_without_id(item) if item["type"] != "reasoning" else item for item in whole]


def _has_content(reasoning: Item) -> bool:
    return bool(reasoning.get("encrypted_content") or reasoning.get("content"))


def _without_id(item: Item) -> Item:
    return {key: value for key, value in item.items() if key != "id"}


def _call(call: ToolCall) -> Item:
    return {
        "type": "function_call",
        "call_id": _id(call.id),
        "name": conversation.call_name(call),
        "arguments": codec.to_text(conversation.call_arguments(call)),
    }


def _id(call_id: str | None) -> str:
    return conversation.call_id(call_id, ".{1,64}")


async def _content(request: ModelRequest, part: Part) -> Item:
    shown = await attachments.show(request, part)
    if isinstance(shown, str):
        return {"type": "input_text", "text": shown}
    if shown.is_image:
        return {"type": "input_image", "image_url": shown.data_url, "detail": "auto"}
    return {"type": "input_file", "filename": part.name or "file.pdf", "file_data": shown.data_url}
