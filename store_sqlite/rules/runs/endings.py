"""How a run closes: its calls, its last message, its status and its event, in one commit."""

from typing import Literal

from msgspec.structs import replace

from cellkeep.store_sqlite.rules import telemetry_spans, work_notes
from cellkeep.store_sqlite.rules.delivery import hooks, outbox
from cellkeep.store_sqlite.rules.runs import run_table, spending
from cellkeep.store_sqlite.rules.transcript import (
    message_log,
    model_calls,
    pending_calls,
    tool_calls,
)
from cellkeep.store_sqlite.rules.waits import journal, wait_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.events import RunFinished, RunTerminated, StatusChanged
from cellkeep.store_sqlite.values.records import Failure, Message
from cellkeep.store_sqlite.values.stored import Entry, Envelope, StoredRun

Ending = Literal["completed", "failed", "interrupted"]
# The names of the tools and steps that have, or may have, had their effect.
_DONE = """SELECT DISTINCT
    coalesce(json_extract(body, '$.message.name'), json_extract(body, '$.name'))
    FROM _ck_events WHERE seq > ? AND (json_extract(body, '$.type') = 'step_recorded'
    OR json_extract(body, '$.message.outcome') IN ('ok', 'unknown')) LIMIT 20"""


def end(tx: Transaction, run: StoredRun, status: Ending, error: Failure | None = None) -> StoredRun:
    """End a live run for good."""
    if status != "completed":
        tool_calls.give_up(
            tx, "the run was stopped" if status == "interrupted" else "the run failed"
        )
    run_table.set_session_status(tx, status)
    ended = replace(run_table.with_status(run, status), error=error, ended_at=tx.now)
    if run.parent is not None:  # Its parent takes this ending as its result.
        ended = run_table.without_what_was_lent(ended)
    telemetry_spans.turn_ended(tx, ended)
    if run.status == "running":
        closing = RunFinished(run_id=run.id, status=status, error=error, usage=run.usage)
        return _close(tx, replace(ended, end_seq=tx.emit(closing)))
    # A suspended run has had its closing event and its hook.
    seq = tx.emit(StatusChanged(status=status, version=tx.head.version))
    run_table.save(tx, ended := replace(ended, end_seq=seq))
    report_to_parent(tx)
    return ended


def stop(
    tx: Transaction, run: StoredRun, status: Ending, error: Failure | None = None
) -> StoredRun:
    """End a run from outside, keeping the text that subscribers have seen."""
    draft, run = tx.draft, _with_its_records(tx, run)
    if draft is not None and draft.run_id == run.id and draft.text:
        message = Message(
            id=draft.message_id, role="assistant", run_id=run.id, text=draft.text, interrupted=True
        )
        run = replace(run, reply_seq=message_log.append(tx, message), finish_reason=None)
        message_log.checkpoint(tx, "step")
        journal.add_marks(tx, draft.marks)
    return end(tx, run, status, error)


def suspend(tx: Transaction, run: StoredRun) -> None:
    run_table.set_session_status(tx, "paused")
    _close(tx, _suspended(tx, run))


def step_aside(tx: Transaction, run: StoredRun) -> None:
    """Suspend a run that this same commit continues. Nothing waits, so no hook hears of it."""
    run_table.save(tx, _suspended(tx, run))


def _suspended(tx: Transaction, run: StoredRun) -> StoredRun:
    seq = tx.emit(RunFinished(run_id=run.id, status="suspended", usage=run.usage))
    return replace(run_table.with_status(run, "suspended"), end_seq=seq, ended_at=tx.now)


def give_way(tx: Transaction, run: StoredRun, winner: Entry, goes_on: bool) -> None:
    """Close the live run that `winner` replaces or continues."""
    if not goes_on:
        tool_calls.give_up(tx, "a newer run took the session")
        run = _with_its_records(tx, run)
        telemetry_spans.turn_ended(tx, run_table.with_status(run, "superseded"))
    if run.status == "suspended":
        run_table.save(tx, run_table.with_status(run, "continued" if goes_on else "superseded"))
    else:
        seq = tx.emit(
            RunTerminated(
                run_id=run.id,
                reason="recovered" if winner.kind == "recover" else "superseded",
                by=winner.run_id,
            )
        )
        ended = replace(run_table.with_status(run, "superseded"), end_seq=seq, ended_at=tx.now)
        run_table.save(tx, ended)
        if not goes_on:
            hooks.owe(tx, ended)
    if not goes_on:
        report_to_parent(tx)


def _with_its_records(tx: Transaction, run: StoredRun) -> StoredRun:
    if tx.draft is None or tx.draft.run_id != run.id:
        return run
    if tx.draft.has_lost_its_task:
        return spending.add_lost_call(tx, run)
    work_notes.store(tx, run.id, tx.draft.work_notes)
    counted = model_calls.store(tx, run, tx.draft.model_calls)
    return run if counted is run else run_table.save(tx, counted)


def _close(tx: Transaction, run: StoredRun) -> StoredRun:
    run_table.save(tx, run)
    hooks.owe(tx, run)
    report_to_parent(tx)
    return run


def report_to_parent(tx: Transaction) -> None:
    """Tell a sub-agent's parent where the turn stands: its result, or what it waits for."""
    run = tx.run
    if run is None or run.parent is None:
        return
    asked = pending_calls.open_questions(tx)
    body: dict[str, object] = {
        "call_id": run.parent.call_id,
        "run_id": run.parent.run_id,
        "child": tx.head.id,
        "pending": [question.pending for question in asked],
        "guarded": [question.pending.call_id for question in asked if question.is_guarded],
        "result": None if run.live else run_table.result_of(tx, run),
    }
    if asked and has_a_workflow(tx):
        body["has_a_workflow"] = True
    if run.status == "failed":
        body["done"] = tx.values(_DONE, (run_table.find(tx, run.turn_id) or run).start_seq)
    outbox.post(tx, Envelope(to=run.parent.session_id, kind="report", body=body))


def has_a_workflow(tx: Transaction) -> bool:
    """Whether one waits in this session, or in that of a sub-agent."""
    return wait_table.any_is_open(tx) or any(
        call.has_a_workflow for call in tool_calls.open_calls(tx)
    )
