"""Carrying a turn on after its process died."""

from collections.abc import Collection

from msgspec.structs import replace

from cellkeep.store_sqlite.rules.runs import run_table, run_writes, spending
from cellkeep.store_sqlite.rules.runs.fence import fence
from cellkeep.store_sqlite.rules.runs.run_start import start_run
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import RunFailedError
from cellkeep.store_sqlite.values.records import failure_of
from cellkeep.store_sqlite.values.stored import Entry, StoredRun


def recover(tx: Transaction) -> None:
    """The first thing that a waking session does: a run still `running` has lost its task."""
    run = tx.run
    if run is None or run.status != "running":
        return
    run = spending.add_lost_call(tx, run)
    if not has_agent(run, tx.env.agents):
        return
    if run.recoveries >= tx.env.limits.recoveries and not run.parked:
        error = RunFailedError(
            f"The turn was recovered {run.recoveries} times without completing a step."
            " Mend what keeps stopping it, then retry.",
            cause="recovery_exhausted",
        )
        run_writes.fail(tx, run.id, failure_of(error))
    else:
        start_run(tx, Entry(run_id=tx.env.new_id(), kind="recover", continues_turn=True))


def has_agent(run: StoredRun, agents: Collection[str]) -> bool:
    """An alarm that rang while there was no agent at all left a run that any default may take."""
    return run.agent in agents if run.agent else bool(agents)


def attempts_with_this(run: StoredRun) -> int:
    """How many recoveries in a row a recovering run makes. A clean shutdown is not one."""
    return run.recoveries + (not run.parked)


def count_attempt(tx: Transaction, run_id: str) -> None:
    """Committed before any user code runs, because that code may be what kills the process."""
    run = fence(tx.run, run_id)
    run_table.save(tx, replace(run, recoveries=attempts_with_this(run), parked=False))


def note_clean_shutdown(tx: Transaction) -> None:
    """Note that a clean shutdown, not a crash, is about to stop the running run."""
    if tx.run is not None and tx.run.status == "running" and not tx.run.parked:
        run_table.save(tx, replace(tx.run, parked=True))
