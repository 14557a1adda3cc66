"""Tools: typed functions that a model may call."""

import inspect
import re
from collections.abc import Callable
from typing import Any, Literal, overload

import attrs

from cellkeep.actors.agents.context import ToolContext
from cellkeep.actors.agents.user_code import is_async
from cellkeep.actors.logs import log
from cellkeep.actors.models.model import ToolSpec
from cellkeep.actors.signatures import Arguments, parameter_types
from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import InvalidRequestError
from cellkeep.store_sqlite.stored import Plan

Approval = bool | Callable[..., bool]
OnCrash = Literal["report", "rerun"]


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Tool:
    """What `@tool` makes. Calling it calls the function, which is handy in tests."""

    spec: ToolSpec
    _function: Callable[..., Any]
    _arguments: Arguments | None = None
    _context_name: str | None = None
    _approval: Approval = False
    _on_crash: OnCrash = "report"
    _timeout: float | None = None
    _deadline: float | None = None
    _client: bool = False
    _asyncio: bool = False
    _child: Any = None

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
        return self._function(*arguments, **named)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def check_arguments(tool: Tool, given: Any) -> dict[str, Any]:
    what = f"The arguments of {tool.name}"
    if not isinstance(given, dict):
        raise InvalidRequestError(f"{what} must be a JSON object, not {given!r:.200}.")
    # A copy, so that a tool which changes its arguments cannot change the transcript.
    copied = codec.copy(given)
    return copied if tool._arguments is None else tool._arguments.check(copied, what)


def plan_call(tool: Tool, given: Any) -> Plan:
    try:
        arguments = check_arguments(tool, given)
    except Exception as error:
        return Plan(refusal=codec.repair(str(error)))
    return Plan(
        approval=_needs_approval(tool, arguments),
        client=tool._client,
        child=tool._child.name if tool._child else None,
        answer_timeout=tool._deadline or (tool._timeout if tool._client else None),
    )


def _needs_approval(tool: Tool, arguments: dict[str, Any]) -> bool:
    if not callable(predicate := tool._approval):
        return bool(predicate)
    own = inspect.signature(tool._function).parameters
    defaults = {name: p.default for name, p in own.items() if p.default is not p.empty}
    arguments = defaults | arguments
    try:
        wanted = inspect.signature(predicate).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
            return bool(predicate(**arguments))
        if wanted.keys() <= arguments.keys():
            return bool(predicate(**{name: arguments[name] for name in wanted}))
        return bool(predicate(arguments))
    except Exception:
        log.exception("The approval predicate of %s raised, so approval is asked for.", tool.name)
        return True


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
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function a tool. Its type hints are the schema, and its docstring the description.

    approval: `True`, or a predicate that takes some of the tool's arguments by name.
    on_crash: "rerun" if it is safe to run a call again after a crash cut it off.
    timeout: seconds that a call may run. deadline: seconds that it may wait for an answer.
    client: the caller runs the tool and answers with `submit`; the body is never called.
    asyncio: the function is a coroutine written for asyncio rather than trio.
    """
    if function is None:
        return lambda function: _make_tool(function, **options)
    return _make_tool(function, **options)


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
        hidden = [key for key, hint in parameter_types(function).items() if hint is ToolContext]
        arguments = Arguments(function, hidden)
        schema = arguments.schema()
    except (TypeError, NameError, ValueError) as error:
        raise InvalidRequestError(f"{name or function!r} cannot be a tool: {error}.") from None
    return Tool(
        spec=ToolSpec(name, description or inspect.getdoc(function) or "", schema),
        function=function,
        arguments=arguments,
        context_name=next(iter(hidden), None),
        **options,
    )


def check_name(kind: str, name: object) -> None:
    # Model providers accept no more than this, and any agent may become a tool.
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)):
        raise InvalidRequestError(
            f"{name!r} cannot name a {kind}. Use 1 to 64 letters, digits, '_' and '-'."
        )
