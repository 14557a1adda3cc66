"""Copies of the user's agents, whose tools, handoffs, guardrails and hooks are recorded."""

import copy
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import agents

from cellkeep.actors.awaiting import resolved
from cellkeep.actors.frameworks.framework_run import CrashPolicy
from cellkeep.actors.frameworks.json_values import as_json
from cellkeep.actors.frameworks.openai_agents import items
from cellkeep.actors.frameworks.openai_agents.delegates import Delegates
from cellkeep.actors.frameworks.openai_agents.replies import Replies, in_a_tool
from cellkeep.actors.frameworks.openai_agents.route import target_of
from cellkeep.actors.frameworks.replayed_run import STARTED, ReplayedRun
from cellkeep.actors.tools.invoking import CUT_OFF_BY_A_RESTART
from cellkeep.actors.workflows import errors
from cellkeep.store_sqlite.rules.runs.repeats import TOOL_CUT_OFF
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError, InvalidRequestError, RunFailedError
from cellkeep.store_sqlite.values.user import user_values

Agent: TypeAlias = agents.Agent[Any]

# The provider runs these, within a reply.
_HOSTED = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.HostedMCPTool,
    agents.ImageGenerationTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)
_HOOKS = [name for name in vars(agents.lifecycle.AgentHooksBase) if name.startswith("on_")]


def check_tools(tools: list[Any]) -> None:
    for tool in tools:
        if not isinstance(tool, (agents.FunctionTool, *_HOSTED)):
            raise InvalidRequestError(
                f"A {type(tool).__name__} cannot be recorded, so a crash would run it twice. Do its"
                " work in a function tool."
            )


class Copies:
    def __init__(
        self, run: ReplayedRun, replies: Replies, policy: CrashPolicy, is_resumed: bool
    ) -> None:
        self._run, self._replies, self._policy = run, replies, policy
        # The input has passed its guardrails, and the agent has started.
        self._is_resumed = is_resumed
        self._made: dict[int, tuple[Agent, Agent]] = {}
        # What a tool raised. The SDK puts an error of its own around that.
        self.raised: Exception | None = None

    def of(self, agent: Agent) -> Agent:
        if id(agent) in self._made:
            return self._made[id(agent)][1]
        copied = copy.copy(agent)
        self._made[id(agent)] = agent, copied
        if isinstance(agent.model, agents.Model):
            copied.model = self._replies.recording(agent.model)
        copied.input_guardrails = self.guardrails(agent.input_guardrails)
        copied.output_guardrails = self.guardrails(agent.output_guardrails)
        copied.hooks = agent.hooks and self._hooks(agent.hooks)
        copied.handoffs = [
            self._handoff(each) if isinstance(each, agents.Handoff) else self.of(each)
            for each in agent.handoffs
        ]
        copied.get_all_tools = functools.partial(self._tools_of, agent)
        copied.get_system_prompt = functools.partial(self._instructions_of, agent)
        return copied

    async def _instructions_of(self, agent: Agent, ctx: agents.RunContextWrapper[Any]) -> Any:
        """A reply that is replayed needs none, and a function that makes them may have effects."""
        return (
            None
            if self._replies.next_key in self._run.past.records
            else await agent.get_system_prompt(ctx)
        )

    def has_made(self, agent: Agent) -> bool:
        return any(agent is copied for _, copied in self._made.values())

    def path(self, name: str) -> str:
        """The path of the next unit of this name, in the newest step."""
        return self._run.path(f"{self._replies.step} {name}")

    # Tools.

    async def _tools_of(self, agent: Agent, ctx: agents.RunContextWrapper[Any]) -> list[Any]:
        """The list has the tools of MCP servers too."""
        (holder := copy.copy(agent)).tools = [self._switched(tool) for tool in agent.tools]
        check_tools(tools := await holder.get_all_tools(ctx))
        return [self._tool(t) if isinstance(t, agents.FunctionTool) else t for t in tools]

    def _switched(self, offered: Any) -> Any:
        """A tool or a handoff. A replay must be offered it wherever the first run was."""
        if not callable(ask := getattr(offered, "is_enabled", None)):
            return offered

        async def is_enabled(*arguments: Any) -> bool:
            name = offered.tool_name if isinstance(offered, agents.Handoff) else offered.name
            return await self._decided(self.path(f"is_enabled {name}"), lambda: ask(*arguments))

        (copied := copy.copy(offered)).is_enabled = is_enabled
        return copied

    async def _decided(self, path: str, decide: Callable[[], Any]) -> bool:
        if path not in (records := self._run.past.records):
            verdict = await resolved(decide())
            self._run.store(path, records.setdefault(path, {"is": bool(verdict)}))
        return bool(records[path]["is"])

    def _tool(self, tool: agents.FunctionTool) -> agents.FunctionTool:
        async def invoke(ctx: Any, arguments: str) -> Any:
            return await self._call(tool, ctx, arguments)

        async def needs_approval(ctx: Any, arguments: Any, call_id: str) -> bool:
            path = f"{self._replies.key_of(call_id)} needs approval"
            return await self._decided(path, lambda: tool.needs_approval(ctx, arguments, call_id))

        copied = copy.copy(tool)
        copied.on_invoke_tool = invoke
        copied.needs_approval = (
            needs_approval if callable(tool.needs_approval) else tool.needs_approval
        )
        copied.tool_input_guardrails = self.guardrails(tool.tool_input_guardrails)
        copied.tool_output_guardrails = self.guardrails(tool.tool_output_guardrails)
        return copied

    async def _call(self, tool: agents.FunctionTool, ctx: Any, arguments: str) -> Any:
        run, id = self._run, ctx.tool_call_id
        key = self._replies.key_of(id)
        record = run.past.records.get(path := f"{key} result")
        if record == STARTED and not self._policy.reruns(tool.name):
            run.store(path, record := {"was_cut_off": True})
        elif not isinstance(record, dict):
            run.link.post(run.mirror.start_call, key)
            await run.note_start(path)
            # The SDK's timeout cancels it, and then has a result of its own.
            self._replies.outcomes[id] = "unknown"
            run.store(path, record := await self._record_of(tool, ctx, arguments, path))
        run.deps.restore(path)
        if "raised" in record:
            self.raised = errors.load(record["raised"], path)
            raise self.raised
        result, outcome = CUT_OFF_BY_A_RESTART, "unknown"
        if "is" in record:
            result = user_values.load(record["is"], f"The result of {tool.name}")
            failed = agents.default_tool_error_function(ctx, RuntimeError())
            outcome = "error" if isinstance(result, str) and result == failed else "ok"
        self._replies.outcomes[id] = outcome  # type: ignore[assignment]
        if not tool.tool_output_guardrails:  # They may take the result's place.
            run.link.post(run.mirror.end_call, key, outcome, as_json(result, repr))
        return result

    async def _record_of(
        self, tool: agents.FunctionTool, ctx: Any, arguments: str, path: str
    ) -> dict[str, Any]:
        run, token = self._run, in_a_tool.set(True)
        limits = run.port.kernel.limits
        try:
            with Delegates(run, ctx).counted():
                result = await tool.on_invoke_tool(ctx, arguments)
        except Exception as error:
            run.port.work_log.failed("tool", ctx.tool_call_id, error)
            return {"raised": errors.dump(error, path, limits)[0]}
        finally:
            in_a_tool.reset(token)
        try:
            return {"is": user_values.dump(result, "", limits)[0]}
        except CellkeepError:
            return {"is": codec.repair(str(result))}  # That is all that the model would see of it.

    # Handoffs.

    def _handoff(self, handoff: agents.Handoff[Any, Any]) -> agents.Handoff[Any, Any]:
        async def invoke(ctx: Any, arguments: str) -> Agent:
            run, path = self._run, self.path(f"handoff {handoff.tool_name}")
            record = run.past.records.get(path)
            if record is None or (record == STARTED and self._policy.reruns(handoff.tool_name)):
                await run.note_start(path)
                target = await handoff.on_invoke_handoff(ctx, arguments)
                run.store(path, {})
            elif (target := await target_of(handoff)) is None:
                if not self._policy.reruns(handoff.tool_name):
                    raise RunFailedError(
                        f"To go on, the turn must call on_invoke_handoff of {handoff.tool_name}"
                        " again. If that is safe, pass"
                        f" on_crash={{{handoff.tool_name!r}: 'rerun'}}.",
                        cause=TOOL_CUT_OFF,
                    )
                target = await handoff.on_invoke_handoff(ctx, arguments)
            run.deps.restore(path)
            return self.of(target)

        (copied := copy.copy(handoff)).on_invoke_handoff = invoke
        return self._switched(copied)

    # Guardrails and hooks.

    def guardrails(self, guardrails: list[Any] | None) -> list[Any]:
        copies = []
        for number, each in enumerate(guardrails or ()):
            function = functools.partial(self._verdict, number, each)
            copied = dataclasses.replace(each, guardrail_function=function, name=each.get_name())
            if isinstance(copied, agents.InputGuardrail):
                copied.run_in_parallel = False  # Or a reply and its tools could get ahead of it.
            copies.append(copied)
        return copies

    async def _verdict(self, number: int, guardrail: Any, *arguments: Any) -> Any:
        if in_a_tool.get():
            return await resolved(guardrail.guardrail_function(*arguments))
        if isinstance(guardrail, agents.InputGuardrail):
            if self._is_resumed:
                return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)
            # Another agent may have answered the input with a handoff to this one.
            arguments = *arguments[:2], items.up_to_the_user_s_last(arguments[2])
        is_a_tool_s = len(arguments) == 1
        about = arguments[0].context.tool_call_id if is_a_tool_s else guardrail.get_name()
        run, path = self._run, self.path(f"{type(guardrail).__name__} {number} {about}")
        if (record := run.past.records.get(path)) is None:
            verdict = await resolved(guardrail.guardrail_function(*arguments))
            record = {"is": verdict.behavior if is_a_tool_s else bool(verdict.tripwire_triggered)}
            run.store(path, codec.copy(record))
        elif is_a_tool_s:
            verdict = agents.ToolGuardrailFunctionOutput(None, record["is"])
        else:
            verdict = agents.GuardrailFunctionOutput(None, record["is"])
        run.deps.restore(path)
        if isinstance(guardrail, agents.ToolInputGuardrail) and record["is"]["type"] != "allow":
            self._replies.outcomes[about] = "denied"
        return verdict

    def _hooks(self, hooks: Any) -> Any:
        copied = copy.copy(hooks)
        for name in _HOOKS:
            if getattr(type(hooks), name) is not getattr(agents.lifecycle.AgentHooksBase, name):
                setattr(copied, name, functools.partial(self._once, name, getattr(hooks, name)))
        return copied

    async def _once(self, name: str, hook: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        path = self.path(f"{name} {getattr(arguments[0], 'tool_call_id', '')}")
        has_started = self._is_resumed and (name, self._replies.step) == ("on_start", 0)
        if path not in self._run.past.records and not has_started:
            await self._run.note_start(path)
            await hook(*arguments)
            self._run.store(path, {})
        self._run.deps.restore(path)
