"""Stopping a turn from outside."""

import attrs
from msgspec.structs import replace

from cellkeep.store_sqlite.rules.runs import endings, run_table
from cellkeep.store_sqlite.rules.runs.run_start import start_queued
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import RunFailedError
from cellkeep.store_sqlite.values.records import Failure, Run, failure_of


@attrs.frozen
class Stopped:
    """`run` is the run that was stopped, or `None` if there was nothing to stop."""

    run: Run | None


def interrupt(tx: Transaction, turn_id: str | None = None, *, reason: str | None = None) -> Stopped:
    """Stop the live turn, and keep its text so far as a message. `resume` continues it.

    Pass `turn_id`, so that a late stop cannot hit a newer turn. If there is nothing to stop, the
    answer's `run` is `None`.
    """
    return _stop(tx, turn_id, "interrupted", None, reason)


def abort(tx: Transaction, turn_id: str | None = None, *, reason: str | None = None) -> Stopped:
    """Stop the live turn as `interrupt` does, but fail it. `retry` continues it."""
    error = RunFailedError(reason or "The run was aborted.", cause="aborted")
    return _stop(tx, turn_id, "failed", failure_of(error), reason)


def _stop(
    tx: Transaction,
    turn_id: str | None,
    status: endings.Ending,
    error: Failure | None,
    reason: str | None,
) -> Stopped:
    run = tx.live_run
    # Input that steered a turn goes by its own run's id.
    named = None if turn_id is None else run_table.find(tx, turn_id)
    if run is None or (named.turn_id if named else turn_id) not in (None, run.turn_id):
        return Stopped(None)
    stopped = endings.stop(tx, replace(run, stop_reason=reason), status, error)
    start_queued(tx)
    return Stopped(stopped.public())
