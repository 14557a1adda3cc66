"""Writing a request in Chat Completions: the protocol of local servers and most providers."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from cellkeep.actors.models import attachments, conversation
from cellkeep.actors.models.conversation import Target
from cellkeep.actors.models.model import ModelRequest
from cellkeep.actors.models.providers import schemas
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Message, Part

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
                "name": sent_name(tool.name, target),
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
        function = {"name": sent_name(conversation.call_name(call), target), "arguments": arguments}
        extra = {"extra_content": extras[index]} if extras.get(index) else {}
        made = {"id": _id(call.id, target), "type": "function", "function": function, **extra}
        reply.setdefault("tool_calls", []).append(made)
    return reply


def _id(call_id: str | None, target: Target) -> str:
    is_short = "call ids of nine characters" in target.quirks
    return conversation.call_id(call_id, "[A-Za-z0-9]{9}" if is_short else ".+")


def sent_name(tool_name: str, target: Target) -> str:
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
