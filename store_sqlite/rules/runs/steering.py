"""Input that joins the live turn between two steps.

It waits in the queue, so it is as safe as any queued input, and starts a turn of its own if this
one ends first. It lands as a run that continues the turn, under the id that its caller gave.
"""

from typing import Any

import attrs

from cellkeep.store_sqlite.rules.runs import endings, queue, run_writes
from cellkeep.store_sqlite.rules.runs.fence import fence
from cellkeep.store_sqlite.rules.runs.run_start import start_run
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.stored import Entry, StoredRun, Written


def land(tx: Transaction, run_id: str) -> bool:
    """For a run with no open call. `True` means that another run now has the turn."""
    entries = _waiting_for(tx, fence(tx.run, run_id))
    for entry in entries:
        assert tx.run is not None
        queue.remove(tx, entry.run_id)
        endings.step_aside(tx, tx.run)
        start_run(tx, attrs.evolve(entry, expect=None, accepted=True, continues_turn=True))
    return bool(entries)


def complete_or_land(tx: Transaction, run_id: str, written: Written, output: Any) -> None:
    """Input that came while the model wrote its last reply keeps the turn going."""
    if _waiting_for(tx, fence(tx.run, run_id)):
        run_writes.record_text(tx, run_id, written)
        land(tx, run_id)
    else:
        run_writes.complete(tx, run_id, written, output)


def _waiting_for(tx: Transaction, run: StoredRun) -> list[Entry]:
    return [e for e in queue.waiting(tx) if e.on_busy == "steer" and e.agent == run.agent]
