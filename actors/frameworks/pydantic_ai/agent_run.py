"""One run of a Pydantic AI agent.

Its history is saved with each reply and at the end of the turn. Whatever the transcript has after
that, such as the results of a turn that was stopped, is converted and added. The exception is
what was *refused*: by the provider, or by the agent before it asked a model, as a guardrail does.
"""

from typing import Any

import attrs
import pydantic
import pydantic_ai as ai
import pydantic_core
from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt

from cellkeep.actors.frameworks.framework_run import (
    CrashPolicy,
    Finished,
    FrameworkRun,
    Made,
    unstorable,
)
from cellkeep.actors.frameworks.history_rows import Version, version_from
from cellkeep.actors.frameworks.json_values import as_json
from cellkeep.actors.frameworks.past import REFUSED_RESULT
from cellkeep.actors.frameworks.pydantic_ai import messages
from cellkeep.actors.frameworks.pydantic_ai.durability import Durability
from cellkeep.actors.frameworks.pydantic_ai.history import History
from cellkeep.actors.frameworks.pydantic_ai.reporting import Reporting, WaitsForAnswers
from cellkeep.actors.frameworks.pydantic_ai.units import Units
from cellkeep.actors.models.conversation import in_order
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.rules.runs.mirroring import Unfinished
from cellkeep.store_sqlite.rules.transcript import framework_history
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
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


class AgentRun(FrameworkRun):
    def __init__(self, settings: Settings, port: Port) -> None:
        super().__init__(port)
        self._settings = settings
        self._space = f"pydantic-ai\n{port.run.agent}"
        self._refusals = f"pydantic-ai refused\n{port.run.agent}"
        self._version: Version | None = None
        self._history: History | None = None
        self._prompt_id: str | None = None
        self._units: Units | None = None
        self._history_position = 0

    def read(self, tx: Transaction, unfinished: Unfinished) -> int:
        # A replay must begin with the very history that the first run began with.
        self._attempt = codec.digest(unfinished.origin.id, unfinished.origin.started_at)[:16]
        self._start: int = unfinished.records.get(self._attempt, tx.head.message_count)
        if row := framework_history.newest(tx, self._space, self._start):
            name, self._version, self._history = self.port.memory.pop(self._space, [None] * 3)
            if self._version is None or (name, self._version.number) != (row.name, row.number):
                self._version = version_from(row.number, framework_history.pieces(tx, row.number))
                self._history = None
            self._history_position = row.position
        refusals = framework_history.newest(tx, self._refusals)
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
        if history and self._version is None:
            # Pydantic AI adds the system prompt only to a history that is empty.
            capabilities.insert(0, ReinjectSystemPrompt(id=None))
        deps = self.port.kernel.services.deps
        if settings.deps.given is not None:
            deps = await self.made_for_the_turn(settings.deps)
            self.deps.restore_all(but_for=self._attempt)
        self._units = units
        try:
            with durable.replay_scope():
                result = await settings.agent.run(
                    prompt,
                    message_history=history,
                    deps=deps,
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
                raise
        if self.questions.has_unasked:
            return None
        link.post(link.stage_rows, [self._history_row(result.all_messages())])
        self.port.memory[self._space] = self._attempt, self._version, self._history
        return Finished(self._output_of(result))

    def _prompt_and_history(self) -> tuple[Any, list[ai.ModelMessage]]:
        past = self.past
        if self._history is None:
            self._history = History(self._version.data) if self._version else History()
        recent = past.messages[: self._start - past.first]
        saved_count = max(0, self._history_position - past.first)
        # The saved reply is put in order with the rest, since its results must follow it.
        ordered = in_order(recent, sends_own_files=lambda _: True)
        known = {message.id for message in recent[:saved_count]}
        new = past.as_the_framework_names_them([m for m in ordered if m.id not in known])
        prompt = None
        if new and new[-1].role == "user":
            self._prompt_id = new[-1].id
            prompt = messages.prompt_from(new.pop(), past)
        # With no prompt this is a retry, which sends the turn's results as it did before.
        results = {message.id for message in new if message.role == "tool" and prompt is None}
        refused = set(self._refused) - results
        new = [
            attrs.evolve(message, result=REFUSED_RESULT) if message.id in refused else message
            for message in new
            if message.id not in refused or message.role != "user"
        ]
        return prompt, self._history.messages() + messages.history_from(new, past)

    def refusal(self, unanswered: list[str]) -> framework_history.Row | None:
        if self._units is None:
            return None
        if self.mirror.was_refused:
            new = unanswered
        elif self._prompt_id is not None and not self._units.has_asked_a_model:
            new = [self._prompt_id]
        else:
            return None
        still_here = {message.id for message in self.past.messages}
        body = codec.encode([*(id for id in self._refused if id in still_here), *new])
        return self.row_maker.row(
            self._refusals, self._attempt, framework_history.Kind.LASTING_HEAD, body
        )

    def _history_row(self, history: list[ai.ModelMessage]) -> framework_history.Row:
        assert self._history is not None
        try:
            data = self._history.dump(history)
        except pydantic_core.PydanticSerializationError as error:
            advice = "Keep only what Pydantic can turn into JSON in its messages."
            raise unstorable("The agent's history", error, advice) from error
        row, self._version = self.row_maker.value(self._space, self._attempt, data, self._version)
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
