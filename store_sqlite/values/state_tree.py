"""A working copy of the state, which notes what a function does to it.

Its dicts and lists are read as fast as any. Their methods that write mark the way up to the root,
so the patch is found by looking only there. The function's edits are then undone, and the patch is
applied in their place, so the copy never shares an object with the user's code.
"""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from cellkeep.store_sqlite.values import codec, patches, user_values
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.patches import Patch

_ABSENT: Any = object()
_Path = list[str | int]


class _Log:
    def __init__(self) -> None:
        self.written: list[Any] = []
        # What `pop` and `setdefault` gave, which a lambda returns without meaning to.
        self.handed_out: list[Any] = []


class _Place:
    """Where a container is, and what has been done to it. It holds no container, so no cycle."""

    __slots__ = ("before", "inner", "is_marked", "is_rearranged", "key", "log", "old", "parent")

    def __init__(self, log: _Log, parent: "_Place | None", key: Any) -> None:
        self.log, self.parent, self.key = log, parent, key
        # A list's items, always. A dict's, once it is rearranged.
        self.before: Any = None
        self.reset()

    def reset(self) -> None:
        self.is_marked = False
        # It has had more done to it than setting keys, or appending.
        self.is_rearranged = False
        # The earlier values of the keys that were set, or `None` if nothing was written.
        self.old: dict[Any, Any] | None = None
        self.inner: tuple[_Place, ...] | list[_Place] = ()

    def note(self, container: Any) -> dict[Any, Any]:
        if self.old is None:
            self.old = {}
            self.log.written.append(container)
            place = self
            while not place.is_marked and (parent := place.parent) is not None:
                place.is_marked = True
                if not isinstance(parent.inner, list):
                    parent.inner = []
                parent.inner.append(place)
                place = parent
        return self.old


class _Dict(dict[Any, Any]):
    __slots__ = ("place",)
    place: _Place

    def __setitem__(self, key: Any, value: Any) -> None:
        self.place.note(self).setdefault(key, self.get(key, _ABSENT))
        super().__setitem__(key, value)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        self.place.log.handed_out.append(value := self[key])
        return value

    def update(self, *others: Any, **named: Any) -> None:
        for key, value in dict(*others, **named).items():
            self[key] = value

    def __ior__(self, other: Any) -> "_Dict":  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())

    def as_before(self) -> dict[Any, Any]:
        if self.place.is_rearranged:
            return dict(self.place.before)
        return {k: v for k, v in (self | (self.place.old or {})).items() if v is not _ABSENT}

    def rearrange(self) -> None:
        if not (place := self.place).is_rearranged:
            place.note(self)
            place.before, place.is_rearranged = self.as_before(), True

    def undo(self) -> None:
        if self.place.is_rearranged:
            dict.clear(self)
            dict.update(self, self.place.before)
            return
        for key, value in (self.place.old or {}).items():
            dict.pop(self, key) if value is _ABSENT else dict.__setitem__(self, key, value)

    def keep(self) -> None:
        self.place.before = None


class _List(list[Any]):
    __slots__ = ("place",)
    place: _Place

    def append(self, item: Any) -> None:
        self.place.note(self)
        super().append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.place.note(self)
        super().extend(items)

    def __iadd__(self, items: Iterable[Any]) -> "_List":  # type: ignore[misc]
        self.extend(items)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (), None, iter(self)

    def rearrange(self) -> None:
        self.place.note(self)
        self.place.is_rearranged = True

    def undo(self) -> None:
        start = 0 if self.place.is_rearranged else len(self.place.before)
        list.__setitem__(self, slice(start, None), self.place.before[start:])

    def keep(self) -> None:
        start = 0 if self.place.is_rearranged else len(self.place.before)
        self.place.before[start:] = self[start:]


def _rearranging(method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(self: Any, *arguments: Any, **named: Any) -> Any:
        self.rearrange()
        self.place.log.handed_out.append(result := method(self, *arguments, **named))
        return result

    return noted


for _name in ("__delitem__", "clear", "pop", "popitem"):
    setattr(_Dict, _name, _rearranging(getattr(dict, _name)))
for _name in (
    "__delitem__",
    "__imul__",
    "__setitem__",
    "clear",
    "insert",
    "pop",
    "remove",
    "reverse",
    "sort",
):
    setattr(_List, _name, _rearranging(getattr(list, _name)))


class StateTree:
    """Only one thread may use it at a time. After an error, it must not be used again."""

    def __init__(self, state: Any) -> None:
        self._log = _Log()
        self._lists: list[_List] = []
        self._lists_before: list[list[Any]] = []
        self._holder = _Dict()
        self._holder.place = _Place(self._log, None, "")
        dict.__setitem__(self._holder, "", self._adopt(state, self._holder, ""))

    @property
    def is_intact(self) -> bool:
        """A function may have kept a part of it, and written to that later."""
        return not self._log.written

    def edit(self, change: Callable[[Any], Any], depth: int, *, may_edit: bool = True) -> bytes:
        """Apply a function of the state, and give the JSON of its patch."""
        state = self._holder[""]
        returned = change(state)
        self._note_unseen_writes()
        finder = _PatchFinder(depth)
        finder.compare(state, self._new_state(state, returned) if may_edit else returned, [])
        self._settle(lambda container: container.undo())
        encoded = codec.encode(finder.patch)
        patches.apply(self._holder, finder.patch, self._adopt)
        self._settle(lambda container: container.keep())
        return encoded

    def _new_state(self, state: Any, returned: Any) -> Any:
        is_by_product = any(returned is each for each in self._log.handed_out)
        if returned is None or returned is state or is_by_product:
            return state
        is_part = isinstance(returned, _Dict | _List)
        is_container = isinstance(returned, dict | list)
        if self._log.written:
            if is_part or not is_container or returned == state:
                return state
            problem = "edits the state, and also returns another"
        elif not isinstance(state, dict | list):
            return returned
        elif isinstance(returned, bool):  # As `item in cart or cart.append(item)` does.
            return state
        elif is_part:
            problem = "returns a part of the state"
        elif state and not is_container:
            problem = f"returns a {type(returned).__name__} in place of the whole state"
        else:
            return returned
        raise InvalidRequestError(
            f"The function given to update_state {problem}. Either edit the state and return"
            " nothing, or leave it as it is and return the new one."
        )

    def _note_unseen_writes(self) -> None:
        """heapq writes to a list without calling its methods."""
        lists = self._lists
        for each in itertools.compress(lists, map(operator.ne, lists, self._lists_before)):
            before = each.place.before
            if each.place.old is None or each[: len(before)] != before:
                each.rearrange()

    def _settle(self, finish: Callable[[Any], None]) -> None:
        for container in self._log.written:
            finish(container)
        for container in self._log.written:
            place = container.place
            while place is not None and (place.is_marked or place.old is not None or place.inner):
                place.reset()
                place = place.parent
        self._log.written.clear()
        self._log.handed_out.clear()

    def _adopt(self, value: Any, parent: Any, key: Any) -> Any:
        node: Any
        if type(value) is dict:
            node, parts = _Dict(value), value.items()
        elif type(value) is list:
            node, parts = _List(value), enumerate(value)  # type: ignore[assignment]
        else:
            return value
        node.place = _Place(self._log, parent.place, key)
        for at, part in parts:
            if type(part) is dict or type(part) is list:
                type(value).__setitem__(node, at, self._adopt(part, node, at))
        if type(value) is list:
            node.place.before = list(node)
            self._lists.append(node)
            self._lists_before.append(node.place.before)
        return node


class _PatchFinder:
    """Each `old` is a part of the working copy, taken as it was before the function ran."""

    def __init__(self, depth: int) -> None:
        self.patch: Patch = []
        self._depth = depth

    def compare(self, old: Any, new: Any, path: _Path) -> None:
        if new is old and not _is_marked(old):
            return
        if type(old) is _Dict and isinstance(new, dict):
            self._compare_dicts(old, new, path)
        elif type(old) is _List and isinstance(new, list):
            self._compare_lists(old, new, path)
        elif type(old) is not type(new) or old != new:
            self.patch.append([path, self._checked(new, path)])

    def _compare_dicts(self, old: _Dict, new: dict[Any, Any], path: _Path) -> None:
        place = old.place
        if new is old and not place.is_rearranged:
            before = {each.key: old[each.key] for each in place.inner if each.key in old}
            before |= place.old or {}
            keys = [key for key, value in before.items() if value is not _ABSENT]
            added = [key for key in place.old or () if before[key] is _ABSENT]
        else:
            # A key that has lost its place in the order is removed, and added again.
            before, order = old.as_before(), list(new)
            remaining = iter(before)
            keys = list(itertools.takewhile(lambda key: key in remaining, order))
            added, kept = order[len(keys) :], set(keys)
            self.patch += [[[*path, key]] for key in before if key not in kept]
        for key in keys:
            if before[key] is not new[key] or place.inner:
                self.compare(before[key], new[key], [*path, key])
        for key in added:
            ((text, value),) = self._checked({key: new[key]}, path).items()
            self.patch.append([[*path, text], value])

    def _compare_lists(self, old: _List, new: list[Any], path: _Path) -> None:
        before = old.place.before
        if new is old and not old.place.is_rearranged:
            start, end = len(before), 0
        else:
            if before and new and (dropped := _position(new[0], before)):  # As from a queue.
                self.patch.append([path, 0, dropped, []])
                before = before[dropped:]
            start = _shared(before, new)
            end = min(_shared(before[::-1], new[::-1]), min(len(before), len(new)) - start)
        # Items that are equal but not the same, as in a copy, are compared one by one.
        paired = min(len(before), len(new)) - start - end
        if len(before) != len(new):
            pairs = zip(before[start : start + paired], new[start:], strict=False)
            paired = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        for at in range(start, start + paired):
            self.compare(before[at], new[at], [*path, at])
        if len(before) != len(new):
            items = self._checked(new[start + paired : len(new) - end], path)
            self.patch.append([path, start + paired, len(before) - end, items])
        for at in _marked_among(new, old.place.inner, start, len(new) - end):
            self.compare(new[at], new[at], [*path, at])

    def _checked(self, value: Any, path: _Path) -> Any:
        what = "The state" + "".join(f"[{step!r:.40}]" for step in path)
        user_values.check_is_json(value, what)
        return codec.checked(value, what, self._depth - len(path))


def _is_marked(value: Any) -> bool:
    return isinstance(value, _Dict | _List) and value.place.is_marked


def _first(flags: Iterable[bool], default: int) -> int:
    return next(itertools.compress(itertools.count(), flags), default)


def _position(item: Any, items: list[Any]) -> int:
    return _first(map(operator.is_, items, itertools.repeat(item)), 0)


def _shared(one: list[Any], other: list[Any]) -> int:
    """How many of their first items are the very same."""
    return _first(map(operator.is_not, one, other), min(len(one), len(other)))


def _marked_among(items: list[Any], places: Iterable[_Place], start: int, stop: int) -> list[int]:
    """The positions of the items that have these places, but for those from `start` to `stop`."""
    places = list(places)
    for place in places:
        is_there = place.key < len(items) and getattr(items[place.key], "place", None) is place
        if not is_there or start <= place.key < stop:  # Items have moved.
            found = [
                at for at in (*range(start), *range(stop, len(items))) if _is_marked(items[at])
            ]
            for at in found:
                items[at].place.key = at
            return found
    return [place.key for place in places]
