"""The tasks of a workflow that is written for trio."""

import contextlib
import math
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import trio
from trio.lowlevel import Task

from cellkeep.actors.background import open_background
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tasks.tasks import BlockedOn, Branch, Helper, Tasks, current_branch

T = TypeVar("T")

# A task that is not recognised keeps its run awake, which is safe.
_JOINING = "NurseryManager.__aexit__"
_LOCKS = {
    method.__qualname__
    for method in (
        *(trio.lowlevel.ParkingLot.park, trio.Event.wait),
        *(trio.MemoryReceiveChannel.receive, trio.MemorySendChannel.send),
    )
}


class _Observer(trio.abc.Instrument):
    """It is installed only while a workflow is at work."""

    def __init__(self) -> None:
        self.users = 0

    def task_spawned(self, task: Task) -> None:
        if (parent := task.context.get(current_branch)) and type(parent.tasks) is TrioTasks:
            task.context.run(current_branch.set, branch := parent.tasks.note_start(parent, task))
            parent.tasks.nurseries[branch] = task.parent_nursery

    def before_task_step(self, task: Task) -> None:
        if (branch := task.context.get(current_branch)) and not branch.enclosing:
            branch.tasks.activity += branch.task is task

    def task_exited(self, task: Task) -> None:
        if (branch := task.context.get(current_branch)) and branch.task is task:
            branch.tasks.note_end(branch)


_observer = trio.lowlevel.RunVar[_Observer | None]("observer", None)


@contextlib.contextmanager
def _observing() -> Iterator[None]:
    _observer.set(observer := _observer.get() or _Observer())
    trio.lowlevel.add_instrument(observer)  # Adding it again does nothing.
    observer.users += 1
    try:
        yield
    finally:
        observer.users -= 1
        if not observer.users:
            trio.lowlevel.remove_instrument(observer)


class TrioTasks(Tasks):
    cancelled = trio.Cancelled
    shuffles = True
    quiet_ticks = 2

    def __init__(self, port: Port) -> None:
        super().__init__(port)
        self.nurseries = weakref.WeakKeyDictionary[Branch, trio.Nursery | None]()
        # A timeout around the whole runtime, as tests often have, is not the run's own.
        self._outer_deadline = trio.current_effective_deadline()

    async def run(self, root: Branch, function: Callable[[], Awaitable[T]], *helpers: Helper) -> T:
        results: list[T] = []
        errors: list[Exception] = []

        async def top() -> None:
            root.task = trio.lowlevel.current_task()
            current_branch.set(root)
            results.append(await function())

        async def until_one_ends(work: Callable[[], Awaitable[None]]) -> None:
            try:
                await work()
            except Exception as error:
                errors.append(error)  # Through the nursery, it would lose its own context.
            nursery.cancel_scope.cancel()

        with _observing():
            async with open_background() as nursery:
                for helper in helpers:
                    nursery.start_soon(until_one_ends, helper)
                nursery.start_soon(until_one_ends, top)
                await trio.sleep_forever()
        if errors:
            del errors[1:]
            raise errors.pop()
        return results[0]

    def current(self) -> Task | None:
        return trio.lowlevel.current_task() if trio.lowlevel.in_trio_task() else None

    def blocked_on(self, branch: Branch) -> BlockedOn:
        calls = {frame.f_code.co_qualname for frame, _ in branch.task.iter_await_frames()}
        return "tasks" if _JOINING in calls else "lock" if calls & _LOCKS else "other"

    def is_joined(self, branch: Branch) -> bool:
        nursery = branch.task.parent_nursery or self.nurseries.get(branch)
        return nursery is None or nursery not in nursery.parent_task.child_nurseries

    def now(self) -> float:
        return trio.current_time()

    def deadline(self, branch: Branch) -> float:
        deadline = trio.current_effective_deadline()
        return math.inf if deadline == self._outer_deadline else deadline

    def event(self) -> trio.Event:
        return trio.Event()

    async def wait(self, event: Any, seconds: float = math.inf) -> None:
        with trio.move_on_after(seconds):
            await event.wait()

    async def checkpoint(self) -> None:
        await trio.lowlevel.checkpoint()

    async def raise_if_cancelled(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()

    def shield(self) -> trio.CancelScope:
        return trio.CancelScope(shield=True)

    async def commit_shielded(self, rule: Callable[..., T], *arguments: Any) -> T:
        """A scope would cost a twentieth of each step, so there is none until it is needed."""
        outcome = self.port.submit(rule, *arguments)
        try:
            answer = await outcome()
        except trio.Cancelled:  # The next checkpoint raises it again.
            with self.shield():
                answer = await outcome()
        return answer

    async def on_trio(self, function: Callable[[], Awaitable[T]]) -> T:
        return await function()

    def on_trio_soon(self, function: Callable[[], object]) -> None:
        function()

    from_trio_soon = on_trio_soon
