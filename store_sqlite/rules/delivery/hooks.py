"""The hook that a run's ending owes. It is called after the commit, until a call has returned."""

import attrs

from cellkeep.store_sqlite.rules.delivery import undelivered
from cellkeep.store_sqlite.rules.delivery.undelivered import Delivery
from cellkeep.store_sqlite.rules.runs import run_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Failure, TurnResult
from cellkeep.store_sqlite.values.stored import StoredRun


def owe(tx: Transaction, run: StoredRun) -> None:
    if (run.agent, run.status) in tx.env.hooks:
        result = run_table.result_of(tx, run)
        undelivered.put_off(
            tx, Delivery(id=_id(result.run_id), kind="hook", name=run.agent), result
        )
        tx.closed.append((run.agent, result))


def call_again(tx: Transaction, delivery: Delivery) -> None:
    """The actor leaves it out if the last call is still under way."""
    undelivered.put_off(tx, delivery)
    tx.closed.append(
        (delivery.name, codec.unpack(undelivered.payload_of(tx, delivery), TurnResult))
    )


def note_end(tx: Transaction, run_id: str, error: Failure | None) -> None:
    if error is None:
        undelivered.remove(tx, _id(run_id))
    elif delivery := undelivered.find(tx, _id(run_id)):
        undelivered.save(tx, attrs.evolve(delivery, error=error))


def _id(run_id: str) -> str:
    return f"hook-{run_id}"
