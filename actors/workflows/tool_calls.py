"""`ctx.call`: a tool or a sub-agent, run as the built-in loop runs it."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tasks.tasks import current_branch
from cellkeep.actors.tools.artifact_tool import whole_result
from cellkeep.actors.tools.parallel_calls import plan_for
from cellkeep.actors.tools.single_call import call_tool
from cellkeep.actors.tools.tool import Tool, arguments_as_json, return_hint_of
from cellkeep.actors.workflows.identity import Operation
from cellkeep.actors.workflows.recorder import Recorder, Result
from cellkeep.actors.workflows.waits import Waits
from cellkeep.store_sqlite.rules.runs import run_writes
from cellkeep.store_sqlite.rules.waits import workflow_writes
from cellkeep.store_sqlite.rules.waits.journal import Record
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import ToolCallError
from cellkeep.store_sqlite.values.limits import checked_for_storing
from cellkeep.store_sqlite.values.records import ToolCall, failure_of
from cellkeep.store_sqlite.values.stored import CallEnding, OpenCall, OpenWait
from cellkeep.store_sqlite.values.user import user_values

GatherTools = Callable[[Port], Awaitable[Mapping[str, Tool]]]


class ToolCalls:
    """`own` are the agent's tools that need no server to be listed."""

    def __init__(
        self, recorder: Recorder, waits: Waits, own: Mapping[str, Tool], gather: GatherTools
    ) -> None:
        self._recorder, self._tasks, self._port = recorder, recorder.tasks, recorder.port
        self._waits, self._own, self._gather = waits, own, gather
        self._gathered: Mapping[str, Tool] | None = None

    async def call(self, tool: object, given: dict[str, Any], key: object) -> Any:
        name = str(getattr(tool, "__name__", None) or getattr(tool, "name", tool))
        what, is_older = f"The arguments of {name}", self._recorder.older is not None
        plain = given if is_older else arguments_as_json(self._own.get(name), given, what)
        arguments = checked_for_storing(plain, what, self._port.kernel.limits)
        work = functools.partial(self._work, ToolCall(id="", name=name, arguments=arguments))
        ending = await self._waits.take(Operation("call", f"ctx.call {name}", (given,), key), work)
        result: Any
        result, artifact_id, *exact = ending or (None, None)  # A trial may make up `None`.
        if artifact_id is not None:
            with self._tasks.shield():
                read = functools.partial(whole_result, self._port, result["artifact"])
                result = await self._tasks.on_trio(read)
        if is_older:
            return result
        hint = return_hint_of(self._own.get(name))
        if exact and exact[0] == codec.digest(result):  # Unless middleware gave another result.
            return user_values.load(exact[1], f"The result of {name}", lambda: [hint])
        return user_values.by_hint(result, hint)

    async def _work(self, made: ToolCall, operation: Operation, record: Record | None) -> Result:
        if record is not None and "ending" in record.note:
            ending = msgspec.convert(record.note["ending"], CallEnding)
        else:
            wait = self._recorder.journal.waits.get(operation.path)
            ending = await self._see_through(operation, wait or await self._begin(made, operation))
        if ending.outcome != "ok":
            said = ending.result["preview"] if ending.artifact_id else ending.result
            details: dict[str, Any] = {"status": ending.status} if ending.status else {}
            raise ToolCallError(
                f"The call to {made.name} has the outcome {ending.outcome!r}: {said}",
                cause=ending.outcome,
                **details,
            )
        stored = [ending.result, ending.artifact_id, *(ending.exact or ())]
        return Result(stored, stored)

    async def _begin(self, made: ToolCall, operation: Operation) -> OpenWait:
        recorder, path = self._recorder, operation.path
        if self._port.must_yield:
            await recorder.stand_aside()

        async def planned() -> Any:
            return await plan_for(self._port, await self._tools(), made)

        made, plan = await self._outside(planned)
        # A sub-agent's run is named by the key, so each attempt needs a new one.
        key = plan.key if plan.child else codec.digest(recorder.root.invocation.key, path)
        wait = OpenWait(path=path, kind="call", name=made.name, note=operation.note)
        await recorder.text.reply.tool_call(made.name, made.arguments)
        plan = replace(plan, path=path, key=key)
        await recorder.commit(operation, workflow_writes.begin_call, wait, plan, with_text=True)
        return wait

    async def _see_through(self, operation: Operation, wait: OpenWait) -> CallEnding:
        while True:
            found = await self._tasks.commit(workflow_writes.advance_call, wait.path)
            if isinstance(found, CallEnding):
                return found
            if found.stage == "started":
                self._waits.settle(operation)
                await self._outside(functools.partial(self._run, found))
            else:
                is_asking = found.stage == "asking"
                await self._waits.until_ready(operation, wait, is_for_a_caller=is_asking)

    async def _outside(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """The tasks that a tool starts are not the workflow's."""
        token = current_branch.set(None)
        try:
            return await self._tasks.on_trio(function)
        finally:
            current_branch.set(token.old_value)

    async def _run(self, call: OpenCall) -> None:
        failure = await call_tool(self._port, (await self._tools()).get(call.name), call)
        if failure is not None:
            await self._port.commit(run_writes.fail, failure_of(failure))

    async def _tools(self) -> Mapping[str, Tool]:
        if self._gathered is None:
            self._gathered = await self._gather(self._port)
        return self._gathered
