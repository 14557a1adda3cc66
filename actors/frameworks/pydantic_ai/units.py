"""Recording each *unit* of an agent's run: a model request, a tool call, a capability's operation.

After a crash or a wait, Pydantic AI runs the turn again from the top, and a unit that has a record
gives that instead of running. A unit is known by what it is for, and not by the order in which
units start, since parallel calls may start in another order the second time.
"""

import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal

import attrs
import pydantic_ai as ai
from pydantic_ai import durable_exec as durable

from cellkeep.actors.frameworks.framework_run import CrashPolicy
from cellkeep.actors.frameworks.mirror import Draft
from cellkeep.actors.frameworks.past import call_key
from cellkeep.actors.frameworks.pydantic_ai import messages
from cellkeep.actors.frameworks.replayed_run import STARTED, ReplayedRun
from cellkeep.actors.frameworks.requests import Request, newest_of
from cellkeep.actors.models.model import ToolSpec
from cellkeep.actors.tools.invoking import CUT_OFF_BY_A_RESTART
from cellkeep.actors.workflows import errors
from cellkeep.store_sqlite.rules.runs.repeats import TOOL_CUT_OFF
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError, RunFailedError
from cellkeep.store_sqlite.values.records import NO_USAGE
from cellkeep.store_sqlite.values.user import user_values

# The reply that the model request of this task is writing.
writing = contextvars.ContextVar[Draft]("writing")
# Set in a unit that must give this error instead of calling its tool.
refusal = contextvars.ContextVar[Exception | None]("refusal", default=None)


class Units:
    # The operation that asks a model without streaming.
    whole_request: durable.DurableOperation[Any, Any, Any]

    def __init__(self, run: ReplayedRun, policy: CrashPolicy) -> None:
        self._run, self._attempt, self._policy = run, run.attempt, policy
        self._delegating, self._counted = 0, NO_USAGE
        self.drafts: list[Draft] = []
        self.cut_off: set[str] = set()

    def message_key(self, ctx: ai.RunContext[Any]) -> str:
        return f"{self._attempt}/{ctx.run_step}"

    def call_key(self, ctx: ai.RunContext[Any], call_id: str | None) -> str:
        return call_key(self.message_key(ctx), call_id or "")

    async def perform(self, operation: durable.DurableOperation[Any, Any, Any], params: Any) -> Any:
        path = self._run.path(_name_of(operation, params))
        record = self._run.past.records.get(path)
        is_new = not isinstance(record, dict)
        self._run.has_asked_a_model |= isinstance(operation.operation_id, durable.ModelRequestId)
        if isinstance(operation.operation_id, durable.ToolsetCallToolId) and is_new:
            record = await self._call_tool(path, operation, params, was_cut_off=record == STARTED)
        elif isinstance(operation.operation_id, durable.ModelRequestId) and is_new:
            record = await self._ask_model(path, operation, params)
        elif is_new:
            record = await self._record(path, operation, params)
            await self._run.link.call(self._run.link.commit)
        durable.record_durable_unit(executed=is_new)
        assert isinstance(record, dict)
        self._run.deps.restore(path)
        if record.get("was_cut_off"):
            self.cut_off.add(self.call_key(params.ctx, params.ctx.tool_call_id))
        if "raised" in record:
            raise errors.load(record["raised"], path)
        return operation.result_codec.load(record["returned"])

    def take_back_drafts(self) -> None:
        while self.drafts:
            self._run.link.post(self._run.mirror.take_back, self.drafts.pop())

    async def _call_tool(
        self, path: str, operation: Any, params: durable.ToolsetCallToolParams, *, was_cut_off: bool
    ) -> dict[str, Any]:
        link, mirror = self._run.link, self._run.mirror
        is_refused = was_cut_off and not self._policy.reruns(params.name)
        if not is_refused:
            link.post(mirror.start_call, self.call_key(params.ctx, params.ctx.tool_call_id))
            await self._run.note_start(path)
        token = refusal.set(ai.ToolFailed(CUT_OFF_BY_A_RESTART) if is_refused else None)
        try:
            with self._counting_delegates(params.ctx):
                return await self._record(path, operation, params, was_cut_off=is_refused)
        finally:
            refusal.reset(token)

    async def process_output(
        self, ctx: ai.RunContext[Any], function: str | None, output: Any, handler: Any
    ) -> Any:
        """Run the output's function, if it has one, and its validators."""
        run, path = self._run, self._run.path(f"output {ctx.run_step} {ctx.tool_call_id or ''}")
        if isinstance(record := run.past.records.get(path), dict):
            run.deps.restore(path)
            if "raised" in record:
                raise errors.load(record["raised"], path)
            return user_values.load(record["is"], "The output") if "is" in record else output
        if function is not None:
            if record == STARTED and not self._policy.reruns(function):
                raise RunFailedError(
                    f"A crash cut off the output function {function}. Check what it did, and then"
                    " retry the turn. If it is always safe to repeat, pass"
                    f" on_crash={{{function!r}: 'rerun'}}.",
                    cause=TOOL_CUT_OFF,
                )
            await run.note_start(path)
        limits = run.port.kernel.limits
        try:
            with self._counting_delegates(ctx):
                result = await handler(output)
        except Exception as error:
            self._run.store(path, {"raised": errors.dump(error, path, limits)[0]})
            raise
        # One that cannot be stored has no record, and so counts as cut off.
        with contextlib.suppress(CellkeepError):
            is_same = type(output) is str and result is output
            self._run.store(
                path, {} if is_same else {"is": user_values.dump(result, "", limits)[0]}
            )
        return result

    @contextlib.contextmanager
    def _counting_delegates(self, ctx: ai.RunContext[Any]) -> Iterator[None]:
        """An agent that a tool runs with `usage=ctx.usage` adds to that, and shows nowhere else."""
        if not self._delegating:
            self._counted = messages.usage_of(ctx)
        self._delegating += 1
        try:
            yield
        finally:
            self._delegating -= 1
            before, self._counted = self._counted, messages.usage_of(ctx)
            if self._counted != before:
                self._run.link.post(self._run.mirror.spend, self._counted - before)

    async def _ask_model(
        self, path: str, operation: Any, params: durable.ModelRequestParams
    ) -> dict[str, Any]:
        link, mirror = self._run.link, self._run.mirror
        self.take_back_drafts()
        if params.run_context.run_step > 1:
            # Readers must get the last step's results before this reply's text.
            await link.call(link.commit)
        self.drafts.append(draft := Draft(_request_of(operation.operation_id, params)))
        link.post(mirror.begin, draft)
        if mirror.has_a_budget:
            await link.call(link.commit)

        async def ask(params: durable.ModelRequestParams) -> Any:
            try:
                result = await self._streamed_if_it_can_be(operation, params)
            except Exception as error:
                link.post(mirror.end, draft, NO_USAGE, error)
                raise
            response = getattr(result, "response", result)
            link.post(
                mirror.end, draft, messages.usage_of(response), messages.finish_reason_of(response)
            )
            return result

        token = writing.set(draft)
        try:
            return await self._record(path, operation, params, ask)
        finally:
            writing.reset(token)

    async def _streamed_if_it_can_be(self, operation: Any, params: Any) -> Any:
        try:
            return await operation.handler(params)
        except (NotImplementedError, AssertionError) as error:
            # The second is how `FunctionModel` says that it cannot stream.
            if isinstance(error, AssertionError) and "`stream_function`" not in str(error):
                raise
        return await self.whole_request.handler(params)

    async def _record(
        self,
        path: str,
        operation: Any,
        params: Any,
        handler: Callable[[Any], Awaitable[Any]] | None = None,
        *,
        was_cut_off: bool = False,
    ) -> dict[str, Any]:
        """A failure is recorded too: a hook may catch it, and a replay must go the same way."""
        record: dict[str, Any] = {"was_cut_off": True} if was_cut_off else {}
        try:
            with durable.durable_unit_scope():
                result = await (handler or operation.handler)(params)
            record["returned"] = codec.repair(operation.result_codec.dump(result))
        except Exception as error:
            if isinstance(params, durable.ToolsetCallToolParams):
                self._run.port.work_log.failed("tool", params.ctx.tool_call_id or "", error)
            self._run.store(
                path, {"raised": errors.dump(error, path, self._run.port.kernel.limits)[0]}
            )
            raise
        self._run.store(path, record)
        return record


@attrs.frozen
class _BoundUnit:
    units: Units
    operation: durable.DurableOperation[Any, Any, Any]

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        if isinstance(self.operation.operation_id, durable.EventStreamHandlerId):
            return None  # Ours wants only a model's events, and gets those inside its unit.
        return await self.units.perform(self.operation, params)


class Backend(durable.DurableOperationBackend[dict[str, Any]]):
    def __init__(self, units: Units) -> None:
        self._units = units

    def bind(self, operation: durable.DurableOperation[Any, Any, Any]) -> Any:
        if isinstance(id := operation.operation_id, durable.ModelRequestId) and not id.streaming:
            self._units.whole_request = operation
        return _BoundUnit(self._units, operation)

    def config_for_tool(
        self, operation: Any, *, tool: object | None, tool_name: str
    ) -> dict[str, Any] | Literal[False]:
        return {}

    def registrations(self) -> tuple[()]:
        return ()


def _name_of(operation: durable.DurableOperation[Any, Any, Any], params: Any) -> str:
    id = operation.operation_id
    ctx = getattr(params, "ctx", None) or getattr(params, "run_context", None)
    place = f"{ctx.run_step} {ctx.tool_call_id or ''}" if ctx else ""
    if isinstance(id, durable.ToolsetCallToolId):
        return f"{params.name} {place}"
    if isinstance(id, durable.CapabilityOperationId):
        # Larger arguments may hold times, which differ in a replay.
        given = getattr(params, "arguments", {}).values()
        plain = [codec.repair(value) for value in given if isinstance(value, str | int)]
        return f"{id.capability_id}.{id.operation} {place} {codec.digest(plain)}"
    return f"{type(id).__name__} {place}"


def _request_of(id: durable.ModelRequestId, params: durable.ModelRequestParams) -> Request:
    offered = params.model_request_parameters
    last = params.messages[-1] if params.messages else None
    sent = messages.as_providers_get_them(params.messages)
    return Request(
        model=id.model_name,
        provider=params.run_context.model.system,
        instructions=getattr(last, "instructions", None) or "",
        tools=[
            ToolSpec(tool.name, tool.description or "", tool.parameters_json_schema)
            for tool in (*offered.function_tools, *offered.output_tools)
        ],
        message_count=len(sent),
        newest=newest_of(sent, messages.as_sent),
        size=lambda: sum(
            len(str(getattr(part, "content", "")))
            for each in params.messages
            for part in each.parts
        ),
    )
