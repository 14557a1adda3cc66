"""Turning an agent into what the kernel knows: a driver."""

import functools
from collections.abc import Awaitable, Callable

from cellkeep.actors import logs
from cellkeep.actors.agents.agent import Agent, Hooks, OwnDriver
from cellkeep.actors.agents.loop import run_loop
from cellkeep.actors.agents.toolbox import gather_tools
from cellkeep.actors.bridges import user_code
from cellkeep.actors.middleware.hooks import hooks_for
from cellkeep.actors.middleware.inputs import screen
from cellkeep.actors.models.names import resolve_model
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.port import Driver, Port
from cellkeep.actors.workflows.custom_run import CustomRun
from cellkeep.store_sqlite.values.records import TurnResult

_HOOK_BY_STATUS = {
    "completed": "on_complete",
    "failed": "on_fail",
    "interrupted": "on_interrupt",
    "suspended": "on_suspend",
    "superseded": "on_superseded",
}


def driver_for(agent: Agent) -> Driver:
    work = _work_of(agent)

    async def drive(port: Port) -> None:
        port.middleware = agent.middleware
        with user_code.contained():
            await work(port)

    on_closed = None if agent.hooks is None else functools.partial(_fire_hook, agent.hooks)
    on_input = hooks_for("on_input", agent.middleware)
    return Driver(drive, on_closed, functools.partial(screen, on_input) if on_input else None)


def _work_of(agent: Agent) -> Callable[[Port], Awaitable[None]]:
    if isinstance(agent.run, OwnDriver):
        return agent.run.drive
    if agent.run is not None:
        tools = functools.partial(gather_tools, agent)
        own, bounds = {each.name: each for each in agent._own_tools}, agent._history_bounds
        return CustomRun(agent.run, agent.output, bounds, own, tools, agent.asyncio).drive
    assert agent.model is not None
    return functools.partial(run_loop, agent, resolve_model(agent.model))


async def _fire_hook(hooks: Hooks, kernel: Kernel, result: TurnResult) -> None:
    name = _HOOK_BY_STATUS[result.status]
    if (hook := getattr(hooks, name)) is not None:
        try:
            await user_code.call(kernel, result.session_id, name, functools.partial(hook, result))
        except Exception:
            logs.about(result.session_id, result.run_id).exception("The hook %s raised.", name)
