"""The tasks of a workflow that is written for asyncio."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import math
import weakref
from collections.abc import Awaitable, Callable, Container, Iterator
from typing import Any, NoReturn, TypeVar

import trio

from cellkeep.actors.background import open_background
from cellkeep.actors.bridges import user_code
from cellkeep.actors.bridges.asyncio_loop import contained
from cellkeep.actors.bridges.portal import Portal
from cellkeep.actors.runtime.port import Port
from cellkeep.actors.workflows import asyncio_inspection as inspection
from cellkeep.actors.workflows.asyncio_inspection import Task
from cellkeep.actors.workflows.position import position
from cellkeep.actors.workflows.tasks import Tasks
from cellkeep.store_sqlite.values.errors import RunSupersededError

T = TypeVar("T")


class _Event:
    def __init__(self) -> None:
        self._is_set = False
        self.futures: set[asyncio.Future[None]] = set()

    def set(self) -> None:
        self._is_set = True
        while self.futures:
            self.futures.pop().set_result(None)

    def is_set(self) -> bool:
        return self._is_set


class AsyncioTasks(Tasks):
    cancelled = asyncio.CancelledError

    def __init__(self, port: Port) -> None:
        super().__init__(port)
        self._token = trio.lowlevel.current_trio_token()
        self._loop: asyncio.AbstractEventLoop
        self._nursery: trio.Nursery
        # The unfinished tasks that have used the context, by the task of their function or step.
        self._children: dict[Task, set[Task]] = {}
        self._lately_alive = weakref.WeakSet[Task]()
        # Whether each task that is behind a shield has been cancelled meanwhile.
        self._shielded: dict[Task | None, bool] = {}

    async def run(
        self, function: Callable[[], Awaitable[T]], helper: Callable[[], Awaitable[NoReturn]]
    ) -> T:
        async def both() -> T:
            self._loop, own = asyncio.get_running_loop(), asyncio.current_task()
            self.top = asyncio.ensure_future(contained(function))
            pair = self.top, asyncio.ensure_future(helper())
            try:
                await asyncio.wait(pair, return_when=asyncio.FIRST_COMPLETED)
                result: T = next(task for task in pair if task.done()).result()
                return result
            except asyncio.CancelledError:
                if self.top.cancelled() and not (own and own.cancelling()):
                    raise RuntimeError("The function raised CancelledError.") from None
                raise
            finally:
                for task in [*pair, *(t for tasks in self._children.values() for t in tasks)]:
                    task.cancel()
                    task.add_done_callback(lambda task: task.cancelled() or task.exception())

        async with open_background() as self._nursery:
            return await user_code.on_asyncio(self.port.kernel, both)

    def current(self) -> Task | None:
        return asyncio.current_task() if asyncio._get_running_loop() is self._loop else None

    def is_beside(self, owner: Task) -> bool:
        if (task := self.current()) is None or task is owner:
            return False
        if task not in (children := self._children.setdefault(owner, set())):
            children.add(task)
            task.add_done_callback(children.discard)
        return True

    def has_children(self, owner: Task) -> bool:
        return any(not task.done() for task in self._children.get(owner, ()))

    has_company = is_beside

    def trace(self) -> tuple[Task | None, Container[Task]]:
        if (task := self.current()) not in self._lately_alive:
            self._lately_alive = weakref.WeakSet(asyncio.all_tasks())
        return task, self._lately_alive

    def may_swap_with(self, trace: tuple[Task, Container[Task | None]]) -> bool:
        other, alive_then = trace
        has_ended = other.done() or other.cancelling()
        return other is not self.current() and (not has_ended or self.current() in alive_then)

    def all_wait(self, waiting: Container[Task]) -> bool:
        own = self._own()
        return all(t in waiting or inspection.is_joining(t, own) for t in own - {self.current()})

    def _another_may_run(self, ticks: int) -> bool:
        # Callbacks pass results on too, and belong to no task, so the whole loop counts.
        ready = getattr(self._loop, "_ready", None)
        return ready is None or len(ready) >= len(self._settling)

    def any_wants_a_lock(self) -> bool:
        return any(map(inspection.wants_a_lock, self._own()))

    def any_has_a_timeout(self) -> bool:
        own = self._own()
        return any(inspection.has_a_timeout(task, own) for task in own)

    async def awaits_a_timeout(self) -> bool:
        answer = self._loop.create_future()
        # A task shows its timeouts only while it is suspended.
        self._loop.call_soon(lambda: answer.set_result(self.any_has_a_timeout()))
        await self.until_done(answer)
        return bool(answer.result())

    async def let_new_tasks_start(self) -> None:
        await asyncio.sleep(0)

    def _own(self) -> set[Task]:
        """A task that a finished step left behind, such as a pool's, is not the run's."""
        places = {t: inspection.context_of(t).get(position) for t in asyncio.all_tasks()}
        return {
            task
            for task, at in places.items()
            if at and at.tasks is self and (at.invocation.is_open or at.owner is task)
        }

    def now(self) -> float:
        return self._loop.time()

    def event(self) -> _Event:
        return _Event()

    async def wait(self, event: Any, seconds: float = math.inf) -> None:
        if event.is_set():
            return await self.checkpoint()
        event.futures.add(future := self._loop.create_future())
        try:
            await self.until_done(future, seconds)
        finally:
            event.futures.discard(future)

    async def checkpoint(self) -> None:
        with self._absorbing():
            await asyncio.sleep(0)

    async def until_done(self, future: asyncio.Future[Any], seconds: float = math.inf) -> None:
        deadline = self.now() + seconds
        while not future.done() and (left := deadline - self.now()) > 0:
            with self._absorbing():
                await asyncio.wait([future], timeout=None if left == math.inf else left)

    @contextlib.contextmanager
    def _absorbing(self) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            if self.current() not in self._shielded:
                raise
            self._shielded[self.current()] = True

    @contextlib.contextmanager
    def shield(self) -> Iterator[None]:
        if (task := self.current()) in self._shielded or task is None:
            yield
            return
        self._shielded[task] = False
        try:
            yield
        finally:
            if self._shielded.pop(task):
                self._loop.call_soon(_cancel_again, task)

    async def call(self, name: str, function: Callable[[], Any]) -> Any:
        port = self.port
        if user_code.is_async(function):
            await self.on_trio(port.pass_fence)
            return await contained(function)
        # In a tuple, because a coroutine that it returns belongs here and not on trio.
        (result,) = await self.on_trio(
            lambda: user_code.call(
                port.kernel, port.session_id, name, lambda: (function(),), port.pass_fence
            )
        )
        return await contained(lambda: result) if inspect.isawaitable(result) else result

    async def on_trio(self, function: Callable[[], Awaitable[T]]) -> T:
        try:
            return await _Crossing(self._token, self._nursery, self).run(function)
        except RunSupersededError:
            if self.port.is_live:
                raise
            # The fence can be quicker than the cancellation, which has to cross from trio.
            raise asyncio.CancelledError from None

    def on_trio_soon(self, function: Callable[[], object]) -> None:
        Portal(self._token).call_soon(function)

    def from_trio_soon(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The embedding program has closed its loop.
            self._loop.call_soon_threadsafe(function)


class _Crossing(Portal):
    """One call onto trio. It keeps its caller's context variables, and ends with the run."""

    def __init__(
        self, token: trio.lowlevel.TrioToken, nursery: trio.Nursery, tasks: AsyncioTasks
    ) -> None:
        super().__init__(token)
        self._nursery, self._tasks, self._context = nursery, tasks, contextvars.copy_context()

    def closed_error(self) -> BaseException:
        """The run has ended or is suspended, which the user's `except Exception` must not see."""
        return asyncio.CancelledError()

    def spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        self._context.run(self._nursery.start_soon, work)

    async def wait(self, future: concurrent.futures.Future[T]) -> T:
        wrapped = asyncio.wrap_future(future)
        try:
            await self._tasks.until_done(wrapped)
            return wrapped.result()
        finally:
            wrapped.cancel()


def _cancel_again(task: Task) -> None:
    """Unless the task has since left the timeout that cancelled it."""
    if task.cancelling():
        task.uncancel()
        task.cancel()
