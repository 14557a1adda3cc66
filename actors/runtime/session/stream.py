"""A session's stream, and each reader's place in it. The client keeps a mirror of the same."""

import collections
import weakref
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from cellkeep.actors.runtime.session.notifier import Notifier
from cellkeep.store_sqlite.rules.reads import EventPage
from cellkeep.store_sqlite.transaction import ANYONE, Caller
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.cursors import format_cursor, parse_cursor
from cellkeep.store_sqlite.values.events import (
    Broadcast,
    Event,
    MessageAdded,
    NumberedEvent,
    Partial,
    ReasoningDelta,
    Reset,
    RunFinished,
    RunTerminated,
    StateChanged,
    TextDelta,
)
from cellkeep.store_sqlite.values.state.states import State
from cellkeep.store_sqlite.values.stored import Draft

# Past either bound a reader loses its buffer and reads the file instead.
_BUFFER_ITEMS = 2048
_BUFFER_BYTES = 1024 * 1024


class Item(msgspec.Struct, gc=False):
    """An event, encoded at most once for all its readers."""

    event: Event
    _encoded: bytes = b""

    @property
    def json(self) -> bytes:
        self._encoded = self._encoded or codec.encode(self.event)
        return self._encoded


class Burst(msgspec.Struct):
    """Deltas that no reader has yet had a chance to take, and that will go out as one.

    While it `is_open`, its writer may add to `texts`. That needs no fence: a commit closes it.
    """

    first: TextDelta | ReasoningDelta
    texts: list[str]
    is_open: bool = True


def _size_of(item: Item) -> int:
    if type(event := item.event) is TextDelta:
        return len(event.text)
    is_lazy = type(event) is StateChanged and isinstance(event.state, State)
    return event.state.most_bytes if is_lazy else len(item.json)  # type: ignore[attr-defined]


class _MessageSoFar(msgspec.Struct):
    """The previews of the message being written, joined up."""

    run_id: str | None
    message_id: str
    text: list[str] = msgspec.field(default_factory=list)
    reasoning: list[str] = msgspec.field(default_factory=list)


class Stream:
    """Fans events out. It outlives the session's actor while anyone reads it."""

    def __init__(self) -> None:
        self.head: tuple[str | None, int] | None = None
        self.error: Exception | None = None
        self._readers: list[weakref.ref[Subscription]] = []
        self._moved = Notifier()
        self._preview: _MessageSoFar | None = None
        self.burst: Burst | None = None

    def move_to(self, epoch: str | None, seq: int) -> None:
        """Say where the stored log ends. If that is news, readers have missed something."""
        if self.burst is not None:
            self.flush()
        if self.head is not None and self.head != (epoch, seq) and self.head != (None, seq):
            self._preview = None
            for reader in self.readers:
                reader.fall_behind()
        if self.head != (epoch, seq):
            self.head = (epoch, seq)
            self._moved.notify()

    @property
    def readers(self) -> list["Subscription"]:
        return [reader for reference in self._readers if (reader := reference()) is not None]

    def add(self, reader: "Subscription") -> None:
        """A reader that is dropped leaves by itself."""
        self._readers = [*map(weakref.ref, self.readers), weakref.ref(reader)]

    def remove(self, reader: "Subscription") -> None:
        self._readers = [weakref.ref(other) for other in self.readers if other is not reader]

    def begin_burst(self, first: TextDelta | ReasoningDelta) -> Burst:
        if self.burst is not None:
            self.flush()
        self.burst = burst = Burst(first, [first.text])
        if self._moved.waiting:
            self._moved.notify()
        return burst

    def flush(self) -> None:
        if (burst := self.burst) is not None:
            self.burst, burst.is_open, event = None, False, burst.first
            if len(burst.texts) > 1:
                text = "".join(burst.texts)
                event = type(event)(run_id=event.run_id, message_id=event.message_id, text=text)
            self.publish((event,))

    def publish(self, events: Sequence[Event], size: int | None = None) -> None:
        """`size` is about how many bytes they take, if that is known without encoding them."""
        if self.burst is not None:
            self.flush()
        for event in events:
            self._note(event)
        if self._readers:
            items = list(map(Item, events))
            size = sum(map(_size_of, items)) if size is None else size
            for reference in self._readers:
                if (reader := reference()) is not None:
                    reader.offer(items, size)
        if self._moved.waiting:
            self._moved.notify()

    def close(self, error: Exception) -> None:
        self.error = error
        self._moved.notify()

    def evict(self, error: Exception) -> None:
        """Its present readers get `error`, after what they have been given."""
        self.flush()
        for reader in self.readers:
            reader.error = error
        self._moved.notify()

    def wait(self) -> Awaitable[None]:
        if self.error is not None:
            raise self.error
        return self._moved.wait()

    def partial(self) -> Partial | None:
        """The message so far, as an event for a subscriber that joins in the middle."""
        self.flush()
        if (preview := self._preview) is None:
            return None
        return Partial(
            run_id=preview.run_id,
            message_id=preview.message_id,
            text="".join(preview.text),
            reasoning="".join(preview.reasoning),
        )

    def draft(self) -> Draft | None:
        """The message so far, for a rule that stops the run and keeps its text."""
        if self.burst is not None:
            self.flush()
        if (preview := self._preview) is None or preview.run_id is None:
            return None
        return Draft(preview.run_id, preview.message_id, "".join(preview.text))

    def _note(self, event: Event) -> None:
        preview = self._preview
        if isinstance(event, (TextDelta, ReasoningDelta, Partial)):
            if not preview or preview.message_id != event.message_id or type(event) is Partial:
                preview = self._preview = _MessageSoFar(event.run_id, event.message_id)
            (preview.reasoning if type(event) is ReasoningDelta else preview.text).append(
                event.text
            )
            if type(event) is Partial:
                preview.reasoning.append(event.reasoning)
        elif isinstance(event, NumberedEvent) and self.head is not None:
            self.head = (self.head[0], event.seq)
            if isinstance(event, (RunFinished, RunTerminated)) or (
                preview and type(event) is MessageAdded and event.message.id == preview.message_id
            ):
                self._preview = None


class Subscription:
    """One reader. It is live, with a bounded buffer, or behind, and reading stored events."""

    def __init__(
        self,
        stream: Stream,
        read: Callable[[str], Awaitable[EventPage]],
        after: str | int | None,
        caller: Caller = ANYONE,
    ) -> None:
        self.caller = caller
        self.error: Exception | None = None
        self._stream = stream
        self._read = read
        self.epoch, self.seq = parse_cursor(after)
        self._buffer: list[Item] | None = None
        self._buffered_bytes = 0
        # No file has these, so the newest wait here while the reader is behind.
        self._broadcasts: collections.deque[Item] = collections.deque()
        self._broadcast_bytes = 0
        stream.add(self)

    @property
    def cursor(self) -> str:
        return format_cursor(self.epoch, self.seq)

    def listen(self) -> None:
        """Start to buffer before an entry, so that `start_at` finds its first previews."""
        self._stream.flush()
        self._buffer = []

    def start_at(self, seq: int) -> None:
        self.epoch, self.seq = None, seq - 1
        if self._buffer is None or self._stream.head is None:
            return self.fall_behind()
        self.epoch = self._stream.head[0]
        for index, item in enumerate(self._buffer):
            if getattr(item.event, "seq", None) == seq:
                del self._buffer[:index]
                return None
        return self.fall_behind()

    def offer(self, items: list[Item], size: int) -> None:
        self._buffered_bytes += size
        if self._buffer and (
            len(self._buffer) > _BUFFER_ITEMS or self._buffered_bytes > _BUFFER_BYTES
        ):
            self.fall_behind()
        if self._buffer is None:
            self._keep_broadcasts(items)
        else:
            self._buffer += items

    def fall_behind(self) -> None:
        self._keep_broadcasts(self._buffer or [])
        self._buffer = None

    def _keep_broadcasts(self, items: list[Item]) -> None:
        kept = self._broadcasts
        for item in items:
            if type(item.event) is Broadcast:
                kept.append(item)
                self._broadcast_bytes += len(item.json)
        while len(kept) > 1 and self._broadcast_bytes > _BUFFER_BYTES:
            self._broadcast_bytes -= len(kept.popleft().json)

    def _go_live(self, epoch: str | None) -> None:
        partial = self._stream.partial()
        self._buffer = [*self._broadcasts, *([Item(partial)] if partial else [])]
        self.epoch, self._buffered_bytes, self._broadcast_bytes = epoch, 0, 0
        self._broadcasts.clear()

    def close(self) -> None:
        self._stream.remove(self)
        self.fall_behind()

    async def receive(self) -> list[Item]:
        """Wait for at least one event, and return all that are ready."""
        stream = self._stream
        while True:
            if stream.burst is not None:
                stream.flush()
            if self._buffer:
                return self._take(self._buffer)
            if self.error is not None:
                raise self.error
            if self._buffer is not None:
                await stream.wait()
            elif stream.head is not None and stream.head == (
                self.epoch or stream.head[0],
                self.seq,
            ):
                self._go_live(stream.head[0])
            elif items := await self._catch_up():
                return items

    def _take(self, items: list[Item]) -> list[Item]:
        self._buffer, self._buffered_bytes = [], 0
        assert self._stream.head is not None
        self.epoch, self.seq = self._stream.head
        return items

    async def _catch_up(self) -> list[Item]:
        before = self._stream.head
        page = await self._read(self.cursor)
        self.epoch, self.seq = parse_cursor(page.cursor)
        # A mirror can lag behind the file that it reads; then there is nothing to do but wait.
        if not (page.events or self.error) and self._stream.head == before != (
            self.epoch,
            self.seq,
        ):
            await self._stream.wait()
        return [Item(event) for event in page.events]


def position_after(event: Event, epoch: str | None, seq: int) -> tuple[str | None, int]:
    """Where a reader stands once it has handled `event`."""
    if isinstance(event, Reset):
        return event.snapshot.epoch, event.snapshot.seq
    return epoch, event.seq if isinstance(event, NumberedEvent) else seq
