"""What recording, replaying and waiting need from the library that a workflow is written for.

They run in the user's own tasks, on trio or on asyncio. The session is always on trio.
"""

import abc
import math
from collections.abc import Awaitable, Callable, Container
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar

from cellkeep.actors.runtime.port import Port

T = TypeVar("T")
# A task that only spins must not hold the others up for ever.
_MOST_TICKS_TO_SETTLE = 50


class Event(Protocol):
    def set(self) -> None: ...
    def is_set(self) -> bool: ...


class Tasks(abc.ABC):
    """The tasks of one run. `top` is the one that runs its function, once that has begun."""

    cancelled: ClassVar[type[BaseException]]

    def __init__(self, port: Port) -> None:
        self.port = port
        self.top: Any = None
        self._settling: set[Any] = set()

    @abc.abstractmethod
    async def run(
        self, function: Callable[[], Awaitable[T]], helper: Callable[[], Awaitable[NoReturn]]
    ) -> T:
        """From the driver: call `function`, with `helper` beside it and outside its tasks."""

    # Who is there.

    @abc.abstractmethod
    def current(self) -> Any:
        """The calling task, or `None` in a thread."""

    @abc.abstractmethod
    def is_beside(self, owner: Any) -> bool:
        """Whether the caller is a task other than `owner`, so that its place in line may vary."""

    @abc.abstractmethod
    def has_children(self, owner: Any) -> bool:
        """Whether tasks run beside `owner`."""

    @abc.abstractmethod
    def has_company(self, owner: Any) -> bool:
        """Whether the caller's changes are among other tasks'. A replay gets the same answer."""

    @abc.abstractmethod
    def trace(self) -> Any:
        """What `may_swap_with` needs to know of the calling task later."""

    @abc.abstractmethod
    def may_swap_with(self, trace: Any) -> bool:
        """Whether the caller and that other task might come in the other order in a replay."""

    @abc.abstractmethod
    def all_wait(self, waiting: Container[Any]) -> bool:
        """Whether every other task is among `waiting`, or only waits for the run's other tasks."""

    def origin(self) -> str:
        """Where the calling task was started. Empty, if tasks run in the order of their starts."""
        return ""

    def any_wants_a_lock(self) -> bool:
        """Whether a task queues for a lock, a semaphore or a limiter."""
        return False

    async def let_new_tasks_start(self) -> None:  # noqa: B027
        """Await this before asking about tasks that the caller may just have made."""

    async def settle(self) -> None:
        """Let the other tasks run until each is blocked.

        What ended minutes apart ends at once in a replay. A task must still get to act on its
        result before the next task has its own, or the replay could take another way.
        """
        self._settling.add(task := self.current())
        try:
            for ticks in range(1, _MOST_TICKS_TO_SETTLE):
                await self.checkpoint()
                if not self._another_may_run(ticks):
                    return
        finally:
            self._settling.discard(task)

    @abc.abstractmethod
    def _another_may_run(self, ticks: int) -> bool:
        """Whether a task that is not settling may have something to do, after so many ticks."""

    # Time. A timeout is known by its deadline on trio, and only by its presence on asyncio.

    @abc.abstractmethod
    def now(self) -> float: ...

    def deadline(self) -> float:
        return math.inf

    def any_has_a_timeout(self) -> bool:
        """Whether another task has a timeout that `deadline` would not show it."""
        return False

    async def awaits_a_timeout(self) -> bool:
        """`any_has_a_timeout`, for the calling task too."""
        return False

    @abc.abstractmethod
    def event(self) -> Event: ...

    @abc.abstractmethod
    async def wait(self, event: Event, seconds: float = math.inf) -> None: ...

    async def sleep(self, seconds: float) -> None:
        await self.wait(self.event(), seconds)

    @abc.abstractmethod
    async def checkpoint(self) -> None: ...

    @abc.abstractmethod
    def shield(self) -> AbstractContextManager[object]:
        """A cancellation waits until the block has ended."""

    # Crossing over.

    @abc.abstractmethod
    async def call(self, name: str, function: Callable[[], Any]) -> Any:
        """Call a user's plain or async function, if the run still has its session."""

    @abc.abstractmethod
    async def on_trio(self, function: Callable[[], Awaitable[T]]) -> T: ...

    @abc.abstractmethod
    def on_trio_soon(self, function: Callable[[], object]) -> None: ...

    @abc.abstractmethod
    def from_trio_soon(self, function: Callable[[], object]) -> None: ...

    async def commit(self, rule: Callable[..., T], *arguments: Any) -> T:
        """`Port.commit`."""
        return await self.on_trio(lambda: self.port.commit(rule, *arguments))
