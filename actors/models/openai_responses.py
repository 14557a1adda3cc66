"""OpenAI's Responses protocol, used without any state on the provider's side."""

from collections.abc import Mapping
from typing import Any

from cellkeep.actors.models import attachments, conversation, openai_chat, schemas, streams
from cellkeep.actors.models.conversation import Target
from cellkeep.actors.models.model import ModelRequest, Reply
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import FinishReason, Message, Part, ToolCall, Usage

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
    items = []
    for message in conversation.in_order(request.messages):
        items += await _items(request, target, message)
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
    if not target.leaves_out("text") and (shape := openai_chat.output_format(request, target)):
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
        return _as_they_came(items, calls)
    said = {"type": "message", "role": "assistant", "content": message.text}
    return [said, *calls] if message.text else calls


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


class Reader:
    """Items are told apart by their place, because some servers change their ids in mid-stream."""

    def __init__(self, reply: Reply, source: str, most_tokens: int | None) -> None:
        self._most_tokens = most_tokens
        self._reply = reply
        self._source = source
        self._items: dict[Any, Item] = {}
        self._ending: Item | None = None
        self._refused = False
        self._reasoned = False

    async def take(self, event: Item) -> None:
        match event["type"].removeprefix("response."):
            case "output_text.delta":
                await self._reply.text(event["delta"])
            case "refusal.delta":
                self._refused = True
                await self._reply.text(event["delta"])
            case "reasoning_summary_part.added" if self._reasoned:
                await self._reply.reasoning("\n\n")
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                self._reasoned = True
                await self._reply.reasoning(event["delta"])
            case "output_item.added" | "output_item.done":
                item = event["item"]
                # llama.cpp gives no place, and keeps its ids.
                place = event.get("output_index", item.get("call_id") or item.get("id"))
                self._items[place] = item
            case "function_call_arguments.delta":
                if (call := self._items.get(event.get("output_index"))) is not None:
                    call["arguments"] = (call.get("arguments") or "") + event["delta"]
            case "completed" | "incomplete":
                self._ending = {"status": event["type"].rpartition(".")[2], **event["response"]}

    async def finish(self) -> None:
        ending, items = self._ending, list(self._items.values())
        if ending is None or ending["status"] in ("failed", "cancelled"):
            raise streams.cut_short()
        made = [item for item in items if item["type"] == "function_call"]
        calls = [(call["name"], call["arguments"], call["call_id"]) for call in made]
        counts = ending.get("usage") or {}
        usage = Usage(
            counts.get("input_tokens") or 0,
            counts.get("output_tokens") or 0,
            (counts.get("input_tokens_details") or {}).get("cached_tokens") or 0,
            (counts.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
        )
        reason = self._reason(ending, made, usage)
        await streams.conclude(self._reply, calls, reason, usage)
        # Plain text and calls can be written again from the stored message.
        is_plain = all(
            i["type"] in ("message", "function_call") and not i.get("phase") for i in items
        )
        if reason == "stop" and not is_plain:
            streams.keep(self._reply, self._source, items=items)

    def _reason(self, ending: Item, calls: list[Item], usage: Usage) -> FinishReason:
        if (ending.get("incomplete_details") or {}).get("reason") == "content_filter":
            return "filtered"
        if self._refused:
            return "refusal"
        is_open = any(call.get("status") in ("incomplete", "in_progress") for call in calls)
        # llama.cpp calls a reply completed even when the limit cut it off.
        is_at_limit = self._most_tokens is not None and usage.output_tokens >= self._most_tokens
        return "length" if ending["status"] == "incomplete" or is_open or is_at_limit else "stop"
