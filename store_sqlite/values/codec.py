"""JSON in and out: strict at the door, forgiving towards models and tools."""

import contextlib
import functools
import hashlib
import inspect
import math
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import attrs
import msgspec

from cellkeep.store_sqlite.values.errors import InvalidRequestError

T = TypeVar("T")

_PIECE_ITEMS = 5000
_SCALARS = frozenset({str, int, float, bool})
WRITTEN_AS_TEXT = ("pathlib", "ipaddress", "pydantic.networks", "pydantic.types")


class Encoded:
    """A value that has its JSON ready."""

    __slots__ = ()

    def json(self) -> bytes:
        raise NotImplementedError


def _encode_foreign(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # pydantic, without importing it
        return value.model_dump(mode="json")
    if isinstance(value, Encoded):
        return msgspec.Raw(value.json())
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, sqlite3.Row):
        return columns_of(value)
    if type(value).__module__.startswith(WRITTEN_AS_TEXT):  # A secret's text is a mask.
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} is not JSON")


def _as_builtin(value: Any) -> Any:
    return decode(value.json()) if isinstance(value, Encoded) else _encode_foreign(value)


def _encode_with_secrets(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        dumps = (value.model_dump(mode=mode, round_trip=True) for mode in ("json", "python"))
        return with_secrets(*dumps)
    return value.get_secret_value() if is_secret(value) else _encode_foreign(value)


def with_secrets(masked: Any, whole: Any) -> Any:
    """From pydantic's two dumps of one value: the JSON, which masks secrets, and Python's."""
    if is_secret(whole):
        return decode(encode_with_secrets(whole))
    if isinstance(masked, dict) and isinstance(whole, dict) and len(masked) == len(whole):
        return dict(zip(masked, map(with_secrets, masked.values(), whole.values()), strict=True))
    if isinstance(masked, list) and isinstance(whole, list | tuple) and len(masked) == len(whole):
        return list(map(with_secrets, masked, whole))
    return masked


def is_secret(value: Any) -> bool:
    return hasattr(type(value), "get_secret_value")


def columns_of(row: sqlite3.Row) -> dict[str, Any]:
    names = row.keys()
    if len(columns := dict(zip(names, row, strict=True))) < len(names):
        repeated = ", ".join(name for name in columns if names.count(name) > 1)
        raise ValueError(f"a row has several columns named {repeated}; name each with AS")
    return columns


def _decode_foreign(kind: Any, value: Any) -> Any:
    if not hasattr(kind, "model_validate"):
        raise TypeError(f"{kind.__name__} cannot be built from JSON")
    if not hasattr(kind, "model_validate_json"):
        return kind.model_validate(value)
    options = by_name_too(kind.model_validate)
    try:
        return kind.model_validate(value, **options)
    except ValueError:
        # A strict model takes a date as text only from JSON.
        with contextlib.suppress(ValueError):
            return kind.model_validate_json(encode(value), **options)
        raise


@functools.lru_cache(maxsize=1024)
def by_name_too(validate: Callable[..., Any]) -> dict[str, bool]:
    """A model writes a field by its alias, and a dump by its name. Pydantic 2.11 can read both."""
    return {"by_name": True} if "by_name" in inspect.signature(validate).parameters else {}


encode_strictly = msgspec.json.Encoder(enc_hook=_encode_foreign).encode
encode_with_secrets = msgspec.json.Encoder(enc_hook=_encode_with_secrets).encode
decode = msgspec.json.decode


def encode(value: Any) -> bytes:
    """Lone surrogates are replaced. `checked` refuses them, for what a caller can correct."""
    try:
        return encode_strictly(value)
    except UnicodeEncodeError:
        return encode_strictly(repair(msgspec.to_builtins(value, enc_hook=_as_builtin)))


def to_text(value: Any) -> str:
    return encode(value).decode()


def encode_in_pieces(value: Any, depth: int = 2) -> Iterator[bytes]:
    """`encode` keeps the GIL until it is done, so a long list is encoded a slice at a time."""
    if type(value) is list and len(value) > _PIECE_ITEMS:
        for at in range(0, len(items := value.copy()), _PIECE_ITEMS):
            yield (b"," if at else b"[") + encode(items[at : at + _PIECE_ITEMS])[1:-1]
        yield b"]"
    elif type(value) is dict and depth and _has_long_list(value, depth):
        for at, (key, item) in enumerate(list(value.items())):
            yield (b"," if at else b"{") + encode({key: 0})[1:-2]
            yield from encode_in_pieces(item, depth - 1)
        yield b"}"
    else:
        yield encode(value)


def _has_long_list(value: Any, depth: int) -> bool:
    if type(value) is dict and depth and len(value) <= _PIECE_ITEMS:
        return any(_has_long_list(item, depth - 1) for item in value.values())
    return type(value) is list and len(value) > _PIECE_ITEMS


def copy(value: T) -> T:
    """An independent copy of a JSON value."""
    copied: T = decode(encode(value))
    return copied


def convert(value: Any, kind: type[T]) -> T:
    """Build a typed value from JSON, or raise `msgspec.ValidationError`."""
    return msgspec.convert(value, kind, dec_hook=_decode_foreign, str_keys=True)


def digest(*values: Any) -> str:
    """A hash of the values' canonical JSON."""
    try:
        return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:32]
    except UnicodeEncodeError:
        return digest(*repair(values))


def same(one: Any, other: Any) -> bool:
    """Equality as JSON has it: 1 is 1.0, and neither is true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def parse(data: bytes | str, what: str) -> Any:
    """Decode JSON from outside."""
    try:
        return decode(data.removeprefix(b"\xef\xbb\xbf") if isinstance(data, bytes) else data)
    except RecursionError:
        raise InvalidRequestError(f"{what} is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequestError(f"{what} is not valid JSON ({error}).") from None


def checked(
    value: Any, what: str, max_depth: int, encode: Callable[[Any], bytes] = encode_strictly
) -> Any:
    """Copy a caller's value as plain JSON, refusing what has none."""
    try:
        _check_shape(value, max_depth)
        return decode(encode(value))
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{what}: text holds a lone surrogate.") from None
    except RecursionError:
        raise InvalidRequestError(f"{what}: nested deeper than {max_depth} levels.") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"{what}: {error}.") from None


def _check_shape(value: Any, depth: int) -> None:
    if isinstance(value, (dict, list, tuple)):
        if depth == 0:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) is not str:
                _check_shape(item, depth - 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a JSON number")


def repair(value: Any) -> Any:
    """Replace lone surrogates, which SQLite and JSON both refuse."""
    if isinstance(value, str):
        if value.isascii():
            return value
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {repair(key): repair(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [repair(item) for item in value]
    return value


def pack(record: Any, more: dict[str, Any] | None = None) -> str:
    """A record as stored: JSON without the fields that are derived or at their default.

    msgspec omits defaults only for its own structs, and public values are attrs classes. Stored
    digests are hashes of these bytes, so the output must never change.
    """
    fields = record if isinstance(record, msgspec.Struct) else _compact(record)
    return encode(_compact(record) | more if more else fields).decode()


def unpack(body: str | bytes, kind: type[T]) -> T:
    record: T = _decoder(kind).decode(body)  # type: ignore[arg-type]
    return record


@functools.cache
def _decoder(kind: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


@functools.cache
def _stored_fields(kind: type[Any]) -> list[tuple[str, Any]]:
    return [
        (field.name, attrs.NOTHING if field.metadata.get("tag") else field.default)
        for field in attrs.fields(kind)
        if not field.metadata.get("derived")
    ]


def _compact(record: Any) -> dict[str, Any]:
    fields = {}
    for name, default in _stored_fields(type(record)):  # type: ignore[arg-type]
        value = getattr(record, name)
        if value is default or (type(value) is type(default) and value == default):
            continue
        if type(value) in _SCALARS:
            pass
        elif isinstance(value, tuple):
            value = [_compact(item) if hasattr(item, "__attrs_attrs__") else item for item in value]
        elif hasattr(value, "__attrs_attrs__"):
            value = _compact(value)
        fields[name] = value
    return fields
