"""What a session's stream carries: numbered events, which are stored, and previews."""

from typing import Any, ClassVar, Literal, get_args

import attrs
import msgspec

from cellkeep.store_sqlite.values.board_records import (
    Artifact,
    Conflict,
    Document,
    Fact,
    Lease,
    WorkItem,
)
from cellkeep.store_sqlite.values.records import (
    NO_USAGE,
    Alarm,
    AnswerKind,
    EntryKind,
    Failure,
    LeftOut,
    Message,
    RunStatus,
    SessionStatus,
    Snapshot,
    Usage,
)
from cellkeep.store_sqlite.values.state.states import State


def _tag(name: str) -> Any:
    return attrs.field(default=name, metadata={"tag": True})


@attrs.frozen(kw_only=True)
class Event:
    """Anything on a stream. `run_id` is set when a run wrote it."""

    type: str
    run_id: str | None = None


@attrs.frozen(kw_only=True)
class NumberedEvent(Event):
    """A stored event. `time` is a Unix time."""

    seq: int = 0
    time: float = 0.0


@attrs.frozen(kw_only=True)
class Preview(Event):
    """An event that is not stored."""

    seq: ClassVar[None] = None


@attrs.frozen(kw_only=True)
class RunStarted(NumberedEvent):
    """A run won the session."""

    type: Literal["run_started"] = _tag("run_started")
    turn_id: str
    agent: str
    entry: EntryKind
    continues: str | None = None


@attrs.frozen(kw_only=True)
class MessageAdded(NumberedEvent):
    """A message was stored. It replaces any preview with its id."""

    type: Literal["message"] = _tag("message")
    message: Message


@attrs.frozen(kw_only=True)
class RequestRepaired(NumberedEvent):
    """The provider refused the history, and wrote `message_id` once some of it was left out."""

    type: Literal["request_repaired"] = _tag("request_repaired")
    message_id: str
    refusals: tuple[Failure, ...]
    left_out: tuple[LeftOut, ...]


@attrs.frozen(kw_only=True)
class RunFinished(NumberedEvent):
    """A run ended, or was suspended."""

    type: Literal["run_finished"] = _tag("run_finished")
    status: RunStatus
    error: Failure | None = None
    usage: Usage = NO_USAGE


@attrs.frozen(kw_only=True)
class RunTerminated(NumberedEvent):
    """A running run gave way to the run `by`."""

    type: Literal["run_terminated"] = _tag("run_terminated")
    reason: Literal["superseded", "recovered"]
    by: str


@attrs.frozen(kw_only=True)
class StatusChanged(NumberedEvent):
    """The session's status changed with no run opening or closing to say so."""

    type: Literal["status_changed"] = _tag("status_changed")
    status: SessionStatus
    version: int


@attrs.frozen(kw_only=True)
class StateChanged(NumberedEvent):
    """The session's state changed. `state` is all of it."""

    type: Literal["state_changed"] = _tag("state_changed")
    # On its way through a stream this is a `State`, which is built only if someone reads it.
    state: Any
    version: int


@attrs.frozen(kw_only=True)
class Rewound(NumberedEvent):
    """Only the first `message_count` messages remain, and the state is `state` again."""

    type: Literal["rewound"] = _tag("rewound")
    checkpoint_id: int
    message_count: int
    state: Any


@attrs.frozen(kw_only=True)
class LabelsChanged(NumberedEvent):
    """The session's labels changed. `labels` holds them all."""

    type: Literal["labels_changed"] = _tag("labels_changed")
    labels: dict[str, str]


@attrs.frozen(kw_only=True)
class InputQueued(NumberedEvent):
    """An input waits for the live run to end."""

    type: Literal["input_queued"] = _tag("input_queued")
    turn_id: str
    text: str


@attrs.frozen(kw_only=True)
class InputWithdrawn(NumberedEvent):
    """A queued input was abandoned."""

    type: Literal["input_withdrawn"] = _tag("input_withdrawn")
    turn_id: str


@attrs.frozen(kw_only=True)
class CallPending(NumberedEvent):
    """A call waits for `submit`."""

    type: Literal["call_pending"] = _tag("call_pending")
    call_id: str
    kind: Literal["approval", "client_tool"]
    name: str
    arguments: Any
    deadline: float | None = None
    child: str | None = None


@attrs.frozen(kw_only=True)
class CallAnswered(NumberedEvent):
    """A call stopped waiting. A session token gets the `reason` only if it may approve."""

    type: Literal["call_answered"] = _tag("call_answered")
    call_id: str
    answer: AnswerKind
    by: str | None = None
    reason: str | None = None


@attrs.frozen(kw_only=True)
class ChildStarted(NumberedEvent):
    """A call was handed to a sub-agent in the session `child`."""

    type: Literal["child_started"] = _tag("child_started")
    call_id: str
    child: str
    agent: str


@attrs.frozen(kw_only=True)
class ChildFinished(NumberedEvent):
    """A sub-agent's turn ended, or its parent stopped it."""

    type: Literal["child_finished"] = _tag("child_finished")
    call_id: str
    child: str
    status: RunStatus


@attrs.frozen(kw_only=True)
class AlarmChanged(NumberedEvent):
    """An alarm was set or moved on; `alarm` is `None` once it is gone."""

    type: Literal["alarm_changed"] = _tag("alarm_changed")
    name: str
    alarm: Alarm | None = None


@attrs.frozen(kw_only=True)
class AlarmFailed(NumberedEvent):
    """An alarm's method has failed for three days, so this ring is parked."""

    type: Literal["alarm_failed"] = _tag("alarm_failed")
    name: str
    method: str
    error: Failure


@attrs.frozen(kw_only=True)
class SendRefused(NumberedEvent):
    """The session `to` refused a call that a method here had sent it."""

    type: Literal["send_refused"] = _tag("send_refused")
    to: str
    method: str
    arguments: dict[str, Any]
    error: Failure


@attrs.frozen(kw_only=True)
class StepRecorded(NumberedEvent):
    """A workflow finished a named step."""

    type: Literal["step_recorded"] = _tag("step_recorded")
    name: str


@attrs.frozen(kw_only=True)
class WaitStarted(NumberedEvent):
    """A workflow began to wait for a time or a signal. The fields are those of a `Wait`."""

    type: Literal["wait_started"] = _tag("wait_started")
    kind: str
    name: str | None = None
    until: float | None = None


@attrs.frozen(kw_only=True)
class WaitEnded(NumberedEvent):
    """That wait is over. `by` is "time", "signal" or "cancellation"."""

    type: Literal["wait_ended"] = _tag("wait_ended")
    kind: str
    name: str | None = None
    by: str


@attrs.frozen(kw_only=True)
class SignalReceived(NumberedEvent):
    """The session stored a signal, which a run may read now or later."""

    type: Literal["signal_received"] = _tag("signal_received")
    name: str


@attrs.frozen(kw_only=True)
class CustomEvent(NumberedEvent):
    """What a tool, a workflow or a method passed to `ctx.emit`. A method's names its `cell`."""

    type: Literal["custom"] = _tag("custom")
    name: str
    data: Any = None
    call_id: str | None = None
    cell: str | None = None


@attrs.frozen(kw_only=True)
class Hidden(NumberedEvent):
    """Stands for an event that the reader's token may not see."""

    type: Literal["hidden"] = _tag("hidden")


@attrs.frozen(kw_only=True)
class FactAdded(NumberedEvent):
    """On a board's events, `run_id` may name a run of another session."""

    type: Literal["fact_added"] = _tag("fact_added")
    fact: Fact


@attrs.frozen(kw_only=True)
class WorkChanged(NumberedEvent):
    """An item was added, claimed, given back or completed. Renewals are not announced."""

    type: Literal["work_changed"] = _tag("work_changed")
    item: WorkItem


@attrs.frozen(kw_only=True)
class DocumentWritten(NumberedEvent):
    """A document has a new version."""

    type: Literal["document_written"] = _tag("document_written")
    document: Document
    resolves: int | None = None


@attrs.frozen(kw_only=True)
class ConflictRecorded(NumberedEvent):
    """A write that lost was escalated."""

    type: Literal["conflict_recorded"] = _tag("conflict_recorded")
    conflict: Conflict


@attrs.frozen(kw_only=True)
class LockChanged(NumberedEvent):
    """A lock was acquired or released."""

    type: Literal["lock_changed"] = _tag("lock_changed")
    lease: Lease


@attrs.frozen(kw_only=True)
class ArtifactChanged(NumberedEvent):
    """An artifact was added; `artifact` is `None` if it was removed."""

    type: Literal["artifact_changed"] = _tag("artifact_changed")
    artifact_id: str
    artifact: Artifact | None = None


@attrs.frozen(kw_only=True)
class TextDelta(Preview):
    """Text to append to a message's preview."""

    type: Literal["text_delta"] = _tag("text_delta")
    message_id: str
    text: str


@attrs.frozen(kw_only=True)
class ReasoningDelta(Preview):
    """Reasoning to append to a message's preview."""

    type: Literal["reasoning_delta"] = _tag("reasoning_delta")
    message_id: str
    text: str


@attrs.frozen(kw_only=True)
class Partial(Preview):
    """A message's whole preview so far. It replaces what was shown."""

    type: Literal["partial"] = _tag("partial")
    message_id: str
    text: str
    reasoning: str


@attrs.frozen(kw_only=True)
class Broadcast(Preview):
    """What a method passed to `ctx.broadcast`."""

    type: Literal["broadcast"] = _tag("broadcast")
    name: str
    data: Any = None


@attrs.frozen(kw_only=True)
class ChildEvent(Preview):
    """An event of the sub-agent's session `child`."""

    type: Literal["child_event"] = _tag("child_event")
    child: str
    event: Any

    def __attrs_post_init__(self) -> None:
        if isinstance(self.event, dict):
            object.__setattr__(self, "event", event_from_wire(self.event))


@attrs.frozen(kw_only=True)
class Reset(Preview):
    """The cursor could not be honoured. Start again from `snapshot`."""

    type: Literal["reset"] = _tag("reset")
    snapshot: Snapshot


# Every kind of event. Type checkers and `event_from_wire` tell them apart by their `type`.
AnyEvent = (
    RunStarted
    | MessageAdded
    | RequestRepaired
    | RunFinished
    | RunTerminated
    | StatusChanged
    | StateChanged
    | Rewound
    | InputQueued
    | InputWithdrawn
    | LabelsChanged
    | CallPending
    | CallAnswered
    | ChildStarted
    | ChildFinished
    | AlarmChanged
    | AlarmFailed
    | SendRefused
    | StepRecorded
    | WaitStarted
    | WaitEnded
    | SignalReceived
    | CustomEvent
    | Hidden
    | FactAdded
    | WorkChanged
    | DocumentWritten
    | ConflictRecorded
    | LockChanged
    | ArtifactChanged
    | TextDelta
    | ReasoningDelta
    | Partial
    | Broadcast
    | ChildEvent
    | Reset
)

_BY_TYPE = {attrs.fields(kind).type.default: kind for kind in get_args(AnyEvent)}


def with_its_state(event: Any) -> Any:
    """The event as a user gets it, with a copy of the state if it has one."""
    if type(event) is ChildEvent:
        return attrs.evolve(event, event=with_its_state(event.event))
    if type(event) is StateChanged and isinstance(event.state, State):
        return attrs.evolve(event, state=event.state.value())
    return event


def event_from_wire(fields: dict[str, Any]) -> Event:
    """Type an event. One from a newer release keeps only its common fields."""
    kind = _BY_TYPE.get(fields["type"]) or (NumberedEvent if "seq" in fields else Preview)
    event: Event = msgspec.convert(fields, kind)
    return event
