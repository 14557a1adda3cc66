"""What the chat shows beside its messages, and what the heading says beyond a snapshot."""

from typing import Any

from cellkeep.store_sqlite.rules import deletion
from cellkeep.store_sqlite.rules.runs import queue, run_table
from cellkeep.store_sqlite.rules.transcript import message_log, tool_calls
from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Count
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.session_ids import child_id

_CHILD_EVENTS = """SELECT body FROM _ck_events WHERE seq >= ? AND instr(body, '"child_started"')
    AND json_extract(body, '$.type') = 'child_started'"""
_UNREAD_SIGNALS = "SELECT name, count(*) FROM _ck_signals GROUP BY name ORDER BY name LIMIT 50"


def annotations(tx: Transaction, messages: Count = 0) -> dict[str, Any]:
    """For the newest `messages` messages."""
    first = max(message_log.first_position(tx), tx.head.message_count - messages)
    shown = message_log.between(tx, first, tx.head.message_count)
    return {
        "children": _children(tx, first, shown),
        "failures": _failures(tx, shown),
        "stages": {call.id: call.stage for call in tool_calls.open_calls(tx)},
        "queued": [
            {"id": entry.run_id, "text": entry.messages[-1].text, "alarm": entry.alarm}
            for entry in queue.waiting(tx)
        ],
        "unread_signals": dict(tx.db.execute(_UNREAD_SIGNALS)),
        "dropped_messages": message_log.first_position(tx),
    }


def _children(tx: Transaction, first: int, shown: list[Message]) -> dict[str, str]:
    """Retention may keep a message and drop the event, so a model's calls are also worked out."""
    if not (known := set(deletion.children(tx))):
        return {}
    derived = {
        call.id: child_id(tx.head.id, codec.digest(tx.head.id, message.id, call.id))
        for message in shown
        for call in message.tool_calls
    }
    seq = tx.value("SELECT seq FROM _ck_messages WHERE position = ?", first)
    told = {event.call_id: event.child for event in map(load_event, tx.values(_CHILD_EVENTS, seq))}
    return {id: child for id, child in derived.items() if child in known} | told


def _failures(tx: Transaction, shown: list[Message]) -> dict[str, Any]:
    """Each turn that ended in failure, by the id of the last message that it left."""
    last_of_turn = {}
    for run_id, message_id in {message.run_id: message.id for message in shown}.items():
        if (run := run_table.find(tx, run_id or "")) is not None:
            last_of_turn[run.turn_id] = message_id, run
    endings = {id: [*run_table.chain(tx, run)][-1] for id, run in last_of_turn.values()}
    return {
        id: {"turn_id": run.turn_id, "error": run.error} for id, run in endings.items() if run.error
    }
