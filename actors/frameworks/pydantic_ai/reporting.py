"""The capability that passes an agent's replies, results and deferred calls to its session.

It sees them after the agent's own hooks have had their say, and so as the model will see them.
"""

from collections.abc import Callable
from typing import Any

import pydantic_ai as ai
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering

from cellkeep.actors.frameworks.mirror import Said
from cellkeep.actors.frameworks.pydantic_ai import messages
from cellkeep.actors.frameworks.pydantic_ai.units import Units
from cellkeep.actors.frameworks.questions import Kind
from cellkeep.actors.frameworks.replayed_run import ReplayedRun
from cellkeep.store_sqlite.rules.transcript.framework_history import Row
from cellkeep.store_sqlite.values.stored import CallEnding


class WaitsForAnswers(BaseException):
    """It unwinds the agent's run. It is no `Exception`, so that no error hook takes it for one."""


class Reporting(AbstractCapability[Any]):
    def __init__(
        self, run: ReplayedRun, units: Units, history_row: Callable[[list[ai.ModelMessage]], Row]
    ) -> None:
        self._run, self._units, self._history_row = run, units, history_row

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def before_node_run(self, ctx: ai.RunContext[Any], *, node: Any) -> Any:
        key, drafts = self._units.message_key(ctx), self._units.drafts
        if isinstance(node, ai.CallToolsNode) and key not in self._run.past.said:
            self._run.past.said.add(key)
            said = messages.said_by(node.model_response, key, drafts.pop() if drafts else None)
            self._run.link.post(self._store, said, self._history_row(ctx.messages))
        return node

    async def on_event(self, ctx: ai.RunContext[Any], *, event: ai.AgentStreamEvent) -> None:
        if isinstance(event, ai.FunctionToolResultEvent | ai.OutputToolResultEvent):
            key = self._units.call_key(ctx, event.part.tool_call_id)
            outcome, result = messages.ending_of(event.part)
            outcome = "unknown" if key in self._units.cut_off else outcome
            self._run.link.post(self._run.mirror.end_call, key, outcome, result)

    async def handle_deferred_tool_calls(
        self, ctx: ai.RunContext[Any], *, requests: ai.DeferredToolRequests
    ) -> ai.DeferredToolResults:
        approvals = {c.tool_call_id: self._answer(ctx, c, "approval") for c in requests.approvals}
        calls = {c.tool_call_id: self._answer(ctx, c, "client_tool") for c in requests.calls}
        if None in (*approvals.values(), *calls.values()):
            raise WaitsForAnswers
        return ai.DeferredToolResults(
            approvals={
                id: answer.outcome == "ok" or ai.ToolDenied(str(answer.result))
                for id, answer in approvals.items()
                if answer is not None
            },
            calls={
                id: answer.result if answer.outcome == "ok" else ai.ToolFailed(str(answer.result))
                for id, answer in calls.items()
                if answer is not None
            },
        )

    async def wrap_tool_execute(
        self, ctx: ai.RunContext[Any], *, call: ai.ToolCallPart, args: Any, handler: Any, **_: Any
    ) -> Any:
        """Pydantic AI does not ask again about a call that was approved and then deferred."""
        try:
            return await handler(args)
        except ai.CallDeferred:
            answer = self._answer(ctx, call, "client_tool") if ctx.tool_call_approved else None
            if answer is None:
                raise
        if answer.outcome != "ok":
            raise ai.ToolFailed(str(answer.result))
        return answer.result

    async def wrap_output_process(
        self, ctx: ai.RunContext[Any], *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        name = (output_context.function_name or "output") if output_context.has_function else None
        return await self._units.process_output(ctx, name, output, handler)

    def _answer(
        self, ctx: ai.RunContext[Any], call: ai.ToolCallPart, kind: Kind
    ) -> CallEnding | None:
        path = self._run.path(f"{kind} {ctx.run_step} {call.tool_call_id}")
        key = self._units.call_key(ctx, call.tool_call_id)
        return self._run.answer(path, key, kind, call.tool_name, call.args)

    def _store(self, said: Said, history: Row) -> None:
        self._run.mirror.say(said)
        self._run.link.stage_rows([history])
