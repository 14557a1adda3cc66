"""`ctx.call`: a tool or a sub-agent, run as the built-in loop runs it."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from cellkeep.actors.runtime.port import Port
from cellkeep.actors.tools.artifact_tool import whole_result
from cellkeep.actors.tools.calls import call_tool
from cellkeep.actors.tools.side_by_side import plan_for
from cellkeep.actors.tools.tool import Tool
from cellkeep.actors.workflows import fingerprints
from cellkeep.actors.workflows.durable_waits import step_for
from cellkeep.actors.workflows.places import Place
from cellkeep.actors.workflows.recorder import Recorder
from cellkeep.store_sqlite.rules import steps, waiting
from cellkeep.store_sqlite.values.errors import ToolCallError
from cellkeep.store_sqlite.values.limits import checked_for_storing
from cellkeep.store_sqlite.values.records import ToolCall, failure_of
from cellkeep.store_sqlite.values.stored import CallEnding, OpenCall, OpenWait

GatherTools = Callable[[Port], Awaitable[Mapping[str, Tool]]]


class ToolCalls:
    def __init__(self, recorder: Recorder, gather: GatherTools) -> None:
        self._recorder, self._tasks, self._port = recorder, recorder.tasks, recorder.port
        self._gather = gather
        self._gathered: Mapping[str, Tool] | None = None

    async def call(self, tool: object, given: dict[str, Any], key: object) -> Any:
        name = str(getattr(tool, "__name__", None) or getattr(tool, "name", tool))
        arguments = checked_for_storing(given, f"The arguments of {name}", self._port.kernel.limits)
        step = step_for(self._recorder, f"ctx.call {name}", (fingerprints.of_json(given),), key)
        made = ToolCall(id="", name=name, arguments=arguments)
        result, artifact_id = await self._recorder.take(step, functools.partial(self._work, made))
        if artifact_id is None:
            return result
        with self._tasks.shield():
            return await self._tasks.on_trio(lambda: whole_result(self._port, result["artifact"]))

    async def _work(self, made: ToolCall, place: Place) -> tuple[Any, str | None]:
        if place.record is not None and "ending" in place.record.note:
            ending = msgspec.convert(place.record.note["ending"], CallEnding)
        else:
            wait = self._recorder.journal.waits.get(place.path) or await self._begin(made, place)
            ending = await self._see_through(wait)
        if ending.outcome != "ok":
            said = ending.result["preview"] if ending.artifact_id else ending.result
            raise ToolCallError(
                f"The call to {made.name} has the outcome {ending.outcome!r}: {said}",
                cause=ending.outcome,
            )
        return ending.result, ending.artifact_id

    async def _begin(self, made: ToolCall, place: Place) -> OpenWait:
        recorder = self._recorder

        async def planned() -> Any:
            return await plan_for(self._port, await self._tools(), made)

        plan = await self._tasks.on_trio(planned)
        # A sub-agent's session is named by the key, and one that is called anew needs a new one.
        key = None if plan.child else recorder.here.invocation.key
        wait = OpenWait(path=place.path, kind="call", name=made.name, note=place.note)
        await recorder.speech.reply.tool_call(made.name, made.arguments)
        unstored = recorder.take_unstored(with_text=True)
        plan = replace(plan, path=place.path, key=key)
        await recorder.begin_wait(waiting.begin_call, wait, unstored, plan)
        return wait

    async def _see_through(self, wait: OpenWait) -> CallEnding:
        waiters = self._recorder.waiters
        while True:
            found = await self._tasks.commit(waiting.advance_call, wait.path)
            if isinstance(found, CallEnding):
                return found
            if found.stage == "started":
                waiters.release(wait.path)
                await self._tasks.on_trio(functools.partial(self._run, found))
            else:
                await waiters.until_ready(wait, is_for_a_caller=found.stage == "asking")

    async def _run(self, call: OpenCall) -> None:
        failure = await call_tool(self._port, (await self._tools()).get(call.name), call)
        if failure is not None:
            await self._port.commit(steps.fail, failure_of(failure))

    async def _tools(self) -> Mapping[str, Tool]:
        if self._gathered is None:
            self._gathered = await self._gather(self._port)
        return self._gathered
