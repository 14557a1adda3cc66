"""All the calls of one message: storing them, running them side by side, and waiting."""

import operator
from collections.abc import Mapping

import trio
from msgspec.structs import replace

from cellkeep.actors.middleware import budget
from cellkeep.actors.middleware.around_tool import wraps_tools
from cellkeep.actors.models.conversation import with_other_calls
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.artifact_tool import read_artifact
from cellkeep.actors.tools.single_call import call_tool
from cellkeep.actors.tools.tool import Tool, plan_call
from cellkeep.store_sqlite.rules.runs import run_writes
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.store_sqlite.values.records import Message, ToolCall, failure_of
from cellkeep.store_sqlite.values.session_ids import child_id
from cellkeep.store_sqlite.values.stored import NewInput, OpenCall, Plan, Written

# A step with more calls than this takes turns with the other sessions.
_FEW_CALLS = 16


async def run_calls(port: Port, tools: Mapping[str, Tool], written: Written) -> bool:
    """Store a message, and see its calls through. `False` means that the run is now suspended."""
    plans: list[Plan] = []
    made: list[ToolCall] = []
    for asked in written.message.tool_calls:
        call, plan = await plan_for(port, tools, asked)
        if plan.handoff and any(each.handoff for each in plans):
            plan = Plan(refusal="Only one agent can take over, and you have named another first.")
        made.append(call)
        plans.append(plan)
        if len(plans) % _FEW_CALLS == 0:
            await trio.lowlevel.checkpoint()
    if any(map(operator.is_not, made, written.message.tool_calls)):
        written = replace(written, message=with_other_calls(written.message, made))
    commit = port.commit if len(plans) <= _FEW_CALLS else port.commit_large
    calls = await commit(run_writes.record_calls, written, plans)
    started = [call for call in calls if call.stage == "started"]
    await _run_side_by_side(port, tools, started)
    is_done = len(started) == len(calls) and not any(call.plan.is_wrapped for call in calls)
    return is_done or await finish_calls(port, tools)


async def finish_calls(port: Port, tools: Mapping[str, Tool]) -> bool:
    """See the open calls through, as after a wait or a crash. It returns as `run_calls` does."""
    while calls := await port.commit(run_writes.advance):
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


async def plan_for(port: Port, tools: Mapping[str, Tool], call: ToolCall) -> tuple[ToolCall, Plan]:
    """The call as it is to be stored, and how it is to be handled."""
    if call.name not in tools:
        known = ", ".join(name for name, tool in tools.items() if tool is not read_artifact)
        refusal = f"There is no tool {call.name!r}. The tools are: {known or 'none'}."
        return call, Plan(refusal=refusal)
    plan = await plan_call(tools[call.name], call.arguments)
    deepest = port.kernel.limits.child_depth
    if plan.child and port.run.parent and port.run.parent.depth >= deepest:
        refusal = f"Sub-agents can be nested only {deepest} deep. Do this yourself."
        return call, Plan(refusal=refusal)
    if plan.child:
        accounts = () if port.meter is None else tuple(await port.meter.accounts())
        plan = replace(plan, budget=await budget.for_sub_agents(port), accounts=accounts)
    if (plan.child or plan.client or plan.is_method) and wraps_tools(port):
        plan = replace(plan, is_wrapped=True)
    if plan.child in port.kernel.screener.agents:
        return await _screened(port, call, plan)
    return call, plan


async def _screened(port: Port, call: ToolCall, plan: Plan) -> tuple[ToolCall, Plan]:
    """The sub-agent's middleware sees its input now, or the parent would keep what it takes out."""
    run, key = port.run, codec.digest(port.session_id, port.kernel.platform.new_id())
    given = NewInput(
        session_id=child_id(port.session_id, key),
        agent=plan.child or "",
        messages=(Message(id="", role="user", text=call.arguments["input"]),),
        parent=port.session_id,
        caller=run.caller,
        claims=run.claims,
        context=run.context,
    )
    try:
        screened = await port.kernel.screener.screen(given)
    except CellkeepError as error:
        said = failure_of(error).for_everyone(run.id)
        refusal = f"The sub-agent could not start: {said.type}: {said.message}"
        return call.replace(arguments={"input": "[refused]"}), Plan(refusal=refusal)
    return call.replace(arguments={"input": screened.text}), replace(
        plan, key=key, screened=screened
    )
