"""Users' classes: finding one again by its name, and the fields of those that are records."""

import contextlib
import dataclasses
import functools
import importlib
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import msgspec

Name = tuple[str, str]


class Classes:
    """`near` gives type hints and values whose classes are preferred to others of the same name.

    A class that a function defines is made anew at each call, so its name alone is not enough.
    """

    def __init__(self, near: Callable[[], Iterable[Any]] = tuple) -> None:
        self._near = near
        self._known: dict[Name, type | None] = {}

    def name(self, kind: type) -> list[str]:
        self._known[_name_of(kind)] = kind
        return list(_name_of(kind))

    def find(self, stored: Iterable[str]) -> type | None:
        module, name = stored
        if (module, name) not in self._known:
            self._known[module, name] = _imported(module, name) or self._search(module, name)
        return self._known[module, name]

    def _search(self, module: str, name: str) -> type | None:
        """It is local to a function, it has moved, or its file was once run as `__main__`."""
        near = {kind for each in self._near() for kind in _classes_in(each)}
        found = [kind for kind in near if kind.__qualname__ == name]
        found = found or [kind for kind in _all_classes() if kind.__qualname__ == name]
        if same := [kind for kind in found if kind.__module__ == module]:
            return same[-1]
        package = module.partition(".")[0]
        found = [k for k in found if k.__module__.partition(".")[0] == package] or found
        return found[-1] if len({kind.__module__ for kind in found}) == 1 else None


def _name_of(kind: type) -> Name:
    return kind.__module__, kind.__qualname__


def _imported(module: str, name: str) -> type | None:
    """A step may import what it needs by itself, and a replay skips that."""
    with contextlib.suppress(ImportError, AttributeError):
        found: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        return found if isinstance(found, type) else None
    return None


def _classes_in(hint: Any) -> Iterator[type]:
    if isinstance(hint, type):
        yield hint
    for inner in typing.get_args(hint):
        yield from _classes_in(inner)


def _all_classes() -> list[type]:
    """Of those with one base, the newest comes last."""
    found: dict[int, type] = {id(object): object}
    for kind in (unvisited := [object]):
        new = [each for each in type.__subclasses__(kind) if id(each) not in found]
        found |= {id(each): each for each in new}
        unvisited += new
    return list(found.values())


def is_pydantic_model(value: object) -> bool:
    return hasattr(type(value), "model_dump") and hasattr(type(value), "model_fields")


def fields_in(value: Any) -> dict[str, Any] | None:
    """A record's fields by name, or `None` if the value is no record."""
    kind: Any = type(value)
    if is_pydantic_model(value):
        return dict(iter(value))
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif attrs.has(kind):
        names = list(attrs.fields_dict(kind))
    elif isinstance(value, msgspec.Struct):
        names = list(kind.__struct_fields__)
    else:
        return None
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def fill_new_fields(value: Any) -> None:
    """Give its default to each field that the class has gained since the value was stored."""
    for name, make_default in _fields_to_have(value):
        if not hasattr(value, name):
            if make_default is None:
                raise ValueError(f"its new field {name} has no default")
            object.__setattr__(value, name, make_default())


def _fields_to_have(value: Any) -> Iterator[tuple[str, Callable[[], Any] | None]]:
    kind: Any = type(value)
    if is_pydantic_model(value):
        for name, info in kind.model_fields.items():
            default = functools.partial(info.get_default, call_default_factory=True)
            yield name, None if info.is_required() else default
    elif dataclasses.is_dataclass(kind):
        for field in filter(lambda field: field.init, dataclasses.fields(kind)):
            yield field.name, _maker(field.default, field.default_factory, dataclasses.MISSING)
    elif attrs.has(kind):
        for each in filter(lambda each: each.init, attrs.fields(kind)):
            factory = getattr(each.default, "factory", attrs.NOTHING)
            yield each.name, _maker(each.default, factory, attrs.NOTHING)


def _maker(default: Any, factory: Any, missing: object) -> Callable[[], Any] | None:
    if factory is not missing:
        return typing.cast("Callable[[], Any]", factory)
    return None if default is missing else lambda: default
