"""The tasks of a workflow that is written for trio."""

import contextvars
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterator
from typing import Any, NoReturn, TypeVar

import trio
from trio.lowlevel import Task

from cellkeep.actors.background import open_background
from cellkeep.actors.bridges import user_code
from cellkeep.actors.runtime.port import Port
from cellkeep.actors.workflows.position import position
from cellkeep.actors.workflows.tasks import Tasks

T = TypeVar("T")
# The nurseries and tasks that lead from the function's own task to another.
_Lineage = list[tuple[trio.Nursery, Task]]
_MANY = 200
_TICKS_AMONG_MANY = 5


_origin = contextvars.ContextVar("origin", default="")


class _Numbering(trio.abc.Instrument):
    """trio runs new tasks in any order, and only an instrument sees in which they were started."""

    def task_spawned(self, task: Task) -> None:
        at = task.context.get(position)
        # A replay skips what steps start, so that must not count.
        if at is not None and not at.within and isinstance(at.tasks, TrioTasks):
            at.tasks.started[starter := task.context.get(_origin, ""), at.after] += 1
            task.context.run(_origin.set, f"{starter}.{at.tasks.started[starter, at.after]}")


_NUMBERING = _Numbering()


class TrioTasks(Tasks):
    cancelled = trio.Cancelled

    def __init__(self, port: Port) -> None:
        super().__init__(port)
        # How many tasks each has started, by its origin and its last step.
        self.started = Counter[tuple[str, str]]()
        self._has_many = False
        # A timeout around the whole runtime, as tests often have, is not the run's own.
        self._outer_deadline = trio.current_effective_deadline()
        trio.lowlevel.add_instrument(_NUMBERING)  # Adding it again does nothing.

    def origin(self) -> str:
        return _origin.get()

    async def run(
        self, function: Callable[[], Awaitable[T]], helper: Callable[[], Awaitable[NoReturn]]
    ) -> T:
        results: list[T] = []
        errors: list[Exception] = []

        async def top() -> None:
            self.top = trio.lowlevel.current_task()
            try:
                results.append(await function())
            except Exception as error:
                errors.append(error)  # Through the nursery, it would lose its own context.
            nursery.cancel_scope.cancel()

        async with open_background() as nursery:
            nursery.start_soon(top)
            await helper()
        if errors:
            raise errors.pop()
        return results[0]

    def current(self) -> Task | None:
        return trio.lowlevel.current_task() if trio.lowlevel.in_trio_task() else None

    def is_beside(self, owner: Task) -> bool:
        return self.current() not in (owner, None)

    def has_children(self, owner: Task) -> bool:
        return bool(owner.child_nurseries)

    has_company = has_children

    def trace(self) -> _Lineage:
        task, lineage = trio.lowlevel.current_task(), []
        while task is not self.top and task.parent_nursery is not None:
            lineage.append((task.parent_nursery, task))
            task = task.parent_nursery.parent_task
        return lineage[::-1]

    def may_swap_with(self, trace: _Lineage) -> bool:
        own = self.trace()
        for depth, (nursery, task) in enumerate(trace):
            if depth == len(own) or own[depth][0] is not nursery:
                return nursery in nursery.parent_task.child_nurseries
            if own[depth][1] is not task:
                return True
        return len(own) > len(trace)

    def all_wait(self, waiting: Container[Task]) -> bool:
        current = trio.lowlevel.current_task()
        return all(
            task is current or task in waiting or _is_joining(task) for task in _tree(self.top)
        )

    def _another_may_run(self, ticks: int) -> bool:
        if self._has_many:  # Looking at each task for each step would take quadratic time.
            return ticks < _TICKS_AMONG_MANY
        others = [task for task in _tree(self.top) if task not in self._settling]
        self._has_many = len(others) > _MANY
        return any(map(_is_scheduled, others))

    def any_wants_a_lock(self) -> bool:
        parked = (task.custom_sleep_data for task in _tree(self.top))
        return any(isinstance(each, trio.lowlevel.ParkingLot) for each in parked)

    def now(self) -> float:
        return trio.current_time()

    def deadline(self) -> float:
        deadline = trio.current_effective_deadline()
        return math.inf if deadline == self._outer_deadline > -math.inf else deadline

    def event(self) -> trio.Event:
        return trio.Event()

    async def wait(self, event: Any, seconds: float = math.inf) -> None:
        with trio.move_on_after(seconds):
            await event.wait()

    async def checkpoint(self) -> None:
        await trio.lowlevel.checkpoint()

    def shield(self) -> trio.CancelScope:
        return trio.CancelScope(shield=True)

    async def call(self, name: str, function: Callable[[], Any]) -> Any:
        port = self.port
        return await user_code.call(port.kernel, port.session_id, name, function, port.pass_fence)

    async def on_trio(self, function: Callable[[], Awaitable[T]]) -> T:
        return await function()

    def on_trio_soon(self, function: Callable[[], object]) -> None:
        function()

    from_trio_soon = on_trio_soon


def _tree(top: Task) -> Iterator[Task]:
    yield top
    for nursery in top.child_nurseries:
        for child in nursery.child_tasks:
            yield from _tree(child)


def _is_scheduled(task: Task) -> bool:
    return getattr(task, "_next_send_fn", True) is not None


def _is_joining(task: Task) -> bool:
    # trio has no public way to ask whether a task is at the end of its nursery's block.
    return any(getattr(each, "_parent_waiting_in_aexit", False) for each in task.child_nurseries)
