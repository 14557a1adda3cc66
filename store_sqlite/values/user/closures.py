"""Copying a function with the values that its variables have now, so that it can run later."""

import collections
import contextlib
import copy
import functools
import itertools
import marshal
import types
from collections.abc import Callable, Iterator, MappingView
from typing import Any

from cellkeep.store_sqlite.values.user.classes import fields_in

_SCALARS = frozenset({str, int, float, bool, bytes, types.NoneType})
_CONTAINERS = (dict, list, set, collections.deque)
_TEE: Any = type(itertools.tee((), 1)[0])
_LARGE = 100
# Further in, a plain object is most likely part of a client or a connection.
_MOST_OBJECTS_DEEP = 3


class Freezer:
    """Functions often share a large value, whose copy is used again for as long as it is equal."""

    def __init__(self) -> None:
        # Whether the last function has an iterator. Then only copies of it may run.
        self.has_an_iterator = False
        self._earlier: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}
        self._objects_deep = 0

    def freeze(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        self.has_an_iterator = False
        try:
            frozen: Callable[[Any], Any] = self._copy(function, is_variable=True)
            return frozen
        finally:
            self._copies, self._objects_deep = {}, 0

    def _copy(self, value: Any, is_variable: bool = False) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, _CONTAINERS):
            return self._container(value)
        if type(value) is tuple:
            return tuple(self._copy(item, is_variable) for item in value)
        if isinstance(value, types.FunctionType):
            return self._function(value) if is_variable else value
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._copy(value.__self__, is_variable))
        if isinstance(value, functools.partial):
            named = {name: self._copy(each, True) for name, each in value.keywords.items()}
            return functools.partial(*self._copy((value.func, *value.args), True), **named)
        if isinstance(value, MappingView):
            return [self._copy(item) for item in value]  # type: ignore[attr-defined]
        if is_variable and isinstance(value, Iterator) and not hasattr(value, "read"):
            self.has_an_iterator = True
            made = copy.copy(value) if isinstance(value, _TEE) else itertools.tee(value, 1)[0]
            return self._copies.setdefault(id(value), made)
        is_near = self._objects_deep < _MOST_OBJECTS_DEEP
        is_ours = type(value).__module__.startswith(("cellkeep.", "trio"))
        if not is_ours and (fields_in(value) or (is_near and _is_plain_object(value))):
            return self._object(value)
        return value

    def _container(self, value: Any) -> Any:
        if len(value) > _LARGE:
            # marshal is the quick way to copy built-in types, and refuses all others.
            with contextlib.suppress(Exception):
                if (made := self._earlier.get(id(value))) != value:
                    made = self._earlier[id(value)] = marshal.loads(marshal.dumps(value))
                return self._copies.setdefault(id(value), made)
        made = self._copies[id(value)] = copy.copy(value)
        made.clear()
        if isinstance(value, dict):
            for key, item in list(value.items()):
                made[self._copy(key)] = self._copy(item)
        else:
            (made.update if isinstance(value, set) else made.extend)(map(self._copy, list(value)))
        return made

    def _object(self, value: Any) -> Any:
        made = self._copies[id(value)] = copy.copy(value)
        self._objects_deep += 1
        for name, field in () if made is value else (fields_in(value) or {**vars(value)}).items():
            if (copied := self._copy(field)) is not field:
                object.__setattr__(made, name, copied)
        self._objects_deep -= 1
        return made

    def _function(self, function: types.FunctionType) -> Any:
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        made = self._copies[id(function)] = types.FunctionType(
            function.__code__, names := dict(function.__globals__), function.__name__, None, cells
        )
        for name in function.__code__.co_names:
            if isinstance(names.get(name), _CONTAINERS):
                names[name] = self._copy(names[name])
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                cell.cell_contents = self._copy(original.cell_contents, True)
        made.__defaults__ = self._copy(function.__defaults__, True)
        made.__kwdefaults__ = self._copy(function.__kwdefaults__)
        return made


def _is_plain_object(value: Any) -> bool:
    """Whether it is only its attributes, so that a copy is harmless."""
    kind: Any = type(value)
    is_special = any(hasattr(kind, name) for name in ("__del__", "__copy__", "__setstate__"))
    is_made_plainly = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    is_plain = bool(getattr(value, "__dict__", None)) and is_made_plainly and not is_special
    return is_plain or kind is types.SimpleNamespace
