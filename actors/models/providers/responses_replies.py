"""Reading a reply in OpenAI's Responses protocol."""

import base64
from typing import Any

from cellkeep.actors.models.model import Reply
from cellkeep.actors.models.providers import streams
from cellkeep.actors.models.providers.responses_requests import Item
from cellkeep.store_sqlite.values.errors import ModelError
from cellkeep.store_sqlite.values.records import FinishReason, Usage

# Calls that the provider expects its client to carry out, and that are not an agent's tools.
_FOR_THE_CLIENT = (
    *("apply_patch_call", "computer_call", "custom_tool_call", "local_shell_call"),
    "mcp_approval_request",
)


class Reader:
    """Items are told apart by their place, because some servers change their ids in mid-stream."""

    def __init__(self, reply: Reply, source: str, most_tokens: int | None) -> None:
        self._most_tokens = most_tokens
        self._reply = reply
        self._source = source
        self._items: dict[Any, Item] = {}
        self._ending: Item | None = None
        self._shown: list[str] = []
        self._refused = False
        self._reasoned = False

    async def take(self, event: Item) -> None:
        match kind := event["type"].removeprefix("response."):
            case "output_text.delta" | "refusal.delta":
                self._refused |= kind == "refusal.delta"
                self._shown.append(event["delta"])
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
                before = self._items.get(place, {})
                self._items[place] = item | {
                    name: before[name]
                    for name in ("arguments", "content")
                    if before.get(name) and not item.get(name)
                }
            case "function_call_arguments.delta":
                call = self._item_of(event)
                call["arguments"] = (call.get("arguments") or "") + event["delta"]
            case "function_call_arguments.done" if event.get("arguments"):
                self._item_of(event)["arguments"] = event["arguments"]
            case "content_part.done":
                self._set_part(event, event["part"])
            case "output_text.done":
                self._set_part(event, {"type": "output_text", "text": event["text"]})
            case "refusal.done":
                self._set_part(event, {"type": "refusal", "refusal": event["refusal"]})
            case "audio.delta" | "audio.transcript.delta":
                raise streams.unsupported(event["type"])
            case "completed" | "incomplete":
                self._ending = ending = event["response"]
                if kind == "incomplete" or not ending.get("status"):
                    ending["status"] = kind

    def _item_of(self, event: Item) -> Item:
        return self._items.get(event.get("output_index", event.get("item_id")), {})

    def _set_part(self, event: Item, part: Item) -> None:
        item, place = self._item_of(event), event.get("content_index") or 0
        parts = item.get("content") or []
        item["content"] = [*parts[:place], part, *parts[place + 1 :]]

    async def finish(self) -> None:
        if (ending := self._ending) is None:
            raise streams.cut_short()
        # The last event repeats the items, though some servers leave it empty.
        streamed, repeated = list(self._items.values()), ending.get("output") or []
        items = repeated if len(repeated) >= len(streamed) else streamed
        await streams.count(self._reply, usage := _counted(ending.get("usage") or {}))
        for drawing in filter(None, (item.get("svg_usage") for item in items)):  # Another model's.
            await streams.count(self._reply, _counted(drawing))
        await self._show_what_came_whole(items)
        if (reason := self._reason(ending, usage)) == "stop":
            for item in filter(lambda item: _is_for_the_client(item, items), items):
                raise streams.unsupported(item["type"])
        for item in items:
            if item["type"] == "image_generation_call" and item.get("result"):
                picture, item["result"] = base64.b64decode(item["result"]), True
                is_svg = item.get("output_format") == "svg"
                await self._reply.file(picture, "image/svg+xml" if is_svg else None)
            elif item["type"] == "image_generation_call" and all(
                i["type"] != "message" for i in items
            ):
                why = (item.get("error") or {}).get("message") or "It gave no reason."
                raise ModelError(f"The model could not make its picture. {why}", cause="no_picture")
        made = [item for item in items if item["type"] == "function_call"]
        calls = [(call["name"], call["arguments"], call["call_id"]) for call in made]
        await streams.conclude(self._reply, calls, reason)
        if reason == "stop" and not all(map(_is_plain, items)):
            streams.keep(self._reply, self._source, items=items)

    async def _show_what_came_whole(self, items: list[Item]) -> None:
        """A server need not send deltas, nor all of them."""
        parts = [p for i in items if i["type"] == "message" for p in i.get("content") or ()]
        self._refused |= any(part["type"] == "refusal" for part in parts)
        text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
        thoughts = [
            part["text"]
            for item in items
            if item["type"] == "reasoning"
            for part in item.get("summary") or item.get("content") or ()
        ]
        shown = "".join(self._shown)
        lacks_reasoning = thoughts and not self._reasoned
        if lacks_reasoning or not (text.startswith(shown) or shown.startswith(text)):
            self._reply._take_back()
            await self._reply.reasoning("\n\n".join(thoughts))
            text, shown = text or shown, ""
        await self._reply.text(text[len(shown) :])

    def _reason(self, ending: Item, usage: Usage) -> FinishReason:
        """The response's own status counts, whatever its items say of theirs."""
        if ending["status"] in ("failed", "cancelled"):
            raise streams.broken_off(ending["status"])
        if ending["status"] not in ("completed", "incomplete"):
            raise streams.unknown_ending(ending["status"])
        if (ending.get("incomplete_details") or {}).get("reason") == "content_filter":
            return "filtered"
        if self._refused:
            return "refusal"
        # llama.cpp calls a reply completed even when the limit cut it off.
        is_at_limit = self._most_tokens is not None and usage.output_tokens >= self._most_tokens
        return "length" if ending["status"] == "incomplete" or is_at_limit else "stop"


def _counted(counts: Item) -> Usage:
    return Usage(
        counts.get("input_tokens") or 0,
        counts.get("output_tokens") or 0,
        (counts.get("input_tokens_details") or {}).get("cached_tokens") or 0,
        (counts.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
    )


def _is_for_the_client(item: Item, items: list[Item]) -> bool:
    if item["type"] == "shell_call":  # The provider runs some itself, and then gives their output.
        return sum(each.get("call_id") == item["call_id"] for each in items) < 2
    return item["type"] in _FOR_THE_CLIENT or item.get("execution") == "client"


def _is_plain(item: Item) -> bool:
    """Whether it can be written again from the stored message."""
    is_from_code = (item.get("caller") or {}).get("type", "direct") != "direct"
    has_more = is_from_code or any(map(item.get, ("phase", "namespace", "async")))
    return item["type"] in ("message", "function_call") and not has_more
