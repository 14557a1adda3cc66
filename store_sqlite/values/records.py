"""The values that callers see. They are frozen, and have the same fields on the wire."""

import math
import operator
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import attrs

from cellkeep.store_sqlite.values.codec import convert, repair
from cellkeep.store_sqlite.values.cursors import format_cursor
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    RunFailedError,
    describe,
    quoted_in,
    status_behind,
    without_its_text,
)
from cellkeep.store_sqlite.values.user.hints import adapt

T = TypeVar("T")

RunStatus = Literal[
    "queued",
    "running",
    "suspended",
    "completed",
    "failed",
    "interrupted",
    "continued",
    "superseded",
]
LIVE = ("running", "suspended")
SessionStatus = Literal["new", "active", "paused", "completed", "failed", "interrupted"]
EntryKind = Literal["execute", "resume", "retry", "spawn", "alarm", "continue", "recover"]
AnswerKind = Literal["approved", "denied", "result", "error", "expired", "withdrawn"]
Role = Literal["system", "user", "assistant", "tool"]
Outcome = Literal["ok", "error", "denied", "not_executed", "unknown"]
FinishReason = Literal["stop", "tool_calls", "length", "filtered", "refusal"]


@attrs.frozen
class Usage:
    """Tokens, as the model reported them.

    `cached_tokens` is a part of `input_tokens`, and `reasoning_tokens` a part of `output_tokens`.
    `estimated_tokens` is the part of both that stands for calls which were cut off before the model
    reported, at four characters to a token.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    estimated_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        if other is NO_USAGE or self is NO_USAGE:
            return other if self is NO_USAGE else self
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.estimated_tokens + other.estimated_tokens,
        )

    def __sub__(self, earlier: "Usage") -> "Usage":
        return Usage(*map(operator.sub, attrs.astuple(self), attrs.astuple(earlier)))


def estimated(input_tokens: int, output_tokens: int = 0) -> Usage:
    return Usage(input_tokens, output_tokens, estimated_tokens=input_tokens + output_tokens)


def tokens_in(characters: int) -> int:
    return math.ceil(characters / 4)


NO_USAGE = Usage()


@attrs.frozen(kw_only=True)
class Failure:
    """Why a run failed: the fields of an error, as a value.

    `raised` is the class of the exception that `message` quotes, if any. In place of such a
    message, a session token gets that name and an id that finds the rest in the log.
    `status` is the HTTP status behind the error, if there is one.
    """

    type: str
    code: str
    message: str
    cause: str | None = None
    retryable: bool = False
    raised: str | None = None
    status: int | None = None

    def for_everyone(self, run_id: str) -> "Failure":
        # Formats 1 and 2 have only the cause.
        name = self.raised or (self.type if self.cause in ("exception", "middleware") else None)
        return self if name is None else attrs.evolve(self, message=without_its_text(name, run_id))


def failure_of(error: BaseException) -> Failure:
    raised, status = quoted_in(error), status_behind(error)
    if not isinstance(error, CellkeepError):
        error = RunFailedError(describe(error), cause="exception")
    return Failure(
        raised=raised,
        status=status,
        type=type(error).__name__,
        code=error.code,
        message=repair(error.message),
        cause=repair(error.cause),
        retryable=error.retryable,
    )


@attrs.frozen(kw_only=True)
class Part:
    """A piece of a message. A file names an artifact; reasoning may be signed or sealed."""

    type: Literal["text", "reasoning", "file"]
    text: str = ""
    artifact_id: str | None = None
    media_type: str | None = None
    name: str | None = None
    signature: str | None = None
    redacted: bool = False


@attrs.frozen(kw_only=True)
class ToolCall:
    """`arguments` is an object, or the model's raw text if that was not a JSON object."""

    id: str
    name: str
    arguments: Any

    def replace(self, *, arguments: dict[str, Any]) -> "ToolCall":
        """A copy with other arguments, for middleware."""
        return attrs.evolve(self, arguments=arguments)


class _OwnParts(tuple[Part, ...]):
    """The parts of a message, as `attrs.evolve` passes them on when only its text is changed."""

    __slots__ = ()


_NOT_GIVEN = type("_NotGiven", (str,), {})()


@attrs.frozen(kw_only=True)
class Message:
    """One entry of the transcript. `text` joins the text parts.

    A model's message has a `finish_reason`, and `usage` if the model reported any. `metadata` is
    the caller's own JSON, which no model sees. `source_data` is what the provider or front end
    that wrote the message needs back, such as signatures: copy it, and do not read it.
    """

    id: str
    role: Role
    run_id: str | None = None
    parts: tuple[Part, ...] = ()
    text: str = attrs.field(factory=lambda: _NOT_GIVEN, metadata={"derived": True})
    tool_calls: tuple[ToolCall, ...] = ()
    interrupted: bool = False
    call_id: str | None = None
    name: str | None = None
    result: Any = None
    outcome: Outcome | None = None
    # Where a tool's whole result is, if it was too large to keep here.
    artifact_id: str | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    metadata: Any = None
    source_data: dict[str, Any] | None = None

    def __attrs_post_init__(self) -> None:
        parts, text = self.parts or ((Part(type="text", text=self.text),) if self.text else ()), ""
        for part in parts:
            text += part.text if part.type == "text" else ""
        if type(parts) is _OwnParts and self.text is not _NOT_GIVEN and self.text != text:
            raise InvalidRequestError(
                "A message's text comes from its parts. To change it, pass parts=() with the new"
                " text, or new parts as a tuple of their own."
            )
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "parts", _OwnParts(parts) if parts else ())

    def replace(
        self,
        *,
        text: str | None = None,
        parts: Iterable[Part] | None = None,
        tool_calls: Iterable[ToolCall] | None = None,
        result: Any = _NOT_GIVEN,
        metadata: Any = _NOT_GIVEN,
    ) -> "Message":
        """A copy with these fields changed. New `text` replaces all text parts, and keeps files."""
        if not isinstance(text, str | None):
            raise InvalidRequestError(f"text takes a str, not {type(text).__name__}.")
        new_parts = tuple(self.parts if parts is None else parts)
        if text is not None and (text != self.text or parts is not None):
            new_parts = _with_text(new_parts, text)
        return attrs.evolve(
            self,
            text="",
            parts=new_parts,
            tool_calls=self.tool_calls if tool_calls is None else tuple(tool_calls),
            result=self.result if result is _NOT_GIVEN else result,
            metadata=self.metadata if metadata is _NOT_GIVEN else metadata,
        )


def _with_text(parts: tuple[Part, ...], text: str) -> tuple[Part, ...]:
    kinds = [part.type for part in parts]
    place = kinds.index("text") if "text" in kinds else kinds.count("reasoning")
    new = [Part(type="text", text=text)] if text else []
    return (*parts[:place], *new, *(part for part in parts[place:] if part.type != "text"))


@attrs.frozen(kw_only=True)
class LeftOut:
    """Something in the transcript that a repaired request did not send.

    `earlier_messages` and `earlier_reasoning` reach up to `message_id`. `text` and `file` are in
    that message, and `kept` says how many of their characters were still sent.
    """

    what: Literal["earlier_messages", "earlier_reasoning", "text", "file"]
    message_id: str
    artifact_id: str | None = None
    kept: int = 0


@attrs.frozen(kw_only=True)
class Run:
    """One execution. `start_seq` and `end_seq` number its opening and closing events."""

    id: str
    turn_id: str
    agent: str
    entry: EntryKind
    status: RunStatus
    error: Failure | None = None
    usage: Usage = NO_USAGE
    continues: str | None = None
    continued_by: str | None = None
    caller: str | None = None
    stop_reason: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    start_seq: int | None = None
    end_seq: int | None = None

    @property
    def live(self) -> bool:
        """Whether the run still holds its session."""
        return self.status in LIVE


@attrs.frozen(kw_only=True)
class Checkpoint:
    """A point to rewind or fork at: the first `message_count` messages and the state then."""

    id: int
    run_id: str | None
    kind: Literal["input", "step", "truncate"]
    message_count: int
    time: float


@attrs.frozen(kw_only=True)
class PendingCall:
    """A call that waits for `submit`. `child` names the sub-agent's session that asks."""

    call_id: str
    kind: Literal["approval", "client_tool"]
    name: str
    arguments: Any
    deadline: float | None = None
    child: str | None = None


@attrs.frozen(kw_only=True)
class Wait:
    """One thing that the live run waits for: a caller's answer, a sub-agent, a time or a signal.

    name: of the tool, the sub-agent, the signal, or the step that will be tried again.
    until: the Unix time at which the wait ends, whatever else happens.
    needs_a_caller: it cannot end until a caller answers, here or for a sub-agent.
    """

    kind: Literal["answer", "child", "time", "signal"]
    name: str | None = None
    until: float | None = None
    call_id: str | None = None
    needs_a_caller: bool = False


@attrs.frozen(kw_only=True)
class Alarm:
    """A stored wake-up. `due` is a Unix time.

    It queues `input` as a turn, unless it has a `method` to call. `failures` counts the times that
    the method has failed for this ring.
    """

    name: str
    input: str
    due: float
    every: float | None = None
    cron: str | None = None
    timezone: str | None = None
    agent: str | None = None
    method: str | None = None
    arguments: dict[str, Any] | None = None
    failures: int = 0


@attrs.frozen(kw_only=True)
class TurnResult:
    """Where a turn stands. `run_id` is its newest run, and `seq` the event that settled it.

    `finish_reason` says how the model's last reply ended. `usage` is the turn's own, and
    `total_usage` adds that of its sub-agents, at every depth.
    """

    session_id: str
    turn_id: str
    run_id: str
    status: RunStatus
    text: str = ""
    output: Any = None
    error: Failure | None = None
    usage: Usage = NO_USAGE
    pending: tuple[PendingCall, ...] = ()
    seq: int | None = None
    finish_reason: FinishReason | None = None
    total_usage: Usage = NO_USAGE

    def output_as(self, kind: type[T]) -> T:
        """`output` is JSON; this builds the agent's output type from it."""
        built: T = convert(self.output, adapt(kind))
        return built


@attrs.frozen(kw_only=True)
class Snapshot:
    """A session at one `seq`. `epoch` is `None` if nothing was ever written to it.

    Events up to `trimmed_seq` are no longer kept.
    """

    id: str
    epoch: str | None
    seq: int
    trimmed_seq: int
    status: SessionStatus
    version: int
    state: Any
    run: Run | None
    messages: tuple[Message, ...]
    message_count: int
    pending: tuple[PendingCall, ...]
    queued: tuple[Run, ...]
    alarms: tuple[Alarm, ...]
    parent: str | None
    children: tuple[str, ...]
    # The cell that the session belongs to.
    cell: str | None = None
    waits: tuple[Wait, ...] = ()
    labels: dict[str, str] = attrs.Factory(dict)

    @property
    def cursor(self) -> str:
        """Pass it to `events(after=)` to get all that follows this snapshot."""
        return format_cursor(self.epoch, self.seq)
