"""Functions that run wherever their session's owner is. With one process, that is always here."""

import functools
import inspect
import types
import typing
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import msgspec

from cellkeep.actors.runtime.interfaces import Kernel, Peer
from cellkeep.store_sqlite.values.errors import WrongNodeError

P = ParamSpec("P")
R = TypeVar("R")

BY_NAME: dict[str, "Handler"] = {}


class LinkLostError(Exception):
    """The request was sent, and its answer never came."""


class Handler:
    """What one member may ask of another. Arguments and results cross as JSON, by their hints.

    The function takes the kernel and a session's id first. An async generator gives a stream.
    """

    def __init__(self, function: Callable[..., Any], *, needs_the_session: bool = True) -> None:
        self.function, self.name = function, function.__name__
        self.is_a_stream = inspect.isasyncgenfunction(function)
        self.needs_the_session = needs_the_session
        assert BY_NAME.setdefault(self.name, self) is self

    @functools.cached_property
    def arguments(self) -> msgspec.json.Decoder[Any]:
        hints = typing.get_type_hints(self.function)
        names = list(inspect.signature(self.function).parameters)[2:]
        return msgspec.json.Decoder(types.GenericAlias(tuple, tuple(hints[name] for name in names)))

    @functools.cached_property
    def result(self) -> msgspec.json.Decoder[Any]:
        hint = typing.get_type_hints(self.function)["return"]
        return msgspec.json.Decoder(typing.get_args(hint)[0] if self.is_a_stream else hint)


def of_any_member(function: Callable[..., Any]) -> Handler:
    return Handler(function, needs_the_session=False)


class AtOwner(Generic[P, R]):
    """A decorator. Unless the function is `repeatable`, its caller hears of an answer's loss."""

    def __init__(
        self, function: Callable[Concatenate[Kernel, str, P], Awaitable[R]], *, repeatable: bool
    ) -> None:
        self._handler, self._repeatable = Handler(function), repeatable

    async def __call__(
        self, kernel: Kernel, session_id: str, /, *arguments: P.args, **_: P.kwargs
    ) -> R:
        handler = self._handler

        def there(peer: Peer) -> Awaitable[R]:
            return peer.call(handler.name, session_id, arguments, handler.result.decode)

        here = functools.partial(handler.function, kernel, session_id, *arguments)
        return await route(kernel, session_id, here, there, repeatable=self._repeatable)


def at_owner(
    *, repeatable: bool
) -> Callable[[Callable[Concatenate[Kernel, str, P], Awaitable[R]]], AtOwner[P, R]]:
    return lambda function: AtOwner(function, repeatable=repeatable)


async def route(
    kernel: Kernel,
    session_id: str,
    here: Callable[[], Awaitable[R]],
    there: Callable[[Peer], Awaitable[R]],
    *,
    repeatable: bool,
    is_patient: bool = False,
) -> R:
    """One that `is_patient` waits for an owner however long that takes."""
    if kernel.router is None:
        try:
            return await here()
        except WrongNodeError:
            pass  # A deploy has begun meanwhile.
    assert kernel.router is not None
    return await kernel.router.route(session_id, here, there, repeatable, is_patient)
