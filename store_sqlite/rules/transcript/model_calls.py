"""The records of model calls. They ride in a commit that the run makes anyway."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Annotated, Any

import attrs
from msgspec import Meta
from msgspec.structs import replace

from cellkeep.store_sqlite.rules import telemetry_spans
from cellkeep.store_sqlite.rules.runs import run_table, usage_log
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Count, Name
from cellkeep.store_sqlite.values.errors import NotFoundError
from cellkeep.store_sqlite.values.model_calls import (
    CallFacts,
    ModelAttempt,
    ModelCallRecord,
    NewModelCall,
    Sent,
)
from cellkeep.store_sqlite.values.records import Usage
from cellkeep.store_sqlite.values.stored import StoredRun

_OF_RUNS = """FROM _ck_model_calls AS call CROSS JOIN _ck_runs ON _ck_runs.number = run
    WHERE (?1 IS NULL OR run IN (
        SELECT number FROM _ck_runs WHERE id IN (SELECT value FROM json_each(?1))))"""
_PAGE = f"""SELECT call.number, id, seq, (SELECT body FROM _ck_texts WHERE digest = setup),
    (SELECT body FROM _ck_texts WHERE digest = instructions), call.body
    {_OF_RUNS} AND call.number > ?2 ORDER BY call.number LIMIT ?3"""
_BRIEFLY = f"""SELECT call.number, id, seq,
    (SELECT json_extract(body, '$[0]') FROM _ck_texts WHERE digest = setup), call.body
    {_OF_RUNS} ORDER BY call.number"""
_ADD = "INSERT INTO _ck_model_calls SELECT NULL, number, ?, ?, ?, ? FROM _ck_runs WHERE id = ?"
_TEXTS_IN_USE = """SELECT setup FROM _ck_model_calls UNION SELECT instructions FROM _ck_model_calls
    UNION SELECT value FROM _ck_model_calls, json_each(body, '$[6][5]')"""
_IDS_AS_THEY_WERE = """SELECT id FROM (SELECT position, id, seq FROM _ck_messages
    UNION ALL SELECT position, id, seq FROM _ck_rewound WHERE until > ?1)
    WHERE seq <= ?1 AND position >= ?2 AND position < ?3 ORDER BY position"""


@attrs.frozen
class ModelCallPage:
    """`next` is the `after` for the next page, or `None` on the last."""

    calls: tuple[ModelCallRecord, ...]
    next: int | None


def model_calls(
    tx: Transaction,
    turn_id: Name | None = None,
    *,
    after: Count = 0,
    limit: Annotated[int, Meta(ge=1, le=200)] = 50,
) -> ModelCallPage:
    """What each call sent to a model, and what came of it, oldest first.

    turn_id: only the calls of this turn.
    after: the `number` of the last record that you have.
    """
    run_ids = None if turn_id is None else codec.to_text(_runs_of(tx, turn_id))
    found: list[ModelCallRecord] = []
    room = tx.env.limits.request_bytes // 2
    for row in tx.db.execute(_PAGE, (run_ids, after, limit + 1)).fetchall():
        if len(found) == limit or room < 0:
            return ModelCallPage(tuple(found), found[-1].number)
        found.append(_record(tx, *row))
        room -= len(codec.encode(found[-1]))
    return ModelCallPage(tuple(found), None)


def of_runs(
    tx: Transaction, run_ids: list[str]
) -> list[tuple[int | None, str, int, str, CallFacts]]:
    """Each call's number, run, newest event, model and facts."""
    rows = tx.db.execute(_BRIEFLY, (codec.to_text(run_ids),))
    return [(n, run, seq, name, codec.unpack(body, CallFacts)) for n, run, seq, name, body in rows]


def what_was_sent(tx: Transaction, number: int) -> tuple[int, Sent]:
    """The newest event at the time of a call, and which messages it held."""
    query = "SELECT seq, body FROM _ck_model_calls WHERE number = ?"
    seq, body = tx.db.execute(query, (number,)).fetchone()
    return seq, codec.unpack(body, CallFacts).sent


def store(tx: Transaction, run: StoredRun, calls: Sequence[NewModelCall]) -> StoredRun:
    """Give the run with their usage added, for the caller to save.

    A call costs tokens even if its reply is not kept.
    """
    if tx.draft is not None and tx.draft.model_calls:
        left = tuple(call for call in tx.draft.model_calls if id(call) not in map(id, calls))
        tx.draft = replace(tx.draft, model_calls=left)
    for call in calls:
        setup, instructions = _digest(call.setup), _digest(call.instructions)
        if tx.stored_texts != (setup, instructions):
            texts = setup, call.setup, instructions, call.instructions
            tx.write("INSERT OR IGNORE INTO _ck_texts VALUES (?, ?), (?, ?)", *texts)
            tx.stored_texts = setup, instructions
        facts = _with_own_messages(tx, call) if call.own_messages else call.facts
        tx.write(_ADD, tx.head.seq, setup, instructions, codec.to_text(facts.trimmed()), run.id)
        if any(call.facts.usage):
            run = replace(run, usage=run.usage + (usage := call.usage))
            usage_log.add(tx, run.agent, call.model, usage)
        telemetry_spans.model_called(tx, call)
    return run


def _with_own_messages(tx: Transaction, call: NewModelCall) -> CallFacts:
    """Most were in the call before too. Each record lists them all, so their digests are short."""
    rows = [(_digest.__wrapped__(text) >> 20, text) for text in call.own_messages]
    tx.write_many("INSERT OR IGNORE INTO _ck_texts VALUES (?, ?)", rows)
    return replace(call.facts, sent=replace(call.facts.sent, own=tuple(row[0] for row in rows)))


def own_messages(tx: Transaction, sent: Sent) -> list[Any]:
    query = "SELECT body FROM _ck_texts WHERE digest = ?"
    return [codec.decode(tx.value(query, digest)) for digest in sent.own]


def trim(tx: Transaction) -> None:
    """A record goes when the events of its time do. The newest stays, so that numbers only rise."""
    newest = "SELECT max(number) FROM _ck_model_calls"
    old = f"DELETE FROM _ck_model_calls WHERE seq < ? AND number < ({newest})"
    if tx.write(old, tx.head.trimmed_seq):
        tx.write(f"DELETE FROM _ck_texts WHERE digest NOT IN ({_TEXTS_IN_USE})")
        tx.stored_texts = None
    tx.write("DELETE FROM _ck_rewound WHERE until <= ?", tx.head.trimmed_seq)


@functools.lru_cache(maxsize=32)
def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], signed=True)


def _runs_of(tx: Transaction, turn_id: str) -> list[str]:
    if (run := run_table.find(tx, turn_id)) is None:
        raise NotFoundError(f"This session has started no turn {turn_id!r}.")
    return [each.id for each in run_table.chain(tx, run_table.find(tx, run.turn_id) or run)]


def _record(
    tx: Transaction, number: int, run_id: str, seq: int, setup: str, instructions: str, body: str
) -> ModelCallRecord:
    facts, (model, settings, tools) = codec.unpack(body, CallFacts), codec.decode(setup)
    sent = facts.sent
    only = ModelAttempt(model=model, started_at=facts.started_at, seconds=facts.seconds)
    return ModelCallRecord(
        number=number,
        run_id=run_id,
        asked_by=facts.asked_by,
        message_id=facts.message_id,
        model=model,
        settings=settings,
        instructions=instructions,
        tools=tuple(tools),
        message_ids=tuple(
            id for span in sent.spans for id in tx.values(_IDS_AS_THEY_WERE, seq, *span)
        ),
        changed_ids=sent.changed_ids,
        messages_added=sent.added,
        messages_left_out=sent.transcript_length - sum(end - start for start, end in sent.spans),
        left_out=sent.left_out,
        attempts=facts.attempts or (only,),
        started_at=facts.started_at,
        seconds=facts.seconds,
        first_token_seconds=facts.first_token_seconds,
        usage=Usage(*facts.usage),
        finish_reason=facts.finish_reason,
    )
