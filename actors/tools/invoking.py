"""Calling a tool's function, and turning whatever comes of it into an outcome and JSON."""

import contextlib
import functools
import re
from typing import Any

import trio

from cellkeep.actors import logs
from cellkeep.actors.bridges import user_code
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.call_state import Invocation
from cellkeep.actors.tools.context import ToolContext
from cellkeep.actors.tools.file_results import ToolResult
from cellkeep.actors.tools.tool import CutOffError, Tool, bind_call, return_hint_of
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.board.artifacts import EncodedResult, check_size
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.records import Outcome
from cellkeep.store_sqlite.values.stored import OpenCall
from cellkeep.store_sqlite.values.user import user_values

MAY_HAVE_HAPPENED = "It may or may not have had its effect. Check before calling it again."
CUT_OFF_BY_A_RESTART = f"The call was cut off by a restart. {MAY_HAVE_HAPPENED}"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+>")


async def invoke(
    port: Port, tool: Tool, call: OpenCall, invocation: Invocation
) -> tuple[Outcome, Any]:
    timer, bound = trio.CancelScope(), None

    async def before_start() -> None:
        await port.pass_fence()
        if bound is not None and bound.timeout is not None:
            timer.relative_deadline = bound.timeout

    try:
        bound = bind_call(tool, call.arguments, lambda: ToolContext(port, invocation, call.id))
        function = bound.function
        if bound.is_for_asyncio:
            function = functools.partial(user_code.on_asyncio, port.kernel, function)
        with contextlib.nullcontext() if bound.timeout is None else timer:
            name = f"The tool {tool.name}"
            result = await user_code.call(
                port.kernel, port.session_id, name, function, before_start
            )
            if user_values.is_lazy(result):  # Its items may be the tool's real work.
                listing = functools.partial(user_values.listed, result)
                result = await user_code.call(port.kernel, port.session_id, name, listing)
        if not timer.cancelled_caught:
            if call.plan.path is not None and port.run.keeps_types:
                invocation.effects.exact = _exact(port, tool, result)
            return "ok", await as_json(port, result)
    except Exception as error:
        port.check_fence()
        if isinstance(error, CutOffError):
            return "unknown", f"{error} {MAY_HAVE_HAPPENED}"
        if not timer.cancel_called:
            port.work_log.failed("tool", call.id, error)
            is_async = bound is not None and user_code.is_async(bound.function)
            return "error", _complaint(port, call, error, is_async)
    finally:
        invocation.is_open = False
    assert bound is not None
    return "unknown", f"The call timed out after {bound.timeout:g} s. {MAY_HAVE_HAPPENED}"


def _exact(port: Port, tool: Tool, result: Any) -> tuple[str, Any] | None:
    """A workflow gets the very value that the tool returned, and not what a model would read."""
    value, limits = result.value if isinstance(result, ToolResult) else result, port.kernel.limits
    if (hint := return_hint_of(tool)) in (Any, str) and user_values.is_plain(value):
        return None
    plain, what = json_by_any_means(value, limits.json_depth), "The tool ran, but its result"
    exact = user_values.exact_result(value, plain, hint, what, limits)
    return None if exact is None else (codec.digest(plain), exact)


def _complaint(port: Port, call: OpenCall, error: Exception, is_async: bool) -> str:
    if is_async and user_code.needs_asyncio(error):
        complaint = f"The tool {call.name} uses asyncio. Mark it with @tool(asyncio=True)."
        port.log.error("%s", complaint)
        return complaint
    return logs.for_everyone(error, f"The tool {call.name}, in the call {call.id},", port.log)


async def as_json(port: Port, result: Any) -> Any:
    """The tool did its work, so a result that JSON cannot hold is still not an error."""
    if isinstance(result, ToolResult):
        described = await port.kernel.platform.in_storage_thread(_describe, port, result)
        return artifacts.ResultWithFiles(await as_json(port, result.value), described)
    if type(result) is str and result.isascii():
        return result
    limits, pieces = port.kernel.limits, list[bytes]()
    try:
        for piece in codec.encode_in_pieces(result):
            if pieces:
                await trio.lowlevel.checkpoint()
            pieces.append(piece)
    except Exception:
        return await port.kernel.platform.in_storage_thread(
            json_by_any_means, result, limits.json_depth
        )
    if sum(map(len, pieces)) <= limits.inline_result_bytes:
        return json_by_any_means(result, limits.json_depth)
    # Walking a large value in Python would hold up every session, and an artifact needs no check.
    if isinstance(result, str):
        return str.__str__(result)
    return EncodedResult(await port.kernel.platform.in_storage_thread(b"".join, pieces))


def _describe(port: Port, result: ToolResult) -> tuple[tuple[Artifact, bytes], ...]:
    files = []
    for file in result.files:
        check_size(len(data := file["data"]), port.kernel.limits.artifact_bytes)
        files.append((artifacts.describe_bytes(data, file["media_type"], None, file["name"]), data))
    return tuple(files)


def json_by_any_means(result: Any, depth: int) -> Any:
    with contextlib.suppress(Exception):
        # Twice, since only the JSON shows how deep a record's fields go.
        return codec.checked(codec.checked(codec.repair(result), "", depth), "", depth)
    with contextlib.suppress(Exception):
        if not _ADDRESS.search(text := repr(result)):  # Python's default says nothing of the value.
            return codec.repair(text)
    return f"A value of the type {type(result).__name__}, which cannot be shown."
