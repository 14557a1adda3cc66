"""Failed turns that a later turn has passed before anyone could retry them.

Each is set aside with its input, its journal and its waits, until it is retried or dropped.
"""

from typing import Any

import attrs

from cellkeep.store_sqlite.rules.runs import run_table
from cellkeep.store_sqlite.rules.transcript import message_log
from cellkeep.store_sqlite.rules.waits import wait_table
from cellkeep.store_sqlite.rules.waits.journal import MESSAGES
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import NotFoundError
from cellkeep.store_sqlite.values.events import StatusChanged
from cellkeep.store_sqlite.values.records import Message, Run
from cellkeep.store_sqlite.values.stored import Entry, StoredRun

_LAST_INPUT = """SELECT position FROM _ck_messages JOIN _ck_events USING (seq)
    WHERE position < ?1 AND json_extract(body, '$.message.role') = 'user'
    AND (?2 IS NULL OR json_extract(body, '$.message.run_id') = ?2)
    ORDER BY position DESC LIMIT 1"""
_RUNS = """SELECT run.body FROM _ck_failed_turns AS turn JOIN _ck_runs AS run ON run.id = run_id
    ORDER BY run.number"""


@attrs.frozen
class FailedTurns:
    """The last run of each, oldest first."""

    runs: tuple[Run, ...]


@attrs.frozen
class _Kept:
    # Its input, and what followed.
    messages: list[Message]
    steps: list[tuple[str, int, str]]
    waits: list[tuple[Any, ...]]


def failed_turns(tx: Transaction) -> FailedTurns:
    """The turns that have failed and can be retried."""
    return FailedTurns(tuple(run.public() for run in all_of(tx)))


def all_of(tx: Transaction) -> list[StoredRun]:
    last = [tx.run] if tx.run and tx.run.status == tx.head.status == "failed" else []
    return [*set_aside(tx), *last]


def drop_failed_turn(tx: Transaction, turn_id: str) -> FailedTurns:
    """Give up a failed turn. If it is the session's last, that counts as interrupted from now on.

    The answer lists those that remain.
    """
    named, last = run_table.find(tx, turn_id), tx.run
    if (run := find(tx, turn_id)) is not None:
        drop(tx, run)
    elif named and last and named.turn_id == last.turn_id and tx.head.status == "failed":
        run_table.set_session_status(tx, "interrupted")
        tx.emit(StatusChanged(status="interrupted", version=tx.head.version))
    else:
        raise NotFoundError(f"There is no failed turn {turn_id!r:.100}.")
    return failed_turns(tx)


def set_aside(tx: Transaction) -> list[StoredRun]:
    return tx.all(StoredRun, _RUNS) if tx.head.failed_turns else []


def find(tx: Transaction, id: str) -> StoredRun | None:
    """By the id of any of its runs."""
    named = run_table.find(tx, id)
    return next((run for run in set_aside(tx) if named and run.turn_id == named.turn_id), None)


def messages_of_all(tx: Transaction) -> list[Message]:
    return [message for run in set_aside(tx) for message in messages_of(tx, run)]


def messages_of(tx: Transaction, run: StoredRun) -> list[Message]:
    return _kept(tx, run).messages


def shows_moving_on(entry: Entry) -> bool:
    """Input that may wait in line is sent without a look at what came before it."""
    may_wait = entry.on_busy == "enqueue" or (entry.on_busy == "steer" and entry.accepted)
    return entry.kind == "execute" and not may_wait


def is_passed_unseen(run: StoredRun, entry: Entry) -> bool:
    """Only the caller of a failed turn, by a plain new input, shows that it has moved on."""
    is_a_result = run.parent is not None and not run.parent.is_a_workflow
    if run.error is None or run.error.cause == "aborted" or is_a_result:
        return False
    is_watched = not (run.is_an_alarm_s or run.was_set_aside)
    has_moved_on = shows_moving_on(entry) and is_watched and entry.caller == run.caller
    return entry.checkpoint_id is None and not has_moved_on


def put_aside(tx: Transaction, run: StoredRun) -> None:
    """`run` is the session's last, so the journal and the waits are its own."""
    # A turn that has been brought back may lie before other turns' input.
    end = run.input_before or tx.head.message_count
    start = tx.value(_LAST_INPUT, end, None)
    if run.id != run.turn_id and not run.was_set_aside:  # It may have been steered.
        start = next(iter(tx.values(_LAST_INPUT, end, run.turn_id)), start)
    kept = _Kept(
        [] if start is None else message_log.between(tx, start, end),
        tx.db.execute("SELECT * FROM _ck_steps ORDER BY rowid").fetchall(),
        tx.db.execute("SELECT * FROM _ck_waits ORDER BY rowid").fetchall(),
    )
    row = run.id, end, tx.head.message_count, codec.pack(kept)
    tx.write("INSERT INTO _ck_failed_turns VALUES (?, ?, ?, ?)", *row)
    tx.head.failed_turns += 1


def bring_back(tx: Transaction, run: StoredRun) -> tuple[tuple[Message, ...], int]:
    """Into an empty journal. Give the messages to add again, or else the position after them.

    A workflow replays with the messages that it first had, unless retention has dropped those.
    """
    kept = _kept(tx, run)
    end: int = tx.value("SELECT input_before FROM _ck_failed_turns WHERE run_id = ?", run.id)
    _remove(tx, run)
    tx.write_many("INSERT INTO _ck_steps VALUES (?, ?, ?)", kept.steps)
    tx.write_many("INSERT INTO _ck_waits VALUES (?, ?, ?, ?, ?, ?)", kept.waits)
    wait_table.offer_signals_anew(tx)
    window = next((result for name, _, result in kept.steps if name == f"{MESSAGES} is"), None)
    if window and codec.decode(window)[0] >= message_log.first_position(tx):
        return (), end
    # A model that saw only the input at the end would take it for a new order, and act again.
    again = (
        [each for each in kept.messages if each.role == "user"][-1:] if window else kept.messages
    )
    return tuple(attrs.evolve(each, id="", source_data=None, usage=None) for each in again), 0


def drop_after(tx: Transaction, message_count: int) -> None:
    """A rewind into or past a turn gives it up."""
    cut = tx.values("SELECT run_id FROM _ck_failed_turns WHERE message_count > ?", message_count)
    for run in set_aside(tx):
        if run.id in cut:
            drop(tx, run)


def _kept(tx: Transaction, run: StoredRun) -> _Kept:
    kept = tx.one(_Kept, "SELECT body FROM _ck_failed_turns WHERE run_id = ?", run.id)
    assert kept is not None
    return kept


def drop(tx: Transaction, run: StoredRun) -> None:
    _remove(tx, run)
    run_table.save(tx, run_table.without_what_was_lent(run))


def _remove(tx: Transaction, run: StoredRun) -> None:
    tx.head.failed_turns -= tx.write("DELETE FROM _ck_failed_turns WHERE run_id = ?", run.id)
