"""What a run finds in its session: recent messages, and what became of the framework's calls.

The driver gives each message that it mirrors a *key*, which stays the same in a replay. The key
and the framework's own ids of its calls are stored with the message, since the session may have
had to rename a call. A call's key is made of both.
"""

import contextlib
from typing import Any

import attrs
import msgspec

from cellkeep.actors.api.artifact_bytes import read_artifact
from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.models import attachments
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.artifact_tool import whole_result
from cellkeep.store_sqlite.rules.runs.mirroring import Unfinished
from cellkeep.store_sqlite.transaction import ANYONE
from cellkeep.store_sqlite.values.records import Message, Part, ToolCall
from cellkeep.store_sqlite.values.stored import CallEnding

_SOURCE = "framework"
REFUSED_RESULT = "[The call ran. Its result is left out, because the model's provider refused it.]"


class Origin(msgspec.Struct, omit_defaults=True, tag_field="source", tag=_SOURCE):
    """`is_question`: the driver made the message up, to have a call to ask about."""

    key: str
    call_ids: tuple[str, ...] = ()
    is_question: bool = False

    @property
    def call_keys(self) -> list[str]:
        return [self.key] if self.is_question else [call_key(self.key, id) for id in self.call_ids]


def call_key(message_key: str, call_id: str) -> str:
    return f"{message_key} {call_id}"


def origin_of(message: Message) -> Origin | None:
    """Any caller may have written `source_data`, so its shape is not trusted."""
    if message.role == "assistant" and (message.source_data or {}).get("source") == _SOURCE:
        with contextlib.suppress(msgspec.ValidationError):
            origin = msgspec.convert(message.source_data, Origin)
            return origin if len(origin.call_keys) == len(message.tool_calls) else None
    return None


@attrs.frozen
class KnownCall:
    """`id` is the framework's, and `question` the kind of answer that it waited for, if any."""

    id: str
    call: ToolCall
    ending: CallEnding | None
    question: str | None
    is_approved: bool


class Past:
    """`messages` start at the position `first`. `load` must be awaited before anything else."""

    def __init__(self, unfinished: Unfinished, first: int, messages: list[Message]) -> None:
        self.unfinished = unfinished
        self.records = unfinished.records
        self.first = first
        self.messages = messages
        self.said: set[str] = set()
        self.calls: dict[str, KnownCall] = {}
        self.files: dict[str | None, bytes] = {}

    async def load(self, port: Port) -> None:
        self.messages = [await self._whole(port, message) for message in self.messages]
        endings = {
            message.call_id: CallEnding(message.outcome or "ok", message.result)
            for message in self.messages
            if message.role == "tool"
        }
        for message in self.messages:
            if (origin := origin_of(message)) is None:
                continue
            self.said.add(origin.key)
            ids = origin.call_ids or [""] * len(message.tool_calls)
            for key, id, call in zip(origin.call_keys, ids, message.tool_calls, strict=False):
                asked = self.unfinished.questions.get(call.id)
                kind = asked.pending.kind if asked else None
                is_approved = asked is not None and asked.closed == "approved"
                self.calls[key] = KnownCall(id, call, endings.get(call.id), kind, is_approved)

    def as_the_framework_names_them(self, messages: list[Message]) -> list[Message]:
        """With the framework's own call ids, and without the questions that the driver made up."""
        ids: dict[str | None, str] = {known.call.id: known.id for known in self.calls.values()}
        kept, made_up = [], set[str | None]()
        for message in messages:
            if (origin := origin_of(message)) is not None and origin.is_question:
                made_up.update(call.id for call in message.tool_calls)
            elif message.call_id not in made_up:
                calls = [attrs.evolve(c, id=ids.get(c.id) or c.id) for c in message.tool_calls]
                call_id = ids.get(message.call_id) or message.call_id
                kept.append(attrs.evolve(message, tool_calls=tuple(calls), call_id=call_id))
        return kept

    def text_of(self, part: Part) -> str | None:
        """An attached file as the built-in loop shows it, if it is text."""
        return attachments.as_text(part, self.files[part.artifact_id])

    async def _whole(self, port: Port, message: Message) -> Message:
        for part in message.parts if message.role == "user" else ():
            if part.artifact_id is not None:
                call = Call(port.kernel, port.session_id, ANYONE)
                self.files[part.artifact_id] = (await read_artifact(call, part.artifact_id)).data
        if message.artifact_id is None:
            return message
        result: Any = await whole_result(port, message.result["artifact"])
        return attrs.evolve(message, result=result, artifact_id=None)
