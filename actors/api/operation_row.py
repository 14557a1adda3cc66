"""One row of the table of operations, which is also the method of that name on a handle."""

import functools
import inspect
import types
import typing
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.api.policy import Policy
from cellkeep.actors.api.signatures import Arguments, arguments_of, without_bounds
from cellkeep.store_sqlite.cells import receipts
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.user import user_values

P = ParamSpec("P")
R = TypeVar("R")
TurnT = TypeVar("TurnT", covariant=True)


class Awaiting:
    """Marks a handle whose operations are awaited."""


class Blocking:
    """Marks a handle whose operations block."""


class _HasTurns(Protocol[TurnT]):
    def turn(self, id: str) -> TurnT: ...


class BaseOperation:
    """`function` is a rule of the store or, if it is async, a procedure made of several.

    Its parameters after the first are the operation's arguments, and are checked against their
    type hints. Its docstring is the method's, and the route's in the OpenAPI document.
    """

    name: str
    starts_a_turn = False

    def __init__(self, function: Callable[..., Any], policy: Policy) -> None:
        self.function = function
        self.policy = policy
        self.scope = policy.scope
        self.is_read = policy.scope == "read" or policy.only_reads
        self.repeatable = policy.repeatable or self.is_read or self.starts_a_turn
        # Whether it would be done twice, or answer otherwise, if a run asked for it again.
        self.needs_a_receipt = not policy.id_argument and bool(policy.stores or not self.repeatable)
        self._first, *self._parameters = inspect.signature(function).parameters.values()
        if "return" not in function.__annotations__:
            raise TypeError(f"{function.__name__} needs a return type, for clients to read it by.")
        self.__doc__ = function.__doc__
        self._is_procedure = inspect.iscoroutinefunction(function)
        self._positional = [p.name for p in self._parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._methods: dict[type, Callable[..., Any]] = {}

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    # Reading every operation's hints would slow each start, and a program uses few of them.
    @functools.cached_property
    def arguments(self) -> Arguments:
        return arguments_of(self.function, hidden=[self._first.name])

    @functools.cached_property
    def result_type(self) -> Any:
        return typing.get_type_hints(self.function)["return"]

    async def perform(self, call: Call, arguments: dict[str, Any]) -> Any:
        if self._is_procedure:
            return await self.function(call, **arguments)
        rule = functools.partial(self.function, **arguments)
        if call.caller.write_id is not None:
            is_good = self.policy.is_still_held
            rule = functools.partial(
                receipts.once, rule=rule, kind=self.result_type, is_good=is_good
            )
        lane = self.policy.lane_for(arguments) or self.policy.lane
        if self.policy.takes_input:
            write = functools.partial(call.write, lane=lane)
            return await call.kernel.screener.ask(call.session_id, rule, write)
        return await (call.read if self.is_read else call.write)(rule, lane)

    def _get(self, handle: Any, owner: type) -> Any:
        """An ordinary function on the class, and an ordinary method on a handle."""
        if (method := self._methods.get(owner)) is None:
            method = self._methods[owner] = self._method_of(owner)
        return method if handle is None else types.MethodType(method, handle)

    def _method_of(self, owner: Any) -> Callable[..., Any]:
        async def awaited(handle: Any, /, *positional: Any, **named: Any) -> Any:
            return await handle._perform(self, self._by_name(positional, named))

        def blocking(handle: Any, /, *positional: Any, **named: Any) -> Any:
            return handle._perform(self, self._by_name(positional, named))

        method: Any = blocking if issubclass(owner, Blocking) else awaited
        returns = self.result_type
        if self.starts_a_turn and hasattr(owner, "turn"):
            returns = typing.get_type_hints(owner.turn)["return"]
        handle = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = [handle, *(without_bounds(self.function, p) for p in self._parameters)]
        method.__signature__ = inspect.Signature(parameters, return_annotation=returns)
        method.__name__, method.__qualname__ = self.name, f"{owner.__name__}.{self.name}"
        method.__doc__, method.__module__ = self.__doc__, owner.__module__
        return typing.cast("Callable[..., Any]", method)

    def _by_name(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._positional, positional, strict=False))
        if len(positional) > len(given) or given.keys() & named.keys():
            raise InvalidRequestError(f"{self.name} takes {', '.join(self.arguments.names)}.")
        given |= named
        if (stored := self.policy.stores) in given:
            user_values.check_is_json(given[stored], f"The {stored} of {self.name}")
        if self.scope == "invoke" and "arguments" in given:
            what = f"The arguments of {self.name}"
            given["arguments"] = user_values.as_json(given["arguments"], what)
        return given


class Operation(BaseOperation, Generic[P, R]):
    """The overloads give type checkers and editors the method's signature."""

    @overload
    def __init__(
        self, function: Callable[Concatenate[Call, P], Awaitable[R]], policy: Policy
    ) -> None: ...
    @overload
    def __init__(
        self, function: Callable[Concatenate[Transaction, P], R], policy: Policy
    ) -> None: ...
    def __init__(self, function: Callable[..., Any], policy: Policy) -> None:
        super().__init__(function, policy)

    @overload
    def __get__(self, handle: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...
    @overload
    def __get__(self, handle: Blocking, owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(self, handle: None, owner: type) -> Callable[Concatenate[Any, P], Any]: ...
    def __get__(self, handle: Any, owner: type) -> Any:
        return self._get(handle, owner)


class EntryOperation(BaseOperation, Generic[P]):
    """An operation that starts a run. Its method returns a turn, as the handle's `turn` does.

    Clients give it a run id, so it is always safe to send again.
    """

    starts_a_turn = True

    def __init__(self, function: Callable[Concatenate[Any, P], Any], policy: Policy) -> None:
        super().__init__(function, policy)

    @overload
    def __get__(self, handle: _HasTurns[TurnT], owner: type) -> Callable[P, TurnT]: ...
    @overload
    def __get__(self, handle: None, owner: type) -> Callable[Concatenate[Any, P], Any]: ...
    def __get__(self, handle: Any, owner: type) -> Any:
        return self._get(handle, owner)
