"""What a step, a wait or a call is known by. This is promise P13's rule.

An operation is known by its name and its key. The key defaults to its order in the function's own
task, and to its arguments in any other. Operations of two tasks that this does not tell apart are
refused. Its *path* spells that out, and its idempotency key derives from the path.

    "charge"#2          The second step of that name in the function's own task
    "charge"@DIGEST#1   In another task, the first with these arguments
    "charge"="7"#1      The first with the key 7

A nested step's path begins with that of the step around it.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, Literal

import attrs

from cellkeep.actors.tasks.tasks import Branch, Tasks
from cellkeep.store_sqlite.disk.older_journals import OlderJournal
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.user import digests


@attrs.define(eq=False)
class Operation:
    """Something that a workflow asks for, and that has a record once it has ended."""

    kind: Literal["step", "board", "sleep", "signal", "call"]
    name: str
    arguments: tuple[Any, ...]
    key: object
    function: Any = None
    # The rest is filled in as it goes.
    branch: Branch = attrs.field(init=False)
    path: str = ""
    # The values that count as its arguments.
    given: list[Any] = attrs.Factory(list)
    # What its record says of it, beside its result.
    note: dict[str, Any] = attrs.Factory(dict)
    deadline: float = math.inf
    # Whether it may be among the open waits.
    has_a_row: bool = False
    began: int = 0
    ended: float = math.inf

    @property
    def is_wait(self) -> bool:
        return self.kind not in ("step", "board")


class Identities:
    def __init__(
        self, tasks: Tasks, workflow: Callable[..., Any], older: OlderJournal | None
    ) -> None:
        self._tasks, self._older = tasks, older
        self._workflow = _unwrapped(workflow, ())[0]
        self._outer_variables = set(map(id, getattr(self._workflow, "__closure__", None) or ()))
        self._uses = Counter[str]()
        self._last: dict[str, Operation] = {}

    def identify(self, operation: Operation) -> bool:
        """Fill in its path and note. `False` means that another task's has the same identity."""
        branch, older = operation.branch, self._older
        base = f"{branch.within}{codec.to_text(operation.name)}"
        operation.given = self._arguments(operation)
        if older is not None:
            base, operation.note = older.identify(base, operation)
        elif operation.key is not None:
            base += f"={codec.to_text(codec.repair(str(operation.key)))}"
        elif branch.origin:
            # These have little in their arguments, so they add what their task last did.
            after = branch.after if operation.kind in ("sleep", "board") else None
            base += f"@{digests.of([operation.given, after])}"
        else:
            operation.note["arguments"] = digests.of(operation.given)
        if older is None and (variables := self.variables(operation)):
            operation.note["variables"] = variables
        self._uses[base] += 1
        operation.path = (older and older.path(base, operation)) or f"{base}#{self._uses[base]}"
        earlier, self._last[base] = self._last.get(base), operation
        if earlier is None or self._is_surely_later(branch, earlier):
            return True
        return older is not None and older.allows_both(base, earlier, operation)

    def withdraw(self, operation: Operation) -> None:
        """It was cancelled before it began, so the next one takes its number."""
        if self._last.get(base := operation.path.rpartition("#")[0]) is operation:
            self._uses[base] -= 1

    def differs(self, operation: Operation, recorded: dict[str, Any]) -> bool:
        if self._older is not None:
            return self._older.differs(operation, recorded)
        if not operation.branch.origin and self.is_in_doubt(operation, recorded):
            return True
        return recorded.get("arguments") != operation.note.get("arguments")

    def is_in_doubt(self, operation: Operation, recorded: dict[str, Any]) -> bool:
        """Whether the record may be that of another task, which is yet to come and be refused."""
        if self._older is not None:
            return self._older.is_in_doubt(operation)
        return recorded.get("variables") not in (None, operation.note.get("variables"))

    def _arguments(self, operation: Operation) -> list[Any]:
        """With those of a `partial`, a frozen `self`, and what a lambda captures that is fixed."""
        function, given = _unwrapped(operation.function, operation.arguments)
        others = [getattr(function, "__self__", None)]
        if getattr(function, "__name__", None) == "<lambda>":
            others += self._captured(function)
        given += [each for each in others if each is not None and digests.is_fixed(each)]
        return self._without_deps(given)

    def variables(self, operation: Operation) -> str | None:
        """A digest of what else the step's function has been given, if anything."""
        if operation.kind != "step" or operation.key is not None:
            return None
        function, given = _unwrapped(operation.function, operation.arguments)
        if operation.branch.origin:
            others = [getattr(function, "__self__", None), *given, *self._captured(function)]
            found = list(filter(None, map(digests.outline, self._without_deps(others))))
        else:
            name = getattr(self._workflow, "__qualname__", None)
            if not getattr(function, "__qualname__", "").startswith(f"{name}.<locals>."):
                return None
            # A number is most likely a counter that steps keep.
            found = [each for each in self._captured(function) if not isinstance(each, int | float)]
        return digests.of(self._without_deps(found)) if found else None

    def _captured(self, function: Any) -> list[Any]:
        """Variables from outside the workflow are its surroundings, and may change."""
        return variables_of(function, self._outer_variables)

    def _without_deps(self, values: list[Any]) -> list[Any]:
        if (deps := self._tasks.port.kernel.services.deps) is None:
            return values
        parts = deps if isinstance(deps, dict) else getattr(deps, "__dict__", {})
        shared = {id(deps), *(id(part) for part in parts.values() if not digests.is_fixed(part))}
        return ["deps" if id(value) in shared else value for value in values]

    def _is_surely_later(self, branch: Branch, earlier: Operation) -> bool:
        """Whether the code itself puts the branch's operation after `earlier`."""
        theirs, ours = list(earlier.branch.lineage()), list(branch.lineage())
        while theirs and ours and theirs[-1] is ours[-1]:
            del theirs[-1], ours[-1]
        is_done = not theirs or not theirs[-1].origin or self._tasks.is_joined(theirs[-1])
        if not ours:
            return is_done
        return earlier.began < ours[-1].born and (is_done or earlier.ended <= ours[-1].follows)


def variables_of(function: Any, left_out: Container[int] = ()) -> list[Any]:
    """Its defaults, and the values that it captures, but for the cells with these ids."""
    values = list(getattr(function, "__defaults__", None) or ())
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            values += [cell.cell_contents] * (id(cell) not in left_out)
    return values


def _unwrapped(function: Any, arguments: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    given = list(arguments)
    while isinstance(function, functools.partial):
        named = [part for pair in sorted(function.keywords.items()) for part in pair]
        function, given = function.func, [*function.args, *given, *named]
    return function, given
