"""All the tools that one run may call."""

from collections.abc import Mapping, Sequence

from cellkeep.actors.agents.agent import Agent
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.artifact_tool import read_artifact
from cellkeep.actors.tools.tool import Tool, client_tool
from cellkeep.store_sqlite.values.errors import RunFailedError


async def gather_tools(agent: Agent, port: Port) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for source in agent.tools:
        for tool in [source] if isinstance(source, Tool) else await source._tools(port):
            if tools.setdefault(tool.name, tool) is not tool:
                raise RunFailedError(
                    f"Two tools are named {tool.name!r}. Give the server a prefix."
                )
    tools = {read_artifact.name: read_artifact} | tools
    for offered in port.run.client_tools:
        # A caller's tool never takes the place of one of the agent's.
        if agent._allows_client_tool(offered["name"]):
            tools.setdefault(offered["name"], client_tool(**offered))
    return tools


def ways_back(agent: Agent, agents: Mapping[str, Agent], givers: Sequence[str]) -> dict[str, Tool]:
    giver = agents.get(givers[-1])
    if giver and any(each.agent is agent and each.may_return for each in giver._handoffs):
        return {(back := giver.as_handoff()).name: back}
    return {}
