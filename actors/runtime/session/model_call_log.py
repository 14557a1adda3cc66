"""A run's notes on its model calls, which it keeps until its next commit."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.store_sqlite.values.model_calls import CallFacts, ModelAttempt, NewModelCall, Sent
from cellkeep.store_sqlite.values.records import (
    NO_USAGE,
    FinishReason,
    Usage,
    estimated,
    failure_of,
    tokens_in,
)
from cellkeep.store_sqlite.values.spent import Priced

_NEWEST_ATTEMPTS = 50
_ERROR_CHARS = 1000
_NO_MODEL = Priced("")
_counts = operator.attrgetter(*attrs.fields_dict(Usage))


class CallNotes:
    """One call, from its first attempt until it `is_over`."""

    def __init__(
        self, now: Callable[[], float], message_id: str | None, asked_by: str | None
    ) -> None:
        self._now, self._message_id, self._asked_by = now, message_id, asked_by
        self.instructions = ""
        self.tools: Sequence[Any] = ()
        self.sent = Sent((), 0)
        self.own_messages: tuple[str, ...] = ()
        self.usage, self.has_reported = NO_USAGE, False
        self.model, self._settings = _NO_MODEL, dict[str, Any]()
        self.is_over = False
        self._started_at = now()
        self._ended_at: float | None = None
        self._attempt_began: float | None = None
        self._first_token: float | None = None
        self._failures: list[ModelAttempt] = []
        self._finish_reason: FinishReason | None = None
        # Gives the request's size in characters. It is called only for an estimate.
        self.input_size: Callable[[], int] = int
        # Messages whose size is known already, and that size.
        self.measured: tuple[Sequence[Any], int] = (), 0
        self.output_size = 0
        self._usage_before = self._estimate = NO_USAGE

    def trying(self, model: Priced, settings: dict[str, Any]) -> None:
        self.model, self._settings = model, settings
        self._attempt_began, self._first_token = self._now(), None
        self.output_size, self._usage_before, self.has_reported = 0, self.usage, False

    def withdraw_attempt(self) -> None:
        """For one that was only noted, and that will now be made afresh or not at all."""
        self._attempt_began = None

    @property
    def has_begun(self) -> bool:
        return self._attempt_began is not None or bool(self._failures)

    @property
    def spent_if_whole(self) -> Usage:
        """For an attempt that has just succeeded, in a call that is not yet over."""
        return self.usage + self._estimate if self.has_reported else self.spent

    @property
    def spent(self) -> Usage:
        """An attempt is paid for, even if it is cut off or its model reports nothing."""
        is_known = self._finish_reason is not None and self.has_reported
        is_owed = self._attempt_began is not None and not is_known
        known = self.usage if self._estimate is NO_USAGE else self.usage + self._estimate
        return known + self._unreported() if is_owed else known

    def _unreported(self) -> Usage:
        usage, before = self.usage, self._usage_before
        input = 0 if usage.input_tokens > before.input_tokens else tokens_in(self.input_size())
        output = tokens_in(self.output_size) - (usage.output_tokens - before.output_tokens)
        return estimated(input, max(0, output))

    def note_output(self, size: int) -> None:
        self.output_size += size
        if self._first_token is None and self._attempt_began is not None:
            self._first_token = round(self._now() - self._attempt_began, 3)

    def failed(self, error: CellkeepError) -> None:
        """It does nothing if the failure is noted already, as a `Fallback`'s are."""
        if (attempt := self._open_attempt(self._now())) is not None:
            if self.output_size:  # A refusal costs nothing, but a stream that breaks does.
                self._estimate += self._unreported()
            failure = failure_of(error)
            failure = attrs.evolve(failure, message=failure.message[:_ERROR_CHARS])
            self._failures.append(attrs.evolve(attempt, error=failure))
            del self._failures[:-_NEWEST_ATTEMPTS]
            self._attempt_began = None

    def end(self, finish_reason: FinishReason | None) -> None:
        self.is_over, self._ended_at, self._finish_reason = True, self._now(), finish_reason

    def record(self) -> NewModelCall:
        now = self._now() if self._ended_at is None else self._ended_at
        last = self._open_attempt(now) if self._failures else None
        facts = CallFacts(
            self._message_id,
            round(self._started_at, 3),
            round(now - self._started_at, 3),
            self._first_token,
            _counts(self.spent),
            self._finish_reason,
            self.sent,
            (*self._failures, last) if last else tuple(self._failures),
            self._asked_by,
        )
        setup = codec.encode([self.model.name, self._settings, self.tools]).decode()
        return NewModelCall(setup, self.instructions, facts, self.model, self.own_messages)

    def _open_attempt(self, now: float) -> ModelAttempt | None:
        if (began := self._attempt_began) is None:
            return None
        return ModelAttempt(
            model=self.model.name, started_at=round(began, 3), seconds=round(now - began, 3)
        )
