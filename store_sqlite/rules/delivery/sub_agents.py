"""What a session does with an envelope from its parent or child. Each may arrive twice."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import attrs
import msgspec
from msgspec.structs import replace

from cellkeep.store_sqlite.rules import deletion
from cellkeep.store_sqlite.rules.delivery import outbox
from cellkeep.store_sqlite.rules.runs import endings, failed_turns, interrupts, run_table, spending
from cellkeep.store_sqlite.rules.runs.continuing import continue_if_ready
from cellkeep.store_sqlite.rules.runs.run_start import start_run
from cellkeep.store_sqlite.rules.transcript import answers, message_log, pending_calls, tool_calls
from cellkeep.store_sqlite.rules.waits import wait_table
from cellkeep.store_sqlite.transaction import Caller, Transaction
from cellkeep.store_sqlite.values.errors import RunStartRejectedError
from cellkeep.store_sqlite.values.records import (
    NO_USAGE,
    EntryKind,
    Failure,
    Message,
    PendingCall,
    TurnResult,
)
from cellkeep.store_sqlite.values.stored import (
    Entry,
    Envelope,
    OpenCall,
    Parent,
    Question,
    Screened,
    StoredRun,
)


def receive(tx: Transaction, envelope: Envelope) -> None:
    _HANDLERS[envelope.kind](tx, **envelope.body)


def bounce(tx: Transaction, envelope: Envelope, refusal: Failure) -> None:
    """An envelope was refused for good. A spawn leaves a call that would wait for ever."""
    if (
        envelope.kind == "spawn"
        and (call := tool_calls.find(tx, envelope.body["parent"]["call_id"]))
        and call.child
    ):
        tool_calls.announce_child_finished(tx, call, "failed")
        tool_calls.settle(
            tx, call, "error", f"The sub-agent could not start: {refusal.type}: {refusal.message}"
        )
        continue_if_ready(tx)


def resynchronise_children(tx: Transaction) -> None:
    """A parent and its child may have been copied at different moments, so ask each again."""
    for call in tool_calls.open_calls(tx):
        if call.child is not None and tx.run is not None:
            # The child's copy may be from before an answer reached it.
            tx.write("DELETE FROM _ck_questions WHERE child = ? AND NOT is_open", call.child)
            tool_calls.post_spawn(tx, tx.run, call, call.child)


def awaits(tx: Transaction, call_id: str) -> tuple[bool, Parent | None]:
    """Whether this session still waits for the call, and whose call its own turn answers."""
    call = tool_calls.find(tx, call_id)
    return call is not None and call.ending is None, tx.run.parent if tx.run else None


def _spawn(
    tx: Transaction,
    run_id: str,
    agent: str,
    input: str,
    caller: str | None,
    parent: Any,
    screened: Any = None,
    goes_on: bool = False,
    **inherited: Any,
) -> None:
    link = msgspec.convert(parent, Parent)
    message = Message(id="", role="user", text=input)
    tx.head.parent = link.session_id
    entry = Entry(
        run_id=run_id,
        kind="spawn",
        agent=agent,
        messages=(message,),
        caller=caller,
        parent=link,
        accepted=True,
        screened=screened and msgspec.convert(screened, Screened),
        **inherited,
    )
    last = tx.run
    first = run_table.find(tx, last.turn_id) if goes_on and last else None
    if last and first and first.entry == "spawn":
        _take_up(tx, last, entry, link)
    elif last and goes_on and not run_table.find(tx, run_id):
        _bring_back(tx, entry)
    elif start_run(tx, entry).replayed:
        endings.report_to_parent(tx)


def _take_up(tx: Transaction, last: StoredRun, spawn: Entry, link: Parent) -> None:
    """The turn that an earlier call began answers this one, so that its work is not done twice."""
    is_known = last.parent is not None and last.parent.call_id == link.call_id
    if is_known or last.live or last.status == "completed":
        run_table.save(tx, last if is_known else replace(last, parent=link))
        endings.report_to_parent(tx)
        return
    start_run(tx, _going_on(spawn, last, "retry" if last.status == "failed" else "resume"))


def _bring_back(tx: Transaction, spawn: Entry) -> None:
    """Another turn has run here since, such as an alarm's."""
    if (run := next((each for each in failed_turns.set_aside(tx) if each.parent), None)) is None:
        raise RunStartRejectedError(
            "Another turn has replaced the one that it began. Check what that did, and start anew.",
            cause="may_repeat",
        )
    start_run(tx, attrs.evolve(_going_on(spawn, run, "retry"), retries=run.id))


def _going_on(spawn: Entry, run: StoredRun, kind: EntryKind) -> Entry:
    return attrs.evolve(
        spawn, kind=kind, continues_turn=True, agent=run.agent, messages=(), screened=None
    )


def _stop(tx: Transaction, turn_id: str | None) -> None:
    interrupts.interrupt(tx, turn_id, reason="Its parent no longer waits for it.")


def _answer(tx: Transaction, call_id: str, answer: dict[str, Any], caller: str | None) -> None:
    tx.caller = Caller(caller)
    answers.take(tx, call_id, answer)


def _report(
    tx: Transaction,
    call_id: str,
    child: str,
    pending: Any,
    result: Any,
    run_id: str | None = None,
    guarded: Container[str] = (),
    has_a_workflow: bool = False,
    done: Sequence[str] = (),
) -> None:
    call = tool_calls.find(tx, call_id)
    ended = msgspec.convert(result, TurnResult) if result is not None else None
    if ended is not None:
        total = ended.usage if ended.total_usage == NO_USAGE else ended.total_usage
        spending.count_child(tx, run_id or (tx.head.run_id if call else None), child, total)
    if call is None or call.child != child:
        return
    if has_a_workflow != call.has_a_workflow:
        call = tool_calls.save(tx, replace(call, has_a_workflow=has_a_workflow))
    changed = _mirror_questions(tx, child, msgspec.convert(pending, list[PendingCall]), guarded)
    if ended is not None:
        _take_result(tx, call, ended, done)
    if changed or ended is not None:
        continue_if_ready(tx)


def _mirror_questions(
    tx: Transaction, child: str, pending: list[PendingCall], guarded: Container[str]
) -> bool:
    """Make this session's pending calls for `child` match the child's own."""
    seq = tx.head.seq
    unseen = {call.call_id: call for call in pending}
    for question in tx.all(Question, "SELECT body FROM _ck_questions WHERE child = ?", child):
        if unseen.pop(question.child_call_id or "", None) is None and question.closed is None:
            pending_calls.close(tx, question, "withdrawn")
    for call in unseen.values():
        call_id = message_log.unique_call_id(tx, call.call_id)
        pending_calls.ask(
            tx,
            attrs.evolve(call, call_id=call_id, child=child),
            call.call_id,
            is_guarded=call.call_id in guarded,
        )
    return tx.head.seq != seq


def _take_result(tx: Transaction, call: OpenCall, result: TurnResult, done: Sequence[str]) -> None:
    tool_calls.announce_child_finished(tx, call, result.status)
    # If it were sent again after retention had removed the child, the child would run again.
    outbox.recall_spawns(tx, [result.session_id])
    if result.status == "completed" and result.finish_reason in ("length", "filtered", "refusal"):
        warning = f"[The sub-agent's answer is incomplete ({result.finish_reason}).]"
        tool_calls.settle(tx, call, "ok", f"{result.text}\n\n{warning}")
    elif result.status == "completed":
        tool_calls.settle(tx, call, "ok", result.text if result.output is None else result.output)
    elif result.error is not None and result.error.cause != "aborted":
        said = f"The sub-agent failed: {result.error.for_everyone(result.run_id).message}"
        if done:
            said += (
                f"\nIt had already run {', '.join(done)}. Check what that did before you ask again."
            )
        if call.plan.path is not None:
            wait_table.change(tx, call.plan.path, status=result.error.status)
        tool_calls.settle(tx, call, "error", said)
    else:
        tool_calls.settle(tx, call, "unknown", "The sub-agent was stopped before it finished.")


_HANDLERS: dict[str, Callable[..., Any]] = {
    "spawn": _spawn,
    "stop": _stop,
    "answer": _answer,
    "report": _report,
    "usage": spending.count_child,
    "delete": deletion.delete,
}
