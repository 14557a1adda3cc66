"""The table of inputs that wait for the live run to end."""

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import OverloadedError
from cellkeep.store_sqlite.values.events import InputQueued
from cellkeep.store_sqlite.values.records import Run
from cellkeep.store_sqlite.values.stored import Entry


def find(tx: Transaction, run_id: str) -> Entry | None:
    return tx.one(Entry, "SELECT body FROM _ck_queue WHERE run_id = ?", run_id)


def waiting(tx: Transaction, limit: int = -1) -> list[Entry]:
    if tx.had_no_queue and not tx.has_changed_outlook:
        return []
    return tx.all(Entry, "SELECT body FROM _ck_queue ORDER BY rowid LIMIT ?", limit)


def push(tx: Transaction, entry: Entry) -> Run:
    limit = tx.env.limits.queued_inputs
    # An alarm has nobody to retry for it, and each holds one place at most.
    if entry.alarm is None and tx.value("SELECT count(*) FROM _ck_queue") >= limit:
        raise OverloadedError(
            f"This session already has {limit} queued inputs. Try again when some have run.",
            cause="queue_full",
        )
    tx.write("INSERT INTO _ck_queue VALUES (?, ?)", entry.run_id, codec.pack(entry))
    tx.emit(InputQueued(turn_id=entry.run_id, text=entry.messages[-1].text))
    return as_run(entry)


def remove(tx: Transaction, run_id: str) -> bool:
    return bool(tx.write("DELETE FROM _ck_queue WHERE run_id = ?", run_id))


def as_run(entry: Entry) -> Run:
    return Run(
        id=entry.run_id,
        turn_id=entry.run_id,
        agent=entry.agent or "",
        entry=entry.kind,
        status="queued",
        caller=entry.caller,
    )
