"""The driver for the built-in loop: call the model, store its message, run its calls, repeat."""

from collections.abc import Mapping

from cellkeep.actors.agents.agent import Agent
from cellkeep.actors.agents.toolbox import gather_tools, ways_back
from cellkeep.actors.middleware.around_model import call_model
from cellkeep.actors.models import output
from cellkeep.actors.models.model import Model
from cellkeep.actors.models.model_step import ModelCall
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.artifact_tool import read_artifact
from cellkeep.actors.tools.parallel_calls import finish_calls, run_calls
from cellkeep.store_sqlite.rules.runs import run_writes, steering
from cellkeep.store_sqlite.rules.waits import journal
from cellkeep.store_sqlite.values.errors import RunFailedError
from cellkeep.store_sqlite.values.records import Message, failure_of


async def run_loop(agent: Agent, agents: Mapping[str, Agent], model: Model, port: Port) -> None:
    tools = await gather_tools(agent, port)
    if port.run.handed_from:
        tools = ways_back(agent, agents, port.run.handed_from) | tools
    if port.run.continues is not None:
        await port.read(journal.check_is_no_workflow_s)
        if not await finish_calls(port, tools):
            return
    corrections_left = agent.output_retries
    model_call = ModelCall(
        model=model,
        instructions=agent.instructions,
        tools=tuple(tool.spec for tool in tools.values()),
        artifact_reader=read_artifact.spec,
        output=agent.output,
        bounds=agent._history_bounds,
        retries=agent.model_retries,
    )
    while True:
        if (run := port.check_fence()).hands_to is not None:
            await port.commit(steering.hand_off)
            return
        if port.view.has_queued_input and await port.commit(steering.land):
            return
        if run.steps >= agent.max_steps:
            raise RunFailedError(
                f"The turn reached its limit of {agent.max_steps} steps. Retry it, or raise"
                " max_steps.",
                cause="step_limit",
            )
        answer, offered = await call_model(port, model_call)
        written, unfinished = answer.written, answer.unfinished
        message = written.message
        # Text that breaks off is still an answer, but half of a typed output is not.
        is_answer = message.text.strip() and not message.tool_calls and agent.output is None
        if unfinished is not None and not is_answer:
            if not await port.commit(run_writes.record_unfinished, written, failure_of(unfinished)):
                return
            continue
        if message.tool_calls:
            allowed = tools if offered is None else {n: tools[n] for n in tools if n in offered}
            if not await run_calls(port, allowed, written):
                return
            continue
        try:
            value = None if agent.output is None else output.read(message.text, agent.output)
        except RunFailedError as mismatch:
            text = f"{mismatch.message} Reply again, with only the JSON."
            correction = Message(
                id=port.kernel.platform.new_id(), role="system", run_id=port.run.id, text=text
            )
            await port.commit(run_writes.record_correction, written, correction)
            if (corrections_left := corrections_left - 1) < 0:
                raise
        else:
            await port.commit(steering.complete_or_land, written, value)
            return
