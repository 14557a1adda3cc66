"""A workflow's tasks, and what the recorder needs of the library that they are written for.

The recorder runs in the user's own tasks, on trio or on asyncio. The session is always on trio.
"""

from __future__ import annotations

import abc
import contextvars
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, NoReturn, Protocol, TypeVar

import attrs
import trio

from cellkeep.actors.bridges import user_code
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.call_state import Invocation

T = TypeVar("T")
Helper = Callable[[], Awaitable[NoReturn]]
# A "lock" is anything that only another task can end, such as a limiter, an event or a queue.
BlockedOn = Literal["tasks", "lock", "other"]
# A task that only spins must not hold the others up for ever.
_MOST_TICKS_TO_SETTLE = 100


class Event(Protocol):
    def set(self) -> None: ...
    def is_set(self) -> bool: ...


@attrs.define(eq=False)
class Branch:
    """One line of execution: the function, an attempt at a step, or a task that one started."""

    tasks: Tasks
    invocation: Invocation
    task: Any
    parent: Branch | None = None
    # The paths of the steps around it, outermost first.
    enclosing: tuple[str, ...] = ()
    # Whether one of those steps is tried again if it fails.
    may_retry: bool = False
    # For a task: how many were started before it, as ".2.1". Empty for the function or a step.
    origin: str = ""
    # Names its last operation, or that of its parent when it was started.
    after: str = ""
    # The path of its last operation, if new code put that in. Then `after` has not moved on.
    after_added: str = ""
    # It is a task that has had no operation of its own yet.
    is_new: bool = False
    # By `Tasks.clock`: when it was started, and when its parent and it last had a result.
    born: int = 0
    follows: int = 0
    last_result: int = 0
    # By `Tasks.now`: since when it has been doing what nothing records.
    free_since: float = 0.0
    # The step or wait that it is in, and whether the replay holds it there.
    operation: Any = None
    is_held: bool = False
    # Whether its last operation's result came from a record.
    was_replayed: bool = False
    # A digest of the state that it last read, and its `last_result` then.
    last_read: tuple[Callable[[], str], int] | None = None
    started: dict[str, int] = attrs.Factory(dict)

    @property
    def within(self) -> str:
        return self.enclosing[-1] if self.enclosing else ""

    @property
    def place(self) -> str:
        """Where it is, in words that are the same in every replay."""
        return f"{self.after} task {self.origin}" if self.is_new else self.after

    def lineage(self) -> Iterator[Branch]:
        branch: Branch | None = self
        while branch is not None:
            yield branch
            branch = branch.parent


current_branch = contextvars.ContextVar[Branch | None]("branch", default=None)


class Tasks(abc.ABC):
    cancelled: ClassVar[type[BaseException]]
    # Whether a replay may start its tasks in another order.
    shuffles: ClassVar[bool]
    # So many rounds of the loop in which no task ran show that none is about to.
    quiet_ticks: ClassVar[int]

    def __init__(self, port: Port) -> None:
        self.port = port
        self.clock = itertools.count(1)
        # The function's, and those of its unfinished tasks. What steps start is their own affair.
        self.branches: dict[Branch, None] = {}
        self.activity = 0
        self.news = self.event()

    def note_start(self, parent: Branch, task: Any) -> Branch:
        parent.started[parent.after] = parent.started.get(parent.after, 0) + 1
        origin = f"{parent.origin}.{parent.started[parent.after]}"
        branch = Branch(
            self, parent.invocation, task, parent, parent.enclosing, parent.may_retry, origin
        )
        branch.after, branch.is_new, branch.last_read = parent.after, True, parent.last_read
        branch.born, branch.free_since = next(self.clock), self.now()
        branch.follows = branch.last_result = parent.last_result
        if not branch.enclosing:
            self.branches[branch] = None
        return branch

    def note_end(self, branch: Branch) -> None:
        if branch in self.branches:
            del self.branches[branch]
            self.news.set()

    async def settle(self) -> None:
        """Let the tasks run until each is blocked.

        What ended minutes apart ends at once in a replay. A task must still get to act on its
        result before the next task has its own, or the replay could take another way.
        """
        quiet = 0
        for _ in range(_MOST_TICKS_TO_SETTLE):
            before = self.activity
            await self.checkpoint()
            if (quiet := quiet + 1 if self.activity == before else 0) == self.quiet_ticks:
                return

    @abc.abstractmethod
    async def run(self, root: Branch, function: Callable[[], Awaitable[T]], *helpers: Helper) -> T:
        """From the driver: call `function`, with `helpers` beside it and outside its tasks."""

    @abc.abstractmethod
    def current(self) -> Any:
        """The calling task, or `None` in a thread."""

    @abc.abstractmethod
    def blocked_on(self, branch: Branch) -> BlockedOn: ...

    @abc.abstractmethod
    def is_joined(self, branch: Branch) -> bool:
        """Whether whoever started the task is done with it."""

    @abc.abstractmethod
    def now(self) -> float: ...

    @abc.abstractmethod
    def deadline(self, branch: Branch) -> float:
        """When a timeout of the user's will cancel the calling task."""

    def check_fence(self) -> None:
        self.port.check_fence()

    def has_timeout(self, branch: Branch) -> bool:
        """Whether a blocked task has a timeout that `deadline` was not sure of."""
        return False

    @abc.abstractmethod
    def event(self) -> Event: ...

    @abc.abstractmethod
    async def wait(self, event: Any, seconds: float = math.inf) -> None: ...

    @abc.abstractmethod
    async def checkpoint(self) -> None: ...

    @abc.abstractmethod
    async def raise_if_cancelled(self) -> None: ...

    @abc.abstractmethod
    def shield(self) -> AbstractContextManager[object]:
        """A cancellation waits until the block has ended."""

    @abc.abstractmethod
    async def on_trio(self, function: Callable[[], Awaitable[T]]) -> T: ...

    @abc.abstractmethod
    def on_trio_soon(self, function: Callable[[], object]) -> None: ...

    @abc.abstractmethod
    def from_trio_soon(self, function: Callable[[], object]) -> None: ...

    async def commit(self, rule: Callable[..., T], *arguments: Any) -> T:
        """`Port.commit`. Rules are applied in the order of these calls."""
        return await self.port.commit(rule, *arguments)

    async def commit_shielded(self, rule: Callable[..., T], *arguments: Any) -> T:
        with self.shield():
            return await self.commit(rule, *arguments)

    async def call(self, name: str, function: Callable[[], Any], timeout: float | None) -> Any:
        """Call a user's plain or async function, if the run still has its session."""
        port, timer = self.port, trio.CancelScope()

        async def before_start() -> None:
            await port.pass_fence()
            timer.relative_deadline = timeout or math.inf

        if timeout is None:
            return await user_code.call(
                port.kernel, port.session_id, name, function, port.pass_fence
            )
        with timer:
            return await user_code.call(port.kernel, port.session_id, name, function, before_start)
        raise took_too_long(name, timeout)


def took_too_long(name: str, timeout: float) -> TimeoutError:
    return TimeoutError(f"The step {name} timed out after {timeout:g} s.")
