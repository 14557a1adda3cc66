"""A session's own tokens, summed by the hour, the agent and the model. Nothing lowers a sum."""

from collections.abc import Iterable

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import NO_USAGE, Usage
from cellkeep.store_sqlite.values.spent import HOUR, Priced, Spent, UsageRow

_ADD = """INSERT INTO _ck_usage VALUES (?, ?, 1, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    calls = calls + 1, input = input + ?3, output = output + ?4, cached = cached + ?5,
    reasoning = reasoning + ?6, estimated = estimated + ?7"""
_LAST_MODEL = """SELECT what FROM _ck_usage WHERE json_extract(what, '$[1]') = (
    SELECT json_extract(body, '$[0]') FROM _ck_texts WHERE digest = (
        SELECT setup FROM _ck_model_calls ORDER BY number DESC LIMIT 1))
    ORDER BY hour DESC LIMIT 1"""
# So that no model's report can overflow a sum.
_MOST_TOKENS = 2**32


def add(tx: Transaction, agent: str, model: Priced, usage: Usage) -> None:
    counts = (
        usage.input_tokens,
        usage.output_tokens,
        usage.cached_tokens,
        usage.reasoning_tokens,
        usage.estimated_tokens,
    )
    if max(counts) > _MOST_TOKENS or min(counts) < 0:
        counts = tuple(min(max(0, count), _MOST_TOKENS) for count in counts)  # type: ignore[assignment]
    tx.write(_ADD, int(tx.now // HOUR), codec.to_text((agent, *model)), *counts)
    tx.has_spent = True


def add_all(tx: Transaction, calls: Iterable[Spent]) -> None:
    for call in calls:
        add(tx, call.agent, call.model, call.usage)


def add_unrecorded(tx: Transaction, agent: str, usage: Usage) -> None:
    """It is put down to the model that the session asked last."""
    if usage != NO_USAGE:
        last = tx.value(_LAST_MODEL)
        add(tx, agent, Priced(*codec.decode(last)[1:]) if last else Priced(""), usage)


def read(tx: Transaction, known: tuple[UsageRow, ...] | None = None) -> tuple[UsageRow, ...]:
    """`known` are the rows before this transaction, which can have changed only its own hour's."""
    if known is None:
        return tuple(tx.db.execute("SELECT * FROM _ck_usage"))
    if not tx.has_spent:
        return known
    hour = int(tx.now // HOUR)
    current = tx.db.execute("SELECT * FROM _ck_usage WHERE hour = ?", (hour,))
    return (*[row for row in known if row[0] != hour], *current)
