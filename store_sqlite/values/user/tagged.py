"""JSON that names its types, so that a value is rebuilt with no hint. Use it through `user_values`.

What JSON holds exactly stays as it is. Anything else is an object whose key "$" says its kind.
An instance is stored as its class's name and what the pickle protocol says of it. Unlike pickle,
this calls no function by name, finds a class that has moved, and says what it cannot store.
"""

import base64
import contextlib
import copyreg
import dataclasses
import enum
import functools
import inspect
import math
import re
import sqlite3
from collections.abc import Iterator
from typing import Any, NoReturn

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.user.classes import Classes, fields_in, fill_new_fields

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_BINARY: dict[str, Any] = {kind.__name__: kind for kind in (bytes, bytearray)}
# The classes that may be values themselves, as a defaultdict's factory is.
_FACTORIES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, dict, set, int, float, str, bool)
}
_NEW = vars(copyreg)["__newobj__"]
_DEEPEST = 100
# An error may lead to a whole client, and all that it holds.
_MOST_PARTS_OF_AN_ERROR = 5000
_LARGEST_PART_OF_AN_ERROR = 256 * 1024
_CREDENTIAL = re.compile(r"password|secret|api.?key|authorization|cookie|(^|_)token$", re.I)
_CREDENTIAL_HEADER = re.compile(r"api.?key|authorization|cookie", re.I)
_SENT_BY_A_REQUEST = re.compile(r"_?(headers|body|content|data|unredirected_hdrs)")


class UnstorableError(Exception):
    """Its text names the value's type, and where it is."""


class Writer:
    """`classes` learns each class that is written, so that it can be read at once."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._shared: list[int] = []
        # An error is raised whatever it holds, so a part that cannot be stored is only left out.
        self._is_in_an_error = False
        self._room = _MOST_PARTS_OF_AN_ERROR

    def write(self, value: Any, where: str = "") -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is int:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "is": repr(value)}
        if kind is str and value.isascii() and not self._is_in_an_error:
            return value
        if id(value) in self._shared or len(self._shared) > _DEEPEST:
            return self._refuse(value, where, "that holds itself, or is nested too deeply")
        self._shared.append(id(value))
        try:
            return self._write(value, where)
        except UnstorableError:
            raise
        except Exception:
            return self._refuse(value, where)
        finally:
            self._shared.pop()

    def _write(self, value: Any, where: str) -> Any:
        kind: Any = type(value)
        if self._is_in_an_error:
            self._room -= 1
            is_long = isinstance(value, str | bytes) and len(value) > _LARGEST_PART_OF_AN_ERROR
            if is_long or (self._room < 0 and kind is not str):
                return self._refuse(value, where, "that is too large")
        if kind is str:
            if codec.repair(value) == value:
                return value
            return {"$": "str", "is": self.write(value.encode(errors="surrogatepass"))}
        if kind is list:
            return self._items(value, where)
        if isinstance(value, sqlite3.Row):
            return self._mapping(codec.columns_of(value), where)
        if kind is dict:
            return self._mapping(value, where)
        if kind in _COLLECTIONS.values():
            return {"$": kind.__name__, "is": self._items(value, where)}
        if kind in _BINARY.values():
            return {"$": kind.__name__, "is": base64.b64encode(value).decode()}
        if kind is type and value in _FACTORIES.values():
            return {"$": "type", "is": value.__name__}
        if kind is LeftOut:
            return {"$": "left out", **vars(value)}
        if isinstance(value, enum.Enum):
            return {"$": "enum", "class": self._classes.name(kind), "is": self.write(value.value)}
        if isinstance(value, BaseException):
            return self._error(value, where)
        return self._instance(value, where)

    def _items(self, items: Any, where: str) -> list[Any]:
        return [self.write(item, f"{where}[{at}]") for at, item in enumerate(items)]

    def _mapping(self, mapping: dict[Any, Any], where: str, owner: object = None) -> Any:
        def item(key: Any) -> Any:
            inner = f"{where}[{key!r:.40}]" if owner is None else f"{where}.{key}"
            if self._is_in_an_error and _is_private(owner, key):
                return self._refuse(mapping[key], inner, "that may hold credentials")
            return self.write(mapping[key], inner)

        if all(type(key) is str and key.isascii() and key != "$" for key in mapping):
            return {key: item(key) for key in mapping}
        return {"$": "dict", "is": [[self.write(key, where), item(key)] for key in mapping]}

    def _instance(self, value: Any, where: str) -> Any:
        kind: Any = type(value)
        fields = fields_in(value)
        # Nothing that comes back could equal an object that has only its identity.
        is_a_value = (
            fields is not None or kind.__eq__ is not object.__eq__ or _says_how_to_make_it(kind)
        )
        is_a_resource = hasattr(kind, "__del__") or isinstance(value, Iterator)
        if is_a_resource or not (is_a_value or self._is_in_an_error):
            return self._refuse(value, where)
        stored: dict[str, Any] = {"$": "object", "class": self._classes.name(kind)}
        if dataclasses.is_dataclass(value) or hasattr(kind, "__attrs_attrs__"):
            # By name, whatever their own state is, so that fields may be added and reordered.
            return stored | {"fields": self._mapping(_attributes(value), where, value)}
        reduced: Any = (*value.__reduce_ex__(4), None, None, None)
        make, arguments, state, items, pairs = reduced[:5]
        if make is _NEW:
            stored["new"] = self._items(arguments[1:], where)
        elif _says_how_to_make_it(kind) and kind in (make, getattr(make, "__self__", None)):
            stored |= {
                "by": make is not kind and make.__name__,
                "of": self._items(arguments, where),
            }
        else:
            return self._refuse(value, where)
        if state is not None and not hasattr(kind, "__setstate__"):
            own, slots = state if type(state) is tuple else (state, None)
            stored["fields"] = self._mapping((own or {}) | (slots or {}), where, value)
        elif type(state) is dict:
            stored["state"] = self._mapping(state, where, value)
        elif state is not None:
            stored["state"] = self.write(state, where)
        if items is not None:
            stored["items"] = self._items(items, where)
        if pairs is not None:
            stored["pairs"] = self._mapping(dict(pairs), where)
        return stored

    def _error(self, error: BaseException, where: str) -> Any:
        kind, was_in_an_error = type(error), self._is_in_an_error
        self._is_in_an_error, where = True, where or kind.__name__
        try:
            try:
                kind.__new__(kind, *error.args)
            except (TypeError, ValueError):  # As pydantic's errors do.
                stored = self._instance(error, where)
            else:
                stored = {
                    "$": "error",
                    "classes": [self._classes.name(base) for base in kind.__mro__[:-2]],
                    "args": self._items(error.args, f"{where}.args"),
                    "fields": self._mapping(_fields_of_error(error), where, error),
                }
            for name in ("__cause__", "__context__"):
                if (link := getattr(error, name)) is not None:
                    stored[name] = self.write(link, f"{where}.{name}")
            return stored | ({"suppresses": True} if error.__suppress_context__ else {})
        finally:
            self._is_in_an_error = was_in_an_error

    def _refuse(self, value: Any, where: str, which: str = "") -> Any:
        what = " ".join(filter(None, [f"a value of type {type(value).__name__}", which]))
        if not self._is_in_an_error:
            raise UnstorableError(f"{what}{where and ', at '}{where:.200}")
        # An error's text is made from its arguments, and must stay the same.
        shown = None
        if re.search(r"\.args(\[\d+\])+$", where):
            with contextlib.suppress(Exception):
                shown = codec.repair(str(value)[:10_000])
        return {"$": "left out", "_what": codec.repair(f"{where:.200}, {what}"), "_shown": shown}


class LeftOut:
    """Stands for a part of an error that was not stored. Any use of it is refused by name."""

    def __init__(self, what: str, shown: str | None) -> None:
        self._what, self._shown = what, shown

    def __repr__(self) -> str:
        return "<left out>" if self._shown is None else self._shown

    def __str__(self) -> str:
        return self._refuse() if self._shown is None else self._shown

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InvalidRequestError(
            f"A step's error is stored without {self._what}, so a replay could not read that."
            " Catch the error inside the step, and return or raise what you need of it."
        )

    __bool__ = __call__ = __contains__ = __eq__ = __getitem__ = __iter__ = __len__ = _refuse
    __add__ = __radd__ = __sub__ = __mul__ = __lt__ = __gt__ = __int__ = __float__ = _refuse
    __hash__ = object.__hash__


def read(stored: Any, classes: Classes) -> Any:
    """Raises `UnstorableError` if a class is gone, or no longer fits what was stored."""
    if type(stored) is list:
        return [read(item, classes) for item in stored]
    if type(stored) is not dict:
        return stored
    if (tag := stored.get("$")) is None:
        return {key: read(item, classes) for key, item in stored.items()}
    if tag == "left out":
        return LeftOut(stored["_what"], stored["_shown"])
    if tag in ("enum", "object", "error"):
        return _read_instance(stored, classes)
    inner = read(stored["is"], classes)
    if tag in _BINARY:
        return _BINARY[tag](base64.b64decode(inner))
    if tag == "str":
        return inner.decode(errors="surrogatepass")
    if tag == "type":
        return _FACTORIES[inner]
    return {"float": float, "dict": dict, **_COLLECTIONS}[tag](inner)


def _read_instance(stored: dict[str, Any], classes: Classes) -> Any:
    names = stored.get("classes") or [stored["class"]]
    # An error whose class is gone is still caught as one of its bases.
    if (kind := next(filter(None, map(classes.find, names)), None)) is None:
        raise UnstorableError(f"the class {'.'.join(names[0])} no longer exists")
    parts = {name: read(part, classes) for name, part in stored.items() if name != "$"}
    try:
        value = _build(kind, stored["$"], parts)
    except Exception as error:
        raise UnstorableError(f"a {kind.__name__} cannot be rebuilt ({error})") from None
    if isinstance(value, BaseException):
        for name in ("__cause__", "__context__"):
            if isinstance(link := parts.get(name), BaseException):
                object.__setattr__(value, name, link)
        object.__setattr__(value, "__suppress_context__", "suppresses" in parts)
    return value


def _build(kind: Any, tag: str, parts: dict[str, Any]) -> Any:
    if tag == "enum" and issubclass(kind, enum.Enum):
        return kind(parts["is"])
    if tag == "error":
        return rebuild_error(kind, parts["args"], parts["fields"])
    if "of" in parts and _says_how_to_make_it(kind):
        value = (getattr(kind, parts["by"]) if parts["by"] else kind)(*parts["of"])
    else:
        value = kind.__new__(kind, *parts["new"]) if "new" in parts else object.__new__(kind)
    if "state" in parts:
        value.__setstate__(parts["state"])
    for name, field in parts.get("fields", {}).items():
        with contextlib.suppress(AttributeError):  # The class no longer has that slot.
            object.__setattr__(value, name, field)
    if "items" in parts:
        value.extend(parts["items"])
    for key, item in parts.get("pairs", {}).items():
        value[key] = item
    fill_new_fields(value)
    return value


def rebuild_error(kind: Any, arguments: Any, fields: dict[str, Any]) -> Exception:
    """Without its `__init__`, which may take other arguments than it keeps."""
    error: Exception = kind.__new__(kind, *arguments)
    for name, field in {"args": tuple(arguments), **fields}.items():
        with contextlib.suppress(
            AttributeError, TypeError
        ):  # It is read-only, and `__new__` set it.
            object.__setattr__(error, name, field)
    return error


def _says_how_to_make_it(kind: Any) -> bool:
    """Only such a class is ever called with stored arguments."""
    return (
        kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
    )


def _attributes(record: Any) -> dict[str, Any]:
    kind, fields = type(record), fields_in(record) or {}
    return {
        name: field
        for name, field in (getattr(record, "__dict__", {}) | fields).items()
        if not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def _fields_of_error(error: BaseException) -> dict[str, Any]:
    """A built-in exception keeps its fields, such as `errno`, in slots."""
    fields, kind = dict(vars(error)), type(error)
    for name in dir(kind):
        if not name.startswith("__") and inspect.ismemberdescriptor(getattr(kind, name, None)):
            with contextlib.suppress(AttributeError):
                # An OSError's text tells a field that was never set from one that is None.
                if (field := getattr(error, name)) is not None or not isinstance(error, OSError):
                    fields[name] = field
    return fields


def _is_private(owner: object, name: object) -> bool:
    """An HTTP error holds its request, and an AttributeError the whole object that it is about.

    What else an error itself has is there for its handler to read.
    """
    if not isinstance(name, str):
        return False
    if isinstance(owner, BaseException):
        return isinstance(owner, AttributeError) and name == "obj"
    if type(owner).__name__.endswith("Request") and _SENT_BY_A_REQUEST.fullmatch(name):
        return True
    return bool((_CREDENTIAL_HEADER if owner is None else _CREDENTIAL).search(name))
