"""Chat Completions: the protocol of local servers, and of most hosted providers."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from cellkeep.actors.models import attachments, conversation, schemas, streams
from cellkeep.actors.models.conversation import Target
from cellkeep.actors.models.model import ModelRequest, Reply, ToolSpec
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import ModelError
from cellkeep.store_sqlite.values.records import FinishReason, Message, Part, Usage

Fields = dict[str, Any]

PATH = "chat/completions"
# Each quirk, and the words with which a server asks for it.
COMPLAINTS = {
    "a reply between a result and the user": r"role .user. after role .tool.",
    "alternating roles": r"roles must alternate|system message must be|immediately after a user",
    "call ids of nine characters": r"length of 9|(call_id|\]\.id).{0,5}string too long",
    "reasoning on every reply": r"missing .?reasoning_content|reasoning_content.*(passed|missing)",
    "no reasoning": r"reasoning_content.{0,20}(unsupported|not (allowed|permitted|supported))",
    "a signature on every call": r"missing a thought.signature",
    "no stream_options": r"stream_options",
    "no output schema": r"response.?(format|mime)|schema|grammar",
    "tool names that start with a letter": r"must start with a letter",
    "PDFs as image_url": r"content part type: file",
    "PDFs as document_url": r"\Wfile\W+file_id|expected tags.*document_url",
}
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
# Google documents this for calls that its model did not write.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


async def body(request: ModelRequest, target: Target, *, at_openai: bool) -> Fields:
    messages = [{"role": "system", "content": request.instructions}] * bool(request.instructions)
    for message in _with_files_after_results(conversation.in_order(request.messages)):
        opening = all(sent["role"] == "system" for sent in messages[-1:])
        _append(messages, await _translate(request, target, message, opening), target)
    tools = [
        {
            "type": "function",
            "function": {
                "name": _name(tool.name, target),
                "description": tool.description,
                "parameters": schemas.for_tool(tool.parameters),
            },
        }
        for tool in request.tools
    ]
    # Elsewhere a format binds every reply, so the model could no longer call a tool.
    shape = output_format(request, target) if at_openai or not tools else None
    return target.body(
        tools,
        messages=messages,
        stream_options=None if "no stream_options" in target.quirks else {"include_usage": True},
        response_format=shape and {"type": "json_schema", "json_schema": shape},
    )


def _with_files_after_results(messages: list[Message]) -> Iterator[Message]:
    """In this protocol a result holds only text, so its files follow in a message of the user's."""
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        parts: list[Part] = []
        for message in group:
            yield message
            if are_results and (files := conversation.result_parts(message)):
                parts += [Part(type="text", text=f"[From the tool {message.name}:]"), *files]
        if parts:
            yield Message(id="", role="user", parts=tuple(parts))


def output_format(request: ModelRequest, target: Target) -> Fields | None:
    schema = request.output_schema or {}
    if schema.get("type") != "object" or "no output schema" in target.quirks:
        return None
    strict = schemas.for_output(schema, all_required=True)
    return {"name": "output", "schema": strict or schemas.for_tool(schema), "strict": bool(strict)}


def _append(messages: list[Fields], message: Fields, target: Target) -> None:
    last, role = messages[-1]["role"] if messages else None, message["role"]
    alternates = "alternating roles" in target.quirks
    needs_reply = alternates or "a reply between a result and the user" in target.quirks
    if (last, role) == ("tool", "user") and needs_reply:
        messages.append({"role": "assistant", "content": "(No reply was given.)"})
    elif alternates and role == "assistant" and last in (None, "system"):
        messages.append({"role": "user", "content": "(The conversation begins.)"})
    elif alternates and role == last != "tool":
        contents = messages.pop()["content"], message["content"]
        if all(isinstance(content, str) for content in contents):
            message["content"] = "\n\n".join(contents)
        else:
            as_lists = [[_text(c)] if isinstance(c, str) else c for c in contents]
            message["content"] = [*as_lists[0], *as_lists[1]]
    messages.append(message)


async def _translate(
    request: ModelRequest, target: Target, message: Message, opening: bool
) -> Fields:
    if message.role == "assistant":
        return _reply(message, target)
    if message.role == "tool":
        content = conversation.result_text(message)
        return {"role": "tool", "tool_call_id": _id(message.call_id, target), "content": content}
    if any(part.type == "file" for part in message.parts):
        parts = [part for part in message.parts if part.type == "file" or part.text.strip()]
        return {"role": "user", "content": [await _content(request, target, p) for p in parts]}
    # Many chat templates allow a system message only at the start.
    return {"role": message.role if opening else "user", "content": message.text}


def _reply(message: Message, target: Target) -> Fields:
    own = target.own_data(message)
    reply: Fields = {"role": "assistant", "content": message.text or None, **own.get("fields", {})}
    thoughts = [part for part in message.parts if part.type == "reasoning"]
    if own.get("reasoning_in") == "content":
        text = [_text(message.text)] if message.text else []
        reply["content"] = [*map(_thinking, thoughts), *text]
    elif own.get("reasoning_in") == "reasoning_content" and "no reasoning" not in target.quirks:
        reply["reasoning_content"] = "".join(part.text for part in thoughts)
    if "reasoning on every reply" in target.quirks:
        reply["reasoning_content"] = reply.get("reasoning_content") or " "
    extras = dict(enumerate(own.get("calls", ())))
    if "a signature on every call" in target.quirks:
        extras[0] = extras.get(0) or _NO_SIGNATURE
    for index, call in enumerate(message.tool_calls):
        arguments = codec.to_text(conversation.call_arguments(call))
        function = {"name": _name(conversation.call_name(call), target), "arguments": arguments}
        extra = {"extra_content": extras[index]} if extras.get(index) else {}
        made = {"id": _id(call.id, target), "type": "function", "function": function, **extra}
        reply.setdefault("tool_calls", []).append(made)
    return reply


def _id(call_id: str | None, target: Target) -> str:
    is_short = "call ids of nine characters" in target.quirks
    return conversation.call_id(call_id, "[A-Za-z0-9]{9}" if is_short else ".+")


def _name(tool_name: str, target: Target) -> str:
    needs_letter = "tool names that start with a letter" in target.quirks
    return f"_{tool_name}"[:64] if needs_letter and re.match(r"[\d-]", tool_name) else tool_name


def _text(text: str) -> Fields:
    return {"type": "text", "text": text}


def _thinking(part: Part) -> Fields:
    signed = {"signature": part.signature} if part.signature else {}
    return {"type": "thinking", "thinking": [_text(part.text)], **signed}


async def _content(request: ModelRequest, target: Target, part: Part) -> Fields:
    shown = await attachments.show(request, part)
    if isinstance(shown, str):
        return _text(shown)
    if shown.is_image or "PDFs as image_url" in target.quirks:
        return {"type": "image_url", "image_url": {"url": shown.data_url}}
    if "PDFs as document_url" in target.quirks:
        return {"type": "document_url", "document_url": shown.data_url}
    file = {"filename": part.name or "file.pdf", "file_data": shown.data_url}
    return {"type": "file", "file": file}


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
        self._real_names = {_name(tool.name, target): tool.name for tool in tools}
        self._calls: list[_CallInProgress] = []
        self._by_index: dict[int, _CallInProgress] = {}
        # What must go back: fields of the message, and where the reasoning stood.
        self._fields: Fields = {}
        self._reasoning_in: str | None = None
        self._usage: Fields = {}
        self._finish_reason = ""
        self._refused = False
        self._half_character = ""

    async def take(self, event: Fields) -> None:
        self._usage = event.get("usage") or self._usage
        for choice in (event.get("choices") or [])[:1]:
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

    async def _take_chunk(self, chunk: Fields) -> None:
        """Mistral's content is a list, which may hold its reasoning."""
        if chunk["type"] == "text":
            await self._take_text(chunk["text"])
        elif chunk["type"] == "thinking":
            self._reasoning_in = "content"
            text = "".join([inner.get("text", "") for inner in chunk["thinking"]])
            await self._reply.reasoning(text, signature=chunk.get("signature") or None)

    async def _take_text(self, text: str) -> None:
        text = self._half_character + text
        whole = len(text) - ("\ud800" <= text[-1:] <= "\udbff")
        self._half_character = text[whole:]
        await self._reply.text(text[:whole])

    def _take_call(self, piece: Fields) -> None:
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

    async def finish(self) -> None:
        if not self._finish_reason:
            raise streams.cut_short()
        if re.search(_BROKEN_OFF, self._finish_reason):
            message = f"The model's server broke off its reply ({self._finish_reason:.80})."
            raise ModelError(message, cause="cut_short", retryable=True)
        calls = [(self._real_names.get(c.name, c.name), c.arguments, c.id) for c in self._calls]
        await streams.conclude(self._reply, calls, self._reason(), self._counted())
        extras = [call.extra_content for call in self._calls]
        streams.keep(
            self._reply,
            self._source,
            fields=self._fields,
            reasoning_in=self._reasoning_in,
            calls=extras if any(extras) else None,
        )

    def _reason(self) -> FinishReason:
        if self._refused:
            return "refusal"
        for reason, words in _EARLY.items():
            if re.search(words, self._finish_reason):
                return reason
        # After an ending that nobody knows, a call without arguments may have lost them.
        is_doubtful = not re.search(_WHOLE, self._finish_reason)
        return "length" if is_doubtful and not all(c.arguments for c in self._calls) else "stop"

    def _counted(self) -> Usage:
        usage = self._usage
        read, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        # xAI and Gemini count reasoning in the total, and not in the completion.
        uncounted = max(0, (usage.get("total_tokens") or 0) - read - written) if read else 0
        cached = cached or usage.get("prompt_cache_hit_tokens") or 0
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
