"""The fence: only the current, running run may write, stream or start a tool."""

from cellkeep.store_sqlite.values.errors import RunSupersededError
from cellkeep.store_sqlite.values.stored import StoredRun


def fence(current: StoredRun | None, run_id: str) -> StoredRun:
    """Return the current run if it is `run_id` and is running; refuse otherwise."""
    if current is None or current.id != run_id or current.status != "running":
        raise RunSupersededError(
            f"Run {run_id!r} no longer has this session. Follow the session's current run.",
            current_run_id=current.id if current else None,
        )
    return current
