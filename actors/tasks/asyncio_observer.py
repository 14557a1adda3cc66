"""Hearing of the tasks and timers that are made on an asyncio loop, which may be the user's own.

asyncio keeps no tree of tasks, and does not say who has a timeout. A loop of our own would show
both, but clients, pools and locks are bound to one loop, and users share them with their app.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Protocol

Task = asyncio.Task[Any]
MakeTask = Callable[[Coroutine[Any, Any, Any], contextvars.Context], Task]
_MAKERS_OF_TIMEOUTS = ("asyncio", "anyio", "async_timeout")


class Listener(Protocol):
    def start_task(
        self, coroutine: Coroutine[Any, Any, Any], context: contextvars.Context, make: MakeTask
    ) -> Task: ...
    def note_timer(self, timer: asyncio.TimerHandle, when: float) -> None: ...


# Who hears of what the current task makes. All other code on the loop is passed straight on.
listener = contextvars.ContextVar[Listener | None]("listener", default=None)


class _Observer:
    def __init__(self, loop: Any) -> None:
        self.users = 0
        self._loop, self._factory = loop, loop.get_task_factory()
        self._own = {name: vars(loop).get(name) for name in ("call_at", "call_later")}
        loop.set_task_factory(self._create_task)
        loop.call_at = self._noting(loop.call_at, float)
        loop.call_later = self._noting(loop.call_later, loop.time)

    def remove(self) -> None:
        if self._loop.get_task_factory() == self._create_task:
            self._loop.set_task_factory(self._factory)
        for name, own in self._own.items():
            delattr(self._loop, name) if own is None else setattr(self._loop, name, own)

    def _create_task(self, loop: Any, coroutine: Any, **options: Any) -> Task:
        def make(coroutine: Any, context: contextvars.Context | None) -> Task:
            named = options | {"context": context} if context is not None else options
            if self._factory is None:
                return asyncio.Task(coroutine, loop=loop, **named)
            task: Task = self._factory(loop, coroutine, **named)
            return task

        given: contextvars.Context | None = options.get("context")
        if (hearer := listener.get() if given is None else given.get(listener)) is None:
            return make(coroutine, None)
        context = contextvars.copy_context() if given is None else given.copy()
        return hearer.start_task(coroutine, context, make)

    def _noting(self, schedule: Callable[..., Any], start: Callable[[], float]) -> Any:
        def noting(time: float, callback: Any, *arguments: Any, **options: Any) -> Any:
            timer = schedule(time, callback, *arguments, **options)
            hearer = listener.get()
            if hearer and str(getattr(callback, "__module__", "")).startswith(_MAKERS_OF_TIMEOUTS):
                hearer.note_timer(timer, start() + time)
            return timer

        return noting


_observers: dict[asyncio.AbstractEventLoop, _Observer] = {}


@contextlib.contextmanager
def observing(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """The loop is left as it was when the last such block ends."""
    observer = _observers[loop] = _observers.get(loop) or _Observer(loop)
    observer.users += 1
    try:
        yield
    finally:
        observer.users -= 1
        if not observer.users:
            _observers.pop(loop).remove()
