"""The record of one call to a model: as it is read, and as it is stored."""

from typing import Any

import attrs
import msgspec

from cellkeep.store_sqlite.values.records import Failure, FinishReason, LeftOut, Usage
from cellkeep.store_sqlite.values.spent import Priced


@attrs.frozen(kw_only=True)
class ModelAttempt:
    """One request to a provider. `error` is `None` if it gave the reply, or was stopped."""

    model: str
    started_at: float
    seconds: float
    error: Failure | None = None


@attrs.frozen(kw_only=True)
class ModelCallRecord:
    """What a model was sent, and what came of it.

    asked_by: the middleware that made the call with `ctx.ask`, or `None` for the agent's own.
    message_id: the id that the reply has in the transcript, if it was stored.
    message_ids: the stored messages that were sent, as far as retention has kept them.
    changed_ids, messages_added: those of them that middleware changed, and how many it added.
    messages_left_out: how many messages of the transcript were not sent at all.
    left_out: what was cut from the request so that the provider would take it.
    first_token_seconds: from the start of the last attempt to the model's first output.
    finish_reason: `None` if the call failed or was stopped.
    """

    number: int
    run_id: str
    asked_by: str | None
    message_id: str | None
    model: str
    settings: dict[str, Any]
    instructions: str
    tools: tuple[dict[str, Any], ...]
    message_ids: tuple[str, ...]
    changed_ids: tuple[str, ...]
    messages_added: int
    messages_left_out: int
    left_out: tuple[LeftOut, ...]
    attempts: tuple[ModelAttempt, ...]
    started_at: float
    seconds: float
    first_token_seconds: float | None
    usage: Usage
    finish_reason: FinishReason | None


class Sent(msgspec.Struct, array_like=True, frozen=True):
    """Which messages a request held. Each span is a first position and the one after the last."""

    spans: tuple[tuple[int, int], ...]
    transcript_length: int
    left_out: tuple[LeftOut, ...] = ()
    changed_ids: tuple[str, ...] = ()
    added: int = 0
    # The digests of the newest of those that a framework sent, in the table of texts.
    own: tuple[int, ...] = ()


class CallFacts(msgspec.Struct, array_like=True, frozen=True):
    """What differs from call to call. Every reply stores one, so it has no field names."""

    message_id: str | None
    started_at: float
    seconds: float
    first_token_seconds: float | None
    usage: tuple[int, ...]
    finish_reason: FinishReason | None
    sent: Sent
    # Empty if there was one attempt, and it did not fail.
    attempts: tuple[ModelAttempt, ...] = ()
    asked_by: str | None = None

    def trimmed(self) -> tuple[Any, ...]:
        """Its array without the empty fields at the end, which msgspec would keep."""
        *facts, sent, attempts, asked_by = msgspec.structs.astuple(self)
        if not (sent.left_out or sent.changed_ids or sent.added):
            sent = sent.spans, sent.transcript_length
        return (*facts, sent, attempts, asked_by) if attempts or asked_by else (*facts, sent)


class NewModelCall(msgspec.Struct, frozen=True):
    """`setup` is the JSON of the model's name, its settings and the tools."""

    setup: str
    instructions: str
    facts: CallFacts
    model: Priced
    # For `Sent.own`: the JSON of each one's role and text.
    own_messages: tuple[str, ...] = ()

    @property
    def usage(self) -> Usage:
        return Usage(*self.facts.usage)
