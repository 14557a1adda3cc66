"""The writes of a run whose loop is another framework's, and which mirrors it in the transcript.

The framework decides when a call runs, so a mirrored call is only `planned` until it says so. The
driver names each call by a key of its own. A write about a call that is no longer open does
nothing, so a replay may repeat it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs
from msgspec.structs import replace

from cellkeep.store_sqlite.rules.runs import endings, run_table, run_writes
from cellkeep.store_sqlite.rules.runs.fence import fence
from cellkeep.store_sqlite.rules.transcript import framework_history, pending_calls, tool_calls
from cellkeep.store_sqlite.rules.waits import journal, suspension
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.records import Message, Outcome
from cellkeep.store_sqlite.values.stored import OpenCall, Plan, Question, StoredRun, Written

Write = Callable[[Transaction], object]


@attrs.frozen
class Unfinished:
    """What earlier runs of the turn left.

    `origin` is the newest run that a caller started, and `last_cause` says why the one before it
    failed. `questions` are those of the open calls.
    """

    origin: StoredRun
    last_cause: str | None
    records: dict[str, Any]
    open_calls: list[OpenCall]
    questions: dict[str, Question]


def take_up(tx: Transaction, run_id: str) -> Unfinished:
    origin = run = fence(tx.run, run_id)
    if run.continues is None:
        return Unfinished(run, None, {}, [], {})
    journal.check_is_no_workflow_s(tx)
    while (before := run_table.find(tx, origin.continues or "")) and origin.entry in (
        "continue",
        "recover",
    ):
        origin = before
    foreign = [call for call in tool_calls.open_calls(tx) if not call.plan.is_mirrored]
    tool_calls.give_up(tx, "the agent's code has changed", foreign)
    own = tool_calls.open_calls(tx)
    return Unfinished(
        origin,
        before.error.cause if before and before.error else None,
        {path: record.result for path, record in journal.read(tx, run).records.items()},
        own,
        {call.id: asked for call in own if (asked := pending_calls.find(tx, call.id))},
    )


def apply(
    tx: Transaction,
    run_id: str,
    writes: Sequence[Write],
    rows: Sequence[framework_history.Row],
    ending: Write | None,
) -> None:
    """One commit. Rows that come with no message belong to the next one."""
    fence(tx.run, run_id)
    count = tx.head.message_count
    for write in writes:
        write(tx)
    if rows:
        framework_history.add(tx, rows, max(tx.head.message_count, count + 1))
    if ending is not None:
        ending(tx)


def record(tx: Transaction, path: str, value: Any) -> None:
    journal.add(tx, path, journal.Record("returned", value, {}))


def note_progress(tx: Transaction) -> None:
    run_writes.with_progress(tx, _run(tx))


def say(tx: Transaction, message: Message, call_keys: Sequence[str]) -> None:
    written = Written(message, has_record=True)
    if call_keys:
        plans = [Plan(is_mirrored=True, key=key) for key in call_keys]
        run_writes.record_calls(tx, _run(tx).id, written, plans)
    else:
        run_writes.record_text(tx, _run(tx).id, written)


def start_call(tx: Transaction, key: str) -> None:
    if call := _find(tx, key):
        tool_calls.start(tx, _run(tx), call)


def end_call(tx: Transaction, key: str, outcome: Outcome, result: Any) -> None:
    if call := _find(tx, key):
        tool_calls.close(tx, call, outcome, result)


def ask(
    tx: Transaction, key: str, kind: Literal["approval", "client_tool"], is_guarded: bool
) -> None:
    if call := _find(tx, key):
        tool_calls.ask(tx, call, kind, is_guarded=is_guarded)


def suspend(tx: Transaction) -> None:
    """The framework has stopped, so none of its calls is under way."""
    for call in suspension.ready_calls(tx):
        tool_calls.save(tx, replace(call, stage="planned"))
    endings.suspend(tx, _run(tx))


def complete(tx: Transaction, output: Any) -> None:
    tool_calls.give_up(tx, "the agent ended its turn")
    framework_history.end_turn(tx)
    journal.clear(tx)  # It has tools' results as they were before any middleware redacted them.
    run_writes.complete(tx, _run(tx).id, None, output)


def _find(tx: Transaction, key: str) -> OpenCall | None:
    query = "SELECT body FROM _ck_open_calls WHERE json_extract(body, '$.key') = ? LIMIT 1"
    return tx.one(OpenCall, query, key)


def _run(tx: Transaction) -> StoredRun:
    assert tx.run is not None
    return tx.run
