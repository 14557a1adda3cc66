"""A workflow's writes about its steps, waits and calls. Each passes the fence first."""

from collections.abc import Callable, Container
from typing import Any, TypeVar

import attrs
from msgspec.structs import replace

from cellkeep.store_sqlite.rules import state, telemetry_spans
from cellkeep.store_sqlite.rules.runs import endings, run_table, run_writes
from cellkeep.store_sqlite.rules.runs.fence import fence
from cellkeep.store_sqlite.rules.runs.run_writes import Effects
from cellkeep.store_sqlite.rules.transcript import pending_calls, tool_calls
from cellkeep.store_sqlite.rules.waits import journal, suspension, wait_table
from cellkeep.store_sqlite.rules.waits.journal import Journal, Record
from cellkeep.store_sqlite.rules.waits.wait_table import Ready
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.events import StatusChanged, StepRecorded, WaitEnded, WaitStarted
from cellkeep.store_sqlite.values.records import Failure
from cellkeep.store_sqlite.values.state.states import State
from cellkeep.store_sqlite.values.stored import (
    CallEnding,
    OpenCall,
    OpenWait,
    Plan,
    StoredRun,
    Written,
)

T = TypeVar("T")


@attrs.frozen
class Unstored:
    """What the function has read and written since its last commit."""

    effects: Effects = attrs.Factory(Effects)
    reads: dict[str, str] = attrs.Factory(dict)
    written: Written | None = None


def take_up_journal(tx: Transaction, run_id: str) -> Journal:
    run = fence(tx.run, run_id)
    of_a_model = [call for call in tool_calls.open_calls(tx) if call.plan.path is None]
    tool_calls.give_up(tx, "the agent's code has changed", of_a_model)
    return journal.read(tx, run)


def with_state(
    tx: Transaction, run_id: str, rule: Callable[..., T], *arguments: Any
) -> tuple[T, State, int]:
    """A rule's answer, with the state and the version that it leaves."""
    return rule(tx, run_id, *arguments), state.current(tx), tx.head.version


def begin_step(tx: Transaction, run_id: str, unstored: Unstored, step: OpenWait) -> Any:
    """Note that a step is about to run. Give its late result, if it has one."""
    if not _store(tx, fence(tx.run, run_id), unstored):
        return None
    if (known := wait_table.find(tx, step.path)) is None:
        wait_table.add(tx, step)
    elif "late" in known.note and known.note.get("arguments") == step.note.get("arguments"):
        return known.note["late"]
    else:
        wait_table.change(tx, step.path, note=step.note)
    return None


def begin(tx: Transaction, run_id: str, unstored: Unstored, wait: OpenWait) -> None:
    if _store(tx, note_progress(tx, run_id), unstored):
        tx.emit(WaitStarted(run_id=run_id, kind=wait.kind, name=wait.name, until=wait.due))
        wait_table.add(tx, wait)


def begin_call(
    tx: Transaction, run_id: str, unstored: Unstored, wait: OpenWait, plan: Plan
) -> None:
    """`unstored.written` is the message that makes the call."""
    assert unstored.written is not None
    if _store(tx, note_progress(tx, run_id), attrs.evolve(unstored, written=None)):
        wait_table.add(tx, wait)
        for call in run_writes.record_calls(tx, run_id, unstored.written, [plan]):
            wait_table.change(tx, wait.path, call_id=call.id)


def advance_call(tx: Transaction, run_id: str, path: str) -> CallEnding | OpenCall:
    """Start the call if it has been approved. Give the call, or its ending if it has one."""
    run, wait = fence(tx.run, run_id), wait_table.find(tx, path)
    assert wait is not None
    if (call := _call_of(tx, wait)) is None:
        assert wait.ending is not None
        return wait.ending
    if call.stage == "approved":
        call = tool_calls.start(tx, run, call)
        wait_table.set_ready(tx, path, False)
    return call


def note_blocked(tx: Transaction, run_id: str) -> None:
    """A task that waits on an event keeps the run awake. Its caller must still get to answer."""
    run = fence(tx.run, run_id)
    if any(each.seq > run.blocked_seq for each in pending_calls.open_questions(tx)):
        seq = tx.emit(StatusChanged(status=tx.head.status, version=tx.head.version))
        run_table.save(tx, replace(run, blocked_seq=seq))


def first_ready(tx: Transaction, run_id: str, among: Container[str]) -> Ready | None:
    fence(tx.run, run_id)
    return wait_table.first_ready(tx, among)


def note_backoff_ended(tx: Transaction, run_id: str, path: str) -> None:
    """Its row stays until the step ends, because it counts the failures."""
    fence(tx.run, run_id)
    if (wait := wait_table.find(tx, path)) is not None and not wait.is_over:
        tx.emit(WaitEnded(run_id=run_id, kind="time", name=wait.name, by="time"))
        wait_table.change(tx, path, is_over=True)


def record_end(
    tx: Transaction,
    run_id: str,
    unstored: Unstored,
    path: str,
    name: str | None,
    ended: Record,
    own: Effects | None,
) -> None:
    """`record`, for what may have an open wait."""
    fence(tx.run, run_id)
    record(tx, run_id, unstored, path, name, _close_wait(tx, run_id, path, ended), own)


def record(
    tx: Transaction,
    run_id: str,
    unstored: Unstored,
    path: str,
    name: str | None,
    record: Record,
    own: Effects | None,
) -> None:
    """Store how an operation ended. A wait has no `name`, and only a success has `own` effects.

    A failure is stored too, since the run may catch it, and a replay must then go the same way.
    """
    run = fence(tx.run, run_id)
    if own is not None:
        run = run_writes.with_progress(tx, run)
    if (refusal := _land(tx, run, unstored.effects + (own or Effects()))) is not None:
        _land(tx, run, unstored.effects)  # If only the step's own were refused.
        record = attrs.evolve(record, note=record.note | {"refused": True})
    if name is not None:
        if own is not None:
            tx.emit(StepRecorded(run_id=run_id, name=name))
        telemetry_spans.step_ended(tx, name, record)
    journal.add_reads(tx, unstored.reads.items())
    journal.add(tx, path, record)
    if refusal is not None:
        run_writes.end(tx, run, "failed", refusal)


def _close_wait(tx: Transaction, run_id: str, path: str, record: Record) -> Record:
    wait = wait_table.find(tx, path)
    if wait is not None and (record.outcome == "timed out" or _call_of(tx, wait)):
        if (ending := _withdraw(tx, wait, "the run cancelled it")) is not None:
            record = attrs.evolve(record, note=record.note | _had_started(ending))
    elif wait is not None:
        if wait.kind != "call" and not wait.is_over:
            by = "signal" if wait.kind == "signal" and record.outcome == "returned" else "time"
            tx.emit(WaitEnded(run_id=run_id, kind=wait.kind, name=wait.name, by=by))
        if wait.ending is not None and wait.ending.outcome == "unknown":
            record = attrs.evolve(record, note=record.note | {"had_started": True})
        wait_table.remove(tx, path, has_read_its_signal=record.outcome == "returned")
    return record


def suspend(tx: Transaction, run_id: str, unstored: Unstored, attended: set[str]) -> None:
    """Every task of the run waits, at the paths `attended`. A wait may be ready even so."""
    if _store(tx, note_progress(tx, run_id), unstored):
        late = [wait.path for wait in wait_table.all_open(tx) if "late" in wait.note]
        _withdraw_all_but(tx, {*attended, *late})
        if not suspension.can_go_on(tx):
            endings.suspend(tx, fence(tx.run, run_id))


def complete(
    tx: Transaction, run_id: str, written: Written | None, output: object, effects: Effects
) -> None:
    fence(tx.run, run_id)
    _withdraw_all_but(tx, ())
    run_writes.complete(tx, run_id, written, output, effects)


def before_failing(tx: Transaction, run_id: str, unstored: Unstored, blamed: set[str]) -> None:
    """If the writes are refused, the run's own error is still the one to report."""
    _land(tx, fence(tx.run, run_id), unstored.effects)
    journal.add_reads(tx, unstored.reads.items())
    journal.blame(tx, blamed)


def note_progress(tx: Transaction, run_id: str) -> StoredRun:
    return run_writes.with_progress(tx, fence(tx.run, run_id))


def _store(tx: Transaction, run: StoredRun, unstored: Unstored) -> bool:
    """`False` means that it was refused, and that the run has failed."""
    if (refusal := _land(tx, run, unstored.effects)) is not None:
        run_writes.end(tx, run, "failed", refusal)
        return False
    journal.add_reads(tx, unstored.reads.items())
    if unstored.written is not None:
        run_writes.record_text(tx, run.id, unstored.written)
    return True


def _land(tx: Transaction, run: StoredRun, effects: Effects) -> Failure | None:
    if (refusal := run_writes.apply(tx, run, effects)) is None:
        journal.add_marks(tx, effects.marks)
    return refusal


def _withdraw_all_but(tx: Transaction, attended: Container[str]) -> None:
    """A crash came just before such a wait's cancellation was stored, or the code has changed."""
    for wait in wait_table.all_open(tx):
        if wait.path in attended:
            continue
        if (ending := _withdraw(tx, wait, "the run no longer waits for it")) is not None:
            # Changed code may come for the call later, and must not run its tool again.
            note = wait.note | {"cancelled": True, **_had_started(ending)}
            journal.add(tx, wait.path, Record("timed out", None, note))
        elif tx.run is not None and tx.run.keeps_types:
            # A later wait that is just like it has the next number, and must get that in a replay.
            note = wait.note | {"cancelled": True, "optional": True}
            journal.add(tx, wait.path, Record("timed out", None, note))


def _had_started(ending: CallEnding) -> dict[str, object]:
    return {"had_started": True, "ending": codec.copy(ending)}


def _withdraw(tx: Transaction, wait: OpenWait, why: str) -> CallEnding | None:
    """Give the ending of a call that had started."""
    if (call := _call_of(tx, wait)) is not None:
        tool_calls.give_up(tx, why, [call])
        endings.report_to_parent(tx)
    elif wait.kind != "call" and not wait.is_over:
        tx.emit(WaitEnded(run_id=tx.head.run_id, kind=wait.kind, name=wait.name, by="cancellation"))
    left = wait_table.find(tx, wait.path)
    wait_table.remove(tx, wait.path)
    return left.ending if left else None


def _call_of(tx: Transaction, wait: OpenWait) -> OpenCall | None:
    return None if wait.call_id is None else tool_calls.find(tx, wait.call_id)
