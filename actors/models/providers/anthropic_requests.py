"""Writing a request in Anthropic's Messages protocol."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from cellkeep.actors.models import attachments, conversation
from cellkeep.actors.models.conversation import Target
from cellkeep.actors.models.model import ModelRequest, ToolSpec
from cellkeep.actors.models.providers import schemas
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Message, Part, ToolCall

Block = dict[str, Any]

# Each quirk, and the words with which a server asks for it.
COMPLAINTS = {
    "no prompt caching": r"cache_control",
    "no output schema": r"output_config(?!\.effort)|output format|structured output|grammar|schema",
    "no thinking after a call without it": r"expected .thinking. or|thinking.{0,30}passed back",
}
_CACHE = {"type": "ephemeral"}
# No model caches a shorter prefix.
_SHORTEST_CACHED = 2000


async def body(request: ModelRequest, target: Target) -> Block:
    system = [request.instructions]
    messages: list[Block] = []
    for message in conversation.in_order(request.messages):
        if message.role == "system" and not messages:
            system.append(message.text)
        elif blocks := await _blocks(request, target, message):
            role = "assistant" if message.role == "assistant" else "user"
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": []})
            messages[-1]["content"] += blocks
    tools = [
        {
            "name": tool.name,
            "description": tool.description,
            "input_schema": _input_schema(tool),
        }
        for tool in request.tools
    ]
    instructions = "\n\n".join(text for text in system if text.strip())
    cache = None if "no prompt caching" in target.quirks else _CACHE
    sent = target.body(tools, messages=messages, system=instructions or None, cache_control=cache)
    _cache_instructions(sent)
    turn = itertools.takewhile(lambda each: each.role != "user", reversed(request.messages))
    containers = (target.own_data(each).get("container") for each in turn)
    sent = in_container(sent, next(filter(None, containers), None))
    schema = schemas.for_output(request.output_schema or {}, all_required=False)
    if (
        schema
        and "no output schema" not in target.quirks
        and not target.leaves_out("output_config")
    ):
        shape = {"type": "json_schema", "schema": schema}
        sent["output_config"] = {"format": shape, **sent.get("output_config", {})}
    if "no thinking after a call without it" in target.quirks and _called_unthinking(messages):
        sent.pop("thinking", None)
    return sent


def in_container(sent: Block, id: str | None) -> Block:
    """A container expires, so only the turn that it was made for names it."""
    if id is None:
        return sent
    given = sent.get("container")
    return {**sent, "container": {**given, "id": id} if isinstance(given, dict) else id}


def _cache_instructions(sent: Block) -> None:
    """The request's own mark caches this conversation. This one is shared by all sessions."""
    system, cache = sent.get("system"), sent.get("cache_control")
    if cache and isinstance(system, str):
        is_long = len(system) + len(codec.encode(sent.get("tools"))) >= _SHORTEST_CACHED
        if is_long:
            sent["system"] = [{"type": "text", "text": system, "cache_control": cache}]


def _called_unthinking(messages: list[Block]) -> bool:
    """Whether the turn under way was begun without thinking, as by another model."""
    first_reply = None
    for message in messages:
        if message["role"] == "assistant":
            first_reply = first_reply or message
        elif message["content"][0]["type"] != "tool_result":
            first_reply = None
    return first_reply is not None and not first_reply["content"][0]["type"].endswith("thinking")


async def _blocks(request: ModelRequest, target: Target, message: Message) -> list[Block]:
    if message.role == "assistant":
        return sendable(_reply(request, target, message))
    if message.role != "tool":
        return sendable([await _content(request, part) for part in message.parts])
    content: Any = conversation.result_text(message)
    if files := [await _content(request, part) for part in conversation.result_parts(message)]:
        content = [{"type": "text", "text": content}, *files]
    return [
        {
            "type": "tool_result",
            "tool_use_id": _id(message.call_id),
            "content": content,
            "is_error": message.outcome != "ok",
        }
    ]


def sendable(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _reply(request: ModelRequest, target: Target, message: Message) -> list[Block]:
    own = target.own_data(message)
    calls = (_call(call, request.tools) for call in message.tool_calls)
    if blocks := target.verbatim(message, "blocks"):
        return [block | next(calls) if block["type"] == "tool_use" else block for block in blocks]
    blocks = []
    for part in message.parts:
        if part.type == "text":
            blocks.append({"type": "text", "text": part.text})
        # A signature with no source is this provider's.
        elif part.type == "reasoning" and (own or (part.signature and not message.source_data)):
            blocks.append(_thinking(part))
    return [*blocks, *calls]


def _thinking(part: Part) -> Block:
    if part.redacted:
        return {"type": "redacted_thinking", "data": part.signature}
    return {"type": "thinking", "thinking": part.text, "signature": part.signature or ""}


def _respelled_keys(tools: Iterable[ToolSpec], name: str) -> dict[str, str]:
    """A tool's parameters whose names this provider refuses, such as "filter[id]", and new ones."""
    keys = [
        k for tool in tools if tool.name == name for k in tool.parameters.get("properties") or ()
    ]
    return {
        key: f"{re.sub(r'[^A-Za-z0-9_.-]', '_', key)[:57]}_{codec.digest(key)[:6]}"
        for key in keys
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", key)
    }


def _renamed(fields: Block, keys: dict[str, str]) -> Block:
    return {keys.get(key, key): value for key, value in fields.items()}


def real_arguments(tools: Iterable[ToolSpec], name: str, given: Any) -> Any:
    real_keys = {new: old for old, new in _respelled_keys(tools, name).items()}
    return _renamed(given, real_keys) if isinstance(given, dict) else given


def _input_schema(tool: ToolSpec) -> Block:
    schema = schemas.for_tool(tool.parameters)
    if keys := _respelled_keys([tool], tool.name):
        schema["properties"] = _renamed(schema["properties"], keys)
        schema["required"] = [keys.get(key, key) for key in schema.get("required", ())]
    return schema


def _call(call: ToolCall, tools: Iterable[ToolSpec]) -> Block:
    name = conversation.call_name(call)
    arguments = _renamed(conversation.call_arguments(call), _respelled_keys(tools, call.name))
    return {"type": "tool_use", "id": _id(call.id), "name": name, "input": arguments}


def _id(call_id: str | None) -> str:
    return conversation.call_id(call_id, "[A-Za-z0-9_-]+")


async def _content(request: ModelRequest, part: Part) -> Block:
    shown = await attachments.show(request, part)
    if isinstance(shown, str):
        return {"type": "text", "text": shown}
    source = {"type": "base64", "media_type": shown.media_type, "data": shown.base64}
    return {"type": "image" if shown.is_image else "document", "source": source}
