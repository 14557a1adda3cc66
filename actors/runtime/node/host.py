"""The host puts the kernel together, holds the data folder, and starts and stops the rest."""

import contextlib
import functools
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import trio

from cellkeep.actors.runtime.interfaces import Items, Routes
from cellkeep.actors.runtime.node.dependencies import Dependencies
from cellkeep.actors.runtime.node.hook_calls import HookCalls
from cellkeep.actors.runtime.node.kernel_tasks import Tasks
from cellkeep.actors.runtime.node.pool import Pool
from cellkeep.actors.runtime.node.pruning import delete_old_sessions
from cellkeep.actors.runtime.node.run_resources import Services
from cellkeep.actors.runtime.node.scheduler import Scheduler
from cellkeep.actors.runtime.node.screener import Screener
from cellkeep.actors.runtime.node.storage import Storage
from cellkeep.actors.runtime.observer import Observer, all_of
from cellkeep.actors.runtime.platform import Platform
from cellkeep.actors.runtime.session.fenced_stream import FencedStream
from cellkeep.actors.runtime.session.mailbox import Lane, closed_error
from cellkeep.actors.runtime.session.port import Driver
from cellkeep.store_sqlite.disk.connections import check_sqlite
from cellkeep.store_sqlite.disk.pause import Pause
from cellkeep.store_sqlite.rules.waits import timers
from cellkeep.store_sqlite.transaction import Environment, Transaction
from cellkeep.store_sqlite.values.cell_code import CellCode
from cellkeep.store_sqlite.values.errors import CellkeepError, WrongNodeError
from cellkeep.store_sqlite.values.limits import Limits

T = TypeVar("T")

_CLEAN_UP_SECONDS = 5
_PAUSE_POLL_SECONDS = 0.01


class Membership(Protocol):
    """This process among others. `ownership/sharing.py` has the one kind."""

    async def begin(self, host: "Host", tasks: Tasks, *, has_all: bool) -> None:
        """Join the others, and set the host's `router`."""

    async def hand_over(self) -> bool:
        """Whether others have taken every session."""

    async def finish(self) -> None:
        """Every session is closed."""

    def end(self) -> None:
        """However the host has ended."""


class Host:
    """It is the `Kernel` of `interfaces.py`. The first of `drivers` is a new session's default."""

    def __init__(
        self,
        storage: Storage,
        drivers: Mapping[str, Driver],
        observers: Sequence[Observer],
        *,
        cells: Mapping[str, CellCode],
        deps: Any,
        limits: Limits,
        platform: Platform,
        membership: Membership | None,
        is_passive: bool,
    ) -> None:
        tasks, observer = Tasks(), all_of(observers)
        self.storage, self.folder = storage, storage.folder
        self.membership = membership
        self.router: Routes | None = None
        self.cells, self.observers = cells, observers
        self.limits = limits
        self.platform = platform
        self.services = Services(deps, tasks, observer)
        # What subscribers here get from sessions that other processes have.
        self.remote_feeds = weakref.WeakSet[Items]()
        # A stream lasts while its session is awake, or has a subscriber.
        self.streams = weakref.WeakValueDictionary[str, FencedStream]()
        hooked = frozenset(
            (name, status) for name, each in drivers.items() for status in each.hooks
        )
        screens = {n: functools.partial(d.screen, self) for n, d in drivers.items() if d.screen}
        self.screener = Screener(screens, platform, self.services, limits.mailbox)
        env = Environment(
            limits,
            tuple(drivers),
            hooked,
            platform.new_id,
            cells,
            self.screener.agents,
            self.screener.from_thread,
            next((each.tracing for each in observers if each.tracing != "off"), "off"),
            frozenset(name for name, each in drivers.items() if each.is_a_loop),
        )
        self._shared = Dependencies(
            kernel=self,
            drivers=drivers,
            tasks=tasks,
            hooks=HookCalls(self, drivers, tasks),
            scheduler=Scheduler(platform, self._wake, observer),
            observer=observer,
            file_of=lambda session_id: storage.file_of(session_id, env),
            is_passive=is_passive,
        )
        self.pool = Pool(self._shared)
        self._stop = trio.Event()
        self._pause: Pause | None = None
        self._own_accord = trio.CancelScope()

    @property
    def is_draining(self) -> bool:
        return self._shared.tasks.is_draining

    async def ask(
        self,
        session_id: str,
        rule: Callable[[Transaction], T],
        lane: Lane,
        *,
        is_urgent: bool = False,
        is_small: bool = False,
    ) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        actor = self.pool.actor_for(session_id, is_urgent)
        actor.was_asked = True
        answer: T = await actor.mailbox.put(rule, lane, is_small=is_small).outcome()
        return answer

    def ask_later(self, session_id: str, rule: Callable[[Transaction], object]) -> None:
        with contextlib.suppress(CellkeepError):
            self.pool.actor_for(session_id, False).mailbox.put(rule)

    def later(self, function: Callable[[], Awaitable[object]]) -> None:
        async def attempt() -> None:
            with contextlib.suppress(CellkeepError):
                await function()

        self._shared.tasks.start_work(attempt)

    async def before_an_exchange(self) -> None:
        while self._pause is not None and self._pause.is_on:
            await trio.sleep(_PAUSE_POLL_SECONDS)

    @property
    def is_closed(self) -> bool:
        return self.pool.is_closed

    def stream(self, session_id: str) -> FencedStream:
        if (stream := self.streams.get(session_id)) is None:
            stream = self.streams[session_id] = FencedStream(session_id)
        return stream

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Hold the folder until `stop`. Cancelling this is as abrupt as a crash."""
        tasks = self._shared.tasks
        async with contextlib.AsyncExitStack() as cleanup:
            check_sqlite()
            await cleanup.enter_async_context(self.storage.held())
            self._pause = cleanup.enter_context(contextlib.closing(Pause(self.folder)))
            cleanup.callback(setattr, self, "_pause", None)
            cleanup.callback(lambda: self.membership.end() if self.membership else None)
            cleanup.callback(self._close_streams)
            self.screener.start()
            await self._look_for_work()
            async with tasks.running():
                if self.membership is not None:
                    await self.membership.begin(self, tasks, has_all=False)
                task_status.started()
                if not self._shared.is_passive:
                    tasks.start(self._act_of_own_accord)
                await self._stop.wait()
                self._begin_draining()
                await self.pool.shut_down()
                if self.membership is not None:
                    await self.membership.finish()
                self.services.close()
                tasks.cancel_after(_CLEAN_UP_SECONDS)

    async def share(self, membership: Membership) -> None:
        """Become the first member, having had every session until now."""
        await membership.begin(self, self._shared.tasks, has_all=True)
        self.membership = membership

    async def drain(self) -> bool:
        """Hand the sessions over to other processes, and say whether there were any.

        If not, start nothing new, and give what is under way its grace period.
        """
        if self.membership is not None and await self.membership.hand_over():
            return True
        if not self.is_draining:
            self._begin_draining()
            with trio.move_on_after(self.limits.shutdown_grace_seconds):
                await self._shared.tasks.wait_for_work()
        return False

    def stop(self) -> None:
        """Have `run` close every session in good order, and return."""
        self._stop.set()

    def halt(self) -> None:
        """Stop as a crash would, with no further write. This is for the test kit."""
        self.pool.close()
        self._shared.tasks.cancel()
        for stream in list(self.streams.values()):
            stream.disown()

    async def adopt(self, is_new: Callable[[str], bool], slots: Collection[int] | None) -> None:
        """The sessions must count as this process's before the next checkpoint."""
        for session_id, due in (await self.storage.adopt(is_new, slots)).items():
            self._shared.scheduler.set(session_id, due)

    async def disown(self, is_gone: Callable[[str], bool]) -> None:
        self.evict_readers(is_gone)
        for session_id in list(filter(is_gone, self.streams)):
            self.streams.pop(session_id, None)
        await self.storage.disown(is_gone)

    def evict_readers(self, is_gone: Callable[[str], bool]) -> None:
        for session_id, stream in list(self.streams.items()):
            if is_gone(session_id):
                stream.evict(_moved())

    def evict_remote_readers(self) -> None:
        for feed in list(self.remote_feeds):
            feed.give(_moved())

    async def _look_for_work(self) -> None:
        shared = self._shared
        if self.membership is None:
            await self.adopt(lambda _: True, None)
        if not shared.is_passive:
            waiting = await self.storage.waiting_for_others(list(shared.drivers))
            for name, session_ids in waiting.items():
                shared.observer.sessions_lack_driver(name, session_ids)

    async def _act_of_own_accord(self) -> None:
        """Wake sessions when they fall due, and delete old ones, until a shutdown begins."""
        with self._own_accord:
            async with trio.open_nursery() as nursery:
                if (days := self.limits.keep_days) is not None:
                    observer = self._shared.observer
                    nursery.start_soon(delete_old_sessions, self, observer, days)
                await self._shared.scheduler.run(at_once=max(1, min(16, self.pool.size // 2)))

    async def _wake(self, session_id: str) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        with contextlib.suppress(WrongNodeError):  # Its owner keeps its time.
            await self.pool.actor_for(session_id, False).mailbox.put(timers.fire_due).outcome()

    def _begin_draining(self) -> None:
        self._shared.tasks.is_draining = True
        self._own_accord.cancel()

    def _close_streams(self) -> None:
        self.pool.close()
        for stream in list(self.streams.values()):
            stream.close(closed_error())
        for feed in list(self.remote_feeds):
            feed.give(closed_error())


def _moved() -> WrongNodeError:
    return WrongNodeError("The session has moved to another process. Connect again.", cause="moved")
