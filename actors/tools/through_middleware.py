"""A tool call that passes through `around_tool` middleware.

A sub-agent or a client may take days, and no task waits that long. So `call_next` hands the call
over and unwinds the middleware, which runs again from the top once the result is there.
"""

from typing import Any, get_args

import trio
from msgspec.structs import replace

from cellkeep.actors.middleware.around_tool import around_tool
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.call_state import Invocation
from cellkeep.actors.tools.file_results import ToolResult
from cellkeep.actors.tools.invoking import as_json, invoke
from cellkeep.actors.tools.tool import Tool, is_safe_to_rerun, method_of, plan_call
from cellkeep.store_sqlite.board.artifacts import EncodedResult, ResultWithFiles
from cellkeep.store_sqlite.rules.runs import run_writes
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    ForbiddenError,
    InvalidRequestError,
    ToolCallError,
)
from cellkeep.store_sqlite.values.limits import checked_for_storing
from cellkeep.store_sqlite.values.records import Outcome, ToolCall
from cellkeep.store_sqlite.values.stored import CallEnding, OpenCall


class WrappedCall:
    def __init__(self, port: Port, tool: Tool | None, call: OpenCall) -> None:
        self._port, self._tool = port, tool
        self._call = replace(call, plan=replace(call.plan, is_wrapped=True))
        self._ending = call.ending
        self._handed_over = trio.CancelScope()
        self._one_at_a_time = trio.Lock()
        self._has_started = call.ending is not None
        self.effects = run_writes.Effects()
        self.failure: CellkeepError | None = None

    async def run(self) -> CallEnding | None:
        """Give the ending to store, or `None` if the call has been handed over."""
        call = self._call
        made = ToolCall(id=call.id, name=call.name, arguments=codec.copy(call.arguments))
        try:
            with self._handed_over:
                result = await around_tool(self._port, made, self._call_next)
                if not self._handed_over.cancel_called:
                    return CallEnding("ok", await as_json(self._port, result))
        except CellkeepError as error:
            self._port.check_fence()
            if not self._handed_over.cancel_called:
                return self._ending_for(error)
        return None

    def _ending_for(self, error: CellkeepError) -> CallEnding:
        said = error.message
        if isinstance(error, ToolCallError):
            outcome: Any = error.outcome if error.outcome in get_args(Outcome) else "error"
            return CallEnding(outcome, said)
        if not isinstance(error, ForbiddenError):
            self.failure, said = error, "The middleware failed."
        if self._ending and self._ending.outcome != "ok":
            return CallEnding(self._ending.outcome, said)
        if self._has_started:
            return CallEnding("unknown", f"The tool ran, but its result is withheld. {said}")
        return CallEnding("not_executed" if self.failure else "denied", said)

    async def _call_next(self, made: ToolCall) -> Any:
        async with self._one_at_a_time:
            ending = self._ending or await self._perform(await self._with_arguments(made.arguments))
        if ending.outcome != "ok":
            raise ToolCallError(str(ending.result), cause=ending.outcome)
        return await self._for_middleware(ending.result)

    async def _for_middleware(self, result: Any) -> Any:
        if isinstance(result, ResultWithFiles):
            files = [
                {"data": d, "media_type": a.media_type, "name": a.name} for a, d in result.files
            ]
            return ToolResult(await self._for_middleware(result.value), files)
        if isinstance(result, EncodedResult):
            return await self._port.kernel.platform.in_storage_thread(codec.decode, result.json)
        return codec.copy(result)

    async def _with_arguments(self, given: Any) -> OpenCall:
        call = self._call
        arguments = checked_for_storing(given, "The arguments", self._port.kernel.limits)
        if codec.same(arguments, call.arguments):
            return call
        if call.plan.approval:
            raise InvalidRequestError("The arguments of an approved call cannot change.")
        if self._tool is None:
            raise ToolCallError(f"The tool {call.name!r} no longer exists.", cause="error")
        plan = await plan_call(self._tool, arguments)
        if plan.refusal is not None:
            raise InvalidRequestError(plan.refusal)
        if plan.approval:
            raise InvalidRequestError("The new arguments would need an approval.")
        self._port.work_log.changed_arguments(call.id, call.arguments, arguments)
        return replace(call, arguments=arguments)

    async def _perform(self, call: OpenCall) -> CallEnding:
        port, tool = self._port, self._tool
        if call.plan.child or call.plan.client:
            # Shielded, since middleware's own timeout must not part us from what was committed.
            with trio.CancelScope(shield=True):
                await port.commit(run_writes.hand_over, call)
            self._handed_over.cancel()
            await trio.sleep_forever()
        assert tool is not None
        self._has_started = True
        if method := method_of(tool):
            with trio.CancelScope(shield=True):
                ending = await port.commit_large(run_writes.call_method, call, method.name)
                self._ending = ending
            return ending
        invocation = Invocation.begin(port, call.key, may_run_again=is_safe_to_rerun(tool))
        ending = CallEnding(*await invoke(port, tool, call, invocation))
        if ending.outcome == "ok":
            self.effects += invocation.effects
        return ending
