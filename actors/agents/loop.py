"""The agent loop: call the model, commit its message, run its calls side by side, repeat."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import trio

from cellkeep.actors.agents import output
from cellkeep.actors.agents.tool_calls import run_call
from cellkeep.actors.agents.tools import Tool, plan_call
from cellkeep.actors.models.model import ModelRequest, Reply
from cellkeep.actors.sharing.artifact_tool import read_artifact
from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import ModelError, RunFailedError, RunSupersededError, describe
from cellkeep.store_sqlite.records import Message, ToolCall
from cellkeep.store_sqlite.rules import steps
from cellkeep.store_sqlite.stored import OpenCall, Plan

if TYPE_CHECKING:
    from cellkeep.actors.agents.run_task import RunTask

_LONGEST_BACKOFF = 30.0
_LONGEST_RETRY_AFTER = 300.0


async def run_loop(task: RunTask) -> None:
    agent = task.agent
    tools = await _gather_tools(task)
    corrections_left = agent.output_retries
    if task.run.continues is not None and not await _finish_step(task, tools):
        return
    while task.check().steps < agent.max_steps:
        reply = await _ask_model(task, tools)
        message = reply._message()
        if message.tool_calls:
            plans = [_plan(task, tools, call) for call in message.tool_calls]
            calls = await task.commit(steps.record_calls, message, reply._usage, plans)
            started = [call for call in calls if call.stage == "started"]
            await _run_side_by_side(task, tools, started)
            if len(started) < len(calls) and not await _finish_step(task, tools):
                return
            continue
        try:
            value = None if agent.output is None else output.read(message.text, agent.output)
        except RunFailedError as mismatch:
            text = f"{mismatch.message} Reply again, with only the JSON."
            correction = Message(
                id=task.host.platform.new_id(), role="system", run_id=task.run.id, text=text
            )
            await task.commit(steps.record_correction, message, reply._usage, correction)
            if (corrections_left := corrections_left - 1) < 0:
                raise
        else:
            await task.commit(steps.complete, message, reply._usage, value, steps.Effects())
            return
    raise RunFailedError(
        f"The turn reached its limit of {agent.max_steps} steps. Retry it, or raise max_steps.",
        cause="step_limit",
    )


async def _gather_tools(task: RunTask) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for source in task.agent.tools:
        for tool in [source] if isinstance(source, Tool) else await source._tools(task.host):
            if tools.setdefault(tool.name, tool) is not tool:
                raise RunFailedError(
                    f"Two tools are named {tool.name!r}. Give the server a prefix."
                )
    return {read_artifact.name: read_artifact} | tools


async def _finish_step(task: RunTask, tools: Mapping[str, Tool]) -> bool:
    """Run what is left of the step. `False` means that the run was suspended to wait."""
    while calls := await task.commit(steps.advance):
        await _run_side_by_side(task, tools, calls)
    return calls is not None


async def _run_side_by_side(
    task: RunTask, tools: Mapping[str, Tool], calls: list[OpenCall]
) -> None:
    if len(calls) == 1:
        await run_call(task, tools.get(calls[0].name), calls[0])
        return
    async with trio.open_nursery() as nursery:
        for call in calls:
            nursery.start_soon(run_call, task, tools.get(call.name), call)


def _plan(task: RunTask, tools: Mapping[str, Tool], call: ToolCall) -> Plan:
    if call.name not in tools:
        known = (
            ", ".join(name for name, tool in tools.items() if tool is not read_artifact) or "none"
        )
        return Plan(refusal=f"There is no tool {call.name!r}. The tools are: {known}.")
    plan = plan_call(tools[call.name], call.arguments)
    deepest = task.host.limits.child_depth
    if plan.child and task.run.parent and task.run.parent.depth >= deepest:
        return Plan(refusal=f"Sub-agents can be nested only {deepest} deep. Do this yourself.")
    return plan


async def _ask_model(task: RunTask, tools: Mapping[str, Tool]) -> Reply:
    agent = task.agent
    assert agent.model is not None
    assert not isinstance(agent.model, str)
    messages = await task.window()
    hidden = None if any(message.artifact_id for message in messages) else read_artifact
    request = ModelRequest(
        instructions=_instructions(task),
        messages=messages,
        tools=tuple(tool.spec for tool in tools.values() if tool is not hidden),
        session_id=task.actor.session_id,
        host=task.host,
    )
    reply = task.new_reply()
    for failures in itertools.count():
        try:
            await agent.model.generate(request, reply)
            break
        except Exception as raised:
            error = _as_model_error(raised)
        exhausted = agent.model_retries is not None and failures >= agent.model_retries
        if exhausted or not error.retryable:
            raise error
        reply._take_back()
        backoff = min(_LONGEST_BACKOFF, 0.5 * 2 ** min(failures, 10))
        asked = min(error.details.get("retry_after") or 0, _LONGEST_RETRY_AFTER)
        delay = max(asked, backoff * (0.75 + task.host.platform.jitter() / 2))
        task.log.warning("The model failed; asking again in %.1f s. %s", delay, error)
        await trio.sleep(delay)
    return reply


def _as_model_error(error: Exception) -> ModelError:
    if isinstance(error, RunSupersededError):
        raise error
    if isinstance(error, ModelError):
        return error
    passing = isinstance(error, ConnectionError | TimeoutError)
    return ModelError(f"The model raised {describe(error)}", cause="exception", retryable=passing)


def _instructions(task: RunTask) -> str:
    agent = task.agent
    text = agent.instructions
    if callable(text):
        text = text(codec.decode(task.actor.view.state_json))
    if agent.output is not None:
        text = f"{text}\n\n{output.instructions_for(agent.output)}".lstrip()
    return str(codec.repair(text))
