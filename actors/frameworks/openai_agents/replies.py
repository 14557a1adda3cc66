"""Asking the agent's models: each reply is streamed, recorded, and mirrored in the transcript."""

import contextvars
import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import agents

from cellkeep.actors.frameworks.json_values import as_json
from cellkeep.actors.frameworks.mirror import Draft, Said
from cellkeep.actors.frameworks.openai_agents import items
from cellkeep.actors.frameworks.openai_agents.items import Item
from cellkeep.actors.frameworks.past import call_key
from cellkeep.actors.frameworks.replayed_run import ReplayedRun
from cellkeep.actors.frameworks.requests import Request
from cellkeep.actors.models.model import ToolSpec
from cellkeep.store_sqlite.rules.transcript.framework_history import Row
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import NO_USAGE, Outcome, Usage

# Set in a tool. An agent that runs there may share our models, but is no part of the turn's replay.
in_a_tool = contextvars.ContextVar("in_a_tool", default=False)

_SIGNATURE = inspect.signature(functools.partial(agents.Model.get_response, None))
_TEXT = "response.output_text.delta"
_REASONING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class Replies:
    def __init__(self, run: ReplayedRun) -> None:
        self._run = run
        self.step = 0
        # Whether an output guardrail must see the next reply before anyone else does.
        self.is_guarded = False
        # How the newest reply's calls ended, by their ids, if that is not "ok".
        self.outcomes: dict[str, Outcome] = {}
        # The ids of the newest reply's calls.
        self.calls: list[str] = []
        # A reply with no calls may be the turn's last, so it waits for the guardrails.
        self._held: Said | None = None

    @property
    def next_key(self) -> str:
        """That of the next reply's record."""
        return f"{self._run.attempt}/{self.step + 1}"

    def key_of(self, call_id: str) -> str:
        return call_key(f"{self._run.attempt}/{self.step}", call_id)

    def recording(self, model: agents.Model) -> agents.Model:
        """A copy, so that the SDK still finds all else that the model's class does."""
        (copied := copy.copy(model)).get_response = functools.partial(self._respond, model)
        return copied

    def end_calls(self, history: Sequence[Any]) -> None:
        """Give the newest reply's open calls the results that the model will see."""
        for item in reversed(history):
            if item.get("type") == "function_call" or not self.calls:
                break
            if item.get("type") == "function_call_output" and (id := item["call_id"]) in self.calls:
                outcome = self.outcomes.get(id, "ok")
                output = as_json(item["output"], repr)
                self._run.link.post(self._run.mirror.end_call, self.key_of(id), outcome, output)

    def release(self, history: Sequence[Any] | None) -> None:
        """Store the reply that was held back, and with it `history`."""
        said, self._held = self._held, None
        rows = [] if history is None else [self._run.history_row(codec.encode(as_json(history)))]
        self._run.link.post(self._store, said, rows)

    def _store(self, said: Said | None, rows: list[Row]) -> None:
        if said is not None:
            self._run.mirror.say(said)
        self._run.link.stage_rows(rows)

    async def _respond(self, model: agents.Model, *arguments: Any, **named: Any) -> Any:
        if in_a_tool.get():
            return await model.get_response(*arguments, **named)
        run, asked = self._run, _SIGNATURE.bind(*arguments, **named).arguments
        given = agents.ItemHelpers.input_to_new_input_list(asked["input"])
        self.end_calls(given)
        self.release(None)
        run.has_asked_a_model, key = True, self.next_key
        draft = None
        if (record := run.past.records.get(key)) is None:
            draft = Draft(_request_of(model, asked, given))
            record = await self._ask(model, asked, draft)
            run.store(key, record)
        run.deps.restore(key)
        response = items.response_from(record)
        said = items.said_by(response, key, draft)
        self.step, self.calls, self.outcomes = self.step + 1, [c.id for c in said.calls], {}
        if key not in run.past.said:
            self._held = said
            if said.calls:
                self.release([*given, *response.to_input_items()])
                await run.link.call(run.link.commit)  # Or results might share its place.
        return response

    async def _ask(self, model: agents.Model, asked: dict[str, Any], draft: Draft) -> Item:
        link, mirror = self._run.link, self._run.mirror
        link.post(mirror.begin, draft)
        # Readers must get the last step's results before this reply's text.
        if self.step or mirror.has_a_budget:
            await link.call(link.commit)
        try:
            record = await self._streamed(model, asked, draft)
        except Exception as error:
            link.post(mirror.end, draft, NO_USAGE, error)
            raise
        has_calls = any(item.get("type") == "function_call" for item in record["output"])
        link.post(
            mirror.end, draft, Usage(**record["usage"]), "tool_calls" if has_calls else "stop"
        )
        return record

    async def _streamed(self, model: agents.Model, asked: dict[str, Any], draft: Draft) -> Item:
        whole, settings = None, asked["model_settings"]
        if settings.include_usage is None:  # Only OpenAI's own server is asked for it otherwise.
            settings = settings.resolve(agents.ModelSettings(include_usage=True))
        try:
            async for event in model.stream_response(**asked | {"model_settings": settings}):
                if event.type == "response.completed":
                    whole = event.response
                elif event.type in (_TEXT, *_REASONING) and not self.is_guarded:
                    self._run.mirror.write(draft, event.delta, event.type != _TEXT)
        except NotImplementedError:
            whole = await model.get_response(**asked)
            return items.record_of(whole.output, whole.usage, whole.response_id)
        if whole is None:
            raise agents.ModelBehaviorError("The model's stream ended with no whole reply.")
        return items.record_of(whole.output, whole.usage, whole.id)


class RecordingProvider(agents.ModelProvider):  # type: ignore[misc]
    def __init__(self, inner: agents.ModelProvider, replies: Replies) -> None:
        self._inner, self._replies = inner, replies

    def get_model(self, model_name: str | None) -> agents.Model:
        return self._replies.recording(self._inner.get_model(model_name))


def _request_of(model: agents.Model, asked: dict[str, Any], given: Sequence[Any]) -> Request:
    tools = [
        ToolSpec(tool.name, tool.description, tool.params_json_schema)
        for tool in asked["tools"]
        if isinstance(tool, agents.FunctionTool)
    ]
    tools += [
        ToolSpec(each.tool_name, each.tool_description, each.input_json_schema)
        for each in asked["handoffs"]
    ]
    return items.request_of(model, asked["system_instructions"], tools, given)
