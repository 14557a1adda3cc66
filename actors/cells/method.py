"""A cell's method: a typed call from anywhere, and a tool."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar, cast, overload

import attrs

from cellkeep.actors.api.operation_row import Awaiting, Blocking
from cellkeep.actors.api.operations import BoardOperations
from cellkeep.actors.bridges import user_code
from cellkeep.actors.cells.context import CellContext
from cellkeep.actors.tools.context import ToolContext
from cellkeep.actors.tools.parameters import Parameters
from cellkeep.actors.tools.tool import Approval, Tool, tool
from cellkeep.actors.workflows.context import RunContext
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.user import user_values

P = ParamSpec("P")
R = TypeVar("R")


def check_is_plain(function: Any, what: str) -> None:
    """Refuse what cannot run to its end inside one transaction, given a `CellContext`."""
    if not callable(function):
        raise InvalidRequestError(f"{what} must be a function, not {function!r:.80}.")
    inner = inspect.unwrap(function)
    generates = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
    if generates or user_code.is_async(inner) or user_code.is_async(function):
        raise InvalidRequestError(
            f"{what} must be a plain function, with no await or yield. It is one transaction."
            " To wait for something, queue a turn with ctx.execute."
        )
    first = next(iter(inspect.signature(function).parameters.values()), None)
    takes_ctx = first is not None and first.kind in (
        first.POSITIONAL_ONLY,
        first.POSITIONAL_OR_KEYWORD,
    )
    if not (takes_ctx and first and _may_be_context(first.annotation)):
        raise InvalidRequestError(f"{what} must take `ctx: CellContext` as its first parameter.")


def _may_be_context(hint: Any) -> bool:
    return (
        hint in (inspect.Parameter.empty, Any)
        or isinstance(hint, str)
        or "CellContext" in str(hint)
    )


def _no_tool_context() -> NoReturn:
    raise InvalidRequestError("A method has a CellContext, and cannot also take a ToolContext.")


class Method(Generic[P, R]):
    """What `@cell.method` makes. Call it with a target in place of `ctx`: `await mean(session)`.

    name: as `invoke` takes it, such as "sensor.mean".
    """

    def __init__(
        self, cell: Any, function: Callable[Concatenate[CellContext, P], R], is_public: bool
    ) -> None:
        self._short_name = str(getattr(function, "__name__", ""))
        self.name = f"{cell.name}.{self._short_name}"
        check_is_plain(function, f"The method {self.name}")
        if not self._short_name.isidentifier():
            raise InvalidRequestError(f"A method needs a name, so define {function!r} with def.")
        self._cell = cell
        self._function: Callable[..., R] = function
        self._is_public = is_public
        self._without_ctx = functools.partial(self._function, cast("Any", None))
        self._signature = inspect.signature(self._without_ctx)
        try:
            self._parameters = Parameters(self._without_ctx)
            self._parameters.schema()
        except (TypeError, NameError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{self.name} cannot be a method: {error}.") from None
        functools.update_wrapper(self, function, updated=())

    def __repr__(self) -> str:
        return f"<Method {self.name}>"

    @overload
    def __call__(
        self, target: CellContext | Blocking, /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    def __call__(
        self, target: Awaiting | RunContext, /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, R]: ...
    @overload
    def __call__(self, target: ToolContext, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`target` is a session, a board, or the `ctx` of a tool, a workflow or another method.

        Await the call where you would await the target's own methods. It raises `MethodError` if
        the method fails, and `InvalidRequestError` if the arguments do not fit.
        """
        if isinstance(target, CellContext):
            return self._call_directly(target, args, kwargs)
        arguments = self._by_name(args, kwargs)
        plain = self._to_json(arguments, True)
        if isinstance(target, RunContext) and target._is_between_steps:
            return self._when_done(target.step(self.name, self._invoke, target, arguments))
        if isinstance(target, ToolContext):
            target = target.board()
        if not isinstance(target, BoardOperations):
            raise InvalidRequestError(
                f"The first argument of {self.name} is a session or a ctx, not {target!r:.80}."
            )
        if isinstance(target, Blocking):
            return self._typed(target.invoke(self.name, plain, typed=True).result)
        return self._when_done(self._result_of(target, plain))

    def as_tool(self, *, approval: Approval = False) -> Tool:
        """The method as a tool, in the run's own session. Its effect commits with its result.

        A crash never doubles it, and its outcome is never `unknown`. `approval` is as in `tool`.
        """
        made = tool(name=self._short_name, approval=approval)(self._without_ctx)
        return attrs.evolve(made, method=self)

    def _call_directly(self, ctx: CellContext, args: Any, kwargs: Any) -> R:
        if ctx._frame.cell != self._cell.name:
            raise InvalidRequestError(
                f"{self.name} is not a method of the cell {ctx._frame.cell!r}. Use ctx.send."
            )
        return ctx._frame.nest(lambda: self._function(ctx, *args, **kwargs))

    def _by_name(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            self._signature.bind_partial(*args, **kwargs)
        except TypeError as error:
            raise InvalidRequestError(f"The arguments of {self.name}: {error}.") from None
        return dict(zip(self._signature.parameters, args, strict=False)) | kwargs

    async def _invoke(self, ctx: RunContext, arguments: dict[str, Any]) -> Any:
        return await self._result_of(ctx.board(), self._to_json(arguments, True))

    async def _result_of(self, board: Any, plain: dict[str, Any]) -> Any:
        return (await board.invoke(self.name, plain, typed=True)).result

    async def _when_done(self, result: Awaitable[Any]) -> Any:
        return self._typed(await result)

    def _typed(self, result: Any) -> Any:
        hint = self._parameters.returns
        if isinstance(result, dict) and user_values.EXACT in result:
            what = f"The result of {self.name}"
            return user_values.load(result[user_values.EXACT], what, lambda: [hint])
        return user_values.by_hint(result, hint)

    def _to_json(self, given: dict[str, Any], with_secrets: bool) -> dict[str, Any]:
        return self._parameters.to_json(given, f"The arguments of {self.name}", with_secrets)

    def _check(self, given: dict[str, Any]) -> dict[str, Any]:
        # A copy, since the method may change its arguments, and may have to run again.
        return self._parameters.check(codec.copy(given), f"The arguments of {self.name}")

    def _run(self, ctx: CellContext, checked: dict[str, Any]) -> R:
        function = functools.partial(self._function, ctx)
        result: R = self._parameters.bind(function, checked, _no_tool_context)()
        return result
