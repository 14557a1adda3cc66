"""Waking the tasks that wait for something."""

from collections.abc import Awaitable

import msgspec
import trio


class Notifier(msgspec.Struct, eq=False):
    """A `ParkingLot` that only wakes everyone, at a third of the cost. A turn uses it often."""

    # In order, so that a seeded simulation repeats itself.
    waiting: dict[trio.lowlevel.Task, None] = msgspec.field(default_factory=dict)

    def notify(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for task in waiting:
            trio.lowlevel.reschedule(task)

    def wait(self, *, is_cancellable: bool = True) -> Awaitable[None]:
        """Await the result at once. Each `async def` in between costs a call at every wake."""
        self.waiting[task := trio.lowlevel.current_task()] = None

        def give_up(_: object) -> trio.lowlevel.Abort:
            if not is_cancellable:
                return trio.lowlevel.Abort.FAILED
            del self.waiting[task]
            return trio.lowlevel.Abort.SUCCEEDED

        return trio.lowlevel.wait_task_rescheduled(give_up)
