"""One run of a Pydantic AI agent."""

from typing import Any

import attrs
import pydantic_ai as ai
import pydantic_core
from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt

from cellkeep.actors.frameworks.framework_run import (
    CrashPolicy,
    Finished,
    Made,
    unstorable,
)
from cellkeep.actors.frameworks.json_values import output_as_json
from cellkeep.actors.frameworks.pydantic_ai import messages
from cellkeep.actors.frameworks.pydantic_ai.durability import Durability
from cellkeep.actors.frameworks.pydantic_ai.history import History
from cellkeep.actors.frameworks.pydantic_ai.reporting import Reporting, WaitsForAnswers
from cellkeep.actors.frameworks.pydantic_ai.units import Units
from cellkeep.actors.frameworks.replayed_run import ReplayedRun
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.rules.transcript import framework_history
from cellkeep.store_sqlite.values.errors import InvalidRequestError


@attrs.frozen
class Settings:
    agent: AbstractAgent[Any, Any]
    deps: Made
    usage_limits: ai.UsageLimits | None
    policy: CrashPolicy

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.agent, AbstractAgent):
            kind = type(self.agent)
            raise InvalidRequestError(
                "from_pydantic_ai takes a pydantic_ai.Agent, not a"
                f" {kind.__module__.partition('.')[0]} {kind.__name__}."
            )
        if not isinstance(self.usage_limits, ai.UsageLimits | None):
            raise InvalidRequestError("usage_limits takes a pydantic_ai.UsageLimits.")
        if engine := durable.BaseDurabilityCapability.from_agent(self.agent):
            raise InvalidRequestError(
                f"The agent already runs on {engine.engine_name}. Remove its"
                f" {type(engine).__name__}, since an agent has only one durable engine."
            )


class AgentRun(ReplayedRun):
    def __init__(self, settings: Settings, port: Port) -> None:
        super().__init__(port, "pydantic-ai")
        self._settings = settings

    async def work(self) -> Finished | None:
        settings, link = self._settings, self.link
        if self.parsed is None:
            self.parsed = History(self.version.data) if self.version else History()
        new, newest = self.unheard()
        prompt = messages.prompt_from(newest, self.past) if newest else None
        history = self.parsed.messages() + messages.history_from(new, self.past)
        units = Units(self, settings.policy)
        capabilities: list[AbstractCapability[Any]] = [
            Reporting(self, units, self._history_row),
            Durability(units, self.port.run.agent, self.mirror.write),
        ]
        if history and self.version is None:
            # Pydantic AI adds the system prompt only to a history that is empty.
            capabilities.insert(0, ReinjectSystemPrompt(id=None))
        deps = await self.deps_from(settings.deps)
        try:
            with durable.replay_scope():
                result = await settings.agent.run(
                    prompt,
                    message_history=history,
                    deps=deps,
                    usage_limits=settings.usage_limits,
                    run_id=self.attempt,
                    conversation_id=self.port.session_id,
                    capabilities=capabilities,
                    infer_name=False,
                )
        except (WaitsForAnswers, BaseExceptionGroup, Exception) as error:
            # `UserError` is raised for a deferred call if the output type has no room for one.
            may_wait = isinstance(error, WaitsForAnswers | BaseExceptionGroup | ai.UserError)
            if not (may_wait and self.questions.has_unasked):
                raise
        if self.questions.has_unasked:
            return None
        link.post(link.stage_rows, [self._history_row(result.all_messages())])
        self.keep_in_memory()
        return Finished(self._output_of(result))

    def _history_row(self, history: list[ai.ModelMessage]) -> framework_history.Row:
        try:
            data = self.parsed.dump(history)
        except pydantic_core.PydanticSerializationError as error:
            advice = "Keep only what Pydantic can turn into JSON in its messages."
            raise unstorable("The agent's history", error, advice) from error
        return self.history_row(data)

    def _output_of(self, result: ai.AgentRunResult[Any]) -> Any:
        parts = result.response.parts
        text = "".join(part.content for part in parts if isinstance(part, ai.TextPart))
        if isinstance(result.output, str) and result.output in (text, result.response.text):
            return None
        return output_as_json(result.output)
