"""Copying what a framework's loop says into the stream and the transcript.

A session shows one unfinished message at a time, and a framework may run several models at once.
So one reply *has the floor*, and the others gather unseen. A message that is finished in the
meantime is *held* until the floor is free. It is in the journal, so a crash does not lose it.

Apart from `write`, everything here runs on the trio loop. Other threads use `Link.post`.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import msgspec

from cellkeep.actors.frameworks.link import Link
from cellkeep.actors.frameworks.past import Origin, Past, origin_of
from cellkeep.actors.frameworks.requests import Request
from cellkeep.actors.middleware import budget
from cellkeep.actors.models.metering import Charge
from cellkeep.actors.models.model import read_arguments
from cellkeep.actors.models.providers.refusals import from_response
from cellkeep.actors.models.repairs import is_about_history
from cellkeep.actors.runtime.session.model_call_log import CallNotes
from cellkeep.actors.tools.invoking import json_by_any_means
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.rules.runs import mirroring, run_writes, spending
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.errors import ModelError, RunFailedError, describe
from cellkeep.store_sqlite.values.events import Partial, ReasoningDelta, TextDelta
from cellkeep.store_sqlite.values.model_calls import Sent
from cellkeep.store_sqlite.values.records import (
    NO_USAGE,
    FinishReason,
    Message,
    Outcome,
    Part,
    ToolCall,
    Usage,
    estimated,
    tokens_in,
)
from cellkeep.store_sqlite.values.spent import Priced

_HELD = "held "
_ASKING = "asking "


@attrs.define(eq=False)
class Draft:
    """One reply of a model. A driver makes it, and only the mirror changes it."""

    request: Request | None = None
    message_id: str = ""
    text: list[str] = attrs.Factory(list)
    reasoning: list[str] = attrs.Factory(list)
    notes: CallNotes | None = None
    charge: Charge | None = None
    unseen: collections.deque[tuple[bool, str]] = attrs.Factory(collections.deque)
    is_posted: bool = False


@attrs.frozen(kw_only=True)
class Said:
    """A finished message of the framework. `draft` is the reply that it came from, if any."""

    key: str
    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    usage: Usage | None = None
    finish_reason: FinishReason = "stop"
    draft: Draft | None = None
    is_question: bool = False
    files: Sequence[tuple[Artifact, bytes]] = ()


class Mirror:
    def __init__(self, link: Link, past: Past) -> None:
        self._link, self._port = link, link.port
        self.has_spoken = self.has_asked_a_model = False
        # Whether the provider refused the messages of the last request.
        self.was_refused = False
        parent = self._port.run.parent
        self.has_a_budget = bool(
            budget.budgets_in(self._port.middleware)
            or (parent and (parent.budget is not None or parent.accounts))
        )
        self._model: Priced | None = None
        self._floor: Draft | None = None
        self._waiting: list[Draft] = []
        # Nothing new is shown until the commit with the last message has been published.
        self._is_storing = False
        self._held: dict[str, Message] = {}
        link.after_commit = self._after_commit
        for path, value in past.records.items():
            if path.startswith(_HELD) and value is not None:
                self._held[path] = msgspec.convert(value, Message)
            elif path.startswith(_ASKING) and value is not None:
                self.record(path, None)
                if self._port.run.entry == "recover":  # A stop stores its own estimate.
                    link.stage(spending.add, self._port.run.id, estimated(value))

    async def begin(self, draft: Draft, *, is_shown: bool = True) -> None:
        """A budget may refuse the call. If it `has_a_budget`, wait for this before making it."""
        request = draft.request
        assert request is not None
        try:
            await self._pass_the_budgets(draft, request)
        except RunFailedError:
            self.close()
            await self._link.commit()  # The results of the step before must not be lost.
            raise
        platform = self._port.kernel.platform
        draft.message_id, self.has_asked_a_model = platform.new_id(), True
        notes = CallNotes(platform.now, draft.message_id if is_shown else None, None)
        notes.instructions, notes.tools = request.instructions, request.tools
        notes.sent, notes.input_size = Sent((), 0, added=request.message_count), request.size
        own = self._port.meter and self._port.meter.own_price(request.model)
        # A hidden call may be a guardrail's, on text that must stay out of the session.
        notes.own_messages = request.newest if is_shown else ()
        notes.trying(Priced(request.model, request.provider, own=own), {})
        self._port.model_calls.append(notes)
        draft.notes = notes
        self.record(_ASKING + draft.message_id, tokens_in(request.size()))

    async def _pass_the_budgets(self, draft: Draft, request: Request) -> None:
        if self.has_a_budget:
            await budget.check_tokens(self._port)
        if (meter := self._port.meter) is not None:
            self._model = Priced(request.model, request.provider)
            draft.charge = await meter.begin(
                self._model,
                tokens_in(request.size()),
                lambda: draft.notes.spent if draft.notes else NO_USAGE,
            )

    def write(self, draft: Draft, text: str, is_reasoning: bool) -> None:
        """From any thread. Pieces that come while the trio loop is busy are shown as one."""
        draft.unseen.append((is_reasoning, text))
        if not draft.is_posted:
            draft.is_posted = True
            self._link.post(self._take_in, draft)

    def _take_in(self, draft: Draft) -> None:
        draft.is_posted = False
        pieces = [draft.unseen.popleft() for _ in range(len(draft.unseen))]
        for is_reasoning, alike in itertools.groupby(pieces, lambda piece: piece[0]):
            text = codec.repair("".join(text for _, text in alike))
            (draft.reasoning if is_reasoning else draft.text).append(text)
            if draft is self._floor:
                self._show(draft, text, ReasoningDelta if is_reasoning else TextDelta)
        if pieces and draft.notes is not None:
            draft.notes.note_output(sum(len(text) for _, text in pieces))
        if pieces and draft is not self._floor and draft not in self._waiting:
            self._waiting.append(draft)
            self._pass_the_floor()

    async def end(self, draft: Draft, usage: Usage, how: FinishReason | BaseException) -> None:
        """The model is done. Whether its reply becomes a message is known only later."""
        assert draft.notes is not None
        draft.notes.usage, draft.notes.has_reported = usage, usage != NO_USAGE
        self.record(_ASKING + draft.message_id, None)
        self.was_refused = isinstance(how, BaseException) and _is_about_the_history(how)
        if isinstance(how, BaseException):
            draft.notes.failed(ModelError(describe(how), cause="exception"))
            draft.notes.end(None)
            self.take_back(draft)
        else:
            draft.notes.end(how)
        if draft.charge is not None:
            await self._port.meter.end(draft.charge)

    def take_back(self, draft: Draft) -> None:
        if draft is self._floor:
            run_id, message_id = self._port.run.id, draft.message_id
            self._port.preview(Partial(run_id=run_id, message_id=message_id, text="", reasoning=""))
        self._leave(draft)
        self.release_held()

    def say(self, said: Said) -> None:
        draft = said.draft or Draft(message_id=self._port.kernel.platform.new_id())
        message = self._message_of(said, draft.message_id)
        for artifact, data in said.files:
            self._link.stage(artifacts.attach, artifact, data, size=len(data))
        if draft is not self._floor and self._floor is None and not self._is_storing:
            self._show(draft, said.reasoning, ReasoningDelta)
            self._show(draft, message.text, TextDelta)
        self._leave(draft)
        self._store_or_hold(message, must_wait=self._floor is not None)
        self.release_held()

    def end_call(self, key: str, outcome: Outcome, result: Any) -> None:
        result = json_by_any_means(result, self._port.kernel.limits.json_depth)
        message = Message(id=key, role="tool", call_id=key, outcome=outcome, result=result)
        is_held = any(key in _call_keys(each) for each in self._held.values())
        self._store_or_hold(message, must_wait=is_held)

    def start_call(self, key: str) -> None:
        if any(key in _call_keys(each) for each in self._held.values()):
            # If the run is stopped now, the transcript must say that the tool may have run.
            self._clear_the_floor()
        self._link.stage(mirroring.start_call, key)

    def record(self, path: str, value: Any, *, is_progress: bool = False) -> None:
        self._link.stage(mirroring.record, path, value, size=len(codec.encode(value)))
        if is_progress:
            self.note_progress()

    def record_all(self, records: dict[str, Any]) -> None:
        """They go into one commit."""
        for path, value in records.items():
            self.record(path, value)

    async def spend(self, usage: Usage) -> None:
        """For calls that the driver did not see. They are priced as the last one that it did."""
        self._link.stage(spending.add, self._port.run.id, usage)
        if self._port.meter is not None and self._model is not None:
            await self._port.meter.add(self._model, usage)

    def emit(self, name: str, data: Any) -> None:
        data = json_by_any_means(data, self._port.kernel.limits.json_depth)
        self._link.stage(run_writes.emit, self._port.run.id, name, data, None, None)

    def note_progress(self) -> None:
        if self._port.run.entry == "recover":
            self._link.stage(mirroring.note_progress)

    def release_held(self) -> None:
        if self._floor is None:
            held, self._held = self._held, {}
            for path, message in held.items():
                self._store(message)
                self.record(path, None)
            self._pass_the_floor()

    def close(self) -> None:
        """The framework has stopped, so no reply will be finished."""
        self._waiting.clear()
        self._clear_the_floor()

    def _clear_the_floor(self) -> None:
        if (draft := self._floor) is not None:
            waiting, self._waiting = self._waiting, []
            self.take_back(draft)
            self._waiting = [draft, *waiting] if self._is_storing else waiting
        self.release_held()

    def _message_of(self, said: Said, id: str) -> Message:
        calls = [
            ToolCall(
                id=call.id, name=call.name or "unnamed", arguments=read_arguments(call.arguments)
            )
            for call in map(_repaired, said.calls)
        ]
        ids = () if said.is_question else tuple(call.id for call in calls)
        reasoning, text = said.reasoning, said.text
        if said.draft is not None and not reasoning:
            reasoning = "".join(said.draft.reasoning)
        parts = [Part(type="reasoning", text=reasoning), Part(type="text", text=text)]
        reason = said.finish_reason
        if reason in ("stop", "tool_calls"):
            reason = "tool_calls" if calls else "stop"
        return Message(
            id=id,
            role="assistant",
            run_id=self._port.run.id,
            parts=(*(p for p in parts if p.text), *(artifacts.part_for(a) for a, _ in said.files)),
            tool_calls=tuple(calls),
            finish_reason=reason,
            usage=said.usage,
            source_data=msgspec.to_builtins(Origin(codec.repair(said.key), ids, said.is_question)),
        )

    def _store_or_hold(self, message: Message, *, must_wait: bool) -> None:
        if must_wait:
            self._held[path := _HELD + message.id] = message
            self.record(path, codec.decode(codec.pack(message)))
        else:
            self._store(message)

    def _store(self, message: Message) -> None:
        self._is_storing = True
        if message.role == "tool":
            ending = message.call_id, message.outcome, message.result
            self._link.stage(mirroring.end_call, *ending, size=len(codec.encode(message.result)))
            return
        message = attrs.evolve(message, run_id=self._port.run.id)
        self._link.stage(mirroring.say, message, _call_keys(message), size=len(message.text))
        self.has_spoken = True

    def _leave(self, draft: Draft) -> None:
        if draft is self._floor:
            self._floor = None
        elif draft in self._waiting:
            self._waiting.remove(draft)

    def _after_commit(self) -> None:
        self._is_storing = False
        self._pass_the_floor()

    def _pass_the_floor(self) -> None:
        if self._floor is None and self._waiting and not self._is_storing and self._port.is_live:
            draft = self._floor = self._waiting.pop(0)
            self._show(draft, "".join(draft.reasoning), ReasoningDelta)
            self._show(draft, "".join(draft.text), TextDelta)

    def _show(self, draft: Draft, text: str, kind: type[TextDelta | ReasoningDelta]) -> None:
        if text:
            self._port.preview(
                kind(run_id=self._port.run.id, message_id=draft.message_id, text=text)
            )


def _is_about_the_history(error: BaseException) -> bool:
    """The providers' SDKs and Pydantic AI all give an error its `status_code`."""
    status = getattr(error, "status_code", None)
    return isinstance(status, int) and is_about_history(from_response(status, str(error), {}, ()))


def _call_keys(message: Message) -> Iterable[str]:
    return origin.call_keys if (origin := origin_of(message)) else ()


def _repaired(call: ToolCall) -> ToolCall:
    return attrs.evolve(call, id=codec.repair(call.id), name=call.name)
