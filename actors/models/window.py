"""How much of the transcript a model is shown."""

import operator
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from cellkeep.actors.models import attachments
from cellkeep.actors.runtime.session.message_cache import Bounds, Window
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Message

_TEXT = operator.attrgetter("text")


async def read_window(port: Port, bounds: Bounds) -> Window:
    """`bounds.size` is in characters."""
    window = await port.window(bounds, size_with_files)
    return window if window.is_plain else _with_results_behind_their_calls(window)


def in_call_order(messages: Sequence[Message]) -> tuple[Message, ...]:
    return tuple(messages[index] for index in _order_of(messages))


def _with_results_behind_their_calls(window: Window) -> Window:
    order = _order_of(window.messages)
    if order == sorted(order):
        return window
    messages, sizes = [window.messages[i] for i in order], [window.sizes[i] for i in order]
    return replace(window, messages=tuple(messages), sizes=tuple(sizes))


def _order_of(messages: Sequence[Message]) -> list[int]:
    """A workflow's calls overlap, and no provider takes a message between call and result."""
    made_at: dict[str | None, int] = {}
    positions = []
    for index, message in enumerate(messages):
        for call in message.tool_calls:
            made_at[call.id] = index
        positions.append(made_at.get(message.call_id, index))
    return sorted(range(len(positions)), key=positions.__getitem__)


def start_with_room(window: Window) -> int:
    """A later start, from which the window can grow for a while.

    A provider's prompt cache hits only while requests begin alike, so the window should move
    seldom and far. A window of three exchanges or fewer has none to spare.
    """
    if len(starts := window.exchange_starts) <= 3:
        return window.start
    smaller = Bounds(window.bounds.messages * 2 // 3, window.bounds.size * 2 // 3)
    return min(window.start_within(smaller), starts[(len(starts) - 1) // 3])


def text_size(message: Message) -> int:
    """About how many characters a message adds to a request, without its files."""
    size = sum(map(len, map(_TEXT, message.parts)))
    if message.role == "tool" or message.tool_calls:
        size += len(codec.encode(message.tool_calls or message.result))
    if message.role == "assistant" and message.source_data:
        # It may repeat the text, or hold far more: encrypted reasoning, or a page that was fetched.
        size = max(size, len(codec.encode(message.source_data)))
    return size


def size_with_files(message: Message, file_sizes: Mapping[str, int]) -> int:
    if not file_sizes:
        return text_size(message)
    files = [part for part in message.parts if part.type == "file"]
    weights = [attachments.weight(f, file_sizes.get(f.artifact_id or "", 0)) for f in files]
    return text_size(message) + sum(weights)
