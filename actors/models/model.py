"""What a model is given, and how it answers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar, get_args

import attrs
import msgspec
import trio

from cellkeep.actors.api.artifact_bytes import read_artifact
from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.models.metering import Meter
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.session.model_call_log import CallNotes
from cellkeep.actors.runtime.session.stream import Burst
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.transaction import ANYONE
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.events import Partial, Preview, ReasoningDelta, TextDelta
from cellkeep.store_sqlite.values.records import (
    NO_USAGE,
    FinishReason,
    Message,
    Part,
    ToolCall,
    Usage,
)
from cellkeep.store_sqlite.values.stored import Written

# Yielding on every delta costs a quarter of the throughput; never yielding starves the others.
_DELTAS_PER_YIELD = 32
_ARGUMENT_DEPTH = 32
T = TypeVar("T")
Show = Callable[[Preview], Burst | None]


@attrs.frozen
class ToolSpec:
    """A tool as a model sees it. `parameters` is a JSON schema."""

    name: str
    description: str
    parameters: dict[str, Any]


@attrs.frozen(kw_only=True)
class ModelRequest:
    """The instructions, the window of messages and the tools for one step.

    `output_schema` is the JSON schema of the agent's `output` type. The instructions already ask
    for it, so a model needs it only to have its provider enforce it. `model` is the model to ask.
    """

    instructions: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    session_id: str
    output_schema: dict[str, Any] | None = None
    model: Model | str | None = attrs.field(default=None, repr=False)
    _kernel: Kernel = attrs.field(repr=False)

    def replace(
        self,
        *,
        instructions: str | None = None,
        messages: Iterable[Message] | None = None,
        tools: Iterable[ToolSpec] | None = None,
        model: Model | str | None = None,
    ) -> ModelRequest:
        """A copy with these changes, for middleware. The transcript stays as it is."""
        if not isinstance(instructions, str | None):
            raise InvalidRequestError(
                f"instructions takes text, not {type(instructions).__name__}."
            )
        if tools is not None:
            tools = _all_of(ToolSpec, [getattr(tool, "spec", tool) for tool in tools], "tools")
        if messages is not None and not (messages := _all_of(Message, messages, "messages")):
            raise InvalidRequestError("A request needs at least one message.")
        given = {"instructions": instructions, "messages": messages, "tools": tools, "model": model}
        changes: dict[str, Any] = {
            name: value for name, value in given.items() if value is not None
        }
        return attrs.evolve(self, **changes)

    async def read_file(self, part: Part, limit: int | None = None) -> bytes:
        """The bytes of a file part, or the first `limit` of them."""
        call = Call(self._kernel, self.session_id, ANYONE)
        return (await read_artifact(call, part.artifact_id or "", length=limit)).data


def _all_of(kind: type[T], given: Iterable[Any], name: str) -> tuple[T, ...]:
    for item in (items := tuple(given)):
        if not isinstance(item, kind):
            raise InvalidRequestError(f"{name} takes {kind.__name__}s, not {type(item).__name__}.")
    return items


class Model(Protocol):
    """Anything with this method is a model."""

    async def generate(self, request: ModelRequest, reply: Reply) -> None:
        """Push one message into `reply`. Raise `ModelError(retryable=True)` to be asked again."""


class _OpenPart(msgspec.Struct):
    is_reasoning: bool
    chunks: list[str] = msgspec.field(default_factory=list)
    signature: str | None = None
    redacted: bool = False


class Reply:
    """The message that a model is writing. Each method raises once the run has lost its session."""

    def __init__(self, run_id: str, message_id: str, show: Show) -> None:
        self._run_id = run_id
        self._message_id = message_id
        self._show = show
        self._parts: list[_OpenPart] = []
        self._calls: list[ToolCall] = []
        self._files: list[tuple[Artifact, bytes]] = []
        self._usage = NO_USAGE
        self._finish_reason: FinishReason = "stop"
        # The provider's words on why it stopped, if it gave any.
        self._explanation = ""
        self._source_data: dict[str, Any] | None = None
        self._deltas = 0
        # The text that is being shown, if more can simply be added to it.
        self._burst: Burst | None = None
        self._notes: CallNotes | None = None
        self._meter: Meter | None = None
        self._pass_fence: Callable[[], Awaitable[None]] | None = None

    async def text(self, text: str) -> None:
        """Append text, and show it to subscribers."""
        burst = self._burst
        if burst is not None and burst.is_open and type(text) is str and text.isascii():
            burst.texts.append(text)
            self._parts[-1].chunks.append(text)
            if self._notes is not None:
                self._notes.output_size += len(text)
        else:
            self._append(text, TextDelta)
        self._deltas += 1
        if self._deltas % _DELTAS_PER_YIELD == 0:
            await _let_others_run()

    async def reasoning(
        self, text: str, *, signature: str | None = None, redacted: bool = False
    ) -> None:
        """Append reasoning. A `signature` closes the part, and goes back with it to the model."""
        self._append(text, ReasoningDelta)
        if signature is not None:
            part = self._open_part(is_reasoning=True)
            part.signature, part.redacted = signature, redacted
        self._deltas += 1
        if self._deltas % _DELTAS_PER_YIELD == 0:
            await _let_others_run()

    async def file(
        self, data: bytes, media_type: str | None = None, *, name: str | None = None
    ) -> None:
        """Add a file, such as a picture. It is stored as an artifact, with the message."""
        self._files.append(artifacts.file_of(data, media_type, name))
        self._note_output(0)

    async def tool_call(self, name: str, arguments: Any = None, *, id: str | None = None) -> None:
        """Add a whole call. `arguments` is an object, or JSON text as the model wrote it."""
        self._note_output(len(arguments) if isinstance(arguments, str) else 0)
        self._calls.append(
            ToolCall(
                id=codec.repair(id or ""),
                name=name or "unnamed",
                arguments=read_arguments(arguments),
            )
        )

    async def usage(
        self,
        input_tokens: int = 0,
        output_tokens: int = 0,
        *,
        cached_tokens: int = 0,
        reasoning_tokens: int = 0,
    ) -> None:
        """Report what the request cost. The last two are parts of the first two."""
        self._usage += Usage(
            *map(int, (input_tokens, output_tokens, cached_tokens, reasoning_tokens))
        )
        if self._notes is not None:
            self._notes.usage, self._notes.has_reported = self._usage, True

    async def finish(self, reason: FinishReason) -> None:
        """Say how the reply ended. After "length", "filtered" or "refusal", no call of it runs."""
        if reason not in get_args(FinishReason):
            raise InvalidRequestError(
                f"A reply ends in one of {get_args(FinishReason)}, not {reason!r}."
            )
        self._finish_reason = reason

    def _append(self, text: str, kind: type[TextDelta | ReasoningDelta]) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a reply takes text, not {type(text).__name__}")
        self._burst = None
        if text:
            text = text if text.isascii() else codec.repair(text)
            burst = self._show(kind(run_id=self._run_id, message_id=self._message_id, text=text))
            self._open_part(kind is ReasoningDelta).chunks.append(text)
            self._note_output(len(text))
            self._burst = burst if kind is TextDelta else None

    def _open_part(self, is_reasoning: bool) -> _OpenPart:
        last = self._parts[-1] if self._parts else None
        if last is None or last.is_reasoning != is_reasoning or last.signature is not None:
            self._parts.append(last := _OpenPart(is_reasoning))
        return last

    def _note_output(self, size: int) -> None:
        if self._notes is not None:
            self._notes.note_output(size)

    def _take_back(self) -> None:
        if self._parts:
            self._show(
                Partial(run_id=self._run_id, message_id=self._message_id, text="", reasoning="")
            )
        self._parts, self._calls, self._files, self._burst = [], [], [], None
        self._finish_reason, self._explanation, self._source_data = "stop", "", None

    def _keep(self, source: str, explanation: str, data: dict[str, Any]) -> None:
        self._explanation = explanation
        kept = {name: value for name, value in data.items() if value}
        text = "".join([c for part in self._parts if not part.is_reasoning for c in part.chunks])
        marks = {"source": source, "of": seal(text, self._calls)}
        self._source_data = codec.copy(marks | kept) if kept else None

    def _message(self) -> Message:
        parts = tuple(
            Part(
                type="reasoning" if part.is_reasoning else "text",
                text="".join(part.chunks),
                signature=part.signature,
                redacted=part.redacted,
            )
            for part in self._parts
        )
        reason = self._finish_reason
        if reason in ("stop", "tool_calls"):
            reason = "tool_calls" if self._calls else "stop"
        return Message(
            id=self._message_id,
            role="assistant",
            run_id=self._run_id,
            parts=(*parts, *(artifacts.part_for(artifact) for artifact, _ in self._files)),
            tool_calls=tuple(self._calls),
            finish_reason=reason,
            usage=None if self._usage == NO_USAGE else self._usage,
            source_data=self._source_data,
        )


async def _let_others_run() -> None:
    if trio.lowlevel.in_trio_task():
        await trio.lowlevel.checkpoint()


def as_written(reply: Reply) -> Written | None:
    """The reply as a rule stores it, or `None` if it is empty."""
    return Written(reply._message()) if reply._parts or reply._calls else None


def seal(text: str, calls: Sequence[ToolCall]) -> str:
    """A digest of what a reply says. Call ids are not in it, because the store may change them."""
    return codec.digest(text, [[call.name, call.arguments] for call in calls])[:8]


def read_arguments(given: Any) -> Any:
    """A JSON object, or the model's own text if that is not one."""
    given = codec.repair(given)
    try:
        value = codec.parse(given.strip() or "{}", "") if isinstance(given, str) else given
        if value is None or isinstance(value, dict):
            return codec.checked(value or {}, "", _ARGUMENT_DEPTH)
    except InvalidRequestError:
        pass
    return given if isinstance(given, str) else repr(given)
