"""What changes a live turn between two steps: a handoff, or input that joins it.

Such input waits in the queue, so it is as safe as any queued input, and starts a turn of its own if
this one ends first. It lands as a run that continues the turn, under the id that its caller gave.
"""

from typing import Any

import attrs

from cellkeep.store_sqlite.rules.runs import endings, handoffs, queue, run_writes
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
        joining = attrs.evolve(
            entry, agent=tx.run.agent, expect=None, continues_turn=True, accepted=True
        )
        start_run(tx, joining)
    return bool(entries)


def hand_off(tx: Transaction, run_id: str) -> None:
    """For a run with no open call, whose `hands_to` is set. That agent continues the turn."""
    run = fence(tx.run, run_id)
    endings.step_aside(tx, run)
    entry = Entry(run_id=tx.env.new_id(), kind="continue", continues_turn=True, accepted=True)
    start_run(tx, attrs.evolve(entry, agent=run.hands_to))


def complete_or_land(tx: Transaction, run_id: str, written: Written, output: Any) -> None:
    """Input that came while the model wrote its last reply keeps the turn going."""
    if _waiting_for(tx, fence(tx.run, run_id)):
        run_writes.record_text(tx, run_id, written)
        land(tx, run_id)
    else:
        run_writes.complete(tx, run_id, written, output)


def _waiting_for(tx: Transaction, run: StoredRun) -> list[Entry]:
    agents = run.agent, *run.handed_from
    steering = [entry for entry in queue.waiting(tx) if entry.on_busy == "steer"]
    return [
        e for e in steering if e.agent in agents or handoffs.follow(tx, e.agent or "") in agents
    ]
