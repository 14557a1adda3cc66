"""What a framework asks of a model, for the record of the call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs

from cellkeep.actors.models.model import ToolSpec
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.work_notes import cut, excerpt

T = TypeVar("T")

_MESSAGES_KEPT = 20


@attrs.frozen(kw_only=True)
class Request:
    model: str
    provider: str
    instructions: str
    tools: Sequence[ToolSpec]
    message_count: int
    # As `newest_of` gives them. They need not be in the transcript.
    newest: tuple[str, ...]
    # Gives about how many characters it has.
    size: Callable[[], int]


def newest_of(
    messages: Sequence[T], read: Callable[[T], tuple[str, Iterable[str]]]
) -> tuple[str, ...]:
    """`read` gives a message's role and its pieces of text."""
    return tuple(
        codec.to_text([role, cut("\n".join(filter(None, pieces)))])
        for role, pieces in map(read, messages[-_MESSAGES_KEPT:])
    )


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else excerpt(value)


def call_as_text(name: Any, arguments: Any) -> str:
    return f"Calls {name} with {as_text(arguments)}"
