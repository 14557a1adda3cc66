"""The activities of a turn: the turn itself, and its model calls, tool calls and steps."""

import attrs

from cellkeep.store_sqlite import tracing
from cellkeep.store_sqlite.rules.transcript import message_log
from cellkeep.store_sqlite.rules.waits.journal import Record
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.activities import Activity, Span
from cellkeep.store_sqlite.values.model_calls import NewModelCall
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.stored import Entry, OpenCall, StoredRun


def span_for(tx: Transaction, entry: Entry) -> Span | None:
    """A turn keeps one span while it is live. A resume or a retry begins another beside it."""
    previous = tx.run.span if entry.continues_turn and tx.run else None
    if previous and (entry.steers or entry.kind in ("continue", "recover")):
        return previous
    parent = entry.traceparent or ((previous.parent or previous.id) if previous else None)
    span = tracing.begin(tx, parent, tx.now)
    position = tx.head.message_count
    if span and entry.checkpoint_id is not None:
        position, _ = message_log.locate(tx, entry.checkpoint_id)
    return span and attrs.evolve(span, position=position)


def turn_ended(tx: Transaction, run: StoredRun) -> None:
    if (span := run.span) is None:
        return
    error = (run.error.cause or run.error.code) if run.error else None
    facts = {"turn_id": run.turn_id, "status": run.status}
    tracing.note(
        tx,
        Activity("turn", run.agent, span, tx.now, error, facts),
        lambda: {
            "messages": message_log.between(tx, span.position, tx.head.message_count),
            "error": run.error and run.error.message,
        },
    )


def model_called(tx: Transaction, call: NewModelCall) -> None:
    if span := tracing.within_turn(tx, call.facts.started_at):
        facts, (name, settings, _) = call.facts, codec.decode(call.setup)
        failure = facts.attempts[-1].error if facts.attempts else None
        error = (failure.cause or failure.code) if failure else None
        known = {"call": call, "settings": settings}
        tracing.note(
            tx,
            Activity("model", name, span, facts.started_at + facts.seconds, error, known),
            lambda: {"instructions": call.instructions, "error": failure and failure.message},
        )


def span_of(tx: Transaction, call: OpenCall) -> Span | None:
    return tracing.within_turn(tx, call.opened_at, call.id)


def tool_ended(tx: Transaction, call: OpenCall, result: Message) -> None:
    if span := span_of(tx, call):
        error = None if result.outcome == "ok" else result.outcome
        tracing.note(
            tx,
            Activity("tool", call.name, span, tx.now, error, {"call_id": call.id}),
            lambda: {"arguments": call.arguments, "result": result.result},
        )


def step_ended(tx: Transaction, name: str, record: Record) -> None:
    if span := tracing.within_turn(tx, record.started_at):
        error = None if record.outcome == "returned" else record.outcome
        tracing.note(tx, Activity("step", name, span, tx.now, error))
