"""Users' type hints as types that `codec.convert` can build and `json_schema` can describe.

msgspec does nearly all of it. It cannot choose between two records in a union, and it knows
nothing of pydantic's constraints. `adapt` translates the simple constraints, and replaces the
other parts of a hint with stand-ins. Those are classes that have the two methods through which
a pydantic model is already built and described.
"""

import collections.abc
import contextlib
import contextvars
import dataclasses
import functools
import importlib
import inspect
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, NotRequired, Required, Union

import attrs
import msgspec

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.user.json_schemas import Schema, json_schema

_BUILT_FROM_TEXT = ("pathlib", "ipaddress")
_UNIONS = (Union, types.UnionType)
_CONSTRAINTS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")
_being_described: contextvars.ContextVar[tuple[Any, ...]]
_being_described = contextvars.ContextVar("records", default=())


def adapt(hint: Any) -> Any:
    """A type for the same values as `hint`. Raises `TypeError` if JSON cannot hold them."""
    try:
        json_schema(adapted := _adapt(hint))
    except (TypeError, RecursionError):
        # pydantic, where it is installed, knows still more types.
        with contextlib.suppress(ImportError, TypeError, RuntimeError):
            return _by_pydantic(hint)
        raise
    return adapted


def _adapt(hint: Any) -> Any:
    if not _needs_stand_in(hint, []):
        return hint
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _annotated(hint)
    if _is_pydantic_s(hint):
        return _by_pydantic(hint)
    if origin in _UNIONS:
        members = tuple(map(_adapt, arguments))
        return _one_of(members) if _is_refused(Union[members]) else Union[members]  # noqa: UP007
    if fields_of(hint):
        return _record(hint)
    if origin is not None:
        container = list if origin is collections.abc.Iterable else origin
        adapted = tuple(map(_adapt, arguments))
        return container[adapted[0] if len(adapted) == 1 else adapted]
    if _is_built_from_text(hint):
        return _stand_in(lambda value: hint(codec.convert(value, str)), lambda: {"type": "string"})
    return _adapt(hint.__value__)  # An alias.


def _annotated(hint: Any) -> Any:
    inner, *notes = typing.get_args(hint)
    with contextlib.suppress(TypeError):
        metas = [meta for note in notes for meta in _as_metas(note)]
        if not _is_refused(constrained := _constrained(_adapt(inner), metas)):
            return constrained
    try:
        return _by_pydantic(hint)
    except (ImportError, RuntimeError) as error:
        raise TypeError(f"the constraints of {hint} cannot be checked ({error})") from None


def _as_metas(note: Any) -> list[msgspec.Meta]:
    """The same demands in msgspec's words. Raises `TypeError` if it has none for them."""
    if not is_pydantic_note(note):
        return [note] if isinstance(note, msgspec.Meta) else []
    if hasattr(note, "is_required") and note.discriminator is None:  # A `Field` or a `Query`.
        described = [msgspec.Meta(description=note.description)] if note.description else []
        return described + [meta for inner in note.metadata for meta in _as_metas(inner)]
    fields = dataclasses.asdict(note) if dataclasses.is_dataclass(note) else None  # type: ignore[arg-type]
    demands = {k: v for k, v in (fields or getattr(note, "__dict__", {})).items() if v is not None}
    if not demands or not demands.keys() <= set(_CONSTRAINTS):
        raise TypeError
    return [msgspec.Meta(**demands)]


def _constrained(kind: Any, metas: list[msgspec.Meta]) -> Any:
    """As in pydantic, a constraint on `int | None` binds the `int`."""
    if typing.get_origin(kind) not in _UNIONS:
        return Annotated[kind, *metas] if metas else kind
    members = [m if m is types.NoneType else _constrained(m, metas) for m in typing.get_args(kind)]
    return Union[tuple(members)]  # noqa: UP007


def _is_refused(kind: Any) -> bool:
    try:
        msgspec.json.Decoder(kind)
    except TypeError:
        return True
    return False


def is_pydantic_note(note: Any) -> bool:
    """Whether an item of `Annotated` is meant for pydantic, as `Field` and FastAPI's are."""
    modules = [base.__module__ for base in type(note).__mro__]
    return any(module.startswith(("pydantic", "annotated_types")) for module in modules)


class _StandIn(type):
    def __instancecheck__(cls, value: object) -> bool:
        return True  # msgspec checks what a hook returns, and a stand-in returns other types.


def _stand_in(build: Callable[[Any], Any], describe: Callable[[], Schema]) -> type:
    def validate(value: Any) -> Any:
        try:
            return build(value)
        except msgspec.ValidationError as error:
            # msgspec adds the value's place to any error but its own.
            raise ValueError(str(error)) from None

    return _StandIn("StandIn", (), {"model_validate": validate, "model_json_schema": describe})


def _needs_stand_in(hint: Any, seen: list[Any]) -> bool:
    origin = typing.get_origin(hint)
    if origin is typing.Literal or hint in seen:
        return False
    if _is_pydantic_s(hint) or _is_built_from_text(hint) or origin is collections.abc.Iterable:
        return True
    if type(hint).__name__ == "TypeAliasType" or (origin in _UNIONS and _is_refused(hint)):
        return True
    if fields := fields_of(hint):
        seen.append(hint)
    inner = typing.get_args(hint)[: 1 if origin is Annotated else None]
    return any(_needs_stand_in(each, seen) for each in (*inner, *fields.values()))


def _is_built_from_text(hint: Any) -> bool:
    return isinstance(hint, type) and hint.__module__.startswith(_BUILT_FROM_TEXT)


def _is_pydantic_s(hint: Any) -> bool:
    if typing.get_origin(hint) is Annotated:
        return any(map(is_pydantic_note, hint.__metadata__))
    if typing.get_origin(hint) is not None or hasattr(hint, "model_validate"):
        return False
    marks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    is_its_own = str(getattr(hint, "__module__", "")).startswith("pydantic")
    return is_its_own or any(hasattr(hint, mark) for mark in marks)


def _by_pydantic(hint: Any) -> type:
    adapter = importlib.import_module("pydantic").TypeAdapter(hint)
    adapter.json_schema()
    validate = functools.partial(adapter.validate_json, **codec.by_name_too(adapter.validate_json))
    return _stand_in(lambda value: validate(codec.encode(value)), adapter.json_schema)


def _one_of(members: tuple[Any, ...]) -> type:
    @functools.cache
    def known_keys() -> list[Any]:
        return [json_schema(member).get("properties") for member in members]

    def build(value: Any) -> Any:
        fitting = list(members)
        if isinstance(value, dict):
            # A record ignores the keys that it does not know, so only those that know most may
            # take the value. Otherwise a mistake in one would quietly build another.
            lost = [None if keys is None else len(value.keys() - keys) for keys in known_keys()]
            least = min((count for count in lost if count is not None), default=0)
            order = (least, None) if least == 0 else (None, least)
            fitting = [
                m for wanted in order for m, n in zip(members, lost, strict=True) if n == wanted
            ]
        complaints = []
        for member in fitting:
            try:
                return codec.convert(value, member)
            except msgspec.ValidationError as error:
                complaints.append(str(error))
        raise ValueError(f"It fits none of its types ({'; '.join(complaints)})")

    def describe() -> Schema:
        together = json_schema(types.GenericAlias(tuple, members))
        return {"anyOf": together["prefixItems"], "$defs": together.get("$defs", {})}

    return _stand_in(build, describe)


def fields_of(hint: Any) -> dict[str, Any]:
    """A record's fields by the names that its constructor takes. Other types have none."""
    kind = typing.get_origin(hint) or hint
    if not (isinstance(kind, type) and (listed := _constructor_fields(kind))):
        return {}
    hints, fields = typing.get_type_hints(kind, include_extras=True), {}
    given = dict(zip(getattr(kind, "__parameters__", ()), typing.get_args(hint), strict=False))
    for name, argument, is_required in listed:
        field = hints.get(name, Any)
        if isinstance(field, typing.TypeVar):
            field = given.get(field, Any)
        elif typing.get_origin(field) and (variables := getattr(field, "__parameters__", ())):
            field = field[tuple(given.get(variable, Any) for variable in variables)]
        is_marked = typing.get_origin(field) in (Required, NotRequired)
        fields[argument] = field if is_required or is_marked else NotRequired[field]
    return fields


def _constructor_fields(kind: type) -> list[tuple[str, str, bool]]:
    """Each field's name, its name as an argument, and whether it is required."""
    if dataclasses.is_dataclass(kind):
        own = [field for field in dataclasses.fields(kind) if field.init]
        return [
            (f.name, f.name, f.default is f.default_factory is dataclasses.MISSING) for f in own
        ]
    if attrs.has(kind):
        return [(f.name, f.alias, f.default is attrs.NOTHING) for f in attrs.fields(kind) if f.init]
    if hasattr(kind, "__required_keys__"):
        return [(name, name, name in kind.__required_keys__) for name in kind.__annotations__]
    return []


@functools.cache
def _record(hint: Any) -> type:
    """Its fields are adapted on first use, because they may lead back to it."""
    kind = typing.get_origin(hint) or hint
    name = kind.__name__

    @functools.cache
    def as_dict() -> Any:
        fields = {argument: _adapt(field) for argument, field in fields_of(hint).items()}
        return typing.cast("Any", typing.TypedDict)(f"{name}Fields", fields)

    def describe() -> Schema:
        reference = {"$ref": f"#/$defs/{name}"}
        if hint in _being_described.get():
            return reference
        token = _being_described.set((*_being_described.get(), hint))
        try:
            schema: Schema = json_schema(as_dict()) | {"title": name}
        finally:
            _being_described.reset(token)
        _add_docstring_and_defaults(schema, kind)
        return {**reference, "$defs": {**schema.pop("$defs", {}), name: schema}}

    return _stand_in(lambda value: kind(**codec.convert(value, as_dict())), describe)


def _add_docstring_and_defaults(schema: Schema, kind: type) -> None:
    # A dataclass without a docstring is given its signature as one.
    if kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}("):
        schema["description"] = inspect.cleandoc(kind.__doc__)
    for name, parameter in inspect.signature(kind.__init__).parameters.items():  # type: ignore[misc]
        is_plain = parameter.default is None or isinstance(parameter.default, str | int | float)
        if is_plain and name in schema["properties"]:
            schema["properties"][name]["default"] = parameter.default
