"""Tool calls, from the message that makes them to their one result."""

from typing import Any, Literal

from msgspec.structs import replace

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.rules import telemetry_spans
from cellkeep.store_sqlite.rules.delivery import outbox
from cellkeep.store_sqlite.rules.transcript import message_log, pending_calls
from cellkeep.store_sqlite.rules.waits import journal, wait_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.events import ChildFinished, ChildStarted
from cellkeep.store_sqlite.values.records import (
    Message,
    Outcome,
    Part,
    PendingCall,
    RunStatus,
    ToolCall,
)
from cellkeep.store_sqlite.values.session_ids import child_id
from cellkeep.store_sqlite.values.stored import (
    CallEnding,
    Envelope,
    OpenCall,
    Parent,
    Plan,
    StoredRun,
)


def find(tx: Transaction, call_id: str) -> OpenCall | None:
    return tx.one(OpenCall, "SELECT body FROM _ck_open_calls WHERE id = ?", call_id)


def open_calls(tx: Transaction) -> list[OpenCall]:
    return tx.all(OpenCall, "SELECT body FROM _ck_open_calls ORDER BY rowid")


def is_a_tool_running(tx: Transaction) -> bool:
    """Whether stopping the run now would leave a call's outcome unknown."""
    started = (call for call in open_calls(tx) if call.stage == "started" and call.ending is None)
    return any(call.may_have_happened for call in started)


def save(tx: Transaction, call: OpenCall) -> OpenCall:
    tx.write(
        "INSERT INTO _ck_open_calls VALUES (?1, ?2, ?3)"
        " ON CONFLICT DO UPDATE SET child = ?2, body = ?3",
        call.id,
        call.child,
        codec.pack(call),
    )
    tx.has_changed_outlook |= call.child is not None
    return call


def open_call(
    tx: Transaction, run: StoredRun, message_id: str, made: ToolCall, plan: Plan
) -> OpenCall:
    call = OpenCall(
        id=made.id,
        name=made.name,
        arguments=made.arguments,
        key=plan.key or codec.digest(tx.head.id, message_id, made.id),
        plan=plan,
        stage="asking",
        opened_at=tx.now if run.span else None,
    )
    if plan.is_mirrored:
        return save(tx, replace(call, stage="planned"))
    return ask(tx, call, "approval") if plan.approval else start(tx, run, call)


def start(tx: Transaction, run: StoredRun, call: OpenCall) -> OpenCall:
    """Make a call runnable. From this commit on it may have had its effect."""
    if (call.plan.child or call.plan.client) and not call.plan.is_wrapped:
        return hand_over(tx, run, call)
    return save(tx, replace(call, stage="started", started_by=run.id))


def hand_over(tx: Transaction, run: StoredRun, call: OpenCall) -> OpenCall:
    """Leave a call to its sub-agent, or to the client. `settle` takes what they give."""
    if (agent := call.plan.child) is None:
        return ask(tx, call, "client_tool")
    # Both ids derive from the call, so a repeated spawn is a replay.
    first = call.key
    if (path := call.plan.path) is not None:
        first = journal.first_key_for(tx, path, [agent, call.arguments], call.key)
    call, child = replace(call, goes_on=first != call.key), child_id(tx.head.id, first)
    post_spawn(tx, run, call, child)
    tx.write("INSERT OR IGNORE INTO _ck_children (id) VALUES (?)", child)
    tx.emit(ChildStarted(run_id=run.id, call_id=call.id, child=child, agent=agent))
    return save(tx, replace(call, stage="delegated", child=child))


def ask(
    tx: Transaction,
    call: OpenCall,
    kind: Literal["approval", "client_tool"],
    *,
    is_guarded: bool = False,
) -> OpenCall:
    timeout = call.plan.answer_timeout
    pending = PendingCall(
        call_id=call.id,
        kind=kind,
        name=call.name,
        arguments=call.arguments,
        deadline=None if timeout is None else tx.now + timeout,
    )
    pending_calls.ask(tx, pending, is_guarded=is_guarded)
    return save(tx, replace(call, stage="asking"))


def settle(tx: Transaction, call: OpenCall, outcome: Outcome, result: Any) -> None:
    """Take a sub-agent's or a client's result. If middleware must see it, the run closes it."""
    if not call.plan.is_wrapped:
        close(tx, call, outcome, result)
        return
    save(tx, replace(call, stage="started", child=None, ending=CallEnding(outcome, result)))
    if call.plan.path is not None:
        wait_table.set_ready(tx, call.plan.path)


def post_spawn(tx: Transaction, run: StoredRun, call: OpenCall, child: str) -> None:
    depth = run.parent.depth + 1 if run.parent else 1
    body = {
        "run_id": call.key,
        "agent": call.plan.child,
        "input": call.arguments["input"],
        "caller": run.caller,
        "claims": run.claims,
        "context": run.context,
        "parent": Parent(
            session_id=tx.head.id,
            call_id=call.id,
            depth=depth,
            run_id=run.id,
            is_wrapped=call.plan.is_wrapped,
            is_a_workflow=call.plan.path is not None,
            budget=call.plan.budget,
            accounts=call.plan.accounts,
        ),
    }
    # Unless the parent's middleware has changed the input since.
    if (screened := call.plan.screened) and screened.text == body["input"]:
        body["screened"] = screened
    if call.goes_on:
        body["goes_on"] = True
    if span := telemetry_spans.span_of(tx, call):
        body["traceparent"] = span.id
    outbox.post(tx, Envelope(to=child, kind="spawn", body=body))


def close(tx: Transaction, call: OpenCall, outcome: Outcome, result: Any) -> None:
    """Record a call's result. The step's last result brings a checkpoint."""
    tx.write("DELETE FROM _ck_open_calls WHERE id = ?", call.id)
    parts = []
    if isinstance(result, artifacts.ResultWithFiles):
        for artifact, data in result.files:
            parts.append(Part(type="file", artifact_id=artifacts.attach(tx, artifact, data).id))
        result = result.value
    result, artifact_id = artifacts.spill(tx, call.name, result)
    message = Message(
        id=tx.env.new_id(),
        role="tool",
        run_id=tx.head.run_id,
        parts=tuple(parts),
        call_id=call.id,
        name=call.name,
        result=result,
        outcome=outcome,
        artifact_id=artifact_id,
    )
    message_log.append(tx, message_log.with_artifacts(tx, message))
    telemetry_spans.tool_ended(tx, call, message)
    if call.plan.path is not None:
        wait_table.end_call(tx, call.plan.path, CallEnding(outcome, result, artifact_id))
    if not tx.value("SELECT 1 FROM _ck_open_calls LIMIT 1"):
        message_log.checkpoint(tx, "step")


def announce_child_finished(tx: Transaction, call: OpenCall, status: RunStatus) -> None:
    assert call.child is not None
    tx.emit(ChildFinished(run_id=tx.head.run_id, call_id=call.id, child=call.child, status=status))


def give_up(tx: Transaction, why: str, only: list[OpenCall] | None = None) -> None:
    """Give each open call a result and stop its child, so the transcript stays valid."""
    unanswered = open_calls(tx) if only is None else only
    askers = {call.child or call.id for call in unanswered}
    for question in pending_calls.open_questions(tx) if unanswered else ():
        if only is None or (question.pending.child or question.pending.call_id) in askers:
            pending_calls.close(tx, question, "withdrawn")
    if children := [call.child for call in unanswered if call.child]:
        outbox.recall_spawns(tx, children)
    for call in unanswered:
        if call.child is not None:
            turn_id = None if call.goes_on else call.key
            outbox.post(tx, Envelope(to=call.child, kind="stop", body={"turn_id": turn_id}))
            announce_child_finished(tx, call, "interrupted")
        outcome, result = cut_off(call, why)
        close(tx, call, outcome, result)
        if outcome == "not_executed" and call.plan.path is not None:
            wait_table.remove(tx, call.plan.path)  # So a resumed run makes the call anew.


def cut_off(call: OpenCall, why: str) -> tuple[Outcome, str]:
    """What the model is told of a call that will get no result of its own."""
    if call.plan.is_method and call.ending is not None:
        withheld = f"The call ended, but middleware had not passed its result on when {why}."
        return call.ending.outcome, withheld
    if call.may_have_happened:
        return "unknown", f"Cut off because {why}. It may or may not have happened."
    return "not_executed", f"Not executed, because {why}."
