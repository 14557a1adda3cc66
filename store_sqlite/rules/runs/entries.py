"""The entries that callers make. Each plans an `Entry` and hands it to the run-start commit."""

import functools
from typing import Any, Literal

import attrs

from cellkeep.store_sqlite.rules.runs import failed_turns, queue, repeats, run_table, spending
from cellkeep.store_sqlite.rules.runs.run_start import Started, start_run
from cellkeep.store_sqlite.rules.transcript.inputs import messages_from, take_files
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.activities import Traceparent
from cellkeep.store_sqlite.values.arguments import ClientTools, Count, Expect, Input, Json, Name
from cellkeep.store_sqlite.values.errors import (
    ForbiddenError,
    InvalidRequestError,
    RunStartRejectedError,
)
from cellkeep.store_sqlite.values.events import InputWithdrawn
from cellkeep.store_sqlite.values.records import EntryKind, Run
from cellkeep.store_sqlite.values.session_ids import is_alarm_s_run_id
from cellkeep.store_sqlite.values.stored import Entry, StoredRun


@attrs.frozen
class Abandoned:
    """Either the id is now refused for good, or `run` shows that the input was delivered."""

    abandoned: bool
    run: Run | None


def execute(
    tx: Transaction,
    input: Input,
    *,
    agent: Name | None = None,
    run_id: Name | None = None,
    on_busy: Literal["reject", "enqueue", "interrupt", "supersede", "steer"] = "reject",
    owner_token: Name | None = None,
    expect: Expect | None = None,
    client_tools: ClientTools | None = None,
    context: Json = None,
    traceparent: Traceparent | None = None,
) -> Started:
    """Add the input to the transcript and start a turn. This does not wait for the reply.

    input: text, or a list of messages such as `{"role": "user", "text": "Hi"}`.
    agent: the agent to run. By default it is the session's last one, or else the first listed.
    run_id: sending the same request with the same id again gives the same turn, not a new one.
    on_busy: what to do if another run has the session. "enqueue" starts after it, "interrupt"
        ends it and keeps its text so far, and "supersede" ends it and drops that text. "steer"
        adds the input to that run's turn, before the model's next step.
    owner_token: a later `execute` with the same token supersedes this run without `on_busy`.
    expect: refuse the input unless the session's run and status are still as the caller saw them.
    client_tools: tools that the caller will run itself, if the agent allows that.
    context: JSON for this turn's tools and middleware, as `ctx.context`. The model never sees it.
    traceparent: the caller's span, as in the W3C header of that name. The turn joins its trace.

    Raises `RunStartConflictError` if another run has the session, and `RunStartRejectedError` if
    the input cannot start for another reason. A refused input writes nothing. Cancelling the call
    does not take the input back: pass a `run_id`, and give that to `abandon`.
    """
    owner = owner_token and codec.digest(owner_token)
    options = {"agent": agent, "on_busy": on_busy, "owner": owner, "context": context}
    return _enter(tx, "execute", run_id, input, expect, client_tools, traceparent, **options)


def resume(
    tx: Transaction,
    input: Input | None = None,
    *,
    mode: Literal["continue", "with_message", "from_checkpoint"] | None = None,
    checkpoint_id: Count | None = None,
    run_id: Name | None = None,
    expect: Expect | None = None,
    client_tools: ClientTools | None = None,
    context: Json = None,
    agent: Name | None = None,
    on_busy: Literal["interrupt", "supersede"] | None = None,
) -> Started:
    """Continue an interrupted turn, or rewind to a checkpoint and start a turn from there.

    input: a message to add before the turn goes on.
    checkpoint_id: cut the messages back to this checkpoint. 0 is the empty transcript. What runs
        have done to the state since is undone too, unless a session token asks.
    mode: optional, since it follows from the other two arguments. If given, it must fit them.
    context: a turn that goes on keeps its own unless you give another.
    agent: the agent to run from the checkpoint. By default it is the session's last one.
    on_busy: for a rewind, how to end a run that has the session. Queued inputs follow the new turn.

    The other arguments and the errors are those of `execute`. With no checkpoint, it raises
    `RunStartRejectedError` unless the session is interrupted.
    """
    implied = "continue" if input is None else "with_message"
    if checkpoint_id is not None:
        implied = "from_checkpoint"
    if mode not in (None, implied):
        raise InvalidRequestError(
            f"The mode {mode!r} does not fit the other arguments: 'continue' takes none,"
            " 'with_message' needs an input, and 'from_checkpoint' needs a checkpoint_id."
        )
    if agent is not None and checkpoint_id is None:
        raise InvalidRequestError("A turn goes on with its own agent. agent needs a checkpoint_id.")
    enter = functools.partial(
        _enter, tx, "resume", run_id, input, expect, client_tools, context=context
    )
    if checkpoint_id is None:
        return enter(statuses=("interrupted",), continues_turn=True)
    statuses = ("active", "paused", "completed", "failed", "interrupted")
    busy: dict[str, Any] = {"on_busy": on_busy} if on_busy else {}
    return enter(statuses=statuses, checkpoint_id=checkpoint_id, agent=agent, **busy)


def retry(
    tx: Transaction,
    *,
    turn_id: Name | None = None,
    checkpoint_id: Count | None = None,
    run_id: Name | None = None,
    expect: Expect | None = None,
    context: Json = None,
    careful: bool | None = None,
) -> Started:
    """Continue a failed turn. It keeps its recorded results, unless you name a checkpoint.

    turn_id: which of the session's `failed_turns`. By default it is the session's last turn if
        that failed, and otherwise the oldest that is not refused.
    careful: whether to refuse, with the cause "may_repeat", a turn that might do work twice. By
        default such a turn is refused if it was set aside, or is a sub-agent's.

    The other arguments are as for `resume`. Raises `RunStartRejectedError` if there is no such
    turn, or the session is not idle.
    """
    enter = functools.partial(_enter, tx, "retry", run_id, None, expect, continues_turn=True)
    options = {"checkpoint_id": checkpoint_id, "context": context, "turn_id": turn_id}
    earlier = _set_aside(tx, turn_id, careful) if checkpoint_id is None else None
    named = run_table.find(tx, turn_id or tx.head.run_id or "")
    is_last = tx.run is None or (named is not None and named.turn_id == tx.run.turn_id)
    failed = earlier or (tx.run if is_last and tx.head.status == "failed" else None)
    if failed and not run_table.find(tx, run_id or ""):  # A request that is sent again replays.
        if careful is None:  # Any other turn's risk is told by the error that its caller has had.
            careful = checkpoint_id is None and bool(earlier or failed.parent)
        if careful and (caution := repeats.caution(failed)):
            raise RunStartRejectedError(caution, cause="may_repeat")
    if earlier is not None:
        return enter(statuses=("completed", "failed", "interrupted"), earlier=earlier, **options)
    return enter(statuses=("failed",) if is_last else (), **options)


def _set_aside(tx: Transaction, turn_id: str | None, careful: bool | None) -> StoredRun | None:
    if turn_id is None and tx.head.status == "failed":
        return None
    named = [failed_turns.find(tx, turn_id)] if turn_id else failed_turns.set_aside(tx)
    runs = [run for run in named if run]
    if tx.caller.has_session_token:
        runs = [run for run in runs if run.caller == tx.caller.subject and not run.is_an_alarm_s]
    allowed = (run for run in runs if careful is False or not repeats.caution(run))
    return next(allowed, runs[0] if runs else None)


def abandon(tx: Transaction, run_id: Name) -> Abandoned:
    """Make sure that the input sent with `run_id` never starts, unless it has already.

    Use it when you cannot tell whether an `execute` arrived, or to withdraw a queued input. If the
    run has started, the answer holds it, and it is not stopped.
    """
    if run := run_table.find(tx, run_id):
        return Abandoned(False, run.public())
    if is_alarm_s_run_id(run_id) and tx.caller.agent is not None:
        raise ForbiddenError("This token cannot withdraw an alarm's input.", cause="scope")
    if (queued := queue.find(tx, run_id)) is not None:
        queue.remove(tx, run_id)
        spending.add_beside_a_turn(tx, queued.usage)
        tx.emit(InputWithdrawn(turn_id=run_id))
    tx.write("INSERT OR IGNORE INTO _ck_tombstones VALUES (?)", run_id)
    return Abandoned(True, None)


def _enter(
    tx: Transaction,
    kind: EntryKind,
    run_id: str | None,
    input: Input | None,
    expect: Expect | None,
    client_tools: ClientTools | None = None,
    traceparent: str | None = None,
    turn_id: str | None = None,
    earlier: StoredRun | None = None,
    **options: Any,
) -> Started:
    if run_id and is_alarm_s_run_id(run_id):
        raise InvalidRequestError(
            f"The run id {run_id!r} is of the kind kept for alarms. Use another."
        )
    input, files = take_files(input)
    messages = messages_from(input)
    # Only what the caller sent, with defaults left out, so that a replay matches in any release.
    # The context is not part of it, since it often holds a time or a request's id.
    sent = [options.get(name) for name in ("agent", "on_busy", "owner", "checkpoint_id")]
    sent += [each for each in (client_tools, turn_id) if each]
    # A front end's own notes on a message may differ from one attempt to the next.
    said = [codec.decode(codec.pack(message)) for message in messages]
    for fields in said:
        fields.pop("source_data", None)
    digest = codec.digest(kind, said, expect or {}, sent)
    caller, claims = tx.caller.subject, tx.caller.claims
    if (run := earlier or tx.run) and options.get("continues_turn"):
        options |= {"agent": run.agent, "retries": run.id} if earlier else {}
        if not (tx.caller.has_session_token or (messages and caller is not None)):
            caller, claims = run.caller, run.claims  # An operator acts for the turn's own caller.
    entry = Entry(
        run_id=run_id or tx.env.new_id(),
        kind=kind,
        digest=digest,
        messages=messages,
        files=files,
        expect=dict(expect) if expect else None,
        caller=caller,
        claims=claims,
        traceparent=traceparent or tx.caller.traceparent,
        client_tools=tuple(map(dict, client_tools or ())),
        **options,
    )
    return start_run(tx, entry)
