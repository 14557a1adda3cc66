"""The writing side of a stream: previews pass the fence, and wait for a commit in flight."""

from collections.abc import Sequence

import attrs

from cellkeep.actors.runtime.session.stream import Burst, Item, Stream
from cellkeep.store_sqlite.disk.session_file import View
from cellkeep.store_sqlite.rules.runs.fence import fence
from cellkeep.store_sqlite.values.cell_code import Addressed, Socket
from cellkeep.store_sqlite.values.errors import RunSupersededError
from cellkeep.store_sqlite.values.events import (
    Broadcast,
    ChildEvent,
    Event,
    NumberedEvent,
    Preview,
    ReasoningDelta,
    TextDelta,
)
from cellkeep.store_sqlite.values.stored import StoredRun


class FencedStream(Stream):
    def __init__(self, session_id: str) -> None:
        super().__init__()
        self.session_id = session_id
        self.run: StoredRun | None = None
        self.has_had_an_agent = False
        self.parent: FencedStream | None = None
        # The open websockets. It is replaced, never changed, since methods read it in a thread.
        self.sockets: tuple[Socket, ...] = ()
        self._children: frozenset[str] = frozenset()
        self._held: list[Preview] | None = None

    def hold(self) -> None:
        """A commit has begun. It may end the run, so previews wait until `settle`."""
        if self.burst is not None:
            self.flush()
        self._held = []

    def settle(
        self,
        view: View,
        events: Sequence[NumberedEvent] = (),
        broadcasts: Sequence[Broadcast | Addressed] = (),
        size: int | None = None,
    ) -> None:
        """Publish what is now durable, then the held previews that the fence still allows."""
        self.run, self._children = view.run, view.children
        self.has_had_an_agent |= view.head.agent is not None
        self.move_to(view.head.epoch, view.head.seq - len(events))
        held, self._held = self._held or (), None
        if events:
            self._send(events, size)
        if broadcasts:
            self.broadcast(broadcasts)
        for preview in held:
            self.preview(preview)

    def broadcast(self, broadcasts: Sequence[Broadcast | Addressed]) -> None:
        for each in broadcasts:
            if isinstance(each, Addressed):
                self._send_to_some(each)
            else:
                self._send((each,))

    def disown(self) -> None:
        """The outcome of a commit is unknown, so nobody passes until the file is read again."""
        self.flush()
        self.run, self._children, self._held = None, frozenset(), None
        self._preview = None  # That commit may have stored it, and a stop would store it again.

    def show(self, run_id: str, event: Preview) -> Burst | None:
        """`preview`, for the run itself, which must hear if it has lost its session."""
        fence(self.run, run_id)
        if self._held is not None:
            self._held.append(event)
        elif self.parent is None and isinstance(event, TextDelta | ReasoningDelta):
            return self.begin_burst(event)
        else:
            self._send((event,))
        return None

    def preview(self, event: Preview) -> None:
        if self._held is not None:
            self._held.append(event)
        elif isinstance(event, ChildEvent):
            # A call stays open exactly as long as the turn that made it is live.
            if event.child in self._children and self.run is not None:
                self._send([attrs.evolve(event, run_id=self.run.id)])
        else:
            try:
                fence(self.run, event.run_id or "")
            except RunSupersededError:
                return
            self._send([event])

    def _send_to_some(self, addressed: Addressed) -> None:
        item = Item(addressed.event)
        for reader in self.readers:
            who = reader.caller
            if who.connection in addressed.connections or who.subject in addressed.callers:
                reader.offer([item], len(item.json))
        self._moved.notify()

    def _send(self, events: Sequence[Event], size: int | None = None) -> None:
        self.publish(events, size)
        if self.parent is not None:
            for event in events:
                self.parent.preview(ChildEvent(child=self.session_id, event=event))
