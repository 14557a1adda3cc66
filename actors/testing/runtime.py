"""A runtime for tests, which restarts itself after each crash."""

import contextlib
import datetime
import functools
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import trio
import trio.testing

from cellkeep.actors.agents.agent import Agent, register
from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.api.handles import Sessions
from cellkeep.actors.api.presence import present
from cellkeep.actors.background import open_background
from cellkeep.actors.cells.cell import Cell
from cellkeep.actors.opening import Runtime, assemble
from cellkeep.actors.runtime.node.folder_storage import FolderStorage
from cellkeep.actors.runtime.observer import Observer
from cellkeep.actors.testing.platform import VirtualPlatform
from cellkeep.actors.testing.survivor import SurvivingBackend, Survivor
from cellkeep.actors.workflows.waits import seconds_in
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.transaction import Caller
from cellkeep.store_sqlite.values.cell_code import Connection
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.store_sqlite.values.session_ids import check_session_id

T = TypeVar("T")


def run(function: Callable[..., Awaitable[T]], *arguments: Any, **named: Any) -> T:
    """Run an async test on a virtual clock, which skips ahead whenever every task waits."""
    test = functools.partial(function, *arguments, **named)
    return trio.run(test, clock=trio.testing.MockClock(autojump_threshold=0))


class TestRuntime(Sessions):
    """A runtime that restarts itself after each crash. Handles and turns stay good."""

    __test__ = False

    def __init__(self, survivor: Survivor, platform: VirtualPlatform) -> None:
        super().__init__(SurvivingBackend(survivor))
        self._survivor = survivor
        self._platform = platform

    @property
    def commits(self) -> int:
        """How many commits have landed, in all sessions."""
        return self._platform.commits

    @property
    def crashes(self) -> int:
        """How many crashes there have been."""
        return self._survivor.crashes

    def now(self) -> float:
        """The Unix time that the runtime sees. It starts at 2030-01-01T00:00Z."""
        return self._platform.now()

    async def skip(self, time: float | datetime.timedelta) -> None:
        """Let so many seconds pass on the virtual clock, with all that falls due in them."""
        if not isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock):
            raise InvalidRequestError(
                "skip needs a virtual clock. Use testing.run, or the autojump_clock fixture."
            )
        # A little more, so that what falls due at the very end has happened too.
        await trio.sleep(seconds_in(time, "The time to skip") + 0.01)

    def crash_at(self, commit: int, when: Literal["before", "after"] = "after") -> None:
        """Crash just before or just after the nth commit from now, counting from 1."""
        if commit < 1 or when not in ("before", "after"):
            raise InvalidRequestError("crash_at takes a commit from 1 up, and 'before' or 'after'.")
        self._platform.crash_plan = (self.commits + commit, when)

    async def crash(self, *, down_for: float = 0.0) -> None:
        """Crash now, and return when the runtime is up again. Inside a tool it never returns."""
        await self._go_down(self._survivor.halt, down_for)

    async def restart(self, *, down_for: float = 0.0) -> None:
        """Shut down cleanly, with no grace period, and return when the runtime is up again."""
        await self._go_down(self._survivor.stop, down_for)

    @contextlib.asynccontextmanager
    async def connection(
        self,
        session_id: str,
        *,
        cell: str | None = None,
        caller: str | None = None,
        claims: dict[str, Any] | None = None,
    ) -> AsyncIterator[Connection]:
        """Stand in for a websocket while the block runs. A crash or a restart drops it.

        `cell` is the cell whose `on_connect` to run, if the session belongs to none yet.
        """
        host = await self._survivor.host()
        call = Call(host, check_session_id(session_id), Caller(caller, claims=claims))
        async with present(call, cell) as made:
            yield made

    async def _go_down(self, how: Callable[[], None], down_for: float) -> None:
        await self._survivor.host()
        self._survivor.down_for = down_for
        how()
        await self._survivor.host()


@contextlib.asynccontextmanager
async def open_test_runtime(
    agents: Iterable[Agent] = (),
    *,
    cells: Iterable[Cell] = (),
    deps: Any = None,
    limits: Limits | None = None,
    path: str | os.PathLike[str] | None = None,
) -> AsyncIterator[TestRuntime]:
    """The real runtime and real SQL, in a temporary folder unless `path` names one."""
    with contextlib.ExitStack() as cleanup:
        folder = Path(path or cleanup.enter_context(tempfile.TemporaryDirectory()))
        platform, limits = VirtualPlatform(), limits or Limits()
        async with open_on(platform, folder, agents, deps, limits, cells) as runtime:
            yield runtime


async def crash_everywhere(
    scenario: Callable[[TestRuntime], Awaitable[object]],
    agents: Iterable[Agent] = (),
    *,
    cells: Iterable[Cell] = (),
    deps: Any = None,
    limits: Limits | None = None,
) -> int:
    """Play `scenario(runtime)` with no crash, and then with one just before or after each commit.

    Each time it gets a new, empty runtime. Every step, wait and call has commits, so each is cut
    off at least once. Returns the number of crashes. A failure has a note that names the crash.
    """
    agents, cells, crashes = list(agents), list(cells), 0
    async with open_test_runtime(agents, cells=cells, deps=deps, limits=limits) as runtime:
        await scenario(runtime)
    for commit in range(1, runtime.commits + 1):
        for when in ("before", "after"):
            async with open_test_runtime(agents, cells=cells, deps=deps, limits=limits) as again:
                again.crash_at(commit, when)
                try:
                    await scenario(again)
                except Exception as error:
                    error.add_note(f"This was with runtime.crash_at({commit}, {when!r}).")
                    raise
            crashes += again.crashes
    return crashes


@contextlib.asynccontextmanager
async def open_on(
    platform: VirtualPlatform,
    path: Path,
    agents: Iterable[Agent],
    deps: Any,
    limits: Limits,
    cells: Iterable[Cell] = (),
    observers: Sequence[Observer] = (),
) -> AsyncIterator[TestRuntime]:
    folder = Folder(path.absolute())
    listed = list(register(agents).values())
    cells = list(cells) if isinstance(cells, Iterable) else cells  # Each restart reads it again.

    def new_runtime() -> Runtime:
        return assemble(
            FolderStorage(folder, platform, sync=False),
            listed,
            cells=cells,
            deps=deps,
            limits=limits,
            platform=platform,
            observers=observers,
        )

    survivor = Survivor(platform, new_runtime)
    async with open_background() as nursery:
        await nursery.start(survivor.keep_running)
        try:
            yield TestRuntime(survivor, platform)
        finally:
            survivor.is_closed = True
