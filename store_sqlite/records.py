"""The values that callers see. They are frozen, and have the same fields on the wire."""

from typing import Any, Literal, TypeVar

import attrs

from cellkeep.store_sqlite.codec import convert, repair
from cellkeep.store_sqlite.errors import CellkeepError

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
SessionStatus = Literal["new", "active", "paused", "completed", "failed", "interrupted"]
EntryKind = Literal["execute", "resume", "retry", "spawn", "alarm", "continue", "recover"]
AnswerKind = Literal["approved", "denied", "result", "error", "expired", "withdrawn"]
Role = Literal["system", "user", "assistant", "tool"]
Outcome = Literal["ok", "error", "denied", "not_executed", "unknown"]


@attrs.frozen
class Usage:
    """Tokens, as the model reported them."""

    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens
        )


NO_USAGE = Usage()


@attrs.frozen(kw_only=True)
class Failure:
    """Why a run failed: the fields of an error, as a value."""

    type: str
    code: str
    message: str
    cause: str | None = None
    retryable: bool = False


def failure_of(error: CellkeepError) -> Failure:
    return Failure(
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


@attrs.frozen(kw_only=True)
class Message:
    """One entry of the transcript. `text` joins the text parts."""

    id: str
    role: Role
    run_id: str | None = None
    parts: tuple[Part, ...] = ()
    text: str = attrs.field(default="", metadata={"derived": True})
    tool_calls: tuple[ToolCall, ...] = ()
    interrupted: bool = False
    call_id: str | None = None
    name: str | None = None
    result: Any = None
    outcome: Outcome | None = None
    # Where a tool's whole result is, if it was too large to keep here.
    artifact_id: str | None = None

    def __attrs_post_init__(self) -> None:
        if self.parts:
            text = "".join([part.text for part in self.parts if part.type == "text"])
            object.__setattr__(self, "text", text)
        elif self.text:
            object.__setattr__(self, "parts", (Part(type="text", text=self.text),))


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
        return self.status in ("running", "suspended")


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
class Alarm:
    """A stored wake-up. `due` is a Unix time."""

    name: str
    input: str
    due: float
    every: float | None = None
    cron: str | None = None
    timezone: str | None = None
    agent: str | None = None


@attrs.frozen(kw_only=True)
class TurnResult:
    """Where a turn stands. `run_id` is its newest run, and `seq` the event that settled it."""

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

    def output_as(self, kind: type[T]) -> T:
        """`output` is JSON; this builds the agent's output type from it."""
        return convert(self.output, kind)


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

    @property
    def cursor(self) -> str:
        """Pass it to `events(after=)` to get all that follows this snapshot."""
        return format_cursor(self.epoch, self.seq)


def format_cursor(epoch: str | None, seq: int) -> str:
    return f"{epoch}:{seq}" if epoch else str(seq)
