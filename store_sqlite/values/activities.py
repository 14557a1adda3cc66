"""What a trace is made of. A *traceparent* is the W3C name of a span: 00-trace-span-flags."""

import re
from typing import Annotated, Any, Literal

import attrs
from msgspec import Meta

_TRACEPARENT = r"^00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}$"
Traceparent = Annotated[str, Meta(pattern=_TRACEPARENT, max_length=55)]
# How much the rules report: nothing, or activities without or with the text of messages.
Tracing = Literal["off", "on", "content"]


def traceparent_in(header: str) -> str | None:
    """The standard says to ignore a bad header, and to read a later version as if it were 00."""
    version, rest, more = header[:2], header[2:55], header[55:]
    is_later = re.fullmatch("(?!00|ff)[0-9a-f]{2}", version) and more[:1] in ("", "-")
    found = f"00{rest}" if is_later else header
    return found if re.fullmatch(_TRACEPARENT, found) else None


@attrs.frozen
class Span:
    """A place in a trace. `id` and `parent` are traceparents."""

    id: str
    parent: str | None
    started_at: float
    # For a turn: the position in the transcript of its first message.
    position: int = 0

    @property
    def is_sampled(self) -> bool:
        return bool(int(self.id[-2:], 16) & 1)


@attrs.frozen
class Activity:
    """A piece of work that has ended. `content` is empty unless the text of messages is wanted."""

    kind: Literal["turn", "model", "tool", "step", "method"]
    name: str
    span: Span
    ended_at: float
    # A short word for why it failed, which never holds users' text.
    error: str | None = None
    facts: dict[str, Any] = attrs.Factory(dict)
    content: dict[str, Any] = attrs.Factory(dict)
