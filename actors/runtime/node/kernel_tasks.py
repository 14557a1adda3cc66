"""The kernel's tasks, and the grace period that a clean shutdown gives them."""

import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVarTuple

import trio

from cellkeep.actors.background import open_background

Arguments = TypeVarTuple("Arguments")


class Tasks:
    def __init__(self) -> None:
        # Set when a shutdown begins. From then on no run starts.
        self.is_draining = False
        # A task inherits its starter's context variables, and one caller's must reach no other.
        self._context = contextvars.copy_context()
        self._nursery: trio.Nursery
        self.working = 0
        self._work_done = trio.lowlevel.ParkingLot()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """It waits for the tasks, and lets a lone exception out without its group."""
        async with open_background(waits=True) as self._nursery:
            yield

    def start(
        self, function: Callable[[*Arguments], Awaitable[None]], *arguments: *Arguments
    ) -> None:
        self._context.run(lambda: self._nursery.start_soon(function, *arguments))

    async def start_and_wait(self, function: Callable[..., Awaitable[None]]) -> Any:
        """As a nursery's `start`."""
        return await self._nursery.start(function)

    def start_work(
        self, function: Callable[[*Arguments], Awaitable[None]], *arguments: *Arguments
    ) -> None:
        """Start a task that `wait_for_work` waits for."""

        async def work() -> None:
            try:
                await function(*arguments)
            finally:
                self.working -= 1
                if not self.working:
                    self._work_done.unpark_all()

        self.working += 1
        self.start(work)

    async def wait_for_work(self) -> None:
        while self.working:
            await self._work_done.park()

    def cancel(self) -> None:
        self._nursery.cancel_scope.cancel()

    def cancel_after(self, seconds: float) -> None:
        self._nursery.cancel_scope.relative_deadline = seconds
