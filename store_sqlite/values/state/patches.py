"""A patch: the list of edits that turn one state into the next.

[PATH, VALUE]                 set the value at PATH, which is a list of keys and positions
[PATH]                        remove that key
[PATH, "order", KEYS]         put the keys of the dict at PATH in that order
[PATH, START, STOP, ITEMS]    replace that slice of the list at PATH
"""

from collections.abc import Callable
from typing import Any

Patch = list[list[Any]]


def _as_it_is(value: Any, parent: Any, key: Any) -> Any:
    return value


def apply(holder: Any, patch: Patch, adopt: Callable[[Any, Any, Any], Any] = _as_it_is) -> None:
    """Change the state, which is `holder[""]`. `adopt` prepares each new value for its place."""
    for path, *rest in patch:
        parent, key = holder, ""
        for step in path:
            parent, key = parent[key], step
        if not rest:
            del parent[key]
        elif len(rest) == 1:
            parent[key] = adopt(rest[0], parent, key)
        elif len(rest) == 2:
            pairs = [(name, parent[key][name]) for name in rest[1]]
            parent[key].clear()
            parent[key].update(pairs)
        else:
            target, (start, stop, items) = parent[key], rest
            items = [adopt(item, target, at) for at, item in enumerate(items, start)]
            if start == len(target):
                target.extend(items)
            else:
                target[start:stop] = items


def joined(encoded: list[bytes]) -> bytes:
    """The JSON of one patch that does all these in turn."""
    return b"[%s]" % b",".join([each[1:-1] for each in encoded if each != b"[]"])
