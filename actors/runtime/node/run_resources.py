"""What runs share: the user's `deps`, limits on threads, and connections such as HTTP clients."""

import math
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import trio

from cellkeep.actors.runtime.node.kernel_tasks import Tasks
from cellkeep.actors.runtime.observer import Observer

T = TypeVar("T")


class _Service:
    def __init__(self) -> None:
        self.ready = trio.Event()
        self.finished = trio.Event()
        self.patience = trio.CancelScope()
        self.value: Any = None
        self.error: Exception | None = None


class Services:
    def __init__(self, deps: Any, tasks: Tasks, observer: Observer) -> None:
        self.deps = deps
        self._tasks = tasks
        self._observer = observer
        self._running: dict[Hashable, _Service] = {}
        self._limiters = weakref.WeakValueDictionary[Hashable, trio.CapacityLimiter]()

    def limiter(self, key: Hashable, size: int) -> trio.CapacityLimiter:
        """The one limiter for `key`. It lasts while anything holds it, even an abandoned thread."""
        return self._limiters.get(key) or self._limiters.setdefault(key, trio.CapacityLimiter(size))

    async def get(
        self,
        key: Hashable,
        opener: Callable[[], AbstractAsyncContextManager[T]],
        idle_seconds: float = math.inf,
    ) -> T:
        """The one connection for `key`. It is opened on first use, and closed when it is idle."""
        if (service := self._running.get(key)) is None:
            service = self._running[key] = _Service()
            self._tasks.start(self._keep, key, service, opener)
        await service.ready.wait()
        service.patience.deadline = trio.current_time() + idle_seconds
        if service.error is not None:
            raise service.error
        value: T = service.value
        return value

    def discard(self, key: Hashable, value: object) -> None:
        """Close a service that has broken; the next `get` opens another."""
        if (service := self._running.get(key)) is not None and service.value is value:
            self._running.pop(key).finished.set()

    def close(self) -> None:
        for service in self._running.values():
            service.finished.set()

    async def _keep(
        self,
        key: Hashable,
        service: _Service,
        opener: Callable[[], AbstractAsyncContextManager[Any]],
    ) -> None:
        try:
            async with opener() as service.value:
                service.ready.set()
                with service.patience:
                    await service.finished.wait()
                self.discard(key, service.value)
        except Exception as error:
            if service.ready.is_set():
                self._observer.service_failed(error)
            service.error = error
        finally:
            service.ready.set()
            if self._running.get(key) is service:
                del self._running[key]
