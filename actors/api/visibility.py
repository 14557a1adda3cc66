"""What a session token may see. Every answer and event that goes to one passes through here.

No token sees the session's labels, or the text of an exception. One that names no agent sees
only what the cell's methods tell subscribers, and the state for as long as no agent has shared it.
"""

from typing import Any

import attrs

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.runtime.session.fenced_stream import FencedStream
from cellkeep.actors.runtime.session.stream import Item
from cellkeep.store_sqlite.rules.reads import EventPage
from cellkeep.store_sqlite.transaction import Caller
from cellkeep.store_sqlite.values import events
from cellkeep.store_sqlite.values.errors import ForbiddenError
from cellkeep.store_sqlite.values.events import Event
from cellkeep.store_sqlite.values.records import Failure, Message, Run, Snapshot

# Of the operations that read. An artifact's id is hard to guess, and a method may hand one out.
_OPEN_TO_A_CELL = ("snapshot", "read_events", "read_artifact")
_OF_A_CELL = (events.Broadcast, events.SendRefused, events.AlarmFailed, events.Reset)
_MAY_NEED_MASKING = (events.RunFinished, events.RequestRepaired, events.Reset)


@attrs.frozen
class Sight:
    """Make it before the request, to keep the stream, which tells whether there is a chat."""

    caller: Caller
    stream: FencedStream

    @property
    def _is_kept_out(self) -> bool:
        return not self.caller.agent

    def _is_the_cell_s(self, event: Event) -> bool:
        if isinstance(event, events.CustomEvent):
            return event.cell is not None or event.run_id is None
        if isinstance(event, events.AlarmChanged):
            return (
                not self.stream.has_had_an_agent
                if event.alarm is None
                else bool(event.alarm.method)
            )
        if isinstance(event, events.StateChanged):
            return not self.stream.has_had_an_agent
        return isinstance(event, _OF_A_CELL)

    def of_result(self, operation: str, scope: str, result: Any) -> Any:
        if scope == "read" and operation not in _OPEN_TO_A_CELL and self._is_kept_out:
            raise ForbiddenError(f"{operation} needs a token that names an agent.", cause="agent")
        if isinstance(result, EventPage):
            return attrs.evolve(
                result, events=tuple(filter(None, map(self.of_event, result.events)))
            )
        return result if scope == "invoke" else self._masked(result, "")

    def of_event(self, event: Event) -> Event | None:
        """One that is numbered leaves a stand-in, so that readers see no gap."""
        if isinstance(event, events.LabelsChanged) or (
            self._is_kept_out and not self._is_the_cell_s(event)
        ):
            if isinstance(event, events.NumberedEvent):
                return events.Hidden(seq=event.seq)
            return None
        if isinstance(event, events.CallAnswered) and event.reason and not self.caller.may_approve:
            return attrs.evolve(event, reason=None)
        if isinstance(event, events.ChildEvent):
            inner = self.of_event(event.event)
            return event if inner is event.event else inner and attrs.evolve(event, event=inner)
        seen: Event = self._masked(event, "") if isinstance(event, _MAY_NEED_MASKING) else event
        return seen

    def _masked(self, value: Any, run_id: str) -> Any:
        if isinstance(value, Failure):
            return value.for_everyone(run_id)
        if isinstance(value, Snapshot):
            return self._snapshot(value)
        if type(value) in (tuple, list):
            return type(value)(self._masked(each, run_id) for each in value)
        if type(value) is dict:
            return {
                key: self._masked(each, value.get("turn_id", run_id)) for key, each in value.items()
            }
        if isinstance(value, Message) or not attrs.has(type(value)):
            return value
        run_id = value.id if isinstance(value, Run) else getattr(value, "run_id", None) or run_id
        fields = attrs.asdict(value, recurse=False, filter=lambda field, _: field.init)
        return attrs.evolve(
            value, **{name: self._masked(each, run_id) for name, each in fields.items()}
        )

    def _snapshot(self, whole: Snapshot) -> Snapshot:
        if not self._is_kept_out:
            return attrs.evolve(whole, labels={}, run=self._masked(whole.run, ""))
        nothing: dict[str, Any] = dict.fromkeys(
            ("messages", "pending", "queued", "children", "waits"), ()
        )
        alarms = tuple(alarm for alarm in whole.alarms if alarm.method)
        return attrs.evolve(
            whole,
            labels={},
            state={} if self.stream.has_had_an_agent else whole.state,
            run=None,
            message_count=0,
            alarms=alarms,
            **nothing,
        )


@attrs.frozen
class SeenFeed:
    _feed: Feed
    _sight: Sight

    @property
    def cursor(self) -> str:
        return self._feed.cursor

    async def receive(self) -> list[Item]:
        while True:
            seen = [(item, self._sight.of_event(item.event)) for item in await self._feed.receive()]
            if items := [item if new is item.event else Item(new) for item, new in seen if new]:
                return items

    def close(self) -> None:
        self._feed.close()
