"""A working copy of the state, which notes what a function does to it.

The patch is found by looking only where it wrote. Its edits are then undone, and the patch is
applied in their place, so the copy never shares an object with the user's code.
"""

import difflib
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.state import patches
from cellkeep.store_sqlite.values.state.patches import Patch
from cellkeep.store_sqlite.values.state.tracked import ABSENT, Log, Place, TrackedDict, TrackedList
from cellkeep.store_sqlite.values.user import user_values

_Path = list[str | int]


class StateTree:
    """Only one thread may use it at a time. After an error, it must not be used again."""

    def __init__(self, state: Any) -> None:
        self._log = Log()
        self._lists: list[TrackedList] = []
        self._lists_before: list[list[Any]] = []
        self._holder = dict.__new__(TrackedDict)
        self._holder.place = Place(self._log, None, "")
        dict.__setitem__(self._holder, "", self._adopt(state, self._holder, ""))

    @property
    def is_intact(self) -> bool:
        """A function may have kept a part of it, and written to that later."""
        return not self._log.written

    def json(self) -> bytes:
        return codec.encode(self._holder[""])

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
        is_part = isinstance(returned, TrackedDict | TrackedList)
        is_alike = isinstance(returned, dict if isinstance(state, dict) else list)
        if self._log.written:
            if is_part or not is_alike or returned == state:
                return state
            problem = "edits the state, and also returns another"
        elif not isinstance(state, dict | list):
            return returned
        elif isinstance(returned, bool) or (state and not is_alike and returned == []):
            # As from `item in cart or cart.append(item)`, or a loop that found nothing.
            return state
        elif is_part:
            problem = "returns a part of the state"
        elif state and not is_alike:
            problem = f"returns a {type(returned).__name__} in place of the whole state"
        elif state and not returned and self._log.has_given_a_default:
            problem = "returns an empty value, which may only be a default"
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
        self._log.has_given_a_default = False

    def _adopt(self, value: Any, parent: Any, key: Any) -> Any:
        node: Any
        parts: Iterable[tuple[Any, Any]]
        if type(value) is dict:
            dict.update(node := dict.__new__(TrackedDict), value)
            parts = value.items()
        elif type(value) is list:
            list.extend(node := list.__new__(TrackedList), value)
            parts = enumerate(value)
        else:
            return value
        node.place = Place(self._log, parent.place, key)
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
        if type(old) is TrackedDict and isinstance(new, dict):
            self._compare_dicts(old, new, path)
        elif type(old) is TrackedList and isinstance(new, list):
            self._compare_lists(old, new, path)
        elif type(old) is not type(new) or old != new:
            self.patch.append([path, self._checked(new, path)])

    def _compare_dicts(self, old: TrackedDict, new: dict[Any, Any], path: _Path) -> None:
        place, order = old.place, None
        if new is old and not place.is_rearranged:
            before = {each.key: old[each.key] for each in place.inner if each.key in old}
            before |= place.old or {}
            keys = [key for key, value in before.items() if value is not ABSENT]
            added = [key for key in place.old or () if before[key] is ABSENT]
        else:
            before = old.as_before()
            keys, added = [k for k in new if k in before], [k for k in new if k not in before]
            self.patch += [[[*path, key]] for key in before if key not in new]
            order = list(new) if list(new) != [*(k for k in before if k in new), *added] else None
        for key in keys:
            if before[key] is not new[key] or place.inner:
                self.compare(before[key], new[key], [*path, key])
        for key in added:
            ((text, value),) = self._checked({key: new[key]}, path).items()
            self.patch.append([[*path, text], value])
        if order is not None:
            self.patch.append([path, "order", self._checked(order, path)])

    def _compare_lists(self, old: TrackedList, new: list[Any], path: _Path) -> None:
        before, kept = old.place.before, []
        if new is old and not old.place.is_rearranged:
            runs = [(0, 0, len(before)), (len(before), len(new), 0)]
        else:
            runs = _shared_runs(before, new)
        taken = at = 0
        for old_start, new_start, length in runs:
            self._replace(before[taken:old_start], new[at:new_start], path, at)
            taken, at = old_start + length, new_start + length
            kept.append(range(new_start, at))
        for at in _marked_among(new, old.place.inner, kept):
            self.compare(new[at], new[at], [*path, at])

    def _replace(self, old: list[Any], new: list[Any], path: _Path, start: int) -> None:
        """Items that are not the very same, as in a copy, may still be much alike."""
        paired = len(old)
        if len(old) != len(new):
            paired = _first(map(operator.ne, old, new), min(len(old), len(new)))
        for at in range(paired):
            self.compare(old[at], new[at], [*path, start + at])
        if len(old) != len(new):
            items = self._checked(new[paired:], path)
            self.patch.append([path, start + paired, start + len(old), items])

    def _checked(self, value: Any, path: _Path) -> Any:
        what = "The state" + "".join(f"[{step!r:.40}]" for step in path)
        user_values.check_is_json(value, what)
        return codec.checked(value, what, self._depth - len(path))


def _is_marked(value: Any) -> bool:
    return isinstance(value, TrackedDict | TrackedList) and value.place.is_marked


def _first(flags: Iterable[bool], default: int) -> int:
    return next(itertools.compress(itertools.count(), flags), default)


def _shared_runs(old: list[Any], new: list[Any]) -> list[tuple[int, int, int]]:
    """Where the very same items are in both, in order: two starts and a length."""
    most = min(len(old), len(new))
    start = _first(map(operator.is_not, old, new), most)
    end = min(_first(map(operator.is_not, reversed(old), reversed(new)), most), most - start)
    ones, others = (list(map(id, each[start : len(each) - end])) for each in (old, new))
    *inner, _ = difflib.SequenceMatcher(None, ones, others).get_matching_blocks()
    runs = [(start + one, start + other, length) for one, other, length in inner]
    return [(0, 0, start), *runs, (len(old) - end, len(new) - end, end)]


def _marked_among(items: list[Any], places: Iterable[Place], kept: list[range]) -> list[int]:
    """The positions among `kept` of the items that have these places."""
    places = list(places)
    for place in places:
        if not (any(place.key in each for each in kept) and _place_of(items[place.key]) is place):
            found = [at for at in itertools.chain(*kept) if _is_marked(items[at])]  # They moved.
            for at in found:
                items[at].place.key = at
            return found
    return [place.key for place in places]


def _place_of(value: Any) -> Place | None:
    return value.place if isinstance(value, TrackedDict | TrackedList) else None
