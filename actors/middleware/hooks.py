"""Finding a middleware's methods, and calling one so that it can neither hang nor fail unnamed."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

import attrs
import trio

from cellkeep.actors.bridges import user_code
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    RunFailedError,
    describe,
    first_in,
)

METHODS = ("on_input", "around_model", "around_tool")


@attrs.frozen
class Hook:
    """One method of one middleware."""

    owner: str
    method: str
    function: Callable[..., Awaitable[Any]]

    def failure(self, what: str) -> RunFailedError:
        return RunFailedError(
            f"The middleware {self.owner}.{self.method} {what}", cause="middleware"
        )


def hooks_for(method: str, middleware: Iterable[object]) -> list[Hook]:
    return [
        Hook(type(each).__name__, method, function)
        for each in middleware
        if (function := getattr(each, method, None)) is not None
    ]


def as_middleware(given: Iterable[object]) -> tuple[object, ...]:
    if not isinstance(given, Iterable):
        raise InvalidRequestError(
            f"middleware must be a list, as in middleware=[...], not {given!r}."
        )
    for each in (middleware := tuple(given)):
        if isinstance(each, type):
            raise InvalidRequestError(f"Middleware is an object. Write {each.__name__}(...).")
        if not (hooks := [hook for name in METHODS for hook in hooks_for(name, [each])]):
            raise InvalidRequestError(
                f"{each!r} is not middleware. It has none of the methods {', '.join(METHODS)}."
            )
        for hook in hooks:
            if not user_code.is_async(hook.function):
                raise InvalidRequestError(f"{hook.owner}.{hook.method} must be an async method.")
    return middleware


class Timer:
    """Counts a hook's own time. It stands still while a model or a tool works for the hook."""

    def __init__(self, seconds: float) -> None:
        self.seconds = self._left = seconds
        self.scope = trio.CancelScope(deadline=trio.current_time() + seconds)
        self._pauses = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if not self._pauses:
            self._left, self.scope.deadline = self.scope.deadline - trio.current_time(), math.inf
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.scope.deadline = trio.current_time() + self._left


async def call_hook(hook: Hook, timer: Timer, session_id: str, *arguments: Any) -> Any:
    """Errors of ours pass as they are, since that is how a hook refuses, or lets a failure by."""
    try:
        with timer.scope, user_code.contained():
            name = f"The middleware {hook.owner}.{hook.method}"
            return await user_code.watched(hook.function(*arguments), session_id, name)
    except Exception as raised:
        error = first_in(raised)
        is_misuse = isinstance(error, InvalidRequestError) and hook.method != "on_input"
        if isinstance(error, CellkeepError) and not is_misuse:
            raise error from error.__cause__
        if user_code.needs_asyncio(error):
            raise hook.failure("uses asyncio, but middleware runs on trio.") from error
        # What on_input raises may quote the very text that was to be redacted.
        what = f"{type(error).__name__}." if hook.method == "on_input" else describe(error)
        raise hook.failure(f"raised {what}") from error
    raise hook.failure(f"took more than {timer.seconds:g} s, the limit middleware_seconds.")
