"""Digests of the data in users' values, which are the same in every process.

An object that is not data counts only by its class, since its insides may be a connection's.
"""

import collections
import datetime
import decimal
import enum
import fractions
import hashlib
import pathlib
import types
import uuid
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.user.classes import fields_in

_SCALARS = (
    *(str, int, float, bytes, type(None), enum.Enum, uuid.UUID, decimal.Decimal),
    *(datetime.date, datetime.time, datetime.timedelta, pathlib.PurePath),
)
_DEEPEST = 20


def of(value: Any) -> str:
    try:
        data = _encode(value)
    except Exception:  # As for a dict whose keys are not text.
        data = ascii(_by_hand(value, ())).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def is_fixed(value: Any) -> bool:
    """Whether it is data that nothing can change."""
    if isinstance(value, _SCALARS):
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(is_fixed, value))
    return is_frozen(value) and fields_in(value) is not None


def is_frozen(value: Any) -> bool:
    kind: Any = type(value)
    if attrs.has(kind):
        return attrs.inspect(kind).is_frozen
    is_frozen_model = isinstance(config := getattr(kind, "model_config", 0), dict) and config.get(
        "frozen"
    )
    return bool(is_frozen_model or getattr(getattr(kind, "__dataclass_params__", 0), "frozen", 0))


def outline(value: Any) -> Any:
    """What may tell one object from another of its class: the plain data at its top."""
    if is_fixed(value):
        return [value] if value is not None else None
    parts = value if isinstance(value, dict) else fields_in(value)
    if parts is None and not isinstance(value, type | types.ModuleType):
        parts = getattr(value, "__dict__", None)
    is_ours = type(value).__module__.startswith("cellkeep.")
    return {} if is_ours else {str(k): v for k, v in (parts or {}).items() if is_fixed(v)}


def _data_of(value: Any) -> Any:
    """For what msgspec does not know."""
    if (fields := fields_in(value)) is not None:
        return fields
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, collections.deque):
        return list(value)
    if isinstance(value, (*_SCALARS, complex, fractions.Fraction, range)):
        return str(value)
    if type(value).__module__.startswith(codec.WRITTEN_AS_TEXT):
        return str(value)
    return type(value).__name__


_encode = msgspec.json.Encoder(enc_hook=_data_of, order="sorted").encode


def _by_hand(value: Any, around: tuple[int, ...]) -> Any:
    if isinstance(value, _SCALARS):
        return ascii(value.value if isinstance(value, enum.Enum) else str(value))
    if id(value) in around or len(around) > _DEEPEST:
        return None
    around = (*around, id(value))
    if isinstance(value, list | tuple):
        return [_by_hand(item, around) for item in value]
    if isinstance(value, dict | set | frozenset):
        parts = value.items() if isinstance(value, dict) else value
        return sorted(ascii(_by_hand(part, around)) for part in parts)
    return _by_hand(_data_of(value), around)
