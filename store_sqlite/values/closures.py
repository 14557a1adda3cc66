"""Copying a function with the values that its variables have now, so that it can run later."""

import contextlib
import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from cellkeep.store_sqlite.values.classes import fields_in

_SCALARS = frozenset({str, int, float, bool, bytes, types.NoneType})


class Freezer:
    """Functions often share a large value, whose copy is used again for as long as it is equal."""

    def __init__(self) -> None:
        self._earlier: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}

    def freeze(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        try:
            frozen: Callable[[Any], Any] = self._copy(function, is_variable=True)
            return frozen
        finally:
            self._copies = {}

    def _copy(self, value: Any, is_variable: bool = False) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, dict | list | set):
            return self._container(value, is_variable)
        if type(value) is tuple:
            return tuple(self._copy(item, is_variable) for item in value)
        if isinstance(value, types.FunctionType):
            return self._function(value) if is_variable else value
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._copy(value.__self__, is_variable))
        if isinstance(value, functools.partial):
            named = {name: self._copy(each, True) for name, each in value.keywords.items()}
            return functools.partial(*self._copy((value.func, *value.args), True), **named)
        # Inside another object, one that is no record is most likely a client or a connection.
        if fields_in(value) is not None or (is_variable and _is_plain_object(value)):
            return self._object(value)
        return value

    def _container(self, value: Any, is_variable: bool) -> Any:
        with contextlib.suppress(Exception):  # Not everything can be compared.
            if (earlier := self._earlier.get(id(value))) is not None and earlier == value:
                return earlier
        made = self._copies[id(value)] = copy.copy(value)
        if not isinstance(value, set):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                made[key] = self._copy(item)
        if is_variable:
            self._earlier[id(value)] = made
        return made

    def _object(self, value: Any) -> Any:
        made = self._copies[id(value)] = copy.copy(value)
        if made is not value:
            for name, field in (fields_in(value) or dict(vars(value))).items():
                if isinstance(field, dict | list | set):
                    object.__setattr__(made, name, self._container(field, True))
                elif (copied := self._copy(field)) is not field:
                    object.__setattr__(made, name, copied)
        return made

    def _function(self, function: types.FunctionType) -> Any:
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        made = self._copies[id(function)] = types.FunctionType(
            function.__code__, dict(function.__globals__), function.__name__, None, cells
        )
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
    is_ours = kind.__module__.startswith("cellkeep.")
    is_made_plainly = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    is_plain = hasattr(value, "__dict__") and is_made_plainly and not (is_special or is_ours)
    return is_plain or kind is types.SimpleNamespace
