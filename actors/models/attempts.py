"""Sending one request to a model, again after each passing failure."""

import functools
import math
import re
from collections.abc import Awaitable, Sequence
from typing import Any

import trio

from cellkeep.actors import logs
from cellkeep.actors.models.metering import Meter
from cellkeep.actors.models.model import Model, ModelRequest, Reply
from cellkeep.actors.models.repairs import is_about_history, may_be_about_history
from cellkeep.actors.models.window import text_size
from cellkeep.actors.runtime.session.model_call_log import CallNotes
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.values.errors import (
    ModelError,
    RunFailedError,
    RunSupersededError,
    describe,
)
from cellkeep.store_sqlite.values.records import tokens_in
from cellkeep.store_sqlite.values.spent import Priced

_LONGEST_BACKOFF = 8.0
_SECRET_SETTING = re.compile("api.?key|secret|password|authoriz|token$|headers", re.IGNORECASE)


class recorded:
    """Keep a record of all the attempts at `reply`, for the run's next commit to store."""

    def __init__(self, port: Port, reply: Reply, asked_by: str | None = None) -> None:
        message_id = None if asked_by else reply._message_id
        self._notes = reply._notes = CallNotes(port.kernel.platform.now, message_id, asked_by)
        port.model_calls.append(self._notes)
        self._port, reply._pass_fence, reply._meter = port, port.pass_fence, port.meter

    def __enter__(self) -> CallNotes:
        return self._notes

    def __exit__(self, *_: object) -> None:
        if not self._notes.has_begun and self._port.meter is not None:
            self._port.model_calls.remove(self._notes)  # A budget refused it.
        elif not self._notes.is_over:
            self._notes.end(None)


async def ask_patiently(
    model: Model, request: ModelRequest, reply: Reply, retries: int | None
) -> ModelError | None:
    """Return an error that the history may have caused. `None` for `retries` never gives up."""
    failures = 0
    while (error := await attempt(model, request, reply)) is not None:
        if is_about_history(error):
            return error
        asked = max(0, error.details.get("retry_after") or 0)
        is_too_long = asked > getattr(model, "_longest_retry_after", math.inf)
        if not error.retryable or (retries is not None and (failures >= retries or is_too_long)):
            if may_be_about_history(error):
                return error
            raise error
        reply._take_back()
        backoff = min(_LONGEST_BACKOFF, 0.5 * 2 ** min(failures, 10))
        delay = asked or backoff * (1 - request._kernel.platform.jitter() / 4)
        log = logs.about(request.session_id, reply._run_id)
        log.warning("The model failed; asking again in %.1f s. %s", delay, error)
        await trio.sleep(delay)
        failures += 1
    return None


def attempt(model: Model, request: ModelRequest, reply: Reply) -> Awaitable[ModelError | None]:
    # A `Fallback` makes an attempt of its own for each of its models.
    is_metered = reply._meter is not None and not getattr(model, "_makes_own_attempts", False)
    return (_metered if is_metered else _attempt)(model, request, reply)


async def _metered(model: Model, request: ModelRequest, reply: Reply) -> ModelError | None:
    meter, notes = reply._meter, reply._notes
    assert meter is not None
    assert notes is not None
    notes.withdraw_attempt()
    before = notes.spent
    size = _input_size(request, *notes.measured)
    charge = await meter.begin(_priced(model, None), tokens_in(size), lambda: notes.spent - before)
    error = await _attempt(model, request, reply)
    if error is None:
        spent = notes.spent_if_whole - before
        charge.usage = lambda: spent
    await meter.end(charge)
    return error


async def _attempt(model: Model, request: ModelRequest, reply: Reply) -> ModelError | None:
    if reply._pass_fence is not None:
        await reply._pass_fence()  # A stop that is being stored could not count this attempt.
    if (notes := reply._notes) is not None:
        notes.instructions, notes.tools = request.instructions, request.tools
        notes.input_size = functools.partial(_input_size, request, *notes.measured)
        notes.trying(_priced(model, reply._meter), _settings_of(model))
    try:
        await model.generate(request, reply)
    except Exception as raised:
        error = _as_model_error(raised)
        if notes is not None:
            notes.failed(error)
        return error
    return None


def _priced(model: Model, meter: Meter | None) -> Priced:
    name, url = name_of(model), getattr(model, "_url", None)
    provider = getattr(model, "_recorded_provider", type(model).__name__)
    url = _without_credentials(url) if isinstance(url, str) else None
    return Priced(name, provider, url, meter.own_price(name) if meter else None)


@functools.lru_cache(maxsize=64)
def _without_credentials(url: str) -> str:
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)


def _input_size(request: ModelRequest, measured: Sequence[Any], size: int) -> int:
    messages = request.messages
    return len(request.instructions) + (
        size if messages is measured else sum(map(text_size, messages))
    )


def name_of(model: Model) -> str:
    name = getattr(model, "name", None)
    return name if isinstance(name, str) else type(model).__name__


def _settings_of(model: Model) -> dict[str, Any]:
    settings = getattr(model, "_recorded_settings", None)
    return _without_secrets(settings) if isinstance(settings, dict) else {}


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            str(name): "[hidden]" if _SECRET_SETTING.search(str(name)) else _without_secrets(inner)
            for name, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [_without_secrets(inner) for inner in value]
    return value if isinstance(value, str | int | float | None) else repr(value)


def _as_model_error(error: Exception) -> ModelError:
    is_a_budget_s = isinstance(error, RunFailedError) and error.cause in ("budget", "unknown_price")
    if isinstance(error, RunSupersededError) or is_a_budget_s:
        raise error
    if isinstance(error, ModelError):
        return error
    passing = isinstance(error, ConnectionError | TimeoutError)
    made = ModelError(f"The model raised {describe(error)}", cause="exception", retryable=passing)
    made.__cause__ = error
    return made
