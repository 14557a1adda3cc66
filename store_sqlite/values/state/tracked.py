"""Dicts and lists that note what is written to them, and can undo it.

They are read as fast as any. Their methods that write mark the way up to the root.
"""

from collections.abc import Callable, Iterable
from typing import Any

ABSENT: Any = object()


class Log:
    def __init__(self) -> None:
        self.written: list[Any] = []
        # What `pop` and `setdefault` gave, which a lambda returns without meaning to.
        self.handed_out: list[Any] = []
        self.has_given_a_default = False


class Place:
    """Where a container is, and what has been done to it. It holds no container, so no cycle."""

    __slots__ = ("before", "inner", "is_marked", "is_rearranged", "key", "log", "old", "parent")

    def __init__(self, log: Log, parent: "Place | None", key: Any) -> None:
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
        self.inner: tuple[Place, ...] | list[Place] = ()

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


class TrackedDict(dict[Any, Any]):
    __slots__ = ("place",)
    place: Place

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        """Code that copies by calling the type, as `dataclasses.asdict` does, gets a dict."""
        return dict(*arguments, **named)

    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self and isinstance(default, dict | list):
            self.place.log.has_given_a_default = True
        return super().get(key, default)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.place.note(self).setdefault(key, self.get(key, ABSENT))
        super().__setitem__(key, value)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        self.place.log.handed_out.append(value := self[key])
        return value

    def update(self, *others: Any, **named: Any) -> None:
        for key, value in dict(*others, **named).items():
            self[key] = value

    def __ior__(self, other: Any) -> "TrackedDict":  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())

    def as_before(self) -> dict[Any, Any]:
        if self.place.is_rearranged:
            return dict(self.place.before)
        return {k: v for k, v in (self | (self.place.old or {})).items() if v is not ABSENT}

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
            dict.pop(self, key) if value is ABSENT else dict.__setitem__(self, key, value)

    def keep(self) -> None:
        self.place.before = None


class TrackedList(list[Any]):
    __slots__ = ("place",)
    place: Place

    def __new__(cls, *arguments: Any) -> Any:
        return list(*arguments)

    def append(self, item: Any) -> None:
        self.place.note(self)
        super().append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.place.note(self)
        super().extend(items)

    def __iadd__(self, items: Iterable[Any]) -> "TrackedList":  # type: ignore[misc]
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
    setattr(TrackedDict, _name, _rearranging(getattr(dict, _name)))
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
    setattr(TrackedList, _name, _rearranging(getattr(list, _name)))
