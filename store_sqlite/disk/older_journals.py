"""How a turn that began in format 1 or 2 finds its records. It keeps these rules to its end.

Format 2 knows side-by-side steps by digests, which no migration can reverse. So this must go on
computing them exactly as that format did. Format 1 numbered all steps of one name by their arrival.

An `operation` and a `branch` are those of `actors.workflows`.
"""

import contextlib
import datetime
import decimal
import dis
import enum
import functools
import pathlib
import types
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import msgspec

from cellkeep.store_sqlite.rules.waits.journal import INPUTS_CHANGED, Journal, name_in
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.store_sqlite.values.state.states import State
from cellkeep.store_sqlite.values.user import tagged
from cellkeep.store_sqlite.values.user.classes import Classes

_MOST_VALUES = 2000
_SCALARS = (
    *(str, int, float, bytes, type(None), enum.Enum, uuid.UUID, decimal.Decimal),
    *(datetime.date, datetime.time, datetime.timedelta, pathlib.PurePath),
)
_TYPES = {kind.__name__: kind for kind in (*_SCALARS, datetime.datetime)}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class OlderJournal:
    """It brings the journal's notes and reads into today's form, in place."""

    def __init__(self, journal: Journal) -> None:
        self._is_format_1, self._records = journal.format == 1, journal.records
        self._marks = Counter(journal.marks)
        self._bases = {_base_of(path) for path in journal.records}
        self._compares_all = INPUTS_CHANGED in self._marks
        self._unclaimed_sleeps: dict[str, dict[str, str]] = {}
        self._sleeps = Counter[str]()
        for path, record in sorted(journal.records.items(), key=lambda pair: _number_of(pair[0])):
            if "before" in record.note:
                record.note["added"] = ""
            if "origin" in record.note:
                self._unclaimed_sleeps.setdefault(_base_of(path), {})[path] = record.note["origin"]
                self._sleeps[_base_of(path)] = _number_of(path)
        for record in journal.records.values():
            for path, origin in record.note.get("taken_over", {}).items():
                if path in (sleeps := self._unclaimed_sleeps.get(_base_of(path), {})):
                    sleeps[path] = origin
        self._sole_sleeps = {
            base for base, left in self._unclaimed_sleeps.items() if len(left) == 1
        }
        # A reading named the digest of a text, which had a row of its own.
        reads: dict[str, State] = journal.reads
        for name, state in reads.items():
            if state.most_bytes == 32 and (text := reads.get(state.json().decode())):
                reads[name] = text

    def identify(self, stem: str, operation: Any) -> tuple[str, dict[str, Any]]:
        """The operation's path without its number, and its note."""
        if operation.kind == "board":  # No older format recorded these, so they may come anywhere.
            return f"{stem}@{_of_all_values(None, operation.arguments)}", {"added": ""}
        if self._is_format_1 and not operation.is_wait:
            return stem, {}
        if operation.key is not None:
            return f"{stem}={codec.to_text(codec.repair(str(operation.key)))}", {}
        call = operation.function, _arguments_of(operation)
        note = {"plain": _of_plain_arguments(*call)}
        if not operation.branch.origin:
            return stem, note | {"all": _of_all_values(*call)}
        if _is_equal_sleep(operation):
            note["origin"] = operation.branch.origin
        return f"{stem}@{_of_all_values(*call)}", note

    def path(self, base: str, operation: Any) -> str | None:
        """Equal sleeps go by their tasks' origins. On asyncio they had none, and go by arrival."""
        if not _is_equal_sleep(operation):
            return None
        left, own = self._unclaimed_sleeps.get(base, {}), (operation.branch.origin, "")
        for path, origin in left.items():
            if origin in own or (base in self._sole_sleeps and operation.branch.after):
                del left[path]
                return path
        self._sleeps[base] += 1
        return f"{base}#{self._sleeps[base]}"

    def label(self, operation: Any) -> str:
        """What the operation's task is then after."""
        return _base_of(operation.path) if _is_equal_sleep(operation) else str(operation.path)

    def allows_both(self, base: str, earlier: Any, operation: Any) -> bool:
        """Equal steps of two tasks could run, and be replayed if one followed the other."""
        if _is_equal_sleep(operation) or operation.kind == "board":
            return True
        is_in_order = earlier.ended <= operation.branch.last_result and not self._is_format_1
        is_replayed = base in self._bases or f"begun {base}" in self._marks
        return bool(is_in_order or not (is_replayed or operation.is_wait))

    def differs(self, operation: Any, recorded: dict[str, Any]) -> bool:
        compared = "all" if self._compares_all else "plain"
        return bool(recorded.get(compared) != operation.note.get(compared))

    def is_in_doubt(self, operation: Any) -> bool:
        return self._is_format_1 or f"twins {_base_of(operation.path)}" in self._marks

    def skip(self, due: OrderedDict[str, None], held: list[Any], has_results: bool) -> bool:
        """A replay could pass over a record, unless a held operation looks like it."""
        path = next(iter(due))
        record = self._records[path]
        is_in_line = "beside" not in record.note and "follows" not in record.note
        for operation in () if has_results else held:
            plain = operation.note.get("plain")
            is_alike = operation.name == name_in(path) or (
                plain and plain == record.note.get("plain")
            )
            if is_alike and operation.key is None and record.outcome in ("returned", "waiting"):
                return False
            if operation.is_wait and is_in_line and record.outcome != "waiting":
                return False
        if has_results and is_in_line and name_in(path).startswith("ctx."):
            return False
        del due[path]
        return True

    def with_id(
        self, session_id: str, policy: Any, arguments: dict[str, Any], id_for: Callable[[str], str]
    ) -> dict[str, Any]:
        """A board's request between steps, with the id by which its receipt was stored."""
        asked = {name: value for name, value in arguments.items() if name != "typed"}
        sent: dict[str, Any] = policy.with_id(
            arguments, lambda: id_for(codec.digest(session_id, codec.copy(asked)))
        )
        return sent

    # Beside other tasks, a write was known by its data.

    def change_mark(self, branch: Any, change: Any) -> str:
        function, given = _unwrap(change, (change,))
        data = _digest(_name(function), _data_in([given, _captured(function)], [_MOST_VALUES]))
        return codec.digest("change", branch.within, data)

    def event_mark(self, branch: Any, name: str, data: Any) -> str | None:
        return codec.digest("event", branch.after, [name, data]) if branch.origin else None

    def text_mark(self, branch: Any, text: str) -> str | None:
        is_beside = branch.origin and not branch.enclosing
        return f"said {codec.digest(branch.after, ascii(text))}" if is_beside else None


def error_from(
    classes: list[Any],
    text: str,
    fields: dict[str, Any] | None = None,
    *,
    near: Callable[[], Iterable[Any]] = tuple,
) -> Exception:
    """An exception that the same `except` clauses catch. Format 1 stored no fields."""
    values = {k: _unpacked(v) for k, v in (fields or {"message": text}).items()}
    arguments = values.pop("args", (text,))
    for kind in filter(None, map(Classes(near).find, classes)):
        ours: dict[str, Any] = {"cause": None, "details": {}}
        with contextlib.suppress(TypeError, ValueError):
            defaults = ours if issubclass(kind, CellkeepError) else {}
            return tagged.rebuild_error(kind, arguments, defaults | values)
    return Exception(text)


def _unpacked(packed: Any) -> Any:
    if not isinstance(packed, list):
        return packed
    match packed:
        case ["float", value]:
            return float(value)
        case ["dict", pairs]:
            return {_unpacked(key): _unpacked(item) for key, item in pairs}
        case ["exception", error]:
            return error_from(*error)
        case ["Path", text]:
            return pathlib.Path(text)
    name, value = packed
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](map(_unpacked, value))
    return codec.convert(value, _TYPES[name])


def _base_of(path: str) -> str:
    return path.rpartition("#")[0]


def _number_of(path: str) -> int:
    return int(number) if (number := path.rpartition("#")[2].rstrip("'")).isdigit() else 0


def _is_equal_sleep(operation: Any) -> bool:
    return bool(operation.kind == "sleep" and operation.branch.origin and operation.key is None)


def _arguments_of(operation: Any) -> tuple[Any, ...]:
    if operation.kind == "sleep":
        after = [operation.branch.after] * _is_equal_sleep(operation)
        return operation.name, operation.arguments, *after
    if operation.kind == "call":
        return operation.name, codec.digest(_in_fixed_order(codec.repair(operation.arguments[0])))
    return (operation.name,) if operation.kind == "signal" else operation.arguments


def _in_fixed_order(value: Any) -> Any:
    try:
        return codec.decode(msgspec.json.encode(value, enc_hook=codec.copy, order="deterministic"))
    except TypeError:
        return codec.copy(value)


def _of_plain_arguments(function: Any, arguments: tuple[Any, ...]) -> str:
    """The function's name and its scalar arguments.

    A list or an object may rightly differ in a replay, as when earlier steps would have changed it.
    """
    function, given = _unwrap(function, arguments)
    return _digest(_name(function), [ascii(each) for each in given if isinstance(each, _SCALARS)])


def _of_all_values(function: Any, arguments: tuple[Any, ...]) -> str:
    """The data that tells a call from its neighbours, in a closure or a method's object too."""
    function, given = _unwrap(function, arguments)
    # A captured list or dict is often one that the steps fill as they go.
    fixed = [e for e in _captured(function) if isinstance(e, (*_SCALARS, tuple)) or _is_frozen(e)]
    return _digest(_name(function), _data_in([given, fixed], [_MOST_VALUES]))


def _captured(function: Any) -> list[Any]:
    captured = [
        getattr(function, "__self__", None),
        *(getattr(function, "__defaults__", None) or ()),
    ]
    if cells := getattr(function, "__closure__", None):
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with contextlib.suppress(ValueError):
                if name not in _assigned_in(function.__code__):
                    captured.append(cell.cell_contents)
    return captured


@functools.lru_cache(maxsize=1024)
def _assigned_in(code: types.CodeType) -> set[str]:
    """A `nonlocal` that the step itself changes, such as a counter, differs in a replay."""
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}


def _unwrap(function: Any, arguments: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    given = list(arguments)
    while isinstance(function, functools.partial):
        named = [function.keywords[name] for name in sorted(function.keywords)]
        function, given = function.func, [*function.args, *given, *named]
    return function, given


def _name(function: Any) -> Any:
    name = getattr(function, "__name__", None) or getattr(function, "name", None)
    if name == "<lambda>":
        return function.__code__.co_names
    return name if isinstance(name, str) else type(function).__name__


def _is_frozen(value: Any) -> bool:
    parameters = getattr(type(value), "__dataclass_params__", None)
    is_frozen_attrs = attrs.has(type(value)) and attrs.inspect(type(value)).is_frozen
    return is_frozen_attrs or getattr(parameters, "frozen", False)


def _data_in(value: Any, budget: list[int]) -> Any:
    """Any other object counts only by its class: its insides may be a connection's counters."""
    budget[0] -= 1
    if isinstance(value, _SCALARS):
        return ascii(value)
    if isinstance(value, set | frozenset):
        return sorted(ascii(each) for each in value if isinstance(each, _SCALARS))
    fields = getattr(type(value), "__dataclass_fields__", None) or getattr(
        type(value), "model_fields", None
    )
    if attrs.has(type(value)):
        fields = attrs.fields_dict(type(value))
    if isinstance(fields, dict):
        value = [getattr(value, name, None) for name in fields]
    elif isinstance(value, dict):
        value = sorted(value.items(), key=lambda pair: ascii(_data_in(pair[0], [1])))
    if not isinstance(value, list | tuple):
        return type(value).__name__
    return [_data_in(item, budget) for item in value[:_MOST_VALUES] if budget[0] > 0]


def _digest(*values: Any) -> str:
    return codec.digest(*values)[:12]
