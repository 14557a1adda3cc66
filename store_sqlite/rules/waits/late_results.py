"""The one exception to the fence: the result of a step that a stop could not cancel.

It waits in the step's open row, with what the step asked to be written. Nothing else is stored
until the turn goes on, and its new run records the step without running it again.
"""

from typing import Any

import attrs
import msgspec

from cellkeep.store_sqlite.rules.runs.run_writes import Effects
from cellkeep.store_sqlite.rules.waits import journal, wait_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import StepCommitConflictError
from cellkeep.store_sqlite.values.records import Alarm
from cellkeep.store_sqlite.values.state import patches, states
from cellkeep.store_sqlite.values.state.states import Change, State
from cellkeep.store_sqlite.values.stored import OpenWait


def keep(tx: Transaction, turn_id: str, step: OpenWait, late: dict[str, Any]) -> None:
    """Unless the turn is over or was rewound, or the step has begun again."""
    run = tx.run
    if run is None or run.turn_id != turn_id or run.status == "completed" or tx.head.deleting:
        return
    if (known := wait_table.find(tx, step.path)) is not None:
        if known.note.get("run") == step.note["run"]:
            wait_table.change(tx, step.path, note=known.note | {"late": late})
    elif not journal.has_result(tx, step.path):
        wait_table.add(tx, attrs.evolve(step, note=step.note | {"late": late, "optional": True}))


def of(result: Any, base: State, effects: Effects) -> dict[str, Any]:
    late = {"result": result, "alarms": codec.copy(effects.alarms), "events": effects.events}
    late["cancelled"] = effects.cancelled
    if effects.state_changes:
        _, changes = states.applied(base, effects.state_changes)
        patch = codec.decode(patches.joined([change.patch for change in changes]))
        late |= {"patch": patch, "basis": _digest_of_touched(base, patch)}
    return late


def effects_of(late: dict[str, Any]) -> Effects:
    def edit(state: State, _: object) -> tuple[State, bytes]:
        if _digest_of_touched(state, late["patch"]) != late["basis"]:
            raise StepCommitConflictError(
                "A step changed the state after its run was stopped, and someone else has since"
                " changed the same part. Mend the state, and retry: the step will not run again."
            )
        return state.patched(patch := codec.encode(late["patch"])), patch

    alarms = msgspec.convert(late["alarms"], dict[str, Alarm | None])
    changes, events = [Change(edit)] * ("patch" in late), list(map(tuple, late["events"]))
    return Effects(changes, alarms, events=events, cancelled=tuple(late["cancelled"]))


def _digest_of_touched(state: State, patch: patches.Patch) -> str:
    value, paths = state.value(), [edit[0] for edit in patch]
    if isinstance(value, dict) and all(path and isinstance(path[0], str) for path in paths):
        value = {key: value[key] for key, *_ in paths if key in value}
    return codec.digest(value)
