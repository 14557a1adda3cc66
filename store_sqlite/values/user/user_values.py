"""Users' values on their way into a file or a request, and back. Each comes back as it went in,
or is refused by name.

    What reads it                    Written with      Read with
    only Python: a step's record     `dump`            `load`
    anyone, so it must be JSON       `as_json`         `codec.convert`, by the same type hint
    both: a method's or tool's end   `exact_result`    `load`, or else `by_hint`
"""

import collections.abc
import contextlib
import datetime
import enum
import functools
import itertools
import math
import sqlite3
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, TooLargeError
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.store_sqlite.values.user import hints, tagged
from cellkeep.store_sqlite.values.user.classes import Classes, fields_in, is_pydantic_model

# The only key of a method's result that is in the form of `dump`.
EXACT = "$exact"
_SCALARS = (str, int, float, bool, types.NoneType)
_DEEPEST_JSON = 256
_LAZY = (collections.abc.Iterator, collections.abc.MappingView)
_DEEPEST_LAZY, _LOOKED_AT, _MOST_LAZY_ITEMS = 3, 30, 1_000_000
_USE_A_HINT = "It travels as JSON, so its type hint must rebuild it from that."
_CONVERT_IT = "It must be JSON: dicts with text keys, lists, text, numbers, booleans and None."


def dump(value: Any, what: str, limits: Limits) -> tuple[Any, Any]:
    """The value as it is stored, and the copy that `load` makes of that."""
    classes = Classes()
    try:
        stored = tagged.Writer(classes).write(value)
        copy = tagged.read(stored, classes)
    except tagged.UnstorableError as error:
        raise InvalidRequestError(
            f"{what} cannot be stored: {error}. It is not JSON, a record, or another kind of data."
        ) from None
    if len(codec.encode(stored)) > limits.request_bytes:
        raise TooLargeError(f"{what} is over the limit of {limits.request_bytes} bytes.")
    return stored, copy


def load(stored: Any, what: str, near: Callable[[], Iterable[Any]] = tuple) -> Any:
    """`near` gives hints and values that may name its classes."""
    try:
        return tagged.read(stored, Classes(near))
    except tagged.UnstorableError as error:
        raise InvalidRequestError(f"{what} cannot be read back: {error}.") from None


def as_json(value: Any, what: str) -> Any:
    """The value's JSON with its secrets in it, for a reader whose type hints are not known here."""
    return codec.checked(value, what, _DEEPEST_JSON, codec.encode_with_secrets)


def find_secret(value: Any, where: str = "") -> str | None:
    """Where the value holds one of pydantic's secrets."""
    if codec.is_secret(value):
        return where.lstrip(".")
    parts = value if isinstance(value, dict) else fields_in(value)
    if isinstance(value, list | tuple | set | frozenset):
        parts = dict(enumerate(value))
    found = (find_secret(part, f"{where}.{name}") for name, part in (parts or {}).items())
    return next(filter(None, found), None)


def check_is_json(value: Any, what: str) -> None:
    """Refuse what JSON would change, such as a tuple or an integer key."""
    if not is_plain(value):
        check_comes_back(value, as_json(value, what), Any, what, _CONVERT_IT)


def check_comes_back(sent: Any, got: Any, hint: Any, what: str, advice: str = _USE_A_HINT) -> None:
    """`got` is what `hint` builds from the JSON of `sent`. The hint may ask for another type."""
    if not (is_plain(sent) and is_plain(got)) and (change := _change(sent, got, hint, "")):
        raise InvalidRequestError(f"{what} would not come back as it went in: {change}. {advice}")


def by_hint(plain: Any, hint: Any) -> Any:
    """The work is done by then, so a result that does not fit its hint is given as it is."""
    with contextlib.suppress(Exception):
        return codec.convert(codec.copy(plain), _adapted(hint))
    return plain


def exact_result(
    value: Any, plain: Any, hint: Any, what: str, limits: Limits, *, may_show_all: bool = True
) -> Any:
    """`None` if `by_hint` rebuilds `value` from its JSON, `plain`. If not, what `dump` stores."""
    try:
        got = codec.convert(plain, _adapted(hint))
    except Exception:
        got, hint = plain, Any
    if isinstance(plain, dict) and EXACT in plain:
        return dump(value, what, limits)[0]
    if is_plain(value) and is_plain(got):
        return None
    if _change(value, got, hint, "") or (may_show_all and without_unset(value, plain) != plain):
        return dump(value, what, limits)[0]
    return None


def without_unset(value: Any, plain: Any) -> Any:
    """The JSON of `value`, less the defaults that its pydantic models know were never set."""
    if isinstance(value, list | tuple) and isinstance(plain, list) and len(value) == len(plain):
        return list(map(without_unset, value, plain))
    parts = value if isinstance(value, dict) else fields_in(value)
    if parts is None or not isinstance(plain, dict):
        return plain
    unset = _unset_defaults(value) if is_pydantic_model(value) else ()
    return {k: without_unset(parts.get(k), v) for k, v in plain.items() if k not in unset}


def _unset_defaults(model: Any) -> set[str]:
    """A `Literal` may be what tells a union's members apart, and a factory may make an id."""
    return {
        name
        for name, info in type(model).model_fields.items()
        if name not in model.model_fields_set
        and typing.get_origin(info.annotation) is not typing.Literal
        and info.default_factory in (None, list, dict, set)
        and not info.is_required()
        and getattr(model, name) == info.get_default(call_default_factory=True)
    }


def is_plain(value: Any, depth: int = _DEEPEST_JSON) -> bool:
    """Whether it is made of JSON's own types. Most values are, and this finds out quickly."""
    if (kind := type(value)) is dict and all(type(key) is str for key in value):
        value = value.values()
    elif kind is not list:
        return math.isfinite(value) if kind is float else kind in _SCALARS
    return depth > 0 and all(type(item) is str or is_plain(item, depth - 1) for item in value)


def is_lazy(value: Any, depth: int = _DEEPEST_LAZY) -> bool:
    """Whether it is or holds an iterator or a view. Only the start of a long list is looked at."""
    if type(value) in (dict, list, tuple):
        items = itertools.islice(value.values() if type(value) is dict else value, _LOOKED_AT)
        return depth > 0 and any(
            type(item) not in _SCALARS and is_lazy(item, depth - 1) for item in items
        )
    return isinstance(value, _LAZY)


def listed(value: Any) -> Any:
    """The value with a list in place of each iterator or view."""
    if not is_lazy(value):
        return value
    if type(value) is dict:
        return {key: listed(item) for key, item in value.items()}
    items = [listed(item) for item in itertools.islice(value, _MOST_LAZY_ITEMS + 1)]
    if len(items) > _MOST_LAZY_ITEMS:
        raise TooLargeError(f"The {type(value).__name__} has over {_MOST_LAZY_ITEMS} items.")
    return tuple(items) if type(value) is tuple else items


def _adapted(hint: Any) -> Any:
    try:
        return _adapted_once(hint)
    except TypeError:  # As for a hint that cannot be hashed.
        return hints.adapt(hint)


@functools.lru_cache(maxsize=1024)
def _adapted_once(hint: Any) -> Any:
    return hints.adapt(hint)


def _change(sent: Any, got: Any, hint: Any, where: str, is_a_field: bool = False) -> str | None:
    """How `got` differs from `sent`, unless `hint` asks for that. A record's field was already
    built by its hint once, so it must stay equal.
    """
    kind: Any = type(sent)
    if kind in _SCALARS and kind is type(got) and (sent == got or not is_a_field):
        return None
    if kind is str and codec.repair(sent) == got:
        return None
    if isinstance(sent, sqlite3.Row):
        return _change(codec.columns_of(sent), got, hint, where)
    at, options, fields = where and f" at {where:.200}", _options(hint), fields_in(sent)
    if kind is not type(got) and not _is_wanted(sent, got, options, fields is not None):
        return f"the {kind.__name__}{at} would become a {type(got).__name__}"
    if kind is type(got) and (lost := _lost_by_json(sent, got)):
        return f"the {kind.__name__}{at} would lose its {lost}"
    inner: Iterable[tuple[Any, Any, Any, str]] = ()
    if fields is not None and kind is type(got):
        own, built = _field_hints(typing.cast("Any", kind)), fields_in(got) or {}
        inner = [(v, built.get(k), own.get(k, Any), f"{where}.{k}") for k, v in fields.items()]
    elif isinstance(sent, Mapping) and isinstance(got, Mapping):
        key_hint, _ = _arguments(options, Mapping, 2)
        for key, new in zip(sent, got if len(sent) == len(got) else map(str, sent), strict=True):
            if type(key) is not str and _change(key, new, key_hint, "") is not None:
                return f"the {type(key).__name__} key {key!r:.40}{at} would become text"
        pairs = zip(sent.items(), got.values(), strict=False)
        inner = ((v, new, _value_hint(options, k), f"{where}[{k!r:.40}]") for (k, v), new in pairs)
    elif isinstance(sent, list | tuple | set | frozenset) and isinstance(got, list | tuple):
        items = enumerate(zip(sent, got, _arguments(options, Iterable, len(sent)), strict=False))
        inner = ((item, new, each, f"{where}[{index}]") for index, (item, new, each) in items)
    elif kind is type(got) and sent != got:
        return f"the {kind.__name__}{at} would have another value"
    is_a_field = is_a_field or fields is not None
    return next(filter(None, (_change(*each, is_a_field) for each in inner)), None)


def _lost_by_json(sent: Any, got: Any) -> str | None:
    if isinstance(sent, datetime.datetime) and sent.tzinfo and sent.tzinfo.utcoffset(None) is None:
        return None if got.tzinfo == sent.tzinfo else "named time zone (convert it to UTC first)"
    if is_pydantic_model(sent) and sent.__pydantic_private__ != got.__pydantic_private__:
        return "private attributes"
    return None


def _is_wanted(sent: Any, got: Any, options: list[Any], is_a_record: bool) -> bool:
    """Whether it is right that `sent` became a value of another type."""
    is_subclass = isinstance(sent, dict | list | str | float) and isinstance(sent, type(got))
    if is_subclass and not isinstance(sent, enum.Enum):
        return True  # A defaultdict, say, comes back equal, and what it cannot do then is an error.
    if type(sent) in (int, float) and type(got) in (int, float):
        return bool(sent == got)
    classes = [typing.get_origin(option) or option for option in options]
    if Any in classes or object in classes or type(sent) in classes:
        return False
    return not (is_a_record and isinstance(sent, type(got)))  # It would lose its subclass.


def _options(hint: Any) -> list[Any]:
    """The types that a hint allows, without what only wraps them."""
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return [option for member in typing.get_args(hint) for option in _options(member)]
    if origin in (typing.Annotated, typing.Required, typing.NotRequired):
        return _options(typing.get_args(hint)[0])
    if type(hint).__name__ == "TypeAliasType":
        return _options(hint.__value__)
    return [Any] if isinstance(hint, typing.TypeVar) else [hint]


def _arguments(options: list[Any], container: Any, count: int) -> list[Any]:
    """The hint of each of a container's items, or of a mapping's keys and values."""
    for option in options:
        origin, arguments = typing.get_origin(option), typing.get_args(option)
        if isinstance(origin, type) and issubclass(origin, container) and arguments:
            if container is Mapping or (origin is tuple and ... not in arguments):
                return [*arguments, *[Any] * count][:count]
            if not issubclass(origin, Mapping):
                return [arguments[0]] * count
    return [Any] * count


def _value_hint(options: list[Any], key: Any) -> Any:
    for option in options:
        if typing.is_typeddict(option):
            return _field_hints(option).get(key, Any)
    return _arguments(options, Mapping, 2)[1]


@functools.lru_cache(maxsize=1024)
def _field_hints(kind: Any) -> dict[str, Any]:
    if hasattr(kind, "model_fields"):
        return {name: info.annotation for name, info in kind.model_fields.items()}
    with contextlib.suppress(NameError, TypeError):
        return typing.get_type_hints(kind)
    return {}
