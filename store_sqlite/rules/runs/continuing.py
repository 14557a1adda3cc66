"""Continuing a suspended turn once what it waited on has come."""

from cellkeep.store_sqlite.rules.runs import endings
from cellkeep.store_sqlite.rules.runs.run_start import start_run
from cellkeep.store_sqlite.rules.waits import suspension
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.stored import Entry


def continue_if_ready(tx: Transaction) -> None:
    """Call this in every commit that ends a wait, or changes one."""
    endings.report_to_parent(tx)
    if tx.run is not None and tx.run.status == "suspended" and suspension.can_go_on(tx):
        entry = Entry(run_id=tx.env.new_id(), kind="continue", continues_turn=True, accepted=True)
        start_run(tx, entry)
