"""Noting activities for a trace. They are told after the commit, so a crash doubles none."""

from collections.abc import Callable
from typing import Any

import attrs

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.activities import Activity, Span


def begin(
    tx: Transaction, parent: str | None, started_at: float, key: str | None = None
) -> Span | None:
    """A span under `parent`, or the root of a new trace. The same `key` gives the same span."""
    if tx.env.tracing == "off":
        return None
    digits = codec.digest(parent, key or tx.env.new_id())
    trace, flags = (parent[3:35], parent[-2:]) if parent else (codec.digest(digits)[:32], "01")
    return Span(f"00-{trace}-{digits[:16]}-{flags}", parent, started_at)


def within_turn(tx: Transaction, started_at: float | None, key: str | None = None) -> Span | None:
    if tx.run is None or tx.run.span is None:
        return None
    return begin(tx, tx.run.span.id, tx.now if started_at is None else started_at, key)


def note(tx: Transaction, activity: Activity, content: Callable[[], dict[str, Any]] = dict) -> None:
    if tx.env.tracing == "off" or not activity.span.is_sampled:
        return
    if tx.env.tracing == "content":
        activity = attrs.evolve(activity, content=content())
    has_failed_alone = activity.kind == "method" and activity.error
    (tx.failed_methods if has_failed_alone else tx.activities).append(activity)
