"""A session's newest messages, kept in memory while it is awake, so that a run need not read them.

An *exchange* is a user's message and all that follows it, up to the user's next message.
"""

import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from cellkeep.store_sqlite.rules.transcript.message_log import has_files
from cellkeep.store_sqlite.values.events import MessageAdded, NumberedEvent, Rewound
from cellkeep.store_sqlite.values.records import Message

# A message's size, given the size in bytes of each attached file, by its artifact's id.
SizeOf = Callable[[Message, Mapping[str, int]], int]
_ID = operator.attrgetter("id")


class Bounds(NamedTuple):
    messages: int
    size: int


class Window(msgspec.Struct, frozen=True):
    """The newest whole exchanges within the bounds, and always the latest one.

    So a window never parts a call from its result. `start` is the first message's position in
    the transcript.
    """

    start: int
    messages: tuple[Message, ...]
    sizes: tuple[int, ...]
    file_sizes: Mapping[str, int]
    bounds: Bounds
    # Whether the bounds keep out any message that is still stored.
    has_slid: bool
    # Each result follows its call, and no message holds what only its sender may see.
    is_plain: bool = False

    @property
    def exchange_starts(self) -> list[int]:
        """The position of each exchange's first message."""
        return [self.start + index for index in _exchange_starts(self.messages)]

    def start_within(self, bounds: Bounds) -> int:
        """Where the window would start if it had these smaller bounds."""
        return self.start + _first_that_fits(self.messages, self.sizes, bounds)


class MessageCache:
    def __init__(self, *, empty: bool = False) -> None:
        self._messages: list[Message] | None = [] if empty else None
        self._sizes: list[int] = []
        self._file_sizes: Mapping[str, int] = {}
        self._start = 0
        self._bounds: Bounds | None = None
        # So that a request need not go through all messages to find that they are as usual.
        self._is_plain = True
        self._last_calls: Container[str | None] = ()

    def covers(self, bounds: Bounds) -> bool:
        """Whether `window` can answer without reading the file."""
        return self._messages is not None and (self._start == 0 or self._bounds == bounds)

    def load(self, start: int, messages: list[Message], file_sizes: Mapping[str, int]) -> None:
        self._start, self._messages, self._file_sizes = start, messages, file_sizes
        self._sizes, self._is_plain, self._last_calls = [], True, ()

    def absorb(self, events: Iterable[NumberedEvent], message_count: int) -> None:
        for event in events:
            if type(event) is Rewound:
                self._messages = None
            elif type(event) is MessageAdded and self._messages is not None:
                if has_files(event.message):
                    self._messages = None  # Only the store knows how large its files are.
                else:
                    self._messages.append(event.message)
        if self._start + len(self._messages or ()) != message_count:
            self._messages = None  # A large fork does not announce each of its messages.

    def window(self, first_stored: int, bounds: Bounds, size_of: SizeOf) -> Window:
        """Retention has dropped the messages before `first_stored`, so no run may see them."""
        messages, sizes = self._messages or [], self._sizes
        for message in messages[len(sizes) :]:
            sizes.append(size_of(message, self._file_sizes))
            self._is_plain = self._is_plain and self._is_as_usual(message)
        self._forget(max(0, first_stored - self._start))
        is_too_much = len(messages) > bounds.messages or sum(sizes) > bounds.size
        if is_too_much or self._start > first_stored:
            self._forget(_first_that_fits(messages, sizes, bounds))
        self._bounds = bounds
        has_slid = self._start > first_stored
        return Window(
            self._start,
            tuple(messages),
            tuple(sizes),
            self._file_sizes,
            bounds,
            has_slid,
            self._is_plain,
        )

    def _is_as_usual(self, message: Message) -> bool:
        if message.role != "tool":
            self._last_calls = [*map(_ID, message.tool_calls)]
        elif message.call_id not in self._last_calls:
            return False
        return message.metadata is None and (message.role == "assistant" or not message.source_data)

    def _forget(self, count: int) -> None:
        del (self._messages or [])[:count], self._sizes[:count]
        self._start += count


def _exchange_starts(messages: Sequence[Message]) -> Iterator[int]:
    return (index for index, message in enumerate(messages) if message.role == "user")


def _first_that_fits(messages: Sequence[Message], sizes: Sequence[int], bounds: Bounds) -> int:
    start, size = 0, sum(sizes)
    for following in _exchange_starts(messages):
        start, size = following, size - sum(sizes[start:following])
        if len(messages) - start <= bounds.messages and size <= bounds.size:
            break
    return start
