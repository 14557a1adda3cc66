"""The tasks of a workflow that is written for asyncio."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import math
import os
import types
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from typing import Any, TypeVar

import attrs
import outcome
import trio

from cellkeep.actors.background import open_background
from cellkeep.actors.bridges import user_code
from cellkeep.actors.bridges.asyncio_loop import contained
from cellkeep.actors.bridges.portal import Portal
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tasks.asyncio_observer import MakeTask, Task, listener, observing
from cellkeep.actors.tasks.tasks import (
    BlockedOn,
    Branch,
    Helper,
    Tasks,
    current_branch,
    took_too_long,
)
from cellkeep.store_sqlite.values.errors import RunSupersededError

T = TypeVar("T")

_LIBRARY = os.path.dirname(asyncio.__file__)
_LOCKS = (".acquire", "Event.wait", "Condition.wait", "Queue.get", "Queue.put")


class _Event:
    def __init__(self) -> None:
        self._is_set = False
        self.futures: set[asyncio.Future[None]] = set()

    def set(self) -> None:
        self._is_set = True
        while self.futures:
            _resolve(self.futures.pop())

    def is_set(self) -> bool:
        return self._is_set


@attrs.define
class _Seen:
    """What is known of a task of the function's."""

    coroutine: Any
    awaited: Any = None
    children: int = 0


class AsyncioTasks(Tasks):
    cancelled = asyncio.CancelledError
    shuffles = False
    # A result passes through a callback or two for each `gather` or `wait` around its task.
    quiet_ticks = 6

    def __init__(self, port: Port) -> None:
        super().__init__(port)
        self._token = trio.lowlevel.current_trio_token()
        self._loop: asyncio.AbstractEventLoop
        self._nursery: trio.Nursery
        self._seen: dict[Branch, _Seen] = {}
        self._timers = weakref.WeakKeyDictionary[Branch, dict[asyncio.TimerHandle, float]]()
        # Whether each task that is behind a shield has been cancelled meanwhile.
        self._shielded: dict[Task | None, bool] = {}

    async def run(self, root: Branch, function: Callable[[], Awaitable[T]], *helpers: Helper) -> T:
        async def top() -> T:
            current_branch.set(root)
            listener.set(self)
            return await self._observe(root, contained(function))

        async def all_of_them() -> T:
            self._loop, own = asyncio.get_running_loop(), asyncio.current_task()
            with observing(self._loop):
                tasks: list[Task] = [asyncio.ensure_future(helper()) for helper in helpers]
                tasks.append(first := asyncio.ensure_future(top()))
                try:
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                    result: T = next(task for task in tasks if task.done()).result()
                    return result
                except asyncio.CancelledError:
                    if first.cancelled() and not (own and own.cancelling()):
                        raise RuntimeError("The function raised CancelledError.") from None
                    raise
                finally:
                    for task in {*tasks, *filter(None, (each.task for each in self.branches))}:
                        task.cancel()
                        task.add_done_callback(lambda task: task.cancelled() or task.exception())

        async with open_background() as self._nursery:
            return await user_code.on_asyncio(self.port.kernel, all_of_them)

    def start_task(
        self, coroutine: Coroutine[Any, Any, Any], context: contextvars.Context, make: MakeTask
    ) -> Task:
        if (parent := context.get(current_branch)) is None or not parent.invocation.is_open:
            return make(coroutine, context)  # As in a pool that a finished step left behind.
        context.run(current_branch.set, branch := self.note_start(parent, None))
        if branch.enclosing:
            branch.task = task = make(coroutine, context)
            return task
        seen = self._seen.get(parent) or _Seen(None)
        seen.children += 1

        def note_end(_: Task) -> None:
            coroutine.close()  # It may have been cancelled before it started.
            seen.children -= 1
            self.note_end(branch)

        branch.task = task = make(self._observe(branch, coroutine), context)
        task.add_done_callback(note_end)
        return task

    async def _observe(self, branch: Branch, coroutine: Coroutine[Any, Any, T]) -> T:
        branch.task, self._seen[branch] = asyncio.current_task(), _Seen(coroutine)
        try:
            result: T = await self._slices(self._seen[branch])
            return result
        finally:
            del self._seen[branch]

    @types.coroutine
    def _slices(self, seen: _Seen) -> Generator[Any, Any, Any]:
        sent: outcome.Outcome[Any] = outcome.Value(None)
        while True:
            self.activity += not (branch := current_branch.get()) or not branch.enclosing
            try:
                seen.awaited = sent.send(seen.coroutine)
            except StopIteration as stop:
                return stop.value
            try:
                sent = outcome.Value((yield seen.awaited))
            except BaseException as error:
                sent = outcome.Error(error)

    def note_timer(self, timer: asyncio.TimerHandle, when: float) -> None:
        if (branch := current_branch.get()) is not None:
            self._timers[branch] = self._timers_of(branch) | {timer: when}

    def _timers_of(self, branch: Branch) -> dict[asyncio.TimerHandle, float]:
        timers, now = self._timers.get(branch, {}).items(), self.now()
        return {timer: when for timer, when in timers if when > now and not timer.cancelled()}

    def current(self) -> Task | None:
        with contextlib.suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                return asyncio.current_task()
        return None

    def blocked_on(self, branch: Branch) -> BlockedOn:
        if (seen := self._seen.get(branch)) is None:
            return "other"
        calls, coroutine = [], seen.coroutine
        while inspect.iscoroutine(coroutine):
            name = coroutine.__qualname__
            if inspect.getfile(coroutine.cr_code).startswith(_LIBRARY) or "TaskGroup." in name:
                calls.append(name)
            coroutine = coroutine.cr_await
        calls = calls[1:] if calls[:1] == ["wait_for"] and calls[1:] else calls
        if not calls and isinstance(seen.awaited, asyncio.Task):
            return "tasks" if any(seen.awaited is each.task for each in self._seen) else "other"
        is_gathering = not calls and type(seen.awaited) not in (asyncio.Future, type(None))
        is_waiting = calls[:1] in (["wait"], ["wait_for"], ["TaskGroup.__aexit__"])
        if is_gathering or is_waiting or "wait_for_one" in "".join(calls):  # As as_completed does.
            return "tasks" if seen.children else "other"
        is_lock = bool(calls) and calls[-1].endswith(_LOCKS) and not self._timers_of(branch)
        return "lock" if is_lock else "other"

    def is_joined(self, branch: Branch) -> bool:
        return bool(branch.task.done() or branch.task.cancelling())

    def now(self) -> float:
        return self._loop.time()

    def deadline(self, branch: Branch) -> float:
        """A timeout of a task that waits for this one may well cancel this one too."""
        times = [
            when
            for each in branch.lineage()
            if (timers := self._timers_of(each))
            and (each.task is branch.task or each.enclosing or self.blocked_on(each) == "tasks")
            for when in timers.values()
        ]
        return min(times, default=math.inf)

    def has_timeout(self, branch: Branch) -> bool:
        return bool(self._timers_of(branch))

    def event(self) -> _Event:
        return _Event()

    async def wait(self, event: Any, seconds: float = math.inf) -> None:
        deadline = self.now() + seconds
        while not event.is_set() and self.now() < deadline:
            event.futures.add(future := self._loop.create_future())
            timer = self._loop.call_at(deadline, _resolve, future) if seconds < math.inf else None
            try:
                with self._absorbing():
                    await future
            finally:
                event.futures.discard(future)
                if timer is not None:
                    timer.cancel()

    async def checkpoint(self) -> None:
        with self._absorbing():
            await asyncio.sleep(0)

    async def raise_if_cancelled(self) -> None:
        if (task := self.current()) is not None and task.cancelling():
            await asyncio.sleep(0)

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

    async def call(self, name: str, function: Callable[[], Any], timeout: float | None) -> Any:
        if user_code.is_async(function):
            await self.on_trio(self.port.pass_fence)
        else:
            plain, in_a_thread = function, super().call
            # In a tuple, because a coroutine that it returns belongs here and not on trio.
            (result,) = await self.on_trio(lambda: in_a_thread(name, lambda: (plain(),), timeout))
            if not inspect.isawaitable(result):
                return result
            function = lambda: result  # noqa: E731
        try:
            async with asyncio.timeout(timeout) as timer:
                return await contained(function)
        except TimeoutError:
            if timeout is None or not timer.expired():
                raise
        raise took_too_long(name, timeout)

    async def commit(self, rule: Callable[..., T], *arguments: Any) -> T:
        # trio starts new tasks in any order, but runs these callbacks in theirs.
        submitted: list[outcome.Outcome[Callable[[], Awaitable[T]]]] = []
        self.on_trio_soon(
            lambda: submitted.append(outcome.capture(self.port.submit, rule, *arguments))
        )
        return await self.on_trio(lambda: submitted.pop().unwrap()())

    async def on_trio(self, function: Callable[[], Awaitable[T]]) -> T:
        try:
            return await _Crossing(self._token, self._nursery, self).run(function)
        except RunSupersededError:
            if self.port.is_live:
                raise
            # The fence can be quicker than the cancellation, which has to cross from trio.
            raise asyncio.CancelledError from None

    def check_fence(self) -> None:
        if not self.port.is_live and self.current() is not None:
            raise asyncio.CancelledError  # It is on its way, and must not pass for a failure.
        super().check_fence()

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
        done = _Event()
        future.add_done_callback(lambda _: self._tasks.from_trio_soon(done.set))
        await self._tasks.wait(done)
        return future.result()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _cancel_again(task: Task) -> None:
    """Unless the task has since left the timeout that cancelled it."""
    if task.cancelling():
        task.uncancel()
        task.cancel()
