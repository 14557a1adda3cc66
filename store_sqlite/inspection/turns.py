"""A session's turns, as a list."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs

from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Name
from cellkeep.store_sqlite.values.errors import NotFoundError
from cellkeep.store_sqlite.values.records import NO_USAGE, Failure, RunStatus, Usage
from cellkeep.store_sqlite.values.stored import StoredRun

_PAGE = 20
_TITLE_LENGTH = 120
_INPUT_AS_IT_WAS = """SELECT body FROM (SELECT position, seq FROM _ck_messages
    UNION ALL SELECT position, seq FROM _ck_rewound WHERE until > ?1) JOIN _ck_events USING (seq)
    WHERE seq < ?1 AND position < ?2 AND json_extract(body, '$.message.role') = 'user'
    ORDER BY position DESC LIMIT 1"""


@attrs.frozen(kw_only=True)
class TurnSummary:
    """`rewound` says whether a rewind has dropped "all" or "some" of its messages.

    `usage` includes that of its sub-agents.
    """

    id: str
    run_id: str
    agent: str
    title: str
    status: RunStatus
    error: Failure | None
    started_at: float | None
    ended_at: float | None
    usage: Usage
    rewound: str | None


@attrs.frozen
class TurnPage:
    """Newest first."""

    turns: list[TurnSummary]
    has_more: bool


def turns(tx: Transaction, before: Name | None = None) -> TurnPage:
    end = 2**62 if before is None else _number_of(tx, before)
    found = list(itertools.islice(_turns_before(tx, end), _PAGE + 1))
    return TurnPage([summary_of(tx, each) for each in found[:_PAGE]], len(found) > _PAGE)


def runs_of(tx: Transaction, run_id: str) -> list[StoredRun]:
    """The runs around this one, of its turn. One that was set aside has several such stretches."""
    number = _number_of(tx, run_id)
    earlier = next(_turns_before(tx, number + 1))
    later = _runs(tx, "SELECT body FROM _ck_runs WHERE number > ? ORDER BY number", number)
    return [*earlier, *itertools.takewhile(lambda run: run.turn_id == earlier[0].turn_id, later)]


def seqs_of(tx: Transaction, runs: list[StoredRun]) -> tuple[int, int]:
    """The first and last event of a turn."""
    last = runs[-1]
    if last.live:
        return runs[0].start_seq or 0, tx.head.seq
    # A suspended run that is replaced gets its calls' results just before the next run starts.
    after = """SELECT json_extract(body, '$.start_seq') - 1 FROM _ck_runs WHERE number > ?
        ORDER BY number LIMIT 1"""
    end = tx.value(after, _number_of(tx, last.id)) if last.status == "superseded" else None
    return runs[0].start_seq or 0, end or last.end_seq or 0


def summary_of(tx: Transaction, runs: list[StoredRun]) -> TurnSummary:
    first, last = runs[0], runs[-1]
    return TurnSummary(
        id=first.id,
        run_id=last.id,
        agent=last.agent,
        title=input_of(tx, runs)[:_TITLE_LENGTH],
        status=last.status,
        error=last.error,
        started_at=first.started_at,
        ended_at=None if last.live else last.ended_at,
        usage=sum((run.usage + run.child_usage for run in runs), NO_USAGE),
        rewound=_how_rewound(tx, *seqs_of(tx, runs)),
    )


def input_of(tx: Transaction, runs: list[StoredRun]) -> str:
    """The last message that came with the turn, or else the one that it was rewound to."""
    query = """SELECT body FROM _ck_events WHERE seq BETWEEN ? AND ?
        AND json_extract(body, '$.message.role') = 'user' AND json_extract(body, '$.time') = ?
        ORDER BY seq DESC LIMIT 1"""
    body = tx.value(query, *seqs_of(tx, runs), round(runs[0].started_at or 0, 3))
    body = body or tx.value(
        _INPUT_AS_IT_WAS, (runs[0].start_seq or 0) + 1, runs[0].input_before or 2**62
    )
    return str(load_event(body).message.text) if body else ""


def _how_rewound(tx: Transaction, first: int, last: int) -> str | None:
    if not tx.value("SELECT 1 FROM _ck_rewound WHERE seq BETWEEN ? AND ?", first, last):
        return None
    is_some_left = tx.value("SELECT 1 FROM _ck_messages WHERE seq BETWEEN ? AND ?", first, last)
    return "some" if is_some_left else "all"


def _number_of(tx: Transaction, run_id: str) -> Any:
    if (number := tx.value("SELECT number FROM _ck_runs WHERE id = ?", run_id)) is None:
        raise NotFoundError(f"This session has started no turn {run_id!r}.")
    return number


def _turns_before(tx: Transaction, end: int) -> Iterator[list[StoredRun]]:
    runs = _runs(tx, "SELECT body FROM _ck_runs WHERE number < ? ORDER BY number DESC", end)
    for _, of_a_turn in itertools.groupby(runs, lambda run: run.turn_id):
        yield list(of_a_turn)[::-1]


def _runs(tx: Transaction, query: str, number: int) -> Iterator[StoredRun]:
    rows = tx.db.execute(query, (number,))
    try:
        for (body,) in rows:
            yield codec.unpack(body, StoredRun)
    finally:
        rows.close()
