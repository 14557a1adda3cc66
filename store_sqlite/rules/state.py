"""The session's JSON state and its version."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypedDict

import attrs
import msgspec

from cellkeep.store_sqlite.rules.runs import fence as fencing
from cellkeep.store_sqlite.rules.runs import run_table
from cellkeep.store_sqlite.rules.transcript import message_log
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Count
from cellkeep.store_sqlite.values.errors import (
    AgentAlreadyRunningError,
    StaleStateError,
    TooLargeError,
)
from cellkeep.store_sqlite.values.events import StateChanged, StatusChanged
from cellkeep.store_sqlite.values.records import SessionStatus
from cellkeep.store_sqlite.values.state import patches, states
from cellkeep.store_sqlite.values.state.states import Change, State, StoredState

_SMALL_BYTES = 1024


class StateFence(TypedDict, total=False):
    """Write only while the run `run_id` is running, or only while the session is `idle`."""

    run_id: str
    idle: bool


@attrs.frozen
class Saved:
    """The version after a write."""

    version: int


@attrs.frozen
class StatusSet:
    """Whether the status was set, and the status and version either way."""

    ok: bool
    status: SessionStatus
    version: int


def stored(tx: Transaction) -> StoredState:
    if tx.state is None or tx.state.seq != tx.head.state_seq:
        tx.state = message_log.stored_state(tx, tx.head.state_seq)
    return tx.state


def current(tx: Transaction) -> State:
    return stored(tx).state


def save_state(
    tx: Transaction, state: Any, version: Count, *, fence: StateFence | str | None = None
) -> Saved:
    """Replace the session's state, if `version` is still the session's version.

    `fence` adds a condition: "idle" for no live run, or the id of the run that must be running.
    If the version has moved on, it raises `StaleStateError`, which holds the current state.
    """
    if isinstance(fence, str):
        fence = {"idle": True} if fence == "idle" else {"run_id": fence}
    run_id = fencing.fence(tx.run, fence["run_id"]).id if fence and "run_id" in fence else None
    if fence and fence.get("idle") and tx.live_run:
        raise AgentAlreadyRunningError(
            f"The session is not idle: run {tx.live_run.id!r} has it.",
            cause="run_active",
            current_run_id=tx.live_run.id,
        )
    _check_version(tx, version)
    _store_for_good(tx, *current(tx).replaced(state, tx.env.limits.json_depth), run_id)
    return Saved(tx.head.version)


def compare_and_set_status(
    tx: Transaction,
    expected: list[SessionStatus],
    status: Literal["completed", "failed", "interrupted"],
) -> StatusSet:
    """Set an idle session's status if it is one of `expected`. This starts no run."""
    ok = tx.head.status in expected and tx.live_run is None
    if ok:
        run_table.set_session_status(tx, status)
        tx.emit(StatusChanged(status=status, version=tx.head.version))
    return StatusSet(ok, tx.head.status, tx.head.version)


def apply_changes(tx: Transaction, changes: list[Change], run_id: str | None) -> None:
    """Apply all of a run's changes to the latest state, or raise and apply none."""
    if not changes:
        return
    for change in changes:
        if change.version is not None:
            _check_version(tx, change.version)
    state, made = states.applied(current(tx), changes)
    _store(tx, state, patches.joined([change.patch for change in made]), run_id)


def update(tx: Transaction, function: Callable[[Any], Any], run_id: str | None) -> None:
    _store_for_good(tx, *states.edited(current(tx), function, tx.env.limits.json_depth), run_id)


def store(tx: Transaction, value: Any, run_id: str | None) -> None:
    _store(tx, *current(tx).replaced(value, tx.env.limits.json_depth), run_id)


def keys_written_outside_runs(tx: Transaction, since: int) -> set[str] | None:
    """The top-level keys that a method or a caller has written. `None` stands for the whole."""
    keys = list(map(codec.decode, kept_keys(tx, since)))
    return set(keys) if all(isinstance(key, str) for key in keys) else None


def kept_keys(tx: Transaction, since: int) -> dict[str, int]:
    """Each as JSON, with the event that last wrote it."""
    return dict(tx.db.execute("SELECT key, seq FROM _ck_kept_keys WHERE seq > ?", (since,)))


def keep(tx: Transaction, keys: Iterable[str]) -> None:
    for key in keys:
        tx.write("REPLACE INTO _ck_kept_keys VALUES (?, ?)", key, tx.head.state_seq)


def _store_for_good(tx: Transaction, state: State, patch: bytes, run_id: str | None) -> None:
    """No rewind will undo it."""
    _store(tx, state, patch, run_id)
    if tx.head.checkpoint_id:
        edits = [edit for edit in codec.decode(patch) if edit[0] or len(edit) != 3]  # Not an order.
        keep(tx, {codec.to_text(edit[0][0] if edit[0] else None) for edit in edits})


def _store(tx: Transaction, state: State, patch: bytes, run_id: str | None) -> None:
    """As a patch, until the patches since the last whole state would outweigh a new one."""
    earlier, limit = stored(tx), tx.env.limits.state_bytes
    if state.most_bytes > limit and (size := len(state.json())) > limit:
        raise TooLargeError(f"The state is {size} bytes; the limit is {limit}.")
    debt = earlier.debt + len(patch) + states.PATCH_OVERHEAD
    # What the patches added is in `most_bytes` too, so they count twice.
    is_whole = not earlier.seq or state.most_bytes < max(_SMALL_BYTES, 2 * debt)
    tx.head.version += 1
    event = StateChanged(run_id=run_id, state=state, version=tx.head.version)
    as_a_patch = {"state": None, "base": earlier.seq, "patch": msgspec.Raw(patch)}
    seq = tx.emit(event) if is_whole else tx.emit(event, **as_a_patch)
    tx.head.state_seq, tx.state = seq, StoredState(seq, state, 0 if is_whole else debt)


def _check_version(tx: Transaction, version: int) -> None:
    if version != tx.head.version:
        raise StaleStateError(
            f"The session is at version {tx.head.version}, not {version}. Read it again.",
            current_version=tx.head.version,
            current_value=current(tx).value(),
        )
