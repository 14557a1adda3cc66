"""Dropping a session's old events and messages, so that its file stops growing."""

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.rules import work_notes
from cellkeep.store_sqlite.rules.runs import failed_turns, queue
from cellkeep.store_sqlite.rules.transcript import (
    framework_history,
    message_log,
    middleware_memory,
    model_calls,
)
from cellkeep.store_sqlite.rules.waits import journal
from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values.events import MessageAdded, NumberedEvent, RunFinished
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.store_sqlite.values.stored import Head

_MUCH = 500
_LAST_USER_MESSAGE = """SELECT position FROM _ck_messages JOIN _ck_events USING (seq)
    WHERE position <= ? AND json_extract(body, '$.message.role') = 'user'
    ORDER BY position DESC LIMIT 1"""
# A state that is kept needs the events that its patch follows.
_DROP_EVENTS = """WITH RECURSIVE needed(seq) AS (
        SELECT ?3 UNION SELECT state_seq FROM _ck_checkpoints
        UNION SELECT json_extract(body, '$.base') FROM _ck_events
            WHERE seq > ?2 AND instr(body, '"base":')
        UNION SELECT json_extract(body, '$.base') FROM needed JOIN _ck_events USING (seq))
    DELETE FROM _ck_events WHERE seq > ?1 AND seq <= ?2
    AND seq NOT IN (SELECT seq FROM _ck_messages UNION SELECT seq FROM needed WHERE seq NOT NULL)"""
_MESSAGES_WITH_ARTIFACTS = """SELECT body FROM _ck_messages JOIN _ck_events USING (seq)
    WHERE position >= ? AND position < ? AND instr(body, '"artifact_id"')"""


def has_much_to_drop(limits: Limits, head: Head, first_position: int) -> bool:
    """Whether the next `trim` may take long, as when a limit is newly set on a long session."""
    messages, events = head.message_count - first_position, head.seq - head.trimmed_seq
    return any(
        keep and stored > keep * 1.25 + _MUCH
        for keep, stored in ((limits.keep_messages, messages), (limits.keep_events, events))
    )


def trim(tx: Transaction) -> None:
    """Part of every commit. It lets a quarter more than the limit gather, to do its work rarely."""
    limits, head = tx.env.limits, tx.head
    keep, trimmed_before = limits.keep_messages, head.trimmed_seq
    dropped_messages = bool(
        keep and any(map(_bounds_a_turn, tx.events)) and _trim_messages(tx, keep)
    )
    if limits.keep_events and head.seq - head.trimmed_seq > limits.keep_events * 1.25:
        head.trimmed_seq = head.seq - limits.keep_events
    elif not dropped_messages:
        return
    message_log.keep_beginning(tx)
    model_calls.trim(tx)
    work_notes.trim(tx)
    # An old checkpoint would keep an old state alive, and a state can be large.
    tx.write(
        "DELETE FROM _ck_checkpoints WHERE state_seq BETWEEN 1 AND ? AND state_seq != ?"
        " AND id NOT IN (0, ?)",
        head.trimmed_seq,
        head.state_seq,
        head.checkpoint_id,
    )
    # Below the last trim lie mostly messages that must stay, so that part is seldom looked at.
    period = head.message_count - message_log.first_position(tx) + 1
    looks_again = dropped_messages or trimmed_before // period != head.trimmed_seq // period
    since = 0 if looks_again else trimmed_before
    tx.write(_DROP_EVENTS, since, head.trimmed_seq, head.state_seq)


def _bounds_a_turn(event: NumberedEvent) -> bool:
    """Messages go only by whole turns, so looking at each step of a long one would be wasted."""
    if isinstance(event, MessageAdded):
        return event.message.role == "user"
    return isinstance(event, RunFinished) and event.status != "suspended"


def _trim_messages(tx: Transaction, keep: int) -> bool:
    first, count = message_log.first_position(tx), tx.head.message_count
    # A replay reads its calls' large results again, and they go with their messages.
    if count - first <= keep * 1.25 or journal.may_be_replayed(tx):
        return False
    # Cut just before a user's message, so that no call is parted from its result.
    cut = tx.value(_LAST_USER_MESSAGE, count - keep) or first
    if cut == first:
        return False
    last_seq = tx.value("SELECT seq FROM _ck_messages WHERE position = ?", cut - 1)
    tx.head.trimmed_seq = max(tx.head.trimmed_seq, last_seq)
    unused = _artifacts_between(tx, first, cut)
    tx.write("DELETE FROM _ck_messages WHERE position < ?", cut)
    middleware_memory.trim(tx, cut)
    framework_history.trim(tx, cut)
    message_log.keep_beginning(tx)
    tx.write("DELETE FROM _ck_checkpoints WHERE id != 0 AND message_count <= ?", cut)
    if unused:
        queued = [message for entry in queue.waiting(tx) for message in entry.messages]
        queued += failed_turns.messages_of_all(tx)
        unused -= {id for message in queued for id in message_log.artifact_ids(message)}
        for id in sorted(unused - _artifacts_between(tx, cut, count)):
            artifacts.drop(tx, id)
    return True


def _artifacts_between(tx: Transaction, start: int, end: int) -> set[str]:
    bodies = tx.values(_MESSAGES_WITH_ARTIFACTS, start, end)
    return {id for body in bodies for id in message_log.artifact_ids(load_event(body).message)}
