"""Tools: typed functions that a model may call. Only this module reads a tool's private fields."""

import contextvars
import functools
import inspect
import logging
import re
import types
from collections.abc import Awaitable, Callable
from typing import Any, Literal, overload

import attrs
import msgspec

from cellkeep.actors import logs
from cellkeep.actors.awaiting import resolved
from cellkeep.actors.bridges.user_code import is_async
from cellkeep.actors.logs import log
from cellkeep.actors.models.model import ToolSpec
from cellkeep.actors.tools.context import ToolContext
from cellkeep.actors.tools.parameters import Parameters
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError, InvalidRequestError
from cellkeep.store_sqlite.values.stored import Plan

Approval = bool | Callable[..., bool | Awaitable[bool]]
OnCrash = Literal["report", "rerun"]


in_custom_run = contextvars.ContextVar("in_custom_run", default=False)


class CutOffError(Exception):
    """The call lost touch with whatever was doing its work, so its outcome is unknown."""


@attrs.frozen
class Handoff:
    """The agent that a tool gives the session to, and whether that one may give it back."""

    agent: Any
    may_return: bool


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Tool:
    """What `@tool` makes. Calling it calls the function, which is handy in tests."""

    spec: ToolSpec
    _function: Callable[..., Any]
    _parameters: Parameters | None = None
    _approval: Approval = False
    _on_crash: OnCrash = "report"
    _timeout: float | None = None
    _deadline: float | None = None
    _client: bool = False
    _asyncio: bool = False
    _child: Any = None
    _method: Any = None
    _handoff: "Handoff | None" = None

    def __attrs_post_init__(self) -> None:
        check_name("tool", self.name)
        if self._on_crash not in ("report", "rerun"):
            raise InvalidRequestError(f"on_crash is 'report' or 'rerun', not {self._on_crash!r}.")
        if self._client and self._approval:
            raise InvalidRequestError(f"The client tool {self.name} cannot also need approval.")
        if self._asyncio and not is_async(self._function):
            raise InvalidRequestError(f"{self.name} is marked asyncio, so it must be async.")
        for seconds in (self._timeout, self._deadline):
            if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
                raise InvalidRequestError(f"{self.name}: {seconds!r} is not a number of seconds.")

    @property
    def name(self) -> str:
        """The name that the model sees."""
        return self.spec.name

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if self._method is not None:
            raise InvalidRequestError(f"Only a model calls the tool {self.name}. Call its method.")
        if in_custom_run.get() and (self._client or _would_ask(self, arguments, named)):
            raise InvalidRequestError(
                f"The tool {self.name} needs an answer from a person. Add it to the agent's tools,"
                f" and call it as `await ctx.call({self.name}, ...)`."
            )
        return self._function(*arguments, **named)

    def __get__(self, instance: object, owner: type) -> "Tool":
        """`@tool` on a method: the instance's own tool has `self` filled in."""
        first = next(iter(inspect.signature(self._function).parameters), None)
        if instance is None or first != "self":
            return self
        method = types.MethodType(self._function, instance)
        parameters = Parameters(method)
        spec = attrs.evolve(self.spec, parameters=parameters.schema())
        return attrs.evolve(self, spec=spec, function=method, parameters=parameters)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def check_arguments(tool: Tool, given: Any) -> dict[str, Any]:
    what = f"The arguments of {tool.name}"
    if not isinstance(given, dict):
        raise InvalidRequestError(f"{what} must be a JSON object, not {given!r:.200}.")
    # A copy, so that a tool which changes its arguments cannot change the transcript.
    copied = codec.copy(given)
    return copied if tool._parameters is None else tool._parameters.check(copied, what)


def arguments_as_json(tool: Tool | None, given: dict[str, Any], what: str) -> Any:
    """For a call from Python. Its arguments become a message, so they may hold no secret."""
    if tool is None or tool._parameters is None:
        return given
    return tool._parameters.to_json(given, what, with_secrets=False)


def return_hint_of(tool: Tool | None) -> Any:
    if tool is None or tool._parameters is None:
        return Any
    if tool._child is not None:
        return tool._child.output or Any
    return tool._method._parameters.returns if tool._method else tool._parameters.returns


class BoundCall(msgspec.Struct, frozen=True):
    """A call that is ready to run. `function` takes no arguments."""

    function: Callable[[], Any]
    timeout: float | None
    is_for_asyncio: bool


def bind_call(tool: Tool, given: Any, ctx: Callable[[], ToolContext]) -> BoundCall:
    arguments = check_arguments(tool, given)
    function: Callable[[], Any] = functools.partial(tool._function, **arguments)
    if tool._parameters is not None:
        function = tool._parameters.bind(tool._function, arguments, ctx)
    return BoundCall(function, tool._timeout, tool._asyncio)


def is_safe_to_rerun(tool: Tool) -> bool:
    return tool._on_crash == "rerun"


def sub_agent_of(tool: Tool) -> Any:
    """The agent that `as_tool` made this from, or `None`."""
    return tool._child


def handoff_of(tool: Tool) -> Handoff | None:
    return tool._handoff


def method_of(tool: Tool) -> Any:
    """The cell's method that `as_tool` made this from, or `None`."""
    return tool._method


async def plan_call(tool: Tool, given: Any) -> Plan:
    try:
        arguments = check_arguments(tool, given)
    except (ValueError, TypeError, CellkeepError) as error:  # How a validator refuses.
        return Plan(refusal=str(error))
    except Exception as error:
        return Plan(
            refusal=logs.for_everyone(
                error, f"Checking the arguments of {tool.name}", logging.LoggerAdapter(logs.log)
            )
        )
    return Plan(
        approval=await _needs_approval(tool, arguments),
        client=tool._client,
        is_method=tool._method is not None,
        child=tool._child.name if tool._child else None,
        handoff=tool._handoff.agent.name if tool._handoff else None,
        answer_timeout=tool._deadline or (tool._timeout if tool._client else None),
    )


async def _needs_approval(tool: Tool, arguments: dict[str, Any]) -> bool:
    try:
        return bool(await resolved(_verdict(tool, arguments)))
    except Exception:
        log.exception("The approval predicate of %s raised, so the call needs approval.", tool.name)
        return True


def _would_ask(tool: Tool, positional: tuple[Any, ...], named: dict[str, Any]) -> bool:
    if not callable(tool._approval) or is_async(tool._approval):
        return bool(tool._approval)
    return bool(
        _verdict(tool, inspect.signature(tool._function).bind(*positional, **named).arguments)
    )


def _verdict(tool: Tool, arguments: dict[str, Any]) -> object:
    if not callable(predicate := tool._approval):
        return predicate
    own = inspect.signature(tool._function).parameters
    defaults = {name: p.default for name, p in own.items() if p.default is not p.empty}
    arguments = defaults | arguments
    wanted = inspect.signature(predicate).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return predicate(**arguments)
    return predicate(**{name: arguments[name] for name in wanted if name in arguments})


@overload
def tool(function: Callable[..., Any], /) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    approval: Approval = False,
    on_crash: OnCrash = "report",
    timeout: float | None = None,
    deadline: float | None = None,
    client: bool = False,
    asyncio: bool = False,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    approval: Approval = False,
    on_crash: OnCrash = "report",
    timeout: float | None = None,
    deadline: float | None = None,
    client: bool = False,
    asyncio: bool = False,
) -> Any:
    """Make a function a tool. Its type hints are the schema, and its docstring the description.

    name, description: what the model sees, in place of the function's name and docstring.
    approval: `True`, or a predicate that takes some of the tool's arguments by name. If the
        predicate raises, the call needs approval.
    on_crash: "rerun" if it is safe to run a call again after a crash cut it off.
    timeout: seconds that a call may run.
    deadline: seconds that it may wait for an answer.
    client: the caller runs the tool and answers with `submit`; the body is never called.
    asyncio: the function is a coroutine written for asyncio rather than trio.
    """
    make = functools.partial(
        _make_tool,
        name=name,
        description=description,
        approval=approval,
        on_crash=on_crash,
        timeout=timeout,
        deadline=deadline,
        client=client,
        asyncio=asyncio,
    )
    return make if function is None else make(function)


def _make_tool(
    function: Callable[..., Any],
    name: str | None = None,
    description: str | None = None,
    **options: Any,
) -> Tool:
    name = name or str(getattr(function, "__name__", ""))
    try:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it is a generator; return one result, and use ctx.emit for progress")
        parameters = Parameters(function)
        schema = parameters.schema()
    except (TypeError, NameError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name or function!r} cannot be a tool: {error}.") from None
    documented = function.func if isinstance(function, functools.partial) else function
    return Tool(
        spec=ToolSpec(name, description or inspect.getdoc(documented) or "", schema),
        function=function,
        parameters=parameters,
        **options,
    )


def client_tool(name: str, description: str = "", parameters: dict[str, Any] | None = None) -> Tool:
    """A tool that a caller offered for its turn. Only the caller can run it."""
    spec = ToolSpec(name, description, parameters or {"type": "object"})
    return Tool(spec=spec, function=lambda: None, client=True)


def check_name(kind: str, name: object) -> None:
    # Model providers accept no more than this, and any agent may become a tool.
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)):
        raise InvalidRequestError(
            f"{name!r} cannot name a {kind}. Use 1 to 64 letters, digits, '_' and '-'."
        )
