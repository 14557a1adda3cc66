"""Turning an agent into what the kernel knows: a driver."""

import functools
from collections.abc import Awaitable, Callable, Mapping

from cellkeep.actors.agents.agent import Agent, Hook, OwnDriver
from cellkeep.actors.agents.loop import run_loop
from cellkeep.actors.agents.toolbox import gather_tools
from cellkeep.actors.bridges import user_code
from cellkeep.actors.middleware.budget import budgets_in, meter_for
from cellkeep.actors.middleware.hooks import hooks_for
from cellkeep.actors.middleware.inputs import screen
from cellkeep.actors.models.names import resolve_model
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.session.port import Driver, Port
from cellkeep.actors.workflows.driver import CustomRun
from cellkeep.store_sqlite.values.records import TurnResult

_HOOK_BY_STATUS = {
    "completed": "on_complete",
    "failed": "on_fail",
    "interrupted": "on_interrupt",
    "suspended": "on_suspend",
    "superseded": "on_superseded",
}


def driver_for(agent: Agent, agents: Mapping[str, Agent]) -> Driver:
    work = _work_of(agent, agents)

    async def drive(port: Port) -> None:
        port.middleware, run = agent.middleware, port.run
        if givers := [agents[name] for name in run.handed_from if name in agents]:
            binding = [each for giver in givers for each in budgets_in(giver.middleware)]
            port.middleware = (*binding, *agent.middleware)
        if port.middleware or run.parent:
            port.meter = meter_for(port.kernel, port.session_id, run, port.middleware)
        try:
            with user_code.contained():
                await work(port)
        finally:
            if port.meter is not None:
                port.meter.close()

    hooks = {
        status: functools.partial(_call_hook, name, hook)
        for status, name in _HOOK_BY_STATUS.items()
        if (hook := getattr(agent.hooks, name, None)) is not None
    }
    on_input = hooks_for("on_input", agent.middleware)
    screening = functools.partial(screen, agent.middleware) if on_input else None
    return Driver(drive, hooks, screening, is_a_loop=agent.run is None)


def _work_of(agent: Agent, agents: Mapping[str, Agent]) -> Callable[[Port], Awaitable[None]]:
    if isinstance(agent.run, OwnDriver):
        return agent.run.drive
    if agent.run is not None:
        tools = functools.partial(gather_tools, agent)
        own, bounds = {each.name: each for each in agent._own_tools}, agent._history_bounds
        return CustomRun(agent.run, agent.output, bounds, own, tools, agent.asyncio).drive
    assert agent.model is not None
    return functools.partial(run_loop, agent, agents, resolve_model(agent.model))


async def _call_hook(name: str, hook: Hook, kernel: Kernel, result: TurnResult) -> None:
    await user_code.call(kernel, result.session_id, name, functools.partial(hook, result))
