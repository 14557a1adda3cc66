"""Reading a reply in Chat Completions."""

import base64
import json
import re
from collections.abc import Iterable
from typing import Any

import attrs

from cellkeep.actors.models.conversation import Target
from cellkeep.actors.models.model import Reply, ToolSpec, read_arguments
from cellkeep.actors.models.providers import streams
from cellkeep.actors.models.providers.chat_requests import Fields, sent_name
from cellkeep.store_sqlite.values.records import FinishReason, Usage

# Every server has finish reasons of its own, so these are patterns.
_WHOLE = (
    r"^(stop|stop_sequence|end_turn|eos|eos_token|completed?|tool_calls?|tool_use|function_call)$"
)
_BROKEN_OFF = r"error|abort|cancel|time.?out|resource|malformed"
_EARLY: dict[FinishReason, str] = {
    "length": r"length|max|limit|context",
    "filtered": r"filter|safety|guardrail|recitation|sensitive|prohibited|block|spii",
    "refusal": r"refus",
}


@attrs.define
class _CallInProgress:
    id: str = ""
    name: str = ""
    arguments: str = ""
    extra_content: Any = None


class Reader:
    def __init__(self, reply: Reply, target: Target, tools: Iterable[ToolSpec]) -> None:
        self._reply = reply
        self._source = target.source
        self._real_names = {sent_name(tool.name, target): tool.name for tool in tools}
        self._calls: list[_CallInProgress] = []
        self._by_index: dict[int, _CallInProgress] = {}
        # What must go back: fields of the message, and where the reasoning stood.
        self._fields: Fields = {}
        self._reasoning_in: str | None = None
        self._usage: Fields = {}
        self._finish_reason = ""
        self._refused = False
        self._half_character = ""
        self._settings = target.settings
        self._sound: list[bytes] = []
        self._is_done = False

    async def take(self, event: Fields) -> None:
        self._usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or self._usage
        self._is_done |= event.get("type") == streams.DONE
        for choice in event.get("choices") or ():
            if choice.get("index") and (self._settings.get("n") or 1) > 1:
                continue
            self._usage = choice.get("usage") or self._usage
            delta = choice.get("delta") or {}
            text: Any = delta.get("content")
            is_only_text = len(delta) == 1 and type(text) is str
            await (self._take_text(text) if is_only_text else self._take_delta(delta))
            # A last "stop" does not take back an earlier "length".
            reason = choice.get("finish_reason")
            if reason and (not self._finish_reason or re.search(_WHOLE, self._finish_reason)):
                self._finish_reason = str(reason).lower()

    async def _take_delta(self, delta: Fields) -> None:
        if delta.get("reasoning_content") is not None:
            self._reasoning_in = "reasoning_content"
        details = delta.get("reasoning_details") or ()
        reasoning = delta.get("reasoning_content") or delta.get("reasoning")
        if reasoning := reasoning or "".join([detail.get("text") or "" for detail in details]):
            await self._reply.reasoning(reasoning)
        for detail in details:
            _merge_detail(self._fields.setdefault("reasoning_details", []), detail)
        if extra := delta.get("extra_content"):
            self._fields["extra_content"] = extra
        self._refused |= bool(delta.get("refusal"))
        content = delta.get("content") or delta.get("refusal") or ""
        if isinstance(content, list):
            for chunk in content:
                await self._take_chunk(chunk)
        else:
            await self._take_text(content)
        for piece in delta.get("tool_calls") or ():
            self._take_call(piece)
        if function := delta.get("function_call"):
            self._take_call({"index": 0, "function": function})
        for picture in delta.get("images") or ():
            await self._take_chunk(picture)
        if audio := delta.get("audio"):
            await self._take_text(audio.get("transcript") or "")
            self._sound.append(base64.b64decode(audio.get("data") or ""))

    async def _take_chunk(self, chunk: Fields) -> None:
        """Mistral's content is a list, which may hold its reasoning."""
        if chunk["type"] == "text":
            await self._take_text(chunk["text"])
        elif chunk["type"] == "thinking":
            self._reasoning_in = "content"
            text = "".join([inner.get("text", "") for inner in chunk["thinking"]])
            await self._reply.reasoning(text, signature=chunk.get("signature") or None)
        elif chunk["type"] == "image_url":
            await self._take_picture(chunk["image_url"])
        elif chunk["type"] != "reference":  # It marks a citation, and has no words.
            raise streams.unsupported(chunk["type"])

    async def _take_picture(self, picture: Fields | str) -> None:
        url = picture if isinstance(picture, str) else picture["url"]
        if found := re.match(r"data:([^;,]*)[^,]*;base64,", url):
            await self._reply.file(base64.b64decode(url[found.end() :]), found[1] or None)
        else:  # cellkeep fetches nothing.
            await self._take_text(f"![A picture]({url})")

    async def _take_text(self, text: str) -> None:
        text = self._half_character + text
        whole = len(text) - ("\ud800" <= text[-1:] <= "\udbff")
        self._half_character = text[whole:]
        await self._reply.text(text[:whole])

    def _take_call(self, piece: Fields) -> None:
        if piece.get("type") not in (None, "", "function"):
            raise streams.unsupported(f"{piece['type']} call")
        function = piece.get("function") or {}
        index, call_id, name = piece.get("index") or 0, piece.get("id"), function.get("name")
        call = self._by_index.get(index)
        # Some servers give every call the index 0, and only a new id tells them apart.
        unnumbered = piece.get("index") is None and not call_id
        if call is None or (
            name and call.name and (unnumbered or call_id not in (None, "", call.id))
        ):
            self._calls.append(call := _CallInProgress())
            self._by_index[index] = call
        call.id = call.id or str(call_id or "")
        call.name = call.name or str(name or "")
        call.extra_content = piece.get("extra_content") or call.extra_content
        arguments = function.get("arguments") or ""
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)

    async def take_rejected_call(self, written: str) -> None:
        """Groq checks a call itself, and sends only what the model wrote. Our check says why."""
        call = read_arguments(written)
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            named = re.search(r"""(?:function=|"name":\s*")([\w-]+)""", written)
            call = {"name": named[1] if named else "", "arguments": f"({written})"}
        arguments = call.get("arguments", call.get("parameters", written))
        self._calls, self._by_index, self._finish_reason = [], {}, "tool_calls"
        self._take_call({"function": {"name": call["name"], "arguments": arguments or "{}"}})
        await self.finish()

    async def finish(self) -> None:
        # Some servers give no reason, though the stream ends as a whole one does.
        if not (self._finish_reason or (self._is_done and self._usage)):
            raise streams.cut_short()
        await streams.count(self._reply, usage := self._counted())
        if re.search(_BROKEN_OFF, self._finish_reason):
            raise streams.broken_off(self._finish_reason)
        if sound := b"".join(self._sound):
            format = (self._settings.get("audio") or {}).get("format", "pcm16")
            await self._reply.file(sound, f"audio/{format.removesuffix('16')}")
        calls = [(self._real_names.get(c.name, c.name), c.arguments, c.id) for c in self._calls]
        await streams.conclude(self._reply, calls, self._reason(usage))
        extras = [call.extra_content for call in self._calls]
        streams.keep(
            self._reply,
            self._source,
            fields=self._fields,
            reasoning_in=self._reasoning_in,
            calls=extras if any(extras) else None,
        )

    def _reason(self, usage: Usage) -> FinishReason:
        if self._refused:
            return "refusal"
        if not self._finish_reason:
            most = self._settings.get("max_completion_tokens") or self._settings.get("max_tokens")
            is_at_limit = most and usage.output_tokens >= most
            return "length" if is_at_limit or not all(c.arguments for c in self._calls) else "stop"
        for reason, words in _EARLY.items():
            if re.search(words, self._finish_reason):
                return reason
        if self._calls and not re.search(_WHOLE, self._finish_reason):
            raise streams.unknown_ending(self._finish_reason)
        return "stop"

    def _counted(self) -> Usage:
        usage = self._usage
        read, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        # xAI and Gemini count reasoning in the total, and not in the completion.
        uncounted = max(0, (usage.get("total_tokens") or 0) - read - written) if read else 0
        cached = cached or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens") or 0
        return Usage(read, written + uncounted, cached, reasoning or uncounted)


def _merge_detail(details: list[Fields], piece: Fields) -> None:
    """OpenRouter streams a block of reasoning in pieces, and wants it back whole."""
    last = details[-1] if details else {}
    field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece["type"])
    is_same = all(last.get(key) == piece.get(key) for key in ("type", "index"))
    if field is None or not is_same or last.get("signature"):
        details.append(dict(piece))
    else:
        text = (last.get(field) or "") + (piece.get(field) or "")
        last |= {key: value for key, value in piece.items() if value} | {field: text}
