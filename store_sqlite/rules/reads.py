"""The operations that read a session's snapshot, messages, runs and events."""

from typing import Any

import attrs

from cellkeep.store_sqlite.rules import state
from cellkeep.store_sqlite.rules.runs import queue, run_table
from cellkeep.store_sqlite.rules.runs.run_start import check_not_abandoned
from cellkeep.store_sqlite.rules.transcript import message_log, pending_calls
from cellkeep.store_sqlite.rules.waits import alarms, suspension
from cellkeep.store_sqlite.transaction import EventReader, Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Count
from cellkeep.store_sqlite.values.cursors import format_cursor, parse_cursor
from cellkeep.store_sqlite.values.errors import NotFoundError
from cellkeep.store_sqlite.values.events import Reset, event_from_wire, with_its_state
from cellkeep.store_sqlite.values.records import Checkpoint, Message, Run, Snapshot, TurnResult
from cellkeep.store_sqlite.values.state import states
from cellkeep.store_sqlite.values.stored import StoredRun

_PAGE = 200
_PAGE_BYTES = 1024 * 1024
_END = 2**62

EVENTS_AFTER = "SELECT body FROM _ck_events WHERE seq > ? ORDER BY seq LIMIT ?"


@attrs.frozen
class Messages:
    """A page of messages, oldest first."""

    messages: tuple[Message, ...]


@attrs.frozen
class Runs:
    """A page of runs, oldest first."""

    runs: tuple[Run, ...]


@attrs.frozen
class Checkpoints:
    """A page of checkpoints, oldest first."""

    checkpoints: tuple[Checkpoint, ...]


@attrs.frozen
class EventPage:
    """Numbered events, or one `reset`. `cursor` is where the next page starts."""

    events: tuple[Any, ...]
    cursor: str
    more: bool

    def __attrs_post_init__(self) -> None:
        if self.events and isinstance(self.events[0], dict):
            object.__setattr__(self, "events", tuple(map(event_from_wire, self.events)))


@attrs.frozen
class TurnState:
    """A turn's first run, and where the turn stands now."""

    run: Run
    result: TurnResult
    cursor: str


@attrs.frozen
class FoundMessage:
    """A message, and the checkpoints that end just before it and with it, where there are such."""

    message: Message
    checkpoint_before: int | None
    checkpoint_after: int | None


def snapshot(tx: Transaction, limit: Count = _PAGE) -> Snapshot:
    """The session as it is now, with its newest `limit` messages."""
    head = tx.head
    return Snapshot(
        id=head.id,
        epoch=head.epoch,
        seq=head.seq,
        trimmed_seq=head.trimmed_seq,
        status=head.status,
        version=head.version,
        state=state.current(tx).value(),
        run=tx.run.public() if tx.run else None,
        messages=messages(tx, limit=limit).messages,
        message_count=head.message_count,
        pending=tuple(question.pending for question in pending_calls.open_questions(tx)),
        queued=tuple(queue.as_run(entry) for entry in queue.waiting(tx)),
        alarms=tuple(alarms.all_alarms(tx)),
        parent=head.parent,
        children=tuple(tx.values("SELECT child FROM _ck_open_calls WHERE child NOT NULL")),
        cell=head.cell,
        labels=codec.decode(head.labels),
        waits=tuple(suspension.current(tx)),
    )


def messages(tx: Transaction, *, before: str | None = None, limit: Count = _PAGE) -> Messages:
    """The newest `limit` messages, or those just before the message `before`."""
    end = tx.head.message_count if before is None else message_log.position_of(tx, before)
    return Messages(tuple(message_log.between(tx, end - limit, end)))


def find_message(tx: Transaction, message_id: str) -> FoundMessage:
    """A message, with the checkpoints to rewind to in order to edit it or answer it again."""
    position = message_log.position_of(tx, message_id)
    newest = "SELECT id FROM _ck_checkpoints WHERE message_count = ? ORDER BY id DESC LIMIT 1"
    return FoundMessage(
        message_log.between(tx, position, position + 1)[0],
        tx.value(newest, position) if position else message_log.BEGINNING,
        tx.value(newest, position + 1),
    )


def runs(tx: Transaction, *, before: str | None = None, limit: Count = _PAGE) -> Runs:
    """The newest `limit` runs, or those just before the run `before`."""
    end = _END if before is None else tx.value("SELECT number FROM _ck_runs WHERE id = ?", before)
    if end is None:
        raise NotFoundError(f"This session has no run {before!r}.")
    newest = tx.all(
        StoredRun,
        "SELECT body FROM _ck_runs WHERE number < ? ORDER BY number DESC LIMIT ?",
        end,
        limit,
    )
    return Runs(tuple(run.public() for run in reversed(newest)))


def checkpoints(
    tx: Transaction, *, before: Count | None = None, limit: Count = _PAGE
) -> Checkpoints:
    """The newest `limit` checkpoints, or those just before the checkpoint `before`."""
    newest = tx.db.execute(
        "SELECT id, run_id, kind, message_count, time FROM _ck_checkpoints"
        " WHERE id > 0 AND id < ? ORDER BY id DESC LIMIT ?",
        (_END if before is None else before, limit),
    ).fetchall()
    return Checkpoints(
        tuple(
            Checkpoint(id=id, run_id=run_id, kind=kind, message_count=count, time=time)
            for id, run_id, kind, count, time in reversed(newest)
        )
    )


def read_turn(tx: Transaction, turn_id: str) -> TurnState:
    """Where a turn stands, without waiting. The id of any of its runs will do."""
    cursor = format_cursor(tx.head.epoch, tx.head.seq)
    if run := run_table.find(tx, turn_id):
        first = run_table.find(tx, run.turn_id) or run
        return TurnState(first.public(), run_table.result_from(tx, first), cursor)
    if entry := queue.find(tx, turn_id):
        waiting = TurnResult(
            session_id=tx.head.id, turn_id=turn_id, run_id=turn_id, status="queued"
        )
        return TurnState(queue.as_run(entry), waiting, cursor)
    check_not_abandoned(tx, turn_id)
    raise NotFoundError(f"The session {tx.head.id!r} has no turn {turn_id!r}.")


def read_events(
    tx: Transaction, after: str | Count | None = None, *, limit: Count = 500
) -> EventPage:
    """The numbered events after a cursor, without waiting."""
    head = tx.head
    epoch, seq = parse_cursor(after)
    if epoch not in (None, head.epoch) or not head.trimmed_seq <= seq <= head.seq:
        return EventPage(
            (Reset(snapshot=snapshot(tx)),), format_cursor(head.epoch, head.seq), False
        )
    events, reader = [], EventReader()
    rows = tx.db.execute(EVENTS_AFTER, (seq, limit))
    for (body,) in rows:
        base = reader.needs(body)
        chain = tx.values(states.CHAIN, base) if base else ()
        events.append(with_its_state(reader.load(body, chain)))
        if reader.size > _PAGE_BYTES:
            break
    rows.close()
    seq += len(events)
    return EventPage(tuple(events), format_cursor(head.epoch, seq), more=seq < head.seq)
