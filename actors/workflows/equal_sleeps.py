"""Equal sleeps side by side. They have no data, so each is known by where its task was started."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from cellkeep.store_sqlite.rules.journal import Record


class EqualSleeps:
    """A `base` is a path without its number. An `origin` is what `Tasks.origin` gives.

    A task may *take over* a sleep that has no recorded equal, since tasks may now start in another
    order. But a crash may only have cut off its equals, and its own task may just be late. So
    their records say who took it over, and each task finds the same sleep from then on.
    """

    def __init__(self, records: Mapping[str, Record]) -> None:
        self._last_numbers = defaultdict[str, int](int)
        self._left = defaultdict[tuple[str, str], deque[str]](deque)
        # The origin of the only recorded sleep with a base, or `None` if there are several.
        self._sole: dict[str, str | None] = {}
        # For each base, the path that was taken over, with its new origin.
        self._taken_over = defaultdict[str, dict[str, str]](dict)
        self._has_order_changed = False
        sleeps = sorted(
            (base, int(number), path)
            for path, record in records.items()
            if "origin" in record.note
            for base, _, number in [path.rpartition("#")]
        )
        for base, _, path in sleeps:
            self._taken_over[base] |= records[path].note.get("taken_over", {})
        for base, number, path in sleeps:
            origin = self._taken_over[base].get(path, records[path].note["origin"])
            self._sole[base] = None if base in self._sole else origin
            self._last_numbers[base] = number
            self._left[base, origin].append(path)

    def may_belong_to_another(self, base: str, origin: str) -> bool:
        """Whether `find` would take over a sleep whose own task may yet come for it."""
        sole = self._sole.get(base)
        if sole is None or sole == origin or self._has_order_changed:
            return False
        return bool(self._left[base, sole])

    def find(self, base: str, origin: str) -> tuple[str, dict[str, Any]]:
        """The sleep's path, and what to note in its record."""
        sole, taken_over = self._sole.get(base), self._taken_over[base]
        if left := self._left.get((base, origin if sole is None else sole)):
            path = left.popleft()
            if sole not in (None, origin):
                taken_over[path], self._has_order_changed = origin, True
        else:
            self._last_numbers[base] += 1
            path = f"{base}#{self._last_numbers[base]}"
        return path, {"origin": origin} | ({"taken_over": dict(taken_over)} if taken_over else {})
