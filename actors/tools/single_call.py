"""Running one tool call, and committing whatever comes of it."""

from cellkeep.actors.middleware.around_tool import wraps_tools
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.call_state import Invocation
from cellkeep.actors.tools.invoking import CUT_OFF_BY_A_RESTART, invoke
from cellkeep.actors.tools.through_middleware import WrappedCall
from cellkeep.actors.tools.tool import Tool, is_safe_to_rerun, method_of
from cellkeep.store_sqlite.board.artifacts import EncodedResult, ResultWithFiles
from cellkeep.store_sqlite.rules.runs import run_writes
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.store_sqlite.values.stored import CallEnding, OpenCall

_LARGE = 64 * 1024


async def call_tool(port: Port, tool: Tool | None, call: OpenCall) -> CellkeepError | None:
    """Every driver runs a tool through here. `call` is stored already; this stores its result.

    If middleware failed, give its error, with which the driver must fail the run.
    """
    effects, failure = run_writes.Effects(), None
    if (ending := _ending_without_running(port, tool, call)) is not None:
        pass
    elif call.plan.is_wrapped or wraps_tools(port):
        wrapped = WrappedCall(port, tool, call)
        if (ending := await wrapped.run()) is None:
            return None
        effects, failure = wrapped.effects, wrapped.failure
    elif tool is not None and (method := method_of(tool)):
        await port.commit_large(run_writes.call_method, call, method.name)
        return None
    else:
        assert tool is not None
        invocation = Invocation.begin(port, call.key, may_run_again=is_safe_to_rerun(tool))
        ending = CallEnding(*await invoke(port, tool, call, invocation))
        effects = invocation.effects if ending.outcome == "ok" else effects
    is_large = isinstance(ending.result, EncodedResult | ResultWithFiles) or (
        isinstance(ending.result, str) and len(ending.result) > _LARGE
    )
    await (port.commit_large if is_large else port.commit)(
        run_writes.record_result, call, ending.outcome, ending.result, effects
    )
    return failure


def _ending_without_running(port: Port, tool: Tool | None, call: OpenCall) -> CallEnding | None:
    """For a call that a restart cut off, or whose tool is no longer what it was."""
    if call.ending is not None or call.plan.child or call.plan.client:
        return None
    is_method, was_cut_off = bool(tool and method_of(tool)), call.started_by != port.run.id
    if is_method and (call.plan.is_method or not was_cut_off):
        return None
    if call.plan.is_method:
        return CallEnding("not_executed", f"The tool {call.name!r} has changed or gone.")
    if was_cut_off and not (tool and is_safe_to_rerun(tool)):
        return CallEnding("unknown", CUT_OFF_BY_A_RESTART)
    if tool is None:
        return CallEnding("error", f"The tool {call.name!r} no longer exists.")
    return None
