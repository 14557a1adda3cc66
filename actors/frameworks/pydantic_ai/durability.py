"""cellkeep as one of Pydantic AI's durable execution engines. It is added to each run."""

import contextvars
import dataclasses
import functools
from collections.abc import AsyncIterable, Callable, Sequence
from typing import Any

import pydantic
import pydantic_ai as ai
from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model, ModelRequestContext

from cellkeep.actors.frameworks.framework_run import unstorable
from cellkeep.actors.frameworks.mirror import Draft
from cellkeep.actors.frameworks.pydantic_ai.units import Backend, Units, refusal, writing

_calling = contextvars.ContextVar[ai.AbstractToolset[Any]]("calling")


def _unstorable_result(error: Exception) -> BaseException:
    advice = "Return what Pydantic can turn into JSON. The call did run."
    return unstorable("The result of a tool", error, advice)


_adapter_for = functools.cache(pydantic.TypeAdapter[Any])


class _AsModelsSeeIt(durable.DurabilityCodec):
    """Pydantic AI's own JSON codec drops the aliases that it would have shown the model."""

    def dump(self, tp: Any, value: Any) -> Any:
        return _adapter_for(tp).dump_python(value, mode="json", by_alias=True)

    def load(self, tp: Any, payload: Any) -> Any:
        return _adapter_for(tp).validate_python(payload)


class Durability(durable.BaseDurabilityCapability[Any]):
    engine_spec = durable.DurabilityEngineSpec(
        engine_name="cellkeep",
        durable_unit_noun="step",
        durable_container_noun="turn",
        codec=_AsModelsSeeIt(),
        serialization_failure=_unstorable_result,
        wrapped_toolset_kinds=frozenset({"function"}),
        toolset_lifecycles={"function": "enter-never"},
    )

    def __init__(self, units: Units, name: str, write: Callable[[Draft, str, bool], None]) -> None:
        async def show(ctx: ai.RunContext[Any], events: AsyncIterable[ai.AgentStreamEvent]) -> None:
            async for event in events:
                if (piece := _piece_of(event)) and piece[0]:
                    write(writing.get(), *piece)

        super().__init__(name=name, event_stream_handler=show)
        self._backend = Backend(units)
        self._every_tool = _EveryTool(id="cellkeep")

    @property
    def in_durable_context(self) -> bool:
        return True

    def get_durable_operation_backend(self) -> Backend:
        return self._backend

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        return super().for_agent(_WithOneToolset(agent, self._every_tool))

    def get_wrapper_toolset(self, toolset: ai.AbstractToolset[Any]) -> ai.AbstractToolset[Any]:
        recorded = super().get_wrapper_toolset(self._every_tool)
        assert recorded is not None
        return _Recorded(toolset, recorded)

    # An engine that sends requests to other processes must be told of each model. Ours need not.

    async def wrap_model_request(
        self, ctx: ai.RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ai.ModelResponse:
        self._allow(request_context.model)
        return await super().wrap_model_request(
            ctx, request_context=request_context, handler=handler
        )

    async def before_model_request(
        self, ctx: ai.RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._allow(request_context.model)
        return await super().before_model_request(ctx, request_context)

    async def prepare_model_request(
        self, ctx: ai.RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._allow(request_context.model)
        return await super().prepare_model_request(ctx, request_context)

    def _allow(self, model: Model) -> None:
        while isinstance(wrapped := getattr(model, "wrapped", None), Model):
            model = wrapped
        if self.agent is not None and model is not self.agent.model:
            self.register_model(f"model-{id(model)}", model)


# Pydantic AI records only the kinds of toolset that it knows, and only if each has an id. So it is
# shown a single toolset, and every call of the agent's real ones passes through that.


class _EveryTool(ai.FunctionToolset[Any]):
    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: ai.RunContext[Any], tool: Any
    ) -> Any:
        if (error := refusal.get()) is not None:
            raise error
        return await _calling.get().call_tool(name, tool_args, ctx, tool)


class _WithOneToolset(WrapperAgent[Any, Any]):
    def __init__(self, agent: AbstractAgent[Any, Any], toolset: _EveryTool) -> None:
        super().__init__(agent)
        self._toolset = toolset

    @property
    def toolsets(self) -> Sequence[ai.AbstractToolset[Any]]:
        return [self._toolset]


@dataclasses.dataclass
class _Recorded(ai.WrapperToolset[Any]):
    through: ai.AbstractToolset[Any]

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: ai.RunContext[Any], tool: Any
    ) -> Any:
        if tool.tool_def.durable is False or tool.tool_def.kind == "output":
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        token = _calling.set(self.wrapped)
        try:
            return await self.through.call_tool(name, tool_args, ctx, tool)
        finally:
            _calling.reset(token)


def _piece_of(event: ai.AgentStreamEvent) -> tuple[str, bool] | None:
    """The text that an event adds, and whether it is reasoning."""
    match event:
        case ai.PartStartEvent(part=ai.TextPart() | ai.ThinkingPart() as part):
            return part.content, isinstance(part, ai.ThinkingPart)
        case ai.PartDeltaEvent(delta=ai.TextPartDelta() | ai.ThinkingPartDelta() as delta):
            return delta.content_delta or "", isinstance(delta, ai.ThinkingPartDelta)
    return None
