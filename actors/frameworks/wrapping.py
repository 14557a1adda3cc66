"""Making an `Agent` of another framework's agent."""

import functools
import importlib.metadata
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cellkeep.actors.agents.agent import Agent, Hooks, OwnDriver
from cellkeep.actors.extras import require
from cellkeep.actors.frameworks.framework_run import CrashPolicy, FrameworkRun, Made
from cellkeep.actors.middleware.budget import Budget
from cellkeep.actors.middleware.hooks import as_middleware
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.tool import OnCrash
from cellkeep.store_sqlite.values.errors import InvalidRequestError

# The oldest version that is supported, and the first that is not. pyproject.toml says the same.
SUPPORTED = {
    "pydantic-ai-slim": ("2.82", "3"),
    "langgraph": ("1.3", "2"),
    "openai-agents": ("0.30", "0.31"),
}


def from_pydantic_ai(
    agent: Any,
    *,
    name: str | None = None,
    description: str | None = None,
    deps: Any = None,
    usage_limits: Any = None,
    on_crash: OnCrash | Mapping[str, OnCrash] = "report",
    middleware: Iterable[object] = (),
    hooks: Hooks | None = None,
) -> Agent:
    """Give a `pydantic_ai.Agent` durable sessions. The agent itself is not changed.

    name, description: as on an `Agent`. By default they are the agent's own.
    deps: the agent's dependencies, or a plain or async function that makes them for each run from
        a `TurnContext`. By default they are the runtime's `deps`.
    usage_limits: a `pydantic_ai.UsageLimits` for each turn.
    on_crash: "rerun" if tools are safe to run again after a crash cut them off, or a dict that
        says so for each tool by name.
    middleware: only `on_input` and `Budget`, since the framework calls its own model and tools.

    Raises `InvalidRequestError` if Pydantic AI is missing or its version is not supported.
    """
    _require("pydantic_ai", "pydantic-ai-slim", "pydantic-ai")
    from cellkeep.actors.frameworks.pydantic_ai.agent_run import AgentRun, Settings

    settings = Settings(agent, Made("deps", deps), usage_limits, CrashPolicy(on_crash))
    description = (agent.render_description() or "") if description is None else description
    run = functools.partial(AgentRun, settings)
    return _as_agent(run, name or agent.name, description, middleware, hooks)


def from_langgraph(
    graph: Any,
    *,
    name: str | None = None,
    description: str = "",
    context: Any = None,
    input: Callable[[str], Any] | None = None,
    output: Callable[[Any], Any] | None = None,
    users_answer_interrupts: bool = False,
    on_crash: OnCrash | Mapping[str, OnCrash] = "report",
    middleware: Iterable[object] = (),
    hooks: Hooks | None = None,
) -> Agent:
    """Give a compiled LangGraph graph durable sessions. The graph itself is not changed.

    name, description: as on an `Agent`. By default the name is the graph's own.
    context: the graph's runtime context, or a plain or async function that makes it for each run
        from a `TurnContext`.
    input: a function from the turn's text to the graph's input. A graph whose state has
        `messages` needs none.
    output: a function from the graph's final state to the turn's `output`.
    users_answer_interrupts: whether a token without the scope "approve" may give the `result` of
        an `interrupt()`. Set it only if no such question guards an action.
    on_crash, middleware: as for `from_pydantic_ai`.

    Raises `InvalidRequestError` if LangGraph is missing or its version is not supported.
    """
    _require("langgraph.graph", "langgraph", "langgraph")
    from cellkeep.actors.frameworks.langgraph.graph_run import GraphRun
    from cellkeep.actors.frameworks.langgraph.settings import Settings

    settings = Settings(
        graph,
        Made("context", context),
        input,
        output,
        CrashPolicy(on_crash),
        users_answer_interrupts,
    )
    run = functools.partial(GraphRun, settings)
    return _as_agent(run, name or graph.name, description, middleware, hooks)


def from_openai_agents(
    agent: Any,
    *,
    name: str | None = None,
    description: str | None = None,
    context: Any = None,
    run_config: Any = None,
    max_turns: int | None = 10,
    on_crash: OnCrash | Mapping[str, OnCrash] = "report",
    middleware: Iterable[object] = (),
    hooks: Hooks | None = None,
) -> Agent:
    """Give an agent of the OpenAI Agents SDK durable sessions. The agent itself is not changed.

    name, description: as on an `Agent`. By default they are the agent's own, with `_` for spaces.
    context: the run's context, or a plain or async function that makes it for each run from a
        `TurnContext`. By default it is the runtime's `deps`.
    run_config, max_turns: as for the SDK's `Runner.run`.
    on_crash, middleware: as for `from_pydantic_ai`.

    Raises `InvalidRequestError` if the SDK is missing or its version is not supported.
    """
    _require("agents.run", "openai-agents", "openai-agents")
    from cellkeep.actors.frameworks.openai_agents.agent_run import AgentRun, Settings

    settings = Settings(
        agent, Made("context", context), run_config, max_turns, CrashPolicy(on_crash)
    )
    description = (agent.handoff_description or "") if description is None else description
    run = functools.partial(AgentRun, settings)
    return _as_agent(run, name or "_".join(agent.name.split()), description, middleware, hooks)


def _as_agent(
    make_run: Callable[[Port], FrameworkRun],
    name: str | None,
    description: str,
    middleware: Iterable[object],
    hooks: Hooks | None,
) -> Agent:
    if name is None:
        raise InvalidRequestError("The agent has no name. Give it one, as in name='support'.")
    for each in (middleware := as_middleware(middleware)):
        wraps = hasattr(each, "around_model") or hasattr(each, "around_tool")
        if wraps and not isinstance(each, Budget):
            raise InvalidRequestError(
                f"The middleware {type(each).__name__} would never run, since the framework calls"
                " its own model and tools. Only on_input and Budget work here. Use the framework's"
                " own hooks."
            )
    run = OwnDriver(lambda port: make_run(port).drive())
    return Agent(name, run=run, description=description, middleware=middleware, hooks=hooks)


def _require(module: str, package: str, extra: str) -> None:
    require(module, extra)
    installed, (oldest, too_new) = importlib.metadata.version(package), SUPPORTED[package]
    if not _numbers(oldest) <= _numbers(installed) < _numbers(too_new):
        raise InvalidRequestError(
            f"{package} {installed} is installed, and cellkeep supports {oldest} and later, before"
            f" {too_new}. Run: pip install '{package}>={oldest},<{too_new}'",
            cause="unsupported_version",
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
