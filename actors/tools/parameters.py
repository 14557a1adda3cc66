"""A tool's parameters, written as people write them for Pydantic AI, FastAPI or plain Python."""

import contextlib
import functools
import inspect
import sys
import textwrap
import typing
from collections.abc import Callable
from typing import Annotated, Any, NotRequired

import msgspec

from cellkeep.actors.api.signatures import Arguments, evaluate_hint
from cellkeep.actors.tools.context import ToolContext
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.user import hints, user_values
from cellkeep.store_sqlite.values.user.json_schemas import json_schema


class Parameters:
    """Raises `TypeError`, `NameError` or `ValueError` if a model could not call the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._context_names: list[str] = []
        self._by_position: dict[str, Any] = {}
        # The defaults written as `Field(3)` or `Query(3)`, which Python itself would not unwrap.
        self._field_defaults: dict[str, Any] = {}
        self._descriptions = _documented_arguments(function)
        self._extra_type: Any = None
        self._extra_hint: Any = Any
        self._hints: dict[str, Any] = {}
        # The name that callers use for a parameter, where `Field(alias=)` gives it another.
        self._aliases: dict[str, str] = {}
        namespace, fields = _namespace_of(function), {}
        for name, parameter in inspect.signature(function).parameters.items():
            hint = evaluate_hint(parameter, namespace)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._by_position[name] = parameter.default
            if parameter.kind is parameter.VAR_POSITIONAL:
                raise TypeError(f"callers pass arguments by name, so *{name} must be a list")
            if parameter.kind is parameter.VAR_KEYWORD and _is_unpacked(hint):
                for key, field in hints.fields_of(typing.get_args(hint)[0]).items():
                    is_optional = typing.get_origin(field) is NotRequired
                    inner = typing.get_args(field)[0] if is_optional else field
                    fields[key] = self._field(key, inner, ... if is_optional else parameter.empty)
            elif parameter.kind is parameter.VAR_KEYWORD:
                self._extra_hint, self._extra_type = hint, hints.adapt(hint)
            elif _is_context(hint):
                self._context_names.append(name)
            else:
                fields[name] = self._field(name, hint, parameter.default)
        named = {self._aliases.get(name, name): field for name, field in fields.items()}
        if len(named) < len(fields):
            raise TypeError("an alias is the name of another parameter")
        self._arguments = Arguments("tool", named)
        self.returns = _return_hint_of(function)

    def _field(self, name: str, hint: Any, default: Any) -> Any:
        if _is_field(default):
            hint = typing.Optional[hint] if default.default is None else hint  # noqa: UP045
            hint, default = Annotated[hint, default], inspect.Parameter.empty
        elif default is None and not _is_annotated(hint):
            # `city: str = None` means that null will do, though only a default says so.
            hint = typing.Optional[hint]  # noqa: UP045
        notes = hint.__metadata__ if _is_annotated(hint) else ()
        for note in (*notes, default):
            if type(note).__module__.startswith("fastapi") and hasattr(note, "dependency"):
                raise TypeError(f"{name} uses Depends; take a ToolContext, and use its deps")
        members = [each for each in typing.get_args(hint) if _is_annotated(each)]
        if type(None) in typing.get_args(hint) and len(members) == 1:
            notes = (*notes, *members[0].__metadata__)  # Optional[Annotated[...]]
        for note in reversed(notes):
            if _is_field(note) and not note.is_required() and default is inspect.Parameter.empty:
                self._field_defaults[name] = default = note
            if description := _description_in(note):
                self._descriptions[name] = description
            if _is_field(note) and (alias := note.validation_alias or note.alias):
                if not isinstance(alias, str):
                    raise TypeError(f"the alias of {name} must be one name, not {alias!r}")
                self._aliases[name] = alias
        self._hints[name] = hint
        adapted = hints.adapt(hint)
        return adapted if default is inspect.Parameter.empty else NotRequired[adapted]

    def schema(self) -> dict[str, Any]:
        schema = json_schema(self._arguments.type)
        schema.pop("title", None)
        schema["properties"] = {name: schema["properties"][name] for name in self._arguments.names}
        for name, description in self._descriptions.items():
            if (described := schema["properties"].get(self._aliases.get(name, name))) is not None:
                described["description"] = description
        extra: Any = False if self._extra_type is None else json_schema(self._extra_type)
        if extra and "$defs" in extra:
            schema["$defs"] = schema.get("$defs", {}) | extra.pop("$defs")
        return {**schema, "additionalProperties": extra}

    def check(self, given: dict[str, Any], what: str) -> dict[str, Any]:
        """The model's JSON as the values that the function takes, by name."""
        extra = {}
        if self._extra_type is not None:
            own = (*self._arguments.names, *self._context_names)
            try:
                extra = {
                    k: codec.convert(given[k], self._extra_type) for k in given if k not in own
                }
            except msgspec.ValidationError as error:
                raise InvalidRequestError(f"{what}: {error}.") from None
        checked = self._arguments.check({k: given[k] for k in given if k not in extra}, what)
        if self._aliases:
            names = {alias: name for name, alias in self._aliases.items()}
            checked = {names.get(alias, alias): value for alias, value in checked.items()}
        for name in self._field_defaults.keys() - checked.keys():
            checked[name] = self._field_defaults[name].get_default(call_default_factory=True)
        return checked | extra

    def to_json(self, given: dict[str, Any], what: str, with_secrets: bool) -> dict[str, Any]:
        """A Python caller's arguments, if `check` will give the function those very values."""
        plain = user_values.as_json(given, what)
        if not with_secrets and (secret := user_values.find_secret(given)):
            raise InvalidRequestError(
                f"{what} would be shown to the session's readers, and {secret} is a secret."
                " Pass what finds the secret instead, such as an id."
            )
        plain = {self._aliases.get(name, name): value for name, value in plain.items()}
        try:
            checked = self.check(codec.copy(plain), what)
        except Exception:
            return plain  # The call itself fails in this way, and says why.
        for name in given.keys() & checked.keys():
            hint, about = self._hints.get(name, self._extra_hint), f"{what}: {name}"
            user_values.check_comes_back(given[name], checked[name], hint, about)
        if not user_values.is_plain(given):
            # Then `model_dump(exclude_unset=True)` gives the function what it gives the caller.
            by_alias = {self._aliases.get(name, name): value for name, value in given.items()}
            with contextlib.suppress(Exception):
                sparse = user_values.without_unset(by_alias, plain)
                if sparse != plain and self.check(codec.copy(sparse), what) == checked:
                    return dict(sparse)
        return plain

    def bind(
        self, function: Callable[..., Any], checked: dict[str, Any], ctx: Callable[[], ToolContext]
    ) -> Callable[[], Any]:
        named = checked | {name: ctx() for name in self._context_names}
        positional = [named.pop(name, default) for name, default in self._by_position.items()]
        return functools.partial(function, *positional, **named)


def _return_hint_of(function: Callable[..., Any]) -> Any:
    """The type to build from the function's result as JSON, or `Any` if there is no telling."""
    try:
        hint = inspect.signature(function).return_annotation
        holder = inspect.Parameter("result", inspect.Parameter.KEYWORD_ONLY, annotation=hint)
        return evaluate_hint(holder, _namespace_of(function))
    except (TypeError, NameError, ValueError, RecursionError):
        return Any


def _unwrapped(function: Callable[..., Any]) -> Any:
    """The function behind `partial` and decorators, which has the name and the docstring."""
    return inspect.unwrap(getattr(function, "func", function))


def _namespace_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Where hints that are text look for names: the function's module, then the calling code."""
    inner = _unwrapped(function)
    module = sys.modules.get(getattr(inner, "__module__", ""))
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("cellkeep."):
        frame = frame.f_back
    own = getattr(inner, "__globals__", vars(module) if module else {})
    of_its_class = vars(type(inner.__self__)) if inspect.ismethod(inner) else {}
    classes = {name: value for name, value in of_its_class.items() if isinstance(value, type)}
    return {**(frame.f_locals if frame else {}), **classes, **own}


def _is_annotated(hint: Any) -> bool:
    return typing.get_origin(hint) is Annotated


def _is_unpacked(hint: Any) -> bool:
    return getattr(typing.get_origin(hint), "_name", None) == "Unpack"


def _is_context(hint: Any) -> bool:
    hint = hint.__origin__ if _is_annotated(hint) else hint
    return hint is ToolContext or hint == ToolContext | None


def _is_field(value: Any) -> bool:
    return hints.is_pydantic_note(value) and hasattr(value, "is_required")


def _description_in(note: Any) -> str | None:
    text = note if isinstance(note, str) else getattr(note, "description", None)
    text = text or getattr(note, "documentation", None)  # typing_extensions.Doc
    return text if isinstance(text, str) else None


def _documented_arguments(function: Callable[..., Any]) -> dict[str, str]:
    """From a docstring in Google's, NumPy's or Sphinx's style."""
    text = inspect.getdoc(_unwrapped(function)) or ""
    if text.startswith("Args:\n"):  # With no line above it, its items have lost their indent.
        text = "Tool.\n\nArgs:" + textwrap.indent(text.removeprefix("Args:"), "    ")
    if "\n" not in text:
        return {}
    import docstring_parser

    try:
        documented = docstring_parser.parse(text).params
    except (docstring_parser.ParseError, LookupError):
        return {}
    return {
        name.strip(): each.description
        for each in documented
        for name in each.arg_name.split(",")
        if each.description
    }
