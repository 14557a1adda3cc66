"""The table of runs, and a turn as the chain that they form."""

from collections.abc import Iterator

import attrs
from msgspec.structs import replace

from cellkeep.store_sqlite.rules.transcript import pending_calls
from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import RunSupersededError
from cellkeep.store_sqlite.values.records import (
    NO_USAGE,
    RunStatus,
    SessionStatus,
    TurnResult,
    Usage,
)
from cellkeep.store_sqlite.values.stored import StoredRun


def find(tx: Transaction, run_id: str) -> StoredRun | None:
    if tx.run is not None and tx.run.id == run_id:
        return tx.run
    return tx.one(StoredRun, "SELECT body FROM _ck_runs WHERE id = ?", run_id)


def create(tx: Transaction, run: StoredRun) -> None:
    tx.write("INSERT INTO _ck_runs (id, body) VALUES (?, ?)", run.id, codec.pack(run))
    tx.run, tx.head.run_id = run, run.id


def save(tx: Transaction, run: StoredRun) -> StoredRun:
    tx.write("UPDATE _ck_runs SET body = ? WHERE id = ?", codec.pack(run), run.id)
    if run.id == tx.head.run_id:
        tx.run = run
    return run


def with_status(run: StoredRun, status: RunStatus) -> StoredRun:
    """Apply a status. One that is not live never changes."""
    if not run.live and run.status != status:
        raise RunSupersededError(f"Run {run.id!r} has already ended as {run.status}.")
    return replace(run, status=status)


def without_what_was_lent(run: StoredRun) -> StoredRun:
    """For a run that no other can continue. A caller's claims and context may hold secrets."""
    return replace(run, client_tools=(), claims=None, context=None)


def set_session_status(tx: Transaction, status: SessionStatus) -> None:
    tx.head.status = status
    tx.head.version += 1


def chain(tx: Transaction, first: StoredRun) -> Iterator[StoredRun]:
    """`first`, and each run that continued it."""
    run: StoredRun | None = first
    while run is not None:
        yield run
        run = None if run.continued_by is None else find(tx, run.continued_by)


def usage_of_other_runs(tx: Transaction, run: StoredRun, *, of_its_turn: bool) -> Usage:
    """What the other runs of the turn or of the session spent, with their sub-agents."""
    sums = ", ".join(
        f"total(json_extract(body, '$.usage.{name}'))"
        f" + total(json_extract(body, '$.child_usage.{name}'))"
        for name in attrs.fields_dict(Usage)
    )
    first = tx.value("SELECT number FROM _ck_runs WHERE id = ?", run.turn_id) if of_its_turn else 0
    query = f"""SELECT {sums} FROM _ck_runs WHERE number >= ?1 AND id != ?2
        AND (?1 = 0 OR json_extract(body, '$.turn_id') = ?3)"""
    return Usage(*map(int, tx.db.execute(query, (first, run.id, run.turn_id)).fetchone()))


def result_from(tx: Transaction, first: StoredRun) -> TurnResult:
    """Where the turn that began with `first` stands."""
    usage, child_usage, reply_seq, finish_reason = NO_USAGE, NO_USAGE, None, None
    for run in chain(tx, first):
        usage, child_usage = usage + run.usage, child_usage + run.child_usage
        reply_seq, finish_reason = run.reply_seq or reply_seq, run.finish_reason or finish_reason
    # Retention may have dropped it.
    reply = tx.value("SELECT body FROM _ck_events WHERE seq = ?", reply_seq)
    asked = pending_calls.open_questions(tx) if run.status == "suspended" else []
    if run.status == "running" and run.blocked_seq:
        asked = [each for each in pending_calls.open_questions(tx) if each.seq < run.blocked_seq]
    settled = not run.live or asked
    return TurnResult(
        session_id=tx.head.id,
        turn_id=run.turn_id,
        run_id=run.id,
        status=run.status,
        text=load_event(reply).message.text if reply else "",
        output=run.output,
        error=run.error,
        usage=usage,
        total_usage=usage + child_usage,
        finish_reason=finish_reason,
        pending=tuple(question.pending for question in asked),
        seq=max([run.end_seq or run.blocked_seq, *(question.seq for question in asked)])
        if settled
        else None,
    )


def result_of(tx: Transaction, run: StoredRun) -> TurnResult:
    """Where the turn that `run` belongs to stands."""
    return result_from(tx, find(tx, run.turn_id) or run)
