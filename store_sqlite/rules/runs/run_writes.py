"""A run's own writes. Each passes the fence first."""

from typing import Any

import attrs
import msgspec
from msgspec.structs import replace

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.cells import failures, methods
from cellkeep.store_sqlite.cells.frames import Origin
from cellkeep.store_sqlite.rules import state, telemetry_spans, work_notes
from cellkeep.store_sqlite.rules.runs import endings, handoffs, run_table, screening, usage_log
from cellkeep.store_sqlite.rules.runs.fence import fence
from cellkeep.store_sqlite.rules.runs.run_start import start_queued
from cellkeep.store_sqlite.rules.transcript import message_log, tool_calls
from cellkeep.store_sqlite.rules.waits import alarms, journal, suspension, wait_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    StaleStateError,
    StepCommitConflictError,
)
from cellkeep.store_sqlite.values.events import CustomEvent
from cellkeep.store_sqlite.values.records import (
    Alarm,
    Failure,
    Message,
    Outcome,
    failure_of,
)
from cellkeep.store_sqlite.values.state.states import Change
from cellkeep.store_sqlite.values.stored import (
    RUN_AT_ONCE,
    CallEnding,
    OpenCall,
    Plan,
    StoredRun,
    Written,
)
from cellkeep.store_sqlite.values.work_notes import WorkNote, raised_by

_MOST_CUT_OFFS = 2
_CUT_OFF = (
    "Not executed, because your reply reached its token limit before it was complete."
    " Make the call again, with fewer calls at once or shorter arguments."
)


class Effects(msgspec.Struct):
    """What a tool asked for. It lands with the tool's result, or not at all."""

    state_changes: list[Change] = msgspec.field(default_factory=list)
    # `None` cancels the alarm of that name.
    alarms: dict[str, Alarm | None] = msgspec.field(default_factory=dict)
    # A workflow's names for these changes, by which a replay knows that they have landed.
    marks: list[str] = msgspec.field(default_factory=list)
    # The events of a step that went on after a stop.
    events: list[tuple[str, Any]] = msgspec.field(default_factory=list)
    # As `CallEnding.exact`.
    exact: tuple[str, Any] | None = None
    # The alarms that were cancelled, even if they were then set again.
    cancelled: tuple[str, ...] = ()

    def cancel_alarm(self, name: str) -> None:
        self.alarms[name], self.cancelled = None, (*self.cancelled, name)

    def __add__(self, later: "Effects") -> "Effects":
        return Effects(
            self.state_changes + later.state_changes,
            self.alarms | later.alarms,
            self.marks + later.marks,
            self.events + later.events,
            later.exact,
            self.cancelled + later.cancelled,
        )


def record_calls(
    tx: Transaction, run_id: str, written: Written, plans: list[Plan]
) -> list[OpenCall]:
    """Store a model's message and open its calls."""
    _, opened = _open_calls(tx, fence(tx.run, run_id), written, plans)
    for call in opened:
        if call.plan.refusal is not None:
            tool_calls.close(tx, call, "error", call.plan.refusal)
    if any(call.stage == "asking" for call in opened):
        endings.report_to_parent(tx)
    return [call for call in opened if call.plan.refusal is None]


def record_unfinished(tx: Transaction, run_id: str, written: Written, error: Failure) -> bool:
    """Store a reply that was cut off, filtered or refused, and run none of its calls.

    `True` means that the model should be asked again. Otherwise the run has failed with `error`.
    """
    run, message = fence(tx.run, run_id), written.message
    is_cut_off = message.finish_reason == "length" and bool(message.tool_calls)
    if message.text or message.tool_calls or written.files:
        run, opened = _open_calls(tx, run, written, [RUN_AT_ONCE] * len(message.tool_calls))
        stopped = f"Not executed, because the provider stopped the reply ({message.finish_reason})."
        for call in opened:
            tool_calls.close(tx, call, "not_executed", _CUT_OFF if is_cut_off else stopped)
        if not opened:
            message_log.checkpoint(tx, "step")
    else:
        run = _with_ending(tx, run, written)
    if is_cut_off and run.cut_offs <= _MOST_CUT_OFFS:
        return True
    end(tx, run, "failed", error)
    return False


def record_result(
    tx: Transaction, run_id: str, call: OpenCall, outcome: Outcome, result: Any, effects: Effects
) -> None:
    """Store a tool's result with its effects. If they are refused, the run fails after it."""
    run = with_progress(tx, fence(tx.run, run_id))
    if _was_withdrawn(tx, call):
        return
    refusal = apply(tx, run, effects)
    if effects.exact is not None and call.plan.path is not None:
        wait_table.change(tx, call.plan.path, exact=effects.exact)
    tool_calls.close(tx, call, outcome, result)
    if call.plan.handoff is not None and outcome == "ok" and refusal is None:
        handoffs.give(tx, fence(tx.run, run_id), call.plan.handoff)
    if refusal is not None:
        end(tx, run, "failed", refusal)


def call_method(tx: Transaction, run_id: str, call: OpenCall, method: str) -> CallEnding:
    """Run a tool that is a cell's method, and store its result in the same commit."""
    run = fence(tx.run, run_id)
    if _was_withdrawn(tx, call):
        return CallEnding("not_executed", "The run cancelled the call.")
    span = telemetry_spans.span_of(tx, call)
    origin = Origin(
        subject=run.caller,
        claims=run.claims,
        context=run.context,
        run_id=run_id,
        call_id=call.id,
        traceparent=span.id if span else None,
        is_typed=call.plan.path is not None and run.keeps_types,
    )
    try:
        result, _ = methods.call(tx, methods.find(tx, method), call.arguments, origin)
        ending = CallEnding("ok", result.json)
        if result.exact is not None and call.plan.path is not None:
            wait_table.change(tx, call.plan.path, exact=(codec.digest(result.json), result.exact))
    except methods.REFUSALS as error:
        ending = CallEnding("error", failures.for_session_tokens(error).message)
        note = WorkNote("tool", call.id, ended_at=tx.now, outcome="error", raised=raised_by(error))
        work_notes.store(tx, run_id, [note])
    if call.plan.is_wrapped:
        tool_calls.save(tx, replace(call, ending=ending))
    else:
        record_result(tx, run_id, call, ending.outcome, ending.result, Effects())
    return ending


def hand_over(tx: Transaction, run_id: str, call: OpenCall) -> None:
    """Pass a call that middleware has let through to its sub-agent, or to the client."""
    run = fence(tx.run, run_id)
    if not _was_withdrawn(tx, call):
        tool_calls.hand_over(tx, run, call)
        if call.plan.path is not None:
            wait_table.set_ready(tx, call.plan.path, False)
        if call.plan.client:
            endings.report_to_parent(tx)


def advance(tx: Transaction, run_id: str) -> list[OpenCall] | None:
    """Say which calls to run now. If the step must wait instead, suspend and return `None`."""
    run = fence(tx.run, run_id)
    wait_table.remove_all(tx)  # There are some only if the agent was a workflow when it began.
    if run.continues is not None:
        mirrored = [call for call in tool_calls.open_calls(tx) if call.plan.is_mirrored]
        tool_calls.give_up(tx, "the agent's code has changed", mirrored)
    for call in suspension.ready_calls(tx):
        if call.stage == "approved":
            tool_calls.start(tx, run, call)
    if suspension.can_go_on(tx):
        return suspension.ready_calls(tx)
    endings.suspend(tx, run)
    return None


def record_correction(tx: Transaction, run_id: str, written: Written, correction: Message) -> None:
    """Store a reply that missed the output type, and the request to try again."""
    run_table.save(tx, _with_reply(tx, fence(tx.run, run_id), written))
    message_log.append(tx, correction)
    message_log.checkpoint(tx, "step")


def record_text(tx: Transaction, run_id: str, written: Written) -> None:
    """Store a message that does not end the run."""
    run_table.save(tx, _with_reply(tx, fence(tx.run, run_id), written))
    if not tx.value("SELECT 1 FROM _ck_open_calls LIMIT 1"):
        message_log.checkpoint(tx, "step")


def emit(
    tx: Transaction, run_id: str, name: str, data: Any, call_id: str | None, mark: str | None
) -> None:
    fence(tx.run, run_id)
    tx.emit(CustomEvent(run_id=run_id, name=name, data=data, call_id=call_id))
    if mark is not None:
        journal.add_marks(tx, [mark])


def complete(
    tx: Transaction,
    run_id: str,
    written: Written | None,
    output: Any = None,
    effects: Effects | None = None,
) -> None:
    """Store the last message and end the run. `output` is the turn's result, as JSON."""
    run = fence(tx.run, run_id)
    if (refusal := apply(tx, run, effects or Effects())) is not None:
        end(tx, run, "failed", refusal)
        return
    if written is not None:
        run = _with_reply(tx, run, written)
    message_log.checkpoint(tx, "step")
    end(tx, run_table.without_what_was_lent(replace(run, output=output)), "completed", None)


def fail(tx: Transaction, run_id: str, error: Failure) -> None:
    end(tx, fence(tx.run, run_id), "failed", error)


def end(tx: Transaction, run: StoredRun, status: endings.Ending, error: Failure | None) -> None:
    endings.end(tx, run, status, error)
    start_queued(tx)


def _open_calls(
    tx: Transaction, run: StoredRun, written: Written, plans: list[Plan]
) -> tuple[StoredRun, list[OpenCall]]:
    message = written.message
    made = [attrs.evolve(c, id=message_log.unique_call_id(tx, c.id)) for c in message.tool_calls]
    if tuple(made) != message.tool_calls:
        written = replace(written, message=attrs.evolve(message, tool_calls=tuple(made)))
    run = run_table.save(tx, _with_reply(tx, run, written))
    return run, [
        tool_calls.open_call(tx, run, message.id, call, plan)
        for call, plan in zip(made, plans, strict=True)
    ]


def _with_reply(tx: Transaction, run: StoredRun, written: Written) -> StoredRun:
    if written.repair is not None:
        tx.emit(written.repair)
    for artifact, data in written.files:
        artifacts.attach(tx, artifact, data)
    return _with_ending(
        tx,
        run,
        written,
        reply_seq=message_log.append(tx, message_log.with_artifacts(tx, written.message)),
        omissions=written.omissions,
        steps=run.steps + 1,
        recoveries=0,
    )


def _with_ending(tx: Transaction, run: StoredRun, written: Written, **changes: Any) -> StoredRun:
    message = written.message
    if message.usage and not written.has_record:
        usage_log.add_unrecorded(tx, run.agent, message.usage)
        changes["usage"] = run.usage + message.usage
    return replace(
        run,
        finish_reason=message.finish_reason,
        cut_offs=run.cut_offs + 1 if message.finish_reason == "length" else 0,
        **changes,
    )


def _was_withdrawn(tx: Transaction, call: OpenCall) -> bool:
    """A workflow may cancel one call and go on, while a tool that ignores this finishes."""
    return call.plan.path is not None and tool_calls.find(tx, call.id) is None


def with_progress(tx: Transaction, run: StoredRun) -> StoredRun:
    return run_table.save(tx, replace(run, recoveries=0)) if run.recoveries else run


def apply(tx: Transaction, run: StoredRun, effects: Effects) -> Failure | None:
    """Apply all of the effects, or give the reason why none was."""
    if not (effects.state_changes or effects.alarms or effects.events):
        return None
    try:
        if effects.alarms:
            alarms.check_room(tx, {name for name, alarm in effects.alarms.items() if alarm})
        changed = {
            name: alarm and screening.screened_alarm(tx, attrs.evolve(alarm, agent=run.agent), run)
            for name, alarm in effects.alarms.items()
        }
        state.apply_changes(tx, effects.state_changes, run.id)
    except StaleStateError as error:
        return failure_of(StepCommitConflictError(f"save_state was stale. {error.message}"))
    except CellkeepError as error:
        return failure_of(error)
    for name, alarm in changed.items():
        if alarm is None or name in effects.cancelled:
            alarms.remove(tx, name, run.id)
        if alarm is not None:
            alarms.put(tx, alarm, run.id)
    for name, data in effects.events:
        tx.emit(CustomEvent(run_id=run.id, name=name, data=data))
    return None
