"""One run of an agent of the OpenAI Agents SDK."""

import dataclasses
from typing import Any

import agents
import attrs

from cellkeep.actors.frameworks.framework_run import CrashPolicy, Finished, Made
from cellkeep.actors.frameworks.json_values import output_as_json
from cellkeep.actors.frameworks.openai_agents import items
from cellkeep.actors.frameworks.openai_agents.copies import Copies, check_tools
from cellkeep.actors.frameworks.openai_agents.replies import RecordingProvider, Replies
from cellkeep.actors.frameworks.openai_agents.route import Route
from cellkeep.actors.frameworks.replayed_run import ReplayedRun
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, RunFailedError
from cellkeep.store_sqlite.values.stored import CallEnding

_TRIPWIRES = (
    agents.InputGuardrailTripwireTriggered,
    agents.OutputGuardrailTripwireTriggered,
    agents.ToolInputGuardrailTripwireTriggered,
    agents.ToolOutputGuardrailTripwireTriggered,
)


@attrs.frozen
class Settings:
    agent: agents.Agent[Any]
    context: Made
    run_config: agents.RunConfig | None
    max_turns: int | None
    policy: CrashPolicy

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.agent, agents.Agent):
            kind = type(self.agent)
            raise InvalidRequestError(
                "from_openai_agents takes an agents.Agent, not a"
                f" {kind.__module__.partition('.')[0]} {kind.__name__}."
            )
        if not isinstance(self.run_config, agents.RunConfig | None):
            raise InvalidRequestError("run_config takes an agents.RunConfig.")
        if self.run_config and self.run_config.sandbox is not None:
            raise InvalidRequestError("A sandbox cannot be recorded, so a crash would repeat it.")
        check_tools(self.agent.tools)


class _Watch(agents.RunHooks[Any]):  # type: ignore[misc]
    def __init__(self, replies: Replies, config: agents.RunConfig, route: Route) -> None:
        self._replies, self._config, self._route = replies, config, route

    async def on_llm_start(self, context: Any, agent: Any, *_: Any, **__: Any) -> None:
        self._replies.is_guarded = bool(agent.output_guardrails or self._config.output_guardrails)
        self._route.note()

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        self._route.note(to_agent.name)


class AgentRun(ReplayedRun):
    def __init__(self, settings: Settings, port: Port) -> None:
        super().__init__(port, "openai-agents")
        self._settings = settings

    async def work(self) -> Finished | None:
        settings, (new, prompt) = self._settings, self.unheard()
        history = codec.decode(self.version.data) if self.version else []
        given: Any = [*history, *items.items_from([*new, *filter(None, [prompt])], self.past)]
        replies, route = Replies(self), Route(self, has_new_input=prompt is not None)
        copies = Copies(self, replies, settings.policy, route.is_resumed)
        agent, config = copies.of(await route.start(settings.agent)), self._config(replies, copies)
        options: dict[str, Any] = {"run_config": config, "hooks": _Watch(replies, config, route)}
        context = await self.deps_from(settings.context)
        try:
            result = await agents.Runner.run(
                agent, given, context=context, max_turns=settings.max_turns, **options
            )
            while result.interruptions:
                replies.end_calls(result.to_input_list())
                if (state := self._with_answers(result, replies, copies)) is None:
                    return None
                result = await agents.Runner.run(agent, state, **options)
        except agents.UserError as error:
            raise copies.raised or error from None
        except _TRIPWIRES as error:
            message = f"A guardrail stopped the turn: {type(error).__name__}."
            raise RunFailedError(message, cause="guardrail") from None
        replies.end_calls(history := result.to_input_list())
        replies.release(history)
        self.keep_in_memory()
        return Finished(_output_of(result))

    def _config(self, replies: Replies, copies: Copies) -> agents.RunConfig:
        config = self._settings.run_config or agents.RunConfig()
        is_a_model = isinstance(config.model, agents.Model)
        return dataclasses.replace(
            config,
            model=replies.recording(config.model) if is_a_model else config.model,
            model_provider=RecordingProvider(config.model_provider, replies),
            input_guardrails=copies.guardrails(config.input_guardrails),
            output_guardrails=copies.guardrails(config.output_guardrails),
            group_id=config.group_id or self.port.session_id,
        )

    def _with_answers(
        self, result: agents.RunResult, replies: Replies, copies: Copies
    ) -> agents.RunState[Any] | None:
        answers = [self._answer_to(asked, replies, copies) for asked in result.interruptions]
        state = result.to_state()
        for asked, answer in zip(result.interruptions, answers, strict=True):
            if answer is None:
                return None
            if answer.outcome == "ok":
                state.approve(asked)
            else:
                state.reject(asked, rejection_message=str(answer.result))
        return state

    def _answer_to(
        self, asked: agents.ToolApprovalItem, replies: Replies, copies: Copies
    ) -> CallEnding | None:
        id, name = asked.call_id or "", asked.name or "unnamed"
        if not copies.has_made(asked.agent):
            raise RunFailedError(
                f"The tool {name} needs approval inside an agent that is used as a tool, where the"
                " turn cannot wait for it. It has not run. Make that agent a handoff, or put"
                " needs_approval on its as_tool().",
                cause="nested_approval",
            )
        key, path = replies.key_of(id), copies.path(f"approval {id}")
        # A hosted MCP server's request is no call of the transcript.
        is_own = id not in replies.calls
        return self.answer(path, key, "approval", name, asked.arguments, on_its_own=is_own)


def _output_of(result: agents.RunResult) -> Any:
    said = [item for item in result.new_items if isinstance(item, agents.MessageOutputItem)]
    if said and result.final_output == agents.ItemHelpers.text_message_output(said[-1]):
        return None
    return output_as_json(result.final_output)
