"""A function's parameters as a JSON object, and the check of one. For tools and operations."""

import datetime
import inspect
import typing
from collections.abc import Callable, Collection
from typing import Any, NotRequired

import msgspec

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError


def evaluate_hint(
    parameter: inspect.Parameter, namespace: dict[str, Any], *, with_bounds: bool = True
) -> Any:
    """One parameter at a time, so that a function's return hint may be anything."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
    return typing.get_type_hints(holder, namespace, include_extras=with_bounds)["hint"]


def without_bounds(function: Callable[..., Any], parameter: inspect.Parameter) -> inspect.Parameter:
    """The parameter as `help()` should show it, without what `Annotated` adds to its type."""
    hint = evaluate_hint(parameter, function.__globals__, with_bounds=False)
    return parameter.replace(annotation=hint)


def arguments_of(function: Callable[..., Any], hidden: Collection[str]) -> "Arguments":
    fields = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in hidden:
            hint = evaluate_hint(parameter, function.__globals__)
            if hint == datetime.datetime | str | None:  # In JSON, both are text.
                hint = str | None
            fields[name] = hint if parameter.default is parameter.empty else NotRequired[hint]
    return Arguments(function.__name__, fields)


class Arguments:
    def __init__(self, title: str, fields: dict[str, Any]) -> None:
        self.names = list(fields)
        self.type: Any = typing.cast("Any", typing.TypedDict)(f"{title}_arguments", fields)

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
        elif isinstance(given, dict) and (len(given) != len(kept) or given.keys() == kept.keys()):
            for key, value in given.items():
                if key not in kept:
                    known = "" if path else f" It takes: {', '.join(self.names) or 'none'}."
                    raise InvalidRequestError(f"{what}: unknown argument {path + key!r}.{known}")
                if value is not kept[key]:
                    self._refuse_unknown(value, kept[key], what, f"{path}{key}.")
