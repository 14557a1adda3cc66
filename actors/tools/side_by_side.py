"""All the calls of one message: storing them, running them side by side, and waiting."""

from collections.abc import Mapping

import trio
from msgspec.structs import replace

from cellkeep.actors.middleware import budget
from cellkeep.actors.middleware.around_tool import wraps_tools
from cellkeep.actors.runtime.port import Port
from cellkeep.actors.tools.artifact_tool import read_artifact
from cellkeep.actors.tools.calls import call_tool
from cellkeep.actors.tools.tool import Tool, plan_call
from cellkeep.store_sqlite.rules import steps
from cellkeep.store_sqlite.values.records import ToolCall
from cellkeep.store_sqlite.values.stored import OpenCall, Plan, Written

# A step with more calls than this takes turns with the other sessions.
_FEW_CALLS = 16


async def run_calls(port: Port, tools: Mapping[str, Tool], written: Written) -> bool:
    """Store a message, and see its calls through. `False` means that the run is now suspended."""
    plans: list[Plan] = []
    for made in written.message.tool_calls:
        plans.append(await plan_for(port, tools, made))
        if len(plans) % _FEW_CALLS == 0:
            await trio.lowlevel.checkpoint()
    commit = port.commit if len(plans) <= _FEW_CALLS else port.commit_large
    calls = await commit(steps.record_calls, written, plans)
    started = [call for call in calls if call.stage == "started"]
    await _run_side_by_side(port, tools, started)
    is_done = len(started) == len(calls) and not any(call.plan.is_wrapped for call in calls)
    return is_done or await finish_calls(port, tools)


async def finish_calls(port: Port, tools: Mapping[str, Tool]) -> bool:
    """See the open calls through, as after a wait or a crash. It returns as `run_calls` does."""
    while calls := await port.commit(steps.advance):
        await _run_side_by_side(port, tools, calls)
    return calls is not None


async def _run_side_by_side(port: Port, tools: Mapping[str, Tool], calls: list[OpenCall]) -> None:
    failures: list[Exception] = []

    async def run(call: OpenCall) -> None:
        # It fails the run only when the other calls have ended, so that none is cut off.
        if (failure := await call_tool(port, tools.get(call.name), call)) is not None:
            failures.append(failure)

    if len(calls) == 1:
        await run(calls[0])
    else:
        async with trio.open_nursery() as nursery:
            for call in calls:
                nursery.start_soon(run, call)
                if len(calls) > _FEW_CALLS:
                    await trio.lowlevel.checkpoint()
    if failures:
        raise failures[0]


async def plan_for(port: Port, tools: Mapping[str, Tool], call: ToolCall) -> Plan:
    if call.name not in tools:
        known = ", ".join(name for name, tool in tools.items() if tool is not read_artifact)
        return Plan(refusal=f"There is no tool {call.name!r}. The tools are: {known or 'none'}.")
    plan = await plan_call(tools[call.name], call.arguments)
    deepest = port.kernel.limits.child_depth
    if plan.child and port.run.parent and port.run.parent.depth >= deepest:
        return Plan(refusal=f"Sub-agents can be nested only {deepest} deep. Do this yourself.")
    if plan.child:
        plan = replace(plan, budget=await budget.for_sub_agents(port))
    is_run_elsewhere = plan.child or plan.client or plan.is_method
    return replace(plan, is_wrapped=True) if is_run_elsewhere and wraps_tools(port) else plan
