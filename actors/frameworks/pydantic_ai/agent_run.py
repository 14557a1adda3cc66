"""One run of a Pydantic AI agent.

Its history is saved with each reply and at the end of the turn. Whatever the transcript has after
that, such as the results of a turn that was stopped, is converted and added. The exception is
a prompt that the agent *refused*, by failing before it asked a model, as a guardrail does.
"""

from typing import Any

import attrs
import pydantic
import pydantic_ai as ai
import pydantic_core
from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt

from cellkeep.actors.frameworks.framework_run import CrashPolicy, Finished, FrameworkRun, unstorable
from cellkeep.actors.frameworks.json_values import as_json
from cellkeep.actors.frameworks.pydantic_ai import messages
from cellkeep.actors.frameworks.pydantic_ai.durability import Durability
from cellkeep.actors.frameworks.pydantic_ai.reporting import Reporting, WaitsForAnswers
from cellkeep.actors.frameworks.pydantic_ai.units import Units
from cellkeep.actors.frameworks.shelf import Version, version_from
from cellkeep.actors.models.conversation import in_order
from cellkeep.actors.runtime.port import Port
from cellkeep.store_sqlite.rules import saved
from cellkeep.store_sqlite.rules.mirroring import Unfinished
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError


@attrs.frozen
class Settings:
    agent: AbstractAgent[Any, Any]
    deps: Any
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


class AgentRun(FrameworkRun):
    def __init__(self, settings: Settings, port: Port) -> None:
        super().__init__(port)
        self._settings = settings
        self._space = f"pydantic-ai\n{port.run.agent}"
        self._refusals = f"pydantic-ai refused\n{port.run.agent}"
        self._history: Version | None = None
        self._history_position = 0

    def read(self, tx: Transaction, unfinished: Unfinished) -> int:
        # A replay must begin with the very history that the first run began with.
        self._attempt = codec.digest(unfinished.origin.id, unfinished.origin.started_at)[:16]
        self._start: int = unfinished.records.get(self._attempt, tx.head.message_count)
        if row := saved.newest(tx, self._space, self._start):
            self._history = version_from(row.number, saved.pieces(tx, row.number))
            self._history_position = row.position
        refusals = saved.newest(tx, self._refusals)
        self._refused: list[str] = codec.decode(refusals.body) if refusals else []
        # One message earlier, since the history may end in a reply whose results follow.
        return self._history_position - 1

    async def work(self) -> Finished | None:
        settings, link = self._settings, self.link
        if self._attempt not in self.past.records:
            link.post(self.mirror.record, self._attempt, self._start)
        prompt, history = self._prompt_and_history()
        units = Units(self, self._attempt, settings.policy)
        capabilities: list[AbstractCapability[Any]] = [
            Reporting(self, units, self._history_row),
            Durability(units, self.port.run.agent, self.mirror.write),
        ]
        if history and self._history is None:
            # Pydantic AI adds the system prompt only to a history that is empty.
            capabilities.insert(0, ReinjectSystemPrompt(id=None))
        deps = self.port.kernel.services.deps if settings.deps is None else settings.deps
        try:
            with durable.replay_scope():
                result = await settings.agent.run(
                    prompt,
                    message_history=history,
                    deps=deps if settings.deps is None else await self.made_for_the_turn(deps),
                    usage_limits=settings.usage_limits,
                    run_id=self._attempt,
                    conversation_id=self.port.session_id,
                    capabilities=capabilities,
                    infer_name=False,
                )
        except (WaitsForAnswers, BaseExceptionGroup, Exception) as error:
            # `UserError` is raised for a deferred call if the output type has no room for one.
            may_wait = isinstance(error, WaitsForAnswers | BaseExceptionGroup | ai.UserError)
            if not (may_wait and self.questions.has_unasked):
                if prompt is not None and not units.has_asked_a_model:
                    await link.call(self._note_the_refusal)
                raise
        if self.questions.has_unasked:
            return None
        link.post(link.stage_rows, [self._history_row(result.all_messages())])
        return Finished(self._output_of(result))

    def _prompt_and_history(self) -> tuple[Any, list[ai.ModelMessage]]:
        past, history = self.past, list[ai.ModelMessage]()
        if self._history is not None:
            history = ai.ModelMessagesTypeAdapter.validate_json(self._history.data)
        recent = past.messages[: self._start - past.first]
        saved_count = max(0, self._history_position - past.first)
        # The saved reply is put in order with the rest, since its results must follow it.
        ordered = in_order(recent)
        known = {message.id for message in recent[:saved_count]}
        new = past.as_the_framework_names_them([m for m in ordered if m.id not in known])
        prompt = None
        if new and new[-1].role == "user":
            prompt = messages.prompt_from(new.pop(), past.files)
        new = [message for message in new if message.id not in self._refused]
        return prompt, history + messages.history_from(new, past.files)

    async def _note_the_refusal(self) -> None:
        *earlier, prompt = (message.id for message in self.past.messages if message.role == "user")
        body = codec.encode([*(id for id in earlier if id in self._refused), prompt])
        self.link.stage_rows(
            [self.shelf.row(self._refusals, prompt, saved.Kind.LASTING_HEAD, body)]
        )
        await self.link.commit(saved.end_turn)

    def _history_row(self, history: list[ai.ModelMessage]) -> saved.Row:
        try:
            data = ai.ModelMessagesTypeAdapter.dump_json(history)
        except pydantic_core.PydanticSerializationError as error:
            advice = "Keep only what Pydantic can turn into JSON in its messages."
            raise unstorable("The agent's history", error, advice) from error
        row, self._history = self.shelf.value(self._space, self._attempt, data, self._history)
        return row

    def _output_of(self, result: ai.AgentRunResult[Any]) -> Any:
        parts = result.response.parts
        text = "".join(part.content for part in parts if isinstance(part, ai.TextPart))
        if isinstance(result.output, str) and result.output in (text, result.response.text):
            return None
        try:
            whole = pydantic.TypeAdapter(Any).dump_python(result.output, by_alias=True)
            return codec.with_secrets(as_json(result.output), whole)
        except pydantic_core.PydanticSerializationError as error:
            advice = "Use an output type that Pydantic can turn into JSON."
            raise unstorable("The agent's output", error, advice) from error
