"""Anthropic's Messages protocol."""

import json
import re
from collections.abc import Iterable
from typing import Any

from cellkeep.actors.models import attachments, conversation, schemas, streams
from cellkeep.actors.models.conversation import Target
from cellkeep.actors.models.model import ModelRequest, Reply, ToolSpec, read_arguments
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import ModelError
from cellkeep.store_sqlite.values.records import FinishReason, Message, Part, ToolCall, Usage

Block = dict[str, Any]

# Each quirk, and the words with which a server asks for it.
COMPLAINTS = {
    "no prompt caching": r"cache_control",
    "no output schema": r"output_config(?!\.effort)|output format|structured output|grammar|schema",
    "no thinking after a call without it": r"expected .thinking. or|thinking.{0,30}passed back",
}
_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded", "pause_turn"), "length"),
    "refusal": "refusal",
}
_CACHE = {"type": "ephemeral"}
# No model caches a shorter prefix.
_SHORTEST_CACHED = 2000
# The blocks of a reply that can be written again from the stored message.
_PLAIN = re.compile(r"((redacted_)?thinking )*(text )?(tool_use )*")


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
        # A signature with no source is this provider's: nothing else used to write them.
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


class Reader:
    """Reads one reply, which takes several responses if the provider pauses it."""

    def __init__(self, reply: Reply, source: str, tools: Iterable[ToolSpec]) -> None:
        self.blocks: list[Block] = []
        self.is_paused = False
        self._reply = reply
        self._source = source
        self._tools = tools
        # The blocks under way, and what has come of their input.
        self._open: dict[int, tuple[Block, list[str]]] = {}
        self._calls: list[tuple[str, Any, str]] = []
        self._usage: Block = {}
        self._ending: Block = {}

    async def take(self, event: Block) -> None:
        match event["type"]:
            case "message_start":
                self._count(event["message"].get("usage"))
            case "content_block_start":
                self.blocks.append(block := event["content_block"])
                self._open[event["index"]] = block, []
                await self._show(block)
            case "content_block_delta":
                await self._take_delta(*self._open[event["index"]], event["delta"])
            case "content_block_stop":
                await self._close(*self._open.pop(event["index"]))
            case "message_delta":
                self._count(event.get("usage"))
                self._ending = event["delta"] if event["delta"].get("stop_reason") else self._ending

    def _count(self, usage: Block | None) -> None:
        self._usage |= {name: count for name, count in (usage or {}).items() if count}

    async def _show(self, piece: Block) -> None:
        if text := piece.get("text"):
            await self._reply.text(text)
        if thinking := piece.get("thinking"):
            await self._reply.reasoning(thinking)

    async def _take_delta(self, block: Block, input: list[str], delta: Block) -> None:
        await self._show(delta)
        match delta["type"].removesuffix("_delta"):
            case "text" | "thinking" | "signature" as field:
                block[field] = (block.get(field) or "") + delta[field]
            case "input_json":
                input.append(delta["partial_json"])
            case "citations":
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]

    async def _close(self, block: Block, input: list[str]) -> None:
        written = "".join(input)
        match block["type"]:
            case "thinking":
                await self._reply.reasoning("", signature=block.get("signature") or None)
            case "redacted_thinking":
                await self._reply.reasoning("", signature=block["data"], redacted=True)
            case "tool_use":
                given, name = read_arguments(written or block["input"]), block["name"]
                real_keys = {new: old for old, new in _respelled_keys(self._tools, name).items()}
                arguments = _renamed(given, real_keys) if isinstance(given, dict) else given
                self._calls.append((name, arguments, block["id"]))
            case _ if written.rstrip().endswith("}"):  # A tool that the provider runs itself.
                block["input"] = json.loads(written)

    async def finish(self) -> None:
        ending, self._ending = self._ending, {}
        if not ending:
            raise streams.cut_short()
        while self._open:  # The token limit can end a reply in the middle of a block.
            await self._close(*self._open.pop(min(self._open)))
        stop, calls, self._calls = ending["stop_reason"], self._calls, []
        self.is_paused = stop == "pause_turn"
        reason = _FINISH_REASONS.get(stop, "stop")
        await streams.conclude(self._reply, calls, reason, self._counted())
        if stop == "schema_enforcement_failed":
            message = "The model's reply did not match the output schema."
            raise ModelError(message, cause="malformed", retryable=True)
        kinds = "".join(f"{block['type']} " for block in self.blocks)
        is_plain = _PLAIN.fullmatch(kinds) and not any(b.get("citations") for b in self.blocks)
        streams.keep(
            self._reply,
            self._source,
            str((ending.get("stop_details") or {}).get("explanation") or ""),
            blocks=self.blocks if reason == "stop" and not is_plain else None,
            thinking="thinking" in kinds,
        )

    def _counted(self) -> Usage:
        usage, self._usage = self._usage, {}
        cached = usage.get("cache_read_input_tokens", 0)
        return Usage(
            usage.get("input_tokens", 0) + usage.get("cache_creation_input_tokens", 0) + cached,
            usage.get("output_tokens", 0),
            cached,
            usage.get("output_tokens_details", {}).get("thinking_tokens") or 0,
        )
