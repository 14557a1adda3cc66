"""Carrying what tools change in `deps`, or a graph's context, from one run of a turn to the next.

Each run makes its `deps` anew, and does not run the tools that have finished. So the journal keeps
each field that they changed. A new run compares the field with the values that it has had, and
makes the changes that came after. If it has had no such value, the turn fails.
"""

import collections
import inspect
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError, RunFailedError
from cellkeep.store_sqlite.values.user import digests, user_values
from cellkeep.store_sqlite.values.user.classes import fields_in
from cellkeep.store_sqlite.values.work_notes import LIBRARIES

_PREFIX = "deps "
_SHARED = "shared"
_DEEPEST = 4
_CONTAINERS = (list, dict, set, collections.deque, bytearray)

Path = tuple[str, ...]


class _Change(NamedTuple):
    """`before` and `after` are digests. `value` holds one item, unless that cannot be stored."""

    number: int
    unit: str
    path: Path
    before: str | None
    after: str | None
    value: list[Any]


class DepsChanges:
    """`others` are the `deps` of other runs. What they hold too is the program's, not the turn's.

    `package` is that of the function which made `deps`.
    """

    def __init__(
        self,
        port: Port,
        records: dict[str, Any],
        name: str = "deps",
        deps: Any = None,
        others: Sequence[Any] = (),
        package: str = "",
    ) -> None:
        self._port, self._name, self._deps, self._package = port, name, deps, package
        self._shared: dict[int, Any] = {}
        held = [value for other in others for _, value in self._walk(other)]
        self._shared = {id(value): value for value in held if not digests.is_fixed(value)}
        self._digests = self._look()
        earlier = [_Change(*record) for key, record in records.items() if key.startswith(_PREFIX)]
        self._numbers = itertools.count(len(earlier))
        self._restored: dict[Path, int] = {}
        by_path = collections.defaultdict[Path, list[_Change]](list)
        for change in earlier:
            by_path[tuple(change.path)].append(change._replace(path=tuple(change.path)))
        self._lacking = [each for changes in by_path.values() for each in self._not_made(changes)]

    def note(self, unit: str) -> dict[str, Any]:
        """The records of what has changed since the last look. Store them with `unit`'s own."""
        before, self._digests = self._digests, (after := self._look())
        records = {}
        for path in dict.fromkeys([*before, *after]):
            if before.get(path) != after.get(path):
                number = next(self._numbers)
                self._restored[path] = number
                change = number, unit, path, before.get(path), after.get(path), self._stored(path)
                records[f"{_PREFIX}{number}"] = codec.copy(change)
        return records

    def restore(self, unit: str) -> None:
        self._make([change for change in self._lacking if change.unit == unit])

    def restore_all(self, but_for: str | None = None) -> None:
        """`but_for` is in the path of each unit that this run will replay."""
        self._make([c for c in self._lacking if but_for is None or but_for not in c.unit])

    def _not_made(self, changes: list[_Change]) -> list[_Change]:
        path = changes[0].path
        if (now := self._digests.get(path)) == changes[0].before:
            return changes
        if any(self._digests.get(path[:end]) == _SHARED for end in range(len(path) + 1)):
            return []
        if now is None:
            return changes
        if not (made := [number for number, each in enumerate(changes) if each.after == now]):
            raise self._failure(path, "was made with another value this time")
        return changes[made[-1] + 1 :]

    def _make(self, changes: list[_Change]) -> None:
        for change in sorted(changes):
            # Parallel tools may be replayed in another order.
            if change.number > self._restored.get(change.path, -1):
                self._restored[change.path] = change.number
                self._set(change)
        if changes:
            self._digests = self._look()

    def _set(self, change: _Change) -> None:
        found, path = dict(self._walk(self._deps)), change.path
        owner, now = found.get(path[:-1]), found.get(path)
        if change.after is None:
            if path in found and isinstance(owner, dict):
                del owner[path[-1]]
            elif path in found:
                delattr(owner, path[-1])
            return
        if not change.value:
            raise self._failure(path, "has a new value that cannot be stored")
        value = user_values.load(change.value[0], self._named(path), lambda: [self._deps])
        if isinstance(now, _CONTAINERS) and type(now) is type(value) and change.before != _SHARED:
            # In place, since other objects may hold it too.
            now.clear()
            fill: Any = now.update if isinstance(now, dict | set) else now.extend
            fill(value)
        elif isinstance(owner, dict):
            owner[path[-1]] = value
        elif owner is None:
            raise self._failure(path, "is not there this time")
        elif path[-1] in getattr(owner, "__private_attributes__", ()):
            setattr(owner, path[-1], value)
        else:
            object.__setattr__(owner, path[-1], value)

    def _look(self) -> dict[Path, str]:
        return {path: self._digest(path, value) for path, value in self._walk(self._deps)}

    def _digest(self, path: Path, value: Any) -> str:
        """An object counts by its class, since its fields each count by themselves."""
        if id(value) in self._shared:
            return _SHARED
        if self._parts(value, path) is not None:
            return type(value).__qualname__
        return digests.of(self._opened(value, _DEEPEST))

    def _opened(self, value: Any, depth: int) -> Any:
        """With the fields of the objects in it, which a digest would leave out."""
        if not depth or id(value) in self._shared or digests.is_fixed(value):
            return value
        if isinstance(value, list | collections.deque):
            return [self._opened(item, depth - 1) for item in value]
        parts = value if isinstance(value, dict) else self._parts(value, ())
        return value if parts is None else {k: self._opened(v, depth - 1) for k, v in parts.items()}

    def _walk(self, value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        yield path, value
        for name, part in (self._parts(value, path) or {}).items():
            yield from self._walk(part, (*path, name))

    def _parts(self, value: Any, path: Path) -> dict[str, Any] | None:
        """An object's fields, or `None` for a value that is compared whole."""
        if len(path) >= _DEEPEST or id(value) in self._shared or digests.is_fixed(value):
            return None
        if isinstance(value, dict):
            return value if not path and all(type(key) is str for key in value) else None
        if type(value) is tuple:
            return {str(index): item for index, item in enumerate(value)}
        if (fields := fields_in(value)) is not None:
            return fields | (getattr(value, "__pydantic_private__", None) or {})
        # A library's object may be a client, whose insides change as it is used.
        kind = type(value)
        is_own = kind.__module__.partition(".")[0] == self._package or not _is_installed(kind)
        if not (is_own or kind is types.SimpleNamespace):
            return None
        slots = inspect.getmembers(kind, inspect.ismemberdescriptor) if is_own else []
        named = {name: getattr(value, name) for name, _ in slots if hasattr(value, name)}
        return named | getattr(value, "__dict__", {})

    def _stored(self, path: Path) -> list[Any]:
        value = dict(self._walk(self._deps)).get(path)
        try:
            return [user_values.dump(value, self._named(path), self._port.kernel.limits)[0]]
        except CellkeepError:
            return []

    def _named(self, path: Path) -> str:
        return ".".join((self._name, *path))

    def _failure(self, path: Path, why: str) -> RunFailedError:
        return RunFailedError(
            f"This turn changed {self._named(path)} before it waited or crashed. The change cannot"
            f" be made again, because that field {why}. Keep only data there, and make it the same"
            " way for each run of a turn.",
            cause="replay_diverged",
        )


def has_changes(records: dict[str, Any]) -> bool:
    return any(key.startswith(_PREFIX) for key in records)


def _is_installed(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_ours = kind.__module__.startswith(("builtins", "cellkeep."))
    return is_ours or (file is not None and file.startswith(LIBRARIES))
