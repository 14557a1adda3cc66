"""`on_input`: each middleware in turn sees the input, before any of it is stored."""

import functools
import traceback
from collections.abc import Sequence
from typing import Any

from cellkeep.actors import logs
from cellkeep.actors.middleware.budget import meter_for
from cellkeep.actors.middleware.context import InputContext
from cellkeep.actors.middleware.hooks import Hook, Timer, call_hook, hooks_for
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.store_sqlite.rules.runs import spending
from cellkeep.store_sqlite.rules.transcript.inputs import messages_from
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    ModelError,
    RunFailedError,
    RunStartRejectedError,
    quoted_in,
)
from cellkeep.store_sqlite.values.limits import checked_for_storing
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.stored import NewInput, Screened


async def screen(middleware: Sequence[object], kernel: Kernel, given: NewInput) -> Screened:
    meter = meter_for(kernel, given.session_id, given, middleware)
    hooks, ctx = hooks_for("on_input", middleware), InputContext(kernel, given, meter)
    try:
        return ctx._with_what_was_spent(await _through(hooks, kernel, given, ctx))
    except CellkeepError:
        if (spent := ctx._with_what_was_spent(())).calls:
            count = functools.partial(spending.add_for_refused_input, screened=spent)
            kernel.ask_later(given.parent or given.session_id, count)
        raise
    finally:
        if meter is not None:
            meter.close()


async def _through(
    hooks: Sequence[Hook], kernel: Kernel, given: NewInput, ctx: InputContext
) -> tuple[Message, ...]:
    messages = given.messages
    for hook in hooks:
        timer = Timer(kernel.limits.middleware_seconds)
        try:
            returned = await call_hook(hook, timer, given.session_id, ctx, list(messages))
            messages = _checked(hook, kernel, returned)
        except RunFailedError as error:
            _log_without_its_text(hook, given.session_id, error)
            raise RunStartRejectedError(error.message, cause=error.cause) from None
        except ModelError as error:
            if quoted_in(error) is None:
                raise
            # Any caller gets this error, and a provider's words may name the account.
            logs.about(given.session_id).warning("%s.on_input failed. %s", hook.owner, error)
            said = f"The model that {hook.owner}.on_input asked has failed. The log says more."
            raise ModelError(said, cause=error.cause, retryable=error.retryable) from None
    return messages


def _checked(hook: Hook, kernel: Kernel, returned: Any) -> tuple[Message, ...]:
    if not (isinstance(returned, list | tuple) and all(isinstance(m, Message) for m in returned)):
        raise hook.failure(f"must return a list of Messages, but gave a {type(returned).__name__}.")
    if not returned:
        raise hook.failure("returned no message. To refuse input, raise ForbiddenError.")
    try:
        fields = checked_for_storing(list(returned), "The input", kernel.limits)
        return messages_from(fields)
    except (CellkeepError, ValueError) as error:
        raise hook.failure(f"returned input that is not valid. {error}") from None


def _log_without_its_text(hook: Hook, session_id: str, error: RunFailedError) -> None:
    what = "failed"
    if (raised := error.__cause__) is not None:
        *_, (frame, line) = traceback.walk_tb(raised.__traceback__)
        what = f"raised {type(raised).__name__} at {frame.f_code.co_filename}:{line}"
    logs.about(session_id).warning("%s.on_input %s, so an input was refused.", hook.owner, what)
