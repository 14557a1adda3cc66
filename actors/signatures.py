"""A function's parameters as a JSON object: its schema, and the check. For tools and operations."""

import inspect
import typing
from collections.abc import Callable, Collection
from typing import Annotated, Any, NotRequired

import msgspec

from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import InvalidRequestError


def parameter_types(function: Callable[..., Any]) -> dict[str, Any]:
    """Each parameter's type hint. The return hint is not evaluated, so it may be anything."""
    namespace = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    types = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the parameter {parameter} cannot be passed by name")
        holder = type("Holder", (), {"__annotations__": {name: parameter.annotation}})
        if parameter.annotation is parameter.empty:
            types[name] = Any
        else:
            types[name] = typing.get_type_hints(holder, namespace, include_extras=True)[name]
    return types


class Arguments:
    def __init__(self, function: Callable[..., Any], hidden: Collection[str] = ()) -> None:
        parameters = inspect.signature(function).parameters
        fields = {
            name: hint if parameters[name].default is inspect.Parameter.empty else NotRequired[hint]
            for name, hint in parameter_types(function).items()
            if name not in hidden
        }
        self.names = list(fields)
        title = getattr(function, "__name__", "tool")
        self.type: Any = typing.cast("Any", typing.TypedDict)(f"{title}_arguments", fields)

    def schema(self) -> dict[str, Any]:
        schema = json_schema(self.type)
        schema.pop("title", None)
        schema["properties"] = {name: schema["properties"][name] for name in self.names}
        hints = typing.get_type_hints(self.type, include_extras=True)
        for name, hint in hints.items():
            if description := _description(hint):
                schema["properties"][name]["description"] = description
        return {**schema, "additionalProperties": False}

    def check(self, given: Any, what: str) -> dict[str, Any]:
        try:
            checked: dict[str, Any] = codec.convert(given, self.type)
        except msgspec.ValidationError as error:
            if isinstance(given, dict):
                self._refuse_unknown(given, dict.fromkeys(self.names), what)
            raise InvalidRequestError(f"{what}: {error}.") from None
        self._refuse_unknown(given, checked, what)
        return checked

    def _refuse_unknown(self, given: Any, kept: Any, what: str, path: str = "") -> None:
        """msgspec drops the keys that it does not know, and a typo must not pass silently."""
        if given is kept or type(given) is not type(kept):
            return
        if isinstance(given, list):
            for index, pair in enumerate(zip(given, kept, strict=False)):
                self._refuse_unknown(*pair, what, f"{path}{index}.")
        elif isinstance(given, dict) and (len(given) != len(kept) or all(k in kept for k in given)):
            for key, value in given.items():
                if key not in kept:
                    known = "" if path else f" It takes: {', '.join(self.names) or 'none'}."
                    raise InvalidRequestError(f"{what}: unknown argument {path + key!r}.{known}")
                self._refuse_unknown(value, kept[key], what, f"{path}{key}.")


def json_schema(kind: Any) -> dict[str, Any]:
    """A type's schema, with its own definition at the top rather than behind a reference."""
    foreign: dict[str, Any] = {}

    def describe_foreign(kind: type) -> dict[str, Any]:
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"{kind.__name__} cannot be built from JSON")
        schema: dict[str, Any] = kind.model_json_schema()
        foreign.update(schema.pop("$defs", {}))
        return schema

    schema = msgspec.json.schema(kind, schema_hook=describe_foreign)
    definitions = schema.pop("$defs", {}) | foreign
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        schema |= definitions[name]
        if f'"{reference}"' not in codec.to_text(definitions):
            del definitions[name]
    return {**schema, "$defs": definitions} if definitions else schema


def _description(hint: Any) -> str | None:
    if typing.get_origin(hint) is NotRequired:
        (hint,) = typing.get_args(hint)
    notes = hint.__metadata__ if typing.get_origin(hint) is Annotated else ()
    return next((note for note in notes if isinstance(note, str)), None)
