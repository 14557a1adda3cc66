"""One call of the model: building its request, and asking again until there is a reply."""

import functools
import operator
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import msgspec

from cellkeep.actors.awaiting import resolved
from cellkeep.actors.models import omissions, output
from cellkeep.actors.models.attempts import ask_patiently, recorded
from cellkeep.actors.models.model import Model, ModelRequest, Reply, Show, ToolSpec
from cellkeep.actors.models.names import resolve_model
from cellkeep.actors.models.repairs import Repairs
from cellkeep.actors.models.sent_messages import Shown
from cellkeep.actors.models.window import read_window
from cellkeep.actors.runtime.session.message_cache import Bounds, Window
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import ModelError
from cellkeep.store_sqlite.values.events import RequestRepaired
from cellkeep.store_sqlite.values.records import Message, failure_of
from cellkeep.store_sqlite.values.stored import Omissions, Written

_ARTIFACT_ID = operator.attrgetter("artifact_id")
_REPHRASE = "Rephrase the message and send it again."
_UNFINISHED = {
    "length": "The model reached its token limit before its reply was complete."
    " Raise max_tokens, or ask for less at once.",
    "filtered": f"The provider's content filter stopped the reply. {_REPHRASE}",
    "refusal": f"The model refused to answer. {_REPHRASE}",
}


class ModelCall(msgspec.Struct, frozen=True, kw_only=True):
    """What to ask of a model, apart from the messages, which come from the session."""

    model: Model
    # Text, or a plain or async function from the session's state to text.
    instructions: str | Callable[[Any], str | Awaitable[str]]
    tools: tuple[ToolSpec, ...]
    # The one of `tools` that is offered only while a message has a result too large to show.
    artifact_reader: ToolSpec | None
    # The type that the reply must be the JSON of, if any.
    output: Any
    bounds: Bounds
    # How often to ask again after a passing failure. `None` never gives up.
    retries: int | None


class ModelAnswer(msgspec.Struct, frozen=True):
    """A model's message. `unfinished` says why, if it was cut off, filtered or refused."""

    written: Written
    unfinished: ModelError | None


class ModelStep:
    """Every driver calls a model through here. It streams the reply, and commits nothing.

    `request` is what the agent would ask. `ask` takes that, or what middleware has made of it.
    """

    def __init__(self, port: Port, call: ModelCall, window: Window, instructions: str) -> None:
        self._port, self._call, self._window = port, call, window
        identity = _identity(port.run.agent, call.model, window.bounds)
        run = port.check_fence()
        self._carried = omissions.carried_over(run.omissions, identity, window)
        self._guess: Omissions | None = None
        if self._carried.is_a_guess and not run.steps:
            self._guess, self._carried = (
                self._carried,
                omissions.carried_over(None, identity, window),
            )
        self.all_tools = call.tools
        self.message_id = port.kernel.platform.new_id()
        messages = window.messages[max(0, self._carried.messages_before - window.start) :]
        self.request = ModelRequest(
            instructions=instructions,
            messages=messages,
            tools=self._needed(call.tools, messages),
            session_id=port.session_id,
            output_schema=None if call.output is None else output.schema_of(call.output),
            model=call.model,
            kernel=port.kernel,
        )

    @classmethod
    async def prepare(cls, port: Port, call: ModelCall) -> "ModelStep":
        window = await read_window(port, call.bounds)
        text: Any = call.instructions
        if callable(text):
            text = await resolved(text(port.view.state.value()))
        return cls(port, call, window, "" if text is None else str(text))

    def written(self, message: Message) -> Written:
        """For a message that came from no model."""
        return Written(message, self._worth_storing(self._carried), has_record=True)

    async def ask(self, request: ModelRequest, show: Show) -> ModelAnswer:
        port, call = self._port, self._call
        model = call.model if request.model is call.model else resolve_model(request.model or "")
        shown = Shown(self._window, self._carried, self.request.messages, request.messages)
        window, before = shown.window, shown.omissions
        sent, repairs, refusals = before, None, []
        guess = (
            self._guess
            and Shown(self._window, self._guess, self.request.messages, request.messages).omissions
        )
        request, reply = _asking_for_output(request), Reply(port.run.id, self.message_id, show)
        with recorded(port, reply) as notes:
            if not self._window.file_sizes and (usual := self.request.messages):
                notes.measured = usual, sum(self._window.sizes[-len(usual) :])
            while True:
                messages = await omissions.apply(request, window, sent)
                notes.sent, asked = shown.for_the_record(sent), request
                if request is not self.request or messages != request.messages:
                    tools = self._needed(request.tools, messages)
                    asked = attrs.evolve(request, messages=messages, tools=tools)
                error = await ask_patiently(model, asked, reply, call.retries)
                message = reply._message()
                unfinished = None if error else why_unfinished(reply)
                # A filter may stop a reply for something that an earlier message said.
                refusal = unfinished if unfinished and unfinished.cause != "length" else error
                if refusal is None:
                    break
                repairs = repairs or Repairs(
                    window, before, guess, is_retry=port.run.entry == "retry"
                )
                if not repairs.after(refusal):
                    if error is None:
                        break
                    raise repairs.giving_up(error)
                port.log.warning("The provider refused the request; asking again. %s", refusal)
                refusals.append(failure_of(refusal))
                notes.failed(refusal)
                reply._take_back()
                sent = repairs.omissions
            notes.end(message.finish_reason)
        repair = None
        if sent is not before and sent not in (before, guess):
            left_out = omissions.difference(window, before, sent)
            repair = RequestRepaired(
                run_id=port.run.id,
                message_id=message.id,
                refusals=tuple(refusals),
                left_out=left_out,
            )
        # What did not help is not left out again.
        kept = shown.to_carry_over(sent if refusal is None else before)
        if repairs and repairs.has_guessed and kept != self._carried:
            kept = attrs.evolve(kept, is_a_guess=True)
        written = Written(message, self._worth_storing(kept), repair, True, tuple(reply._files))
        return ModelAnswer(written, unfinished)

    def _needed(
        self, tools: tuple[ToolSpec, ...], messages: tuple[Message, ...]
    ) -> tuple[ToolSpec, ...]:
        if any(map(_ARTIFACT_ID, messages)):
            return tools
        return tuple(filter(functools.partial(operator.is_not, self._call.artifact_reader), tools))

    def _worth_storing(self, kept: Omissions) -> Omissions | None:
        return None if kept == omissions.none_for(kept.model) else kept


def why_unfinished(reply: Reply) -> ModelError | None:
    if (text := _UNFINISHED.get(reply._finish_reason)) is None:
        return None
    why = f" The provider says: {reply._explanation:.500}" if reply._explanation else ""
    return ModelError(text + why, cause=reply._finish_reason)


def _identity(agent_name: str, model: Any, bounds: tuple[int, int]) -> str:
    """What a model takes depends on these. A model of the user's own is known by its agent."""
    facts = [getattr(model, name, None) for name in ("name", "_url", "_settings", "_max_tokens")]
    facts.append(None if hasattr(model, "_url") else (agent_name, type(model).__qualname__))
    return _short_digest(ascii(facts), bounds)


@functools.lru_cache(maxsize=64)
def _short_digest(facts: str, bounds: tuple[int, int]) -> str:
    return codec.digest(facts, bounds)[:8]


def _asking_for_output(request: ModelRequest) -> ModelRequest:
    """After middleware, so that new instructions still ask for the agent's type."""
    text = request.instructions
    if request.output_schema is not None:
        text = f"{text}\n\n{output.instructions_for(request.output_schema)}".lstrip()
    return request if text == request.instructions else attrs.evolve(request, instructions=text)
