"""The trace of a turn, what one of its model calls was sent, and what a run is doing now."""

from typing import Any

import attrs
from msgspec.structs import replace

from cellkeep.store_sqlite.inspection import spans, turns
from cellkeep.store_sqlite.inspection.spans import TraceSpan
from cellkeep.store_sqlite.rules.transcript import model_calls
from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values.arguments import Count, Name
from cellkeep.store_sqlite.values.errors import NotFoundError

_SPANS_IN_A_PAGE = 200
_MESSAGES_IN_A_PAGE = 30
_GIST_LENGTH = 300
_MOST_AT_WORK = 20
_TROUBLE = ("error", "failed", "unknown", "cut off", "filtered", "refusal", "timed out")
_CHECKPOINT = """SELECT id FROM _ck_checkpoints WHERE run_id = ? AND kind = 'input'
    ORDER BY id LIMIT 1"""
_MESSAGES_AS_THEY_WERE = """SELECT position, body FROM (SELECT position, seq FROM _ck_messages
    UNION ALL SELECT position, seq FROM _ck_rewound WHERE until > ?1) JOIN _ck_events USING (seq)
    WHERE seq <= ?1 AND position < ?2 ORDER BY position DESC LIMIT ?3"""


def trace(
    tx: Transaction, turn_id: Name, span_id: str | None = None, first: Count | None = None
) -> dict[str, Any]:
    """A page of spans. With no `first`, it is the page of the open span, or else the first."""
    runs = turns.runs_of(tx, turn_id)
    every = spans.of_turn(tx, runs)
    place = next((place for place, span in enumerate(every) if span.id == span_id), None)
    if first is None:
        first = (place or 0) // _SPANS_IN_A_PAGE * _SPANS_IN_A_PAGE
    troubled = [span for span in every if span.status in _TROUBLE and span.kind != "run"]
    return {
        "turn": turns.summary_of(tx, runs),
        "spans": [_in_brief(span) for span in every[first : first + _SPANS_IN_A_PAGE]],
        "first": first,
        "page": _SPANS_IN_A_PAGE,
        "count": len(every),
        "open": None if place is None else every[place],
        "last_trouble": _in_brief(troubled[-1]) if troubled else None,
        "is_newest": runs[-1].id == tx.head.run_id,
        "is_trimmed": (runs[0].start_seq or 0) <= tx.head.trimmed_seq,
        "checkpoint_id": tx.value(_CHECKPOINT, runs[0].id),
        "context": runs[-1].context,
        "now": tx.now,
    }


def _in_brief(span: TraceSpan) -> TraceSpan:
    error = span.error and replace(
        span.error, message=span.error.message[:_GIST_LENGTH], traceback=""
    )
    return attrs.evolve(span, error=error, details={})


def sent(tx: Transaction, number: Count, before: Count | None = None) -> dict[str, Any]:
    """A model call's record, and a page of the transcript as it was, with what was sent marked."""
    found = model_calls.model_calls(tx, after=number - 1, limit=1).calls
    if not found or (record := found[0]).number != number:
        raise NotFoundError("Retention has dropped the record of this model call.")
    seq, what = model_calls.what_was_sent(tx, number)
    end = what.transcript_length if before is None else before
    rows = tx.db.execute(_MESSAGES_AS_THEY_WERE, (seq, end, _MESSAGES_IN_A_PAGE + 1)).fetchall()
    # A checkpoint that is newer than the call belongs to what followed a rewind.
    began = record.started_at + 0.002
    at_length = "SELECT max(id) FROM _ck_checkpoints WHERE message_count = ? AND time <= ?"
    return {
        "record": attrs.evolve(record, message_ids=()),
        "sent_count": sum(after - start for start, after in what.spans),
        "messages": [
            {
                "position": position,
                "message": load_event(body).message,
                "is_sent": any(start <= position < after for start, after in what.spans),
            }
            for position, body in rows[:_MESSAGES_IN_A_PAGE][::-1]
        ],
        "own_messages": model_calls.own_messages(tx, what),
        "has_more": len(rows) > _MESSAGES_IN_A_PAGE,
        "checkpoint_id": tx.value(at_length, what.transcript_length or None, began),
    }


def doing(tx: Transaction) -> dict[str, Any]:
    """The model calls and steps that are at work. No event tells of them."""
    run = tx.live_run
    if run is None or (draft := tx.draft) is None or draft.run_id != run.id:
        return {"models": [], "steps": []}
    models = [
        {"name": call.model.name, "failures": [a.error for a in call.facts.attempts if a.error]}
        for call in draft.model_calls
        if call.facts.finish_reason is None
    ]
    steps = [note.name for note in draft.work_notes if note.ended_at is None]
    return {"models": models[:_MOST_AT_WORK], "steps": steps[:_MOST_AT_WORK]}
