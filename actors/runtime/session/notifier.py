"""Waking the tasks that wait for something."""

import trio


class Notifier:
    """A `ParkingLot` that only wakes everyone, at a third of the cost. A turn uses it often."""

    __slots__ = ("waiting",)

    def __init__(self) -> None:
        # In order, so that a seeded simulation repeats itself.
        self.waiting: dict[trio.lowlevel.Task, None] = {}

    def notify(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for task in waiting:
            trio.lowlevel.reschedule(task)

    async def wait(self) -> None:
        self.waiting[task := trio.lowlevel.current_task()] = None

        def give_up(_: object) -> trio.lowlevel.Abort:
            del self.waiting[task]
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(give_up)
