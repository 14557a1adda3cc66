"""Reading a reply in Anthropic's Messages protocol."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

from cellkeep.actors.models.model import Reply, ToolSpec, read_arguments
from cellkeep.actors.models.providers import streams
from cellkeep.actors.models.providers.anthropic_requests import Block, real_arguments
from cellkeep.store_sqlite.values.errors import ModelError
from cellkeep.store_sqlite.values.records import NO_USAGE, FinishReason, Usage

_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    "refusal": "refusal",
}
# The provider goes on when it is sent its reply so far.
_PAUSES = ("pause_turn", "compaction")
# The blocks of a reply that can be written again from the stored message.
_PLAIN = re.compile(r"((redacted_)?thinking )*(text )?(tool_use )*")


class Reader:
    """Reads one reply, which takes several responses if the provider pauses it."""

    def __init__(self, reply: Reply, source: str, tools: Iterable[ToolSpec]) -> None:
        self.blocks: list[Block] = []
        self.is_paused = False
        # Where the provider runs the model's code, which may be waiting for a tool's result.
        self.container: str | None = None
        self._reply = reply
        self._source = source
        self._tools = tools
        # The blocks under way, and what has come of their input.
        self._open: dict[int, tuple[Block, list[str]]] = {}
        self._unfinished: list[Block] = []
        self._usage: Block = {}
        self._ending: Block = {}

    async def take(self, event: Block) -> None:
        match event["type"]:
            case "message_start":
                self._note(event["message"], event["message"].get("usage"))
                for block in event["message"].get("content") or ():
                    await self._begin(block)
                    await self._close(block, [])
            case "content_block_start":
                await self._begin(block := event["content_block"])
                self._open[event["index"]] = block, []
            case "content_block_delta":
                await self._take_delta(*self._open[event["index"]], event["delta"])
            case "content_block_stop":
                await self._close(*self._open.pop(event["index"]), event.get("incomplete"))
            case "message_delta":
                self._note(event["delta"], event.get("usage"))

    def _note(self, told: Block, usage: Block | None) -> None:
        self._usage |= {name: count for name, count in (usage or {}).items() if count}
        self._ending = told if told.get("stop_reason") else self._ending
        self.container = (told.get("container") or {}).get("id") or self.container

    async def _begin(self, block: Block) -> None:
        if block["type"] == "fallback":
            await self._hand_over()
        self.blocks.append(block)
        await self._show(block)

    async def _hand_over(self) -> None:
        """Another model takes over, and keeps only the text and the provider's finished calls."""
        answered = {block.get("tool_use_id") for block in self.blocks} - {None}
        self._unfinished, self.blocks = (
            [],
            [
                block
                for block in self.blocks
                if block["type"] in ("text", "fallback", "compaction", "mcp_tool_listing")
                or block.get("id", block.get("tool_use_id")) in answered
            ],
        )
        self._reply._take_back()
        for block in self.blocks:
            await self._show(block)

    async def _show(self, piece: Block) -> None:
        if text := piece.get("text"):
            await self._reply.text(text)
        if thinking := piece.get("thinking"):
            await self._reply.reasoning(thinking)

    async def _take_delta(self, block: Block, input: list[str], delta: Block) -> None:
        match delta["type"].removesuffix("_delta"):
            case "text" | "thinking" as field:
                await self._show(delta)
                block[field] = (block.get(field) or "") + delta[field]
            case "signature" | "compaction":
                block |= {name: value for name, value in delta.items() if name != "type"}
            case "input_json":
                input.append(delta["partial_json"])
            case "citations":
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
            case _:
                raise streams.unsupported(delta["type"])

    async def _close(self, block: Block, input: list[str], is_unfinished: Any = False) -> None:
        written = "".join(input)
        if block["type"] == "tool_use":
            block["input"] = read_arguments(written or block["input"])
        if is_unfinished:
            self._unfinished.append(block)
            self.blocks = [each for each in self.blocks if each is not block]
        elif block["type"] == "thinking":
            await self._reply.reasoning("", signature=block.get("signature") or None)
        elif block["type"] == "redacted_thinking":
            await self._reply.reasoning("", signature=block["data"], redacted=True)
        elif block["type"] != "tool_use" and written:  # A tool that the provider runs itself.
            with contextlib.suppress(ValueError):  # The token limit may have cut it off.
                block["input"] = json.loads(written)

    async def finish(self) -> None:
        ending, self._ending = self._ending, {}
        if not ending:
            raise streams.cut_short()
        while self._open:  # The token limit can end a reply in the middle of a block.
            await self._close(*self._open.pop(min(self._open)))
        await streams.count(self._reply, self._counted())
        stop = ending["stop_reason"]
        self.is_paused = stop in _PAUSES
        if self.is_paused:
            self._unfinished = []
        else:
            explanation = (ending.get("stop_details") or {}).get("explanation")
            await self.conclude(self._reason(stop), str(explanation or ""))

    def _reason(self, stop: str) -> FinishReason:
        if stop == "schema_enforcement_failed":
            message = "The model's reply did not match the output schema."
            raise ModelError(message, cause="malformed", retryable=True)
        if stop == "server_timeout":
            raise streams.broken_off(stop)
        if (reason := _FINISH_REASONS.get(stop)) is None:
            raise streams.unknown_ending(stop)
        is_amid_a_call = stop == "stop_sequence" and _calls_in(self.blocks[-1:])
        is_cut_off = is_amid_a_call or _calls_in(self._unfinished)
        return "length" if reason == "stop" and is_cut_off else reason

    async def conclude(self, reason: FinishReason, explanation: str = "") -> None:
        calls = [
            (call["name"], real_arguments(self._tools, call["name"], call["input"]), call["id"])
            for call in _calls_in([*self.blocks, *self._unfinished])
        ]
        await streams.conclude(self._reply, calls, reason)
        kinds = "".join(f"{block['type']} " for block in self.blocks)
        is_plain = _PLAIN.fullmatch(kinds) and not any(map(_has_more, self.blocks))
        streams.keep(
            self._reply,
            self._source,
            explanation,
            blocks=self.blocks if reason == "stop" and not is_plain else None,
            thinking="thinking" in kinds,
            container=self.container,
        )

    def _counted(self) -> Usage:
        """The totals leave out a compaction, an advisor, and a model that declined."""
        usage, self._usage = self._usage, {}
        total, parts = (
            _tokens_in(usage),
            sum(map(_tokens_in, usage.get("iterations", ())), NO_USAGE),
        )
        return Usage(
            max(total.input_tokens, parts.input_tokens),
            max(total.output_tokens, parts.output_tokens),
            max(total.cached_tokens, parts.cached_tokens),
            usage.get("output_tokens_details", {}).get("thinking_tokens") or 0,
        )


def _tokens_in(usage: Block) -> Usage:
    names = "input", "cache_creation_input", "cache_read_input", "output"
    new, caching, cached, written = (usage.get(f"{name}_tokens") or 0 for name in names)
    return Usage(new + caching + cached, written, cached)


def _calls_in(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if block["type"] == "tool_use"]


def _has_more(block: Block) -> bool:
    """Whether it says something that the stored message cannot."""
    is_from_code = (block.get("caller") or {}).get("type", "direct") != "direct"
    return bool(is_from_code or block.get("citations") or block.get("toolset_name"))
