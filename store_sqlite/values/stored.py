"""The records that only the store sees.

Those that every turn makes are structs, which are several times quicker to make, copy and store.
"""

import operator
from typing import Any, Literal

import attrs
import msgspec

from cellkeep.store_sqlite.values.activities import Span
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.events import RequestRepaired
from cellkeep.store_sqlite.values.model_calls import NewModelCall
from cellkeep.store_sqlite.values.records import (
    LIVE,
    NO_USAGE,
    AnswerKind,
    EntryKind,
    Failure,
    FinishReason,
    Message,
    Outcome,
    PendingCall,
    Run,
    RunStatus,
    SessionStatus,
    Usage,
)
from cellkeep.store_sqlite.values.session_ids import is_alarm_s_run_id
from cellkeep.store_sqlite.values.spent import Spent
from cellkeep.store_sqlite.values.work_notes import WorkNote

NO_HANDOFFS = "[]"


class Head(msgspec.Struct):
    """The session's one row of counters. `epoch` is `None` until the first write."""

    id: str
    epoch: str | None = None
    status: SessionStatus = "new"
    version: int = 0
    seq: int = 0
    trimmed_seq: int = 0
    state_seq: int = 0
    message_count: int = 0
    checkpoint_id: int = 0
    fencing_token: int = 0
    run_id: str | None = None
    agent: str | None = None
    parent: str | None = None
    deleting: int = 0
    updated_at: float = 0.0
    # The cell whose method first wrote to the session.
    cell: str | None = None
    # The number of the newest envelope. Numbers rise, with gaps.
    last_letter: int = 0
    # As JSON.
    labels: str = "{}"
    # How many have been set aside.
    failed_turns: int = 0
    # How many times another session has changed it.
    exchanges: int = 0
    # As JSON: those that led to its agent.
    handoffs: str = NO_HANDOFFS


@attrs.frozen(kw_only=True)
class Account:
    """Where a budget is counted: under `name` in the ledger of the session `keeper`."""

    keeper: str
    name: str
    per: str
    limit: float
    # The user's own, if the budget is in dollars. If it is in tokens, `None`.
    prices: dict[str, tuple[float, float, float]] | None = None


@attrs.frozen(kw_only=True)
class Parent:
    """The call that a sub-agent's turn answers."""

    session_id: str
    call_id: str
    depth: int
    # The run that made the call, which the sub-agent's usage is added to.
    run_id: str | None = None
    # The parent's middleware must see the result first, so no event goes to the parent's stream.
    is_wrapped: bool = False
    # If so, a retry of its turn comes back for this one.
    is_a_workflow: bool = False
    # As in `Plan`.
    budget: int | None = None
    accounts: tuple[Account, ...] = ()


@attrs.frozen(kw_only=True)
class Omissions:
    """What requests to one model leave out of the transcript. Each run hands it to the next.

    A piece is a message's text, named by the message's position as "12", or one of its files,
    named with the part's index as "12/1".
    """

    # A digest of the model and the window's bounds. Another model starts with nothing left out.
    model: str
    messages_before: int = 0
    reasoning_before: int = 0
    # How many characters are kept of each piece that was too long.
    shortened: dict[str, int] = attrs.Factory(dict)
    # The pieces whose content the provider refused.
    withheld: tuple[str, ...] = ()
    # The provider named no cause, and may only have been down. So each turn tries without them.
    is_a_guess: bool = False


class Written(msgspec.Struct, frozen=True):
    """A model's message, with what its request left out."""

    message: Message
    omissions: Omissions | None = None
    repair: RequestRepaired | None = None
    # Whether the record of its model call adds its usage to the run.
    has_record: bool = False
    # The files that the model made, which the message's parts name.
    files: tuple[tuple[Artifact, bytes], ...] = ()


class StoredRun(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A `Run`, and what only the store knows of it."""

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
    digest: str
    owner: str | None = None
    parent: Parent | None = None
    steps: int = 0
    reply_seq: int | None = None
    output: Any = None
    # The event that said that it waits for answers, though it cannot be suspended.
    blocked_seq: int = 0
    recoveries: int = 0
    # Whether a clean shutdown stopped this run. If so, going on does not count as a recovery.
    parked: bool = False
    # This and `began_in` are in every run's row, so their stored names are short.
    finish_reason: FinishReason | None = msgspec.field(default=None, name="finish")
    # Replies in a row that were cut off while they made calls.
    cut_offs: int = 0
    # The format that the turn began in, whose rules of replay it keeps to its end.
    began_in: int = msgspec.field(default=1, name="format")
    child_usage: Usage = NO_USAGE
    omissions: Omissions | None = None
    client_tools: tuple[dict[str, Any], ...] = ()
    # Neither is in `Run`, since a session token can read that.
    claims: dict[str, Any] | None = None
    context: Any = None
    span: Span | None = None
    was_set_aside: bool = False
    # While it was set aside, input came that may have done its work.
    was_overtaken: bool = False
    # If it was set aside, and came back without its input: the position that the input lies before.
    input_before: int = 0
    # If a crash cuts it off, it may have been asking a model.
    is_a_loop: bool = msgspec.field(default=False, name="loop")
    # The agents through which the turn came to this one, and the one that it must go to now.
    handed_from: tuple[str, ...] = ()
    hands_to: str | None = None

    @property
    def is_an_alarm_s(self) -> bool:
        return is_alarm_s_run_id(self.turn_id)

    @property
    def keeps_types(self) -> bool:
        return self.began_in > 2

    @property
    def live(self) -> bool:
        return self.status in LIVE

    def public(self) -> Run:
        return Run(**dict(zip(_RUN_FIELDS, _run_fields_of(self), strict=True)))


_RUN_FIELDS = [field.name for field in attrs.fields(Run)]
_run_fields_of = operator.attrgetter(*_RUN_FIELDS)


@attrs.frozen
class Screened:
    """Input as `on_input` middleware has left it, and what that spent."""

    messages: tuple[Message, ...]
    usage: Usage = NO_USAGE
    calls: tuple[Spent, ...] = ()

    @property
    def text(self) -> str:
        return "\n\n".join(message.text for message in self.messages)


@attrs.frozen(kw_only=True)
class Entry:
    """A request to start a run, from a caller or from the session itself."""

    run_id: str
    kind: EntryKind
    digest: str = ""
    agent: str | None = None
    messages: tuple[Message, ...] = ()
    files: tuple[tuple[Artifact, bytes], ...] = ()
    expect: dict[str, Any] | None = None
    statuses: tuple[SessionStatus, ...] | None = None
    owner: str | None = None
    on_busy: Literal["reject", "enqueue", "interrupt", "supersede", "steer"] = "reject"
    continues_turn: bool = False
    checkpoint_id: int | None = None
    caller: str | None = None
    claims: dict[str, Any] | None = None
    context: Any = None
    traceparent: str | None = None
    parent: Parent | None = None
    alarm: str | None = None
    client_tools: tuple[dict[str, Any], ...] = ()
    # The session has already taken this on, so a missing agent must not refuse it.
    accepted: bool = False
    # The last run of the failed turn to bring back, if that is not the session's last.
    retries: str | None = None
    # What its agent's middleware made of the input, if that has seen it already.
    screened: Screened | None = None
    # What the middleware spent on that.
    usage: Usage = NO_USAGE

    @property
    def steers(self) -> bool:
        """Whether this is queued input that is now joining the live turn."""
        return self.on_busy == "steer" and self.continues_turn


class Plan(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the agent wants a call handled. `child` names a sub-agent; `refusal` is an error."""

    refusal: str | None = None
    approval: bool = False
    client: bool = False
    child: str | None = None
    answer_timeout: float | None = None
    # Its effect commits with its result, so until it has a result it has done nothing.
    is_method: bool = False
    # Middleware must see the call before a sub-agent or a client does, and then its result.
    is_wrapped: bool = False
    # Another framework runs it, when its own loop gets there.
    is_mirrored: bool = False
    # For a workflow's call: the path of its wait, and its idempotency key if that is not new.
    path: str | None = None
    key: str | None = None
    # For a sub-agent: it asks no model once this turn has spent so many tokens in all.
    budget: int | None = None
    # For a sub-agent: the accounts that its model calls go into.
    accounts: tuple[Account, ...] = ()
    # The agent that gets the session if the call succeeds.
    handoff: str | None = None
    # For a sub-agent whose middleware has seen the input.
    screened: Screened | None = None


RUN_AT_ONCE = Plan()


@attrs.frozen
class CallEnding:
    outcome: Outcome
    result: Any
    artifact_id: str | None = None
    # For a workflow, if the JSON does not say all: that JSON's digest, and the value in full.
    exact: tuple[str, Any] | None = None
    # As in `Failure`, for a workflow's sub-agent that failed.
    status: int | None = None


class OpenCall(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A tool call that has no result yet."""

    id: str
    name: str
    arguments: Any
    key: str
    plan: Plan = RUN_AT_ONCE
    stage: Literal["planned", "asking", "approved", "started", "delegated"]
    started_by: str | None = None
    # Only in a turn that is traced.
    opened_at: float | None = None
    child: str | None = None
    # A workflow's retry takes up the turn that its earlier call began there.
    goes_on: bool = False
    # Whether a workflow waits in that session, or below it.
    has_a_workflow: bool = False
    # What a method, a sub-agent or a client gave, which middleware has yet to see.
    ending: CallEnding | None = None

    @property
    def may_have_happened(self) -> bool:
        if self.ending is not None:
            # A method that failed was rolled back.
            return self.ending.outcome == "ok" or not self.plan.is_method
        if self.stage == "delegated":
            return True
        is_run_elsewhere = self.plan.is_method or self.plan.child or self.plan.client
        return self.stage == "started" and not is_run_elsewhere


@attrs.frozen(kw_only=True)
class OpenWait:
    """A workflow's step, wait or call that has begun, and has no record in its journal yet."""

    path: str
    kind: Literal["time", "signal", "call", "step"]
    name: str | None = None
    due: float | None = None
    # What a replay knows it by, as for a recorded step.
    note: dict[str, Any] = attrs.Factory(dict)
    # For a step that will be tried again: how often it has failed, and whether the pause is over.
    failures: int = 0
    is_over: bool = False
    call_id: str | None = None
    ending: CallEnding | None = None
    # What its ending's `exact` and `status` will be.
    exact: tuple[str, Any] | None = None
    status: int | None = None


@attrs.frozen(kw_only=True)
class Question:
    """A pending call, kept after its answer so that a repeated answer is recognised."""

    pending: PendingCall
    seq: int
    asked_at: float | None = None
    child_call_id: str | None = None
    # A client tool whose answer may decide as much as an approval, and needs the same scope.
    is_guarded: bool = False
    answer_digest: str | None = None
    closed: AnswerKind | None = None


@attrs.frozen(kw_only=True)
class Envelope:
    """Something owed to another session, kept until that session has committed it."""

    to: str
    kind: Literal["spawn", "stop", "answer", "report", "usage", "delete", "send"]
    body: dict[str, Any]


@attrs.frozen(kw_only=True)
class Send:
    """A call to another session's method. `epoch` and `number` are its sender's, and name it."""

    epoch: str
    number: int
    method: str
    arguments: dict[str, Any]
    caller: str | None = None
    claims: dict[str, Any] | None = None
    # The arguments as an event may show them, if they hold a secret.
    masked: dict[str, Any] | None = None


class Draft(msgspec.Struct, frozen=True):
    """What a run has only in memory: the text that subscribers have seen, and its records."""

    run_id: str
    message_id: str = ""
    text: str = ""
    # By these, a workflow's replay knows that the text is stored.
    marks: tuple[str, ...] = ()
    model_calls: tuple[NewModelCall, ...] = ()
    work_notes: tuple[WorkNote, ...] = ()
    # And so its records, as when the session is between two processes.
    has_lost_its_task: bool = False


@attrs.frozen(kw_only=True)
class NewInput:
    """Input that its agent's middleware must see before any of it is stored."""

    session_id: str
    agent: str
    messages: tuple[Message, ...]
    files: tuple[tuple[Artifact, bytes], ...] = ()
    # The session waits for the middleware, so it can answer no request meanwhile.
    holds_its_session: bool = False
    # The session that is to be its parent, if this one does not exist yet.
    parent: str | None = None
    caller: str | None = None
    claims: dict[str, Any] | None = None
    context: Any = None
