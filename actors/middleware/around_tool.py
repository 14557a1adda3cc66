"""`around_tool`: the call on its way in, and its result on its way out."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from cellkeep.actors.middleware.context import MiddlewareContext
from cellkeep.actors.middleware.hooks import Timer, call_hook, hooks_for
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.records import ToolCall


def wraps_tools(port: Port) -> bool:
    return bool(port.middleware and hooks_for("around_tool", port.middleware))


async def around_tool(
    port: Port, call: ToolCall, run: Callable[[ToolCall], Awaitable[Any]], index: int = 0
) -> Any:
    if index == len(hooks := hooks_for("around_tool", port.middleware)):
        return await run(call)
    hook, timer = hooks[index], Timer(port.kernel.limits.middleware_seconds)
    results = []

    async def call_next(changed: ToolCall) -> Any:
        if not (
            isinstance(changed, ToolCall) and (changed.id, changed.name) == (call.id, call.name)
        ):
            raise InvalidRequestError("call_next takes the call, whose arguments alone may change.")
        with timer.paused():
            results.append(await around_tool(port, changed, run, index + 1))
        return results[-1]

    key = f"{port.session_id} {port.view.head.epoch} {call.id} {index}"
    ctx = MiddlewareContext(port, hook, timer, key)
    result = await call_hook(hook, timer, port.session_id, ctx, call, call_next)
    if inspect.iscoroutine(result):
        result.close()
        raise hook.failure("returned a coroutine. Write `return await call_next(call)`.")
    if result is None and (not results or results[-1] is not None):
        raise hook.failure("returned None. Return the result, or raise ForbiddenError to refuse.")
    return result
