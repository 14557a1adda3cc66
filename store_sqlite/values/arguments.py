"""The shapes of arguments that several operations share."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from cellkeep.store_sqlite.values.records import (
    FinishReason,
    Outcome,
    Role,
    RunStatus,
    SessionStatus,
)

_LARGEST_INTEGER = 2**53
_CENTURY = 100 * 365 * 86400

Json = Any
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Count = Annotated[int, Meta(ge=0, le=_LARGEST_INTEGER)]
Seconds = Annotated[float, Meta(ge=0, le=_CENTURY)]
Period = Annotated[float, Meta(ge=0.001, le=_CENTURY)]


class Expect(TypedDict, total=False):
    """What the caller saw when it planned an entry. `run_id: None` means no run yet."""

    run_id: str | None
    run_status: RunStatus | None
    session_statuses: list[SessionStatus] | None


class InputPart(TypedDict, total=False):
    """A part of an input message. A file gives `artifact_id`, or base64 `data`."""

    type: Literal["text", "reasoning", "file"]
    text: str
    artifact_id: str | None
    data: str
    media_type: str | None
    name: str | None
    signature: str | None
    redacted: bool


class InputToolCall(TypedDict):
    """A call in a history to start from."""

    id: Name
    name: Name
    arguments: NotRequired[Any]


class InputUsage(TypedDict, total=False):
    """The usage of a message that is copied from another session."""

    input_tokens: Count
    output_tokens: Count
    cached_tokens: Count
    reasoning_tokens: Count
    estimated_tokens: Count


class InputMessage(TypedDict, total=False):
    """A message to append. `content` is another name for `text`; `run_id` is ignored."""

    id: Name
    role: Role
    text: str
    content: str | None
    parts: list[InputPart]
    tool_calls: list[InputToolCall]
    interrupted: bool
    call_id: str | None
    name: str | None
    result: Any
    outcome: Outcome | None
    artifact_id: str | None
    run_id: str | None
    finish_reason: FinishReason | None
    usage: InputUsage | None
    metadata: Any
    source_data: dict[str, Any] | None


class ClientTool(TypedDict):
    """A tool that the caller offers for one turn, and runs itself. `parameters` is a schema."""

    name: Annotated[str, Meta(pattern="^[A-Za-z0-9_-]+$", max_length=64)]
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]


ClientTools = Annotated[list[ClientTool], Meta(max_length=128)]
Input = str | list[InputMessage]
