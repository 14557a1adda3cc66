"""Leaving parts of the window out of a request. The transcript itself is never changed."""

import functools
from typing import Any

import attrs

from cellkeep.actors.models import attachments
from cellkeep.actors.models.model import ModelRequest
from cellkeep.actors.models.window import start_with_room
from cellkeep.actors.runtime.session.message_cache import Window
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import LeftOut, Message, Part
from cellkeep.store_sqlite.values.stored import Omissions

_REFUSED = "was left out, because the model's provider refused it"


def piece_name(position: int, part: int | None = None) -> str:
    return str(position) if part is None else f"{position}/{part}"


def carried_over(earlier: Omissions | None, model: str, window: Window) -> Omissions:
    """What the last request left out, as far as it still applies.

    Leaving out the same again spares a refusal, and keeps caches and signatures valid.
    """
    omissions = earlier if earlier is not None and earlier.model == model else none_for(model)
    if window.has_slid and omissions.messages_before < window.start:
        return starting_at(omissions, start_with_room(window))
    if omissions.shortened or omissions.withheld:
        return starting_at(omissions, max(window.start, omissions.messages_before))
    return omissions


@functools.lru_cache(maxsize=64)
def none_for(model: str) -> Omissions:
    return Omissions(model=model)


def starting_at(omissions: Omissions, position: int) -> Omissions:
    def remains(name: str) -> bool:
        return int(name.partition("/")[0]) >= position

    return attrs.evolve(
        omissions,
        messages_before=position,
        shortened={name: kept for name, kept in omissions.shortened.items() if remains(name)},
        withheld=tuple(filter(remains, omissions.withheld)),
    )


def remaining(window: Window, omissions: Omissions) -> list[tuple[int, Message]]:
    """The messages that are sent at all, with their positions."""
    skipped = max(0, omissions.messages_before - window.start)
    return list(enumerate(window.messages[skipped:], window.start + skipped))


async def apply(request: ModelRequest, window: Window, omissions: Omissions) -> tuple[Message, ...]:
    pieces = *omissions.shortened, *omissions.withheld
    if window.is_plain and not (pieces or omissions.reasoning_before):
        return window.messages[max(0, omissions.messages_before - window.start) :]
    changed = {int(name.partition("/")[0]) for name in pieces}
    sent = []
    for position, message in remaining(window, omissions):
        if message.metadata is not None or (message.source_data and message.role != "assistant"):
            own = message.source_data if message.role == "assistant" else None
            message = attrs.evolve(message, metadata=None, source_data=own)
        if position < omissions.reasoning_before or position in changed:
            message = without_reasoning(message)
        if position in changed:
            message = await _with_pieces_cut(request, message, position, omissions)
        sent.append(message)
    return tuple(sent)


def has_reasoning(message: Message) -> bool:
    signed = any(part.signature for part in message.parts)
    return message.role == "assistant" and (signed or message.source_data is not None)


def without_reasoning(message: Message) -> Message:
    if not has_reasoning(message):
        return message
    parts = tuple(part for part in message.parts if part.type != "reasoning")
    return attrs.evolve(message, parts=parts, source_data=None)


def difference(window: Window, before: Omissions, after: Omissions) -> tuple[LeftOut, ...]:
    """What a repair left out, for the record."""
    messages = dict(remaining(window, after))
    first = next(iter(messages))
    left_out = []
    if first > max(window.start, before.messages_before):
        last_dropped = window.messages[first - window.start - 1]
        left_out.append(LeftOut(what="earlier_messages", message_id=last_dropped.id))
    if after.reasoning_before > max(first, before.reasoning_before):
        last_bare = messages[after.reasoning_before - 1]
        left_out.append(LeftOut(what="earlier_reasoning", message_id=last_bare.id))
    known, now = (each.shortened | dict.fromkeys(each.withheld, 0) for each in (before, after))
    for name, kept in now.items():
        if known.get(name) != kept:
            position, _, part = name.partition("/")
            message = messages[int(position)]
            file = message.parts[int(part)].artifact_id if part else None
            left_out.append(
                LeftOut(
                    what="file" if part else "text",
                    message_id=message.id,
                    artifact_id=file,
                    kept=kept,
                )
            )
    return tuple(left_out)


async def _with_pieces_cut(
    request: ModelRequest, message: Message, position: int, omissions: Omissions
) -> Message:
    name, parts = piece_name(position), []
    is_withheld, limit = name in omissions.withheld, omissions.shortened.get(name)
    if message.role == "tool":
        whole = message.result if isinstance(message.result, str) else codec.to_text(message.result)
        note = f"[This result {_REFUSED}.]"
        for index, part in enumerate(message.parts):
            is_file, piece = part.type == "file", piece_name(position, index)
            parts.append(await _file(request, part, piece, omissions) if is_file else part)
        return message.replace(
            result=note if is_withheld else _shortened(whole, limit), parts=parts
        )
    if is_withheld:
        parts.append(Part(type="text", text=f"[This message {_REFUSED}.]"))
    elif limit is not None and message.text:
        parts.append(Part(type="text", text=_shortened(message.text, limit)))
    for index, part in enumerate(message.parts):
        if part.type == "file":
            parts.append(await _file(request, part, piece_name(position, index), omissions))
        elif not is_withheld and limit is None:
            parts.append(part)
    calls = tuple(
        attrs.evolve(
            call, arguments={} if is_withheld else _with_short_texts(call.arguments, limit)
        )
        for call in message.tool_calls
    )
    return attrs.evolve(message, parts=tuple(parts), text="", tool_calls=calls)


async def _file(request: ModelRequest, part: Part, name: str, omissions: Omissions) -> Part:
    if name in omissions.withheld:
        note = f"{_REFUSED}. It may be damaged, or of a kind that this model cannot read"
    elif name not in omissions.shortened:
        return part
    elif (limit := omissions.shortened[name]) and isinstance(
        shown := await attachments.show(request, part), str
    ):
        return Part(type="text", text=f"\n{_shortened(shown, limit)}\n")
    else:
        note = "was left out, because the request was too large"
    return Part(type="text", text=f"\n[{attachments.label(part)} {note}.]\n")


def _shortened(text: str, limit: int | None) -> str:
    """Its start and its end, where totals and errors tend to be."""
    if limit is None or len(text) <= limit:
        return text
    note = f"[{len(text) - limit} characters are left out here, to fit the model's context.]"
    return f"{text[: limit - limit // 4]}\n{note}\n{text[len(text) - limit // 4 :]}"


def _with_short_texts(arguments: Any, limit: int | None) -> Any:
    if limit is None or not isinstance(arguments, dict):
        return arguments
    share = limit // max(1, len(arguments))
    texts = {k: v if isinstance(v, str) else codec.to_text(v) for k, v in arguments.items()}
    return {k: _shortened(v, share) if len(v) > share else arguments[k] for k, v in texts.items()}
