"""The description of an agent."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Annotated, Any

import attrs
from msgspec import Meta

from cellkeep.actors.bridges.user_code import is_async
from cellkeep.actors.cells.method import Method
from cellkeep.actors.middleware.budget import Budget
from cellkeep.actors.middleware.hooks import as_middleware
from cellkeep.actors.models.model import Model
from cellkeep.actors.models.names import check_model
from cellkeep.actors.models.output import schema_of
from cellkeep.actors.runtime.session.message_cache import Bounds
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.mcp import MCPServer
from cellkeep.actors.tools.tool import (
    Approval,
    Handoff,
    Tool,
    check_name,
    handoff_of,
    sub_agent_of,
    tool,
)
from cellkeep.actors.workflows.context import RunContext
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.records import TurnResult

Hook = Callable[[TurnResult], object]


@attrs.frozen(kw_only=True)
class Hooks:
    """One is called after a run's closing commit. Each may be plain or async.

    A hook that raises or is cut off is called again, so use `result.run_id` as its idempotency key.
    """

    on_complete: Hook | None = None
    on_fail: Hook | None = None
    on_interrupt: Hook | None = None
    on_suspend: Hook | None = None
    on_superseded: Hook | None = None


@attrs.frozen
class OwnDriver:
    """As an agent's `run`, it stands for a driver that is neither the loop nor a workflow."""

    drive: Callable[[Port], Awaitable[None]]

    async def __call__(self, ctx: RunContext, input: str) -> None:
        raise InvalidRequestError("This agent runs only in a session, or through as_tool().")


def _as_tools(tools: Iterable[MCPServer | Callable[..., Any]]) -> tuple[Tool | MCPServer, ...]:
    if not isinstance(tools, Iterable):
        raise InvalidRequestError(f"tools must be a list, as in tools=[...], not {tools!r}.")
    given = tuple(tools)
    for item in given:
        if isinstance(item, Agent | Method):
            raise InvalidRequestError(f"{item!r} is not a tool. Use its as_tool().")
        if not (callable(item) or isinstance(item, MCPServer)):
            raise InvalidRequestError(f"{item!r} is not a tool.")
    return tuple(item if isinstance(item, Tool | MCPServer) else tool(item) for item in given)


@attrs.frozen(eq=False, repr=False)
class Agent:
    """A model with instructions and tools, or a workflow, which has a `run` function instead.

    name: letters, digits, `_` and `-`. Sessions remember it, so keep it the same.
    model: a `Model`, or "openai:NAME", "openai-responses:NAME", "anthropic:NAME" or "demo".
    instructions: text, or a plain or async function from the session's state to text.
    tools: tools, bare functions, `MCPServer`s, and what `as_tool()` and `as_handoff()` make.
    description: what a parent's model is told about this agent, if it is a sub-agent.
    output: a type that the final reply must be the JSON of.
    output_retries: how often the model is asked again if its reply does not fit that type.
    hooks: functions to call when a run ends.
    max_steps: the most model calls in one turn.
    model_retries: how often a failed model request is repeated; `None` never gives up.
    history_messages, history_chars: bounds on the earlier exchanges that the model sees.
    client_tools: which tools a caller may offer for its turn: `True` for any, or their names.
    run: an async function of a `RunContext` and the input, which may call `tools` itself.
    middleware: objects with `on_input`, `around_model` or `around_tool`. The first is outermost.
    asyncio: `run` and its steps are written for asyncio rather than trio.
    """

    name: str
    model: Model | str | None = None
    instructions: str | Callable[[Any], str | Awaitable[str]] = ""
    tools: tuple[Tool | MCPServer, ...] = attrs.field(default=(), converter=_as_tools)
    description: str = attrs.field(default="", kw_only=True)
    run: Callable[[RunContext, str], Awaitable[Any]] | None = attrs.field(
        default=None, kw_only=True
    )
    output: Any = attrs.field(default=None, kw_only=True)
    hooks: Hooks | None = attrs.field(default=None, kw_only=True)
    middleware: tuple[object, ...] = attrs.field(default=(), kw_only=True, converter=as_middleware)
    max_steps: int = attrs.field(default=50, kw_only=True)
    model_retries: int | None = attrs.field(default=5, kw_only=True)
    output_retries: int = attrs.field(default=2, kw_only=True)
    history_messages: int = attrs.field(default=200, kw_only=True)
    history_chars: int = attrs.field(default=400_000, kw_only=True)
    client_tools: bool | Collection[str] = attrs.field(default=False, kw_only=True)
    asyncio: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_name("agent", self.name)
        if problem := self._problem():
            raise InvalidRequestError(f"The agent {self.name!r} {problem}.")
        if self.model is not None:
            check_model(self.model)

    @property
    def _own_tools(self) -> list[Tool]:
        return [each for each in self.tools if isinstance(each, Tool)]

    @property
    def _handoffs(self) -> list[Handoff]:
        return list(filter(None, map(handoff_of, self._own_tools)))

    @property
    def _history_bounds(self) -> Bounds:
        return Bounds(self.history_messages, self.history_chars)

    def _allows_client_tool(self, name: str) -> bool:
        allowed = self.client_tools
        return allowed if isinstance(allowed, bool) else name in allowed

    def _problem(self) -> str | None:
        if (self.model is None) == (self.run is None):
            return "needs either a model or a run function"
        if self.run is not None and not is_async(self.run):
            return "needs its run to be an async function"
        if self.asyncio and self.run is None:
            return "has no run function to run on asyncio. Mark each tool with @tool(asyncio=True)"
        if isinstance(self.client_tools, str) or not isinstance(
            self.client_tools, bool | Collection
        ):
            return "needs client_tools to be True, False or a list of names"
        if self.run is not None and self._handoffs:
            return "has no model, so it cannot hand its session on. Call the other agent as a tool"
        for each in self.middleware if self.run is not None else ():
            applies = hasattr(each, "on_input") or hasattr(each, "around_tool")
            if not (applies or isinstance(each, Budget)):
                return f"has no model, so its middleware {type(each).__name__} would never run"
        names = [each.name for each in self._own_tools]
        if len(set(names)) < len(names):
            return f"has two tools named {max(names, key=names.count)!r}"
        for name in ("max_steps", "history_messages", "history_chars"):
            if not (isinstance(value := getattr(self, name), int) and value > 0):
                return f"needs {name} to be a positive whole number, not {value!r}"
        try:
            schema_of(self.output or Any)
        except TypeError as error:
            return f"has an output type that JSON cannot hold: {error}"
        return None

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    def as_tool(self, *, approval: Approval = False, deadline: float | None = None) -> Tool:
        """The agent as a sub-agent. Each call runs in a session of its own."""

        def delegate(input: Annotated[str, Meta(min_length=1)]) -> None:
            raise InvalidRequestError("A sub-agent runs only inside its parent's run.")

        description = self.description or f"Hand a task to the {self.name} agent."
        made = tool(name=self.name, description=description, approval=approval, deadline=deadline)
        return attrs.evolve(made(delegate), child=self)

    def as_handoff(
        self,
        *,
        description: str | None = None,
        approval: Approval = False,
        may_return: bool = False,
    ) -> Tool:
        """A tool that gives the session to this agent, for the rest of the turn and for later ones.

        description: what the model is told. By default it has this agent's own description.
        may_return: this agent gets a tool that gives the session back.
        """

        if may_return and self.model is None:
            raise InvalidRequestError(
                f"{self.name} is a workflow or a framework's agent, and cannot give a session back."
            )

        async def hand_off() -> str:
            return f"The conversation is now with the {self.name} agent."

        usual = f"Hand the conversation to the {self.name} agent. {self.description}".strip()
        made = tool(
            name=f"transfer_to_{self.name}"[:64],
            description=description or usual,
            approval=approval,
            on_crash="rerun",
        )
        return attrs.evolve(made(hand_off), handoff=Handoff(self, may_return))


def register(agents: Iterable[Agent]) -> dict[str, Agent]:
    """The agents by name, with their sub-agents and those that they hand to."""
    if not isinstance(agents, Iterable):
        raise InvalidRequestError(f"agents must be a list, as in agents=[...], not {agents!r}.")
    found: dict[str, Agent] = {}
    pending = list(agents)
    for agent in pending:
        if not isinstance(agent, Agent):
            raise InvalidRequestError(f"{agent!r} is not an Agent.")
        if agent.name not in found:
            found[agent.name] = agent
            pending += filter(None, map(sub_agent_of, agent._own_tools))
            pending += [each.agent for each in agent._handoffs]
        elif found[agent.name] is not agent:
            raise InvalidRequestError(f"Two different agents are named {agent.name!r}.")
    return found
