"""The window of messages that a model sees, kept in memory while the session is awake."""

from collections.abc import Iterable

from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.events import MessageAdded, NumberedEvent, Rewound
from cellkeep.store_sqlite.records import Message


class History:
    def __init__(self, *, empty: bool = False) -> None:
        self._messages: list[Message] | None = [] if empty else None
        self._sizes: list[int] = []
        self._from_the_start = empty
        self._bounds: tuple[int, int] | None = None

    def covers(self, max_messages: int, max_chars: int) -> bool:
        """Whether `window` can answer without reading the file."""
        fits = self._from_the_start or self._bounds == (max_messages, max_chars)
        return self._messages is not None and fits

    def load(self, start: int, messages: list[Message]) -> None:
        self._messages, self._from_the_start = messages, start == 0
        self._sizes = [_size(message) for message in messages]

    def absorb(self, events: Iterable[NumberedEvent]) -> None:
        for event in events:
            if type(event) is Rewound:
                self._messages = None
            elif type(event) is MessageAdded and self._messages is not None:
                self._messages.append(event.message)
                self._sizes.append(_size(event.message))

    def window(self, max_messages: int, max_chars: int) -> tuple[Message, ...]:
        """The newest whole exchanges within both bounds, and always the latest one.

        It opens with a user's message, so it never parts a call from its result.
        """
        messages, sizes = self._messages or [], self._sizes
        start, size = 0, sum(sizes)
        if len(messages) > max_messages or size > max_chars or not self._from_the_start:
            for index, message in enumerate(messages):
                if message.role == "user":
                    start = index
                    if len(messages) - index <= max_messages and size <= max_chars:
                        break
                size -= sizes[index]
        del messages[:start], sizes[:start]
        self._from_the_start &= start == 0
        self._bounds = (max_messages, max_chars)
        return tuple(messages)


def _size(message: Message) -> int:
    if message.role == "tool" or message.tool_calls:
        return len(message.text) + len(codec.encode(message.tool_calls or message.result))
    return len(message.text)
