"""The host puts the kernel together, holds the data folder, and starts and stops the rest."""

import contextlib
import functools
import os
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import trio

from cellkeep.actors.runtime.node.dependencies import Dependencies
from cellkeep.actors.runtime.node.hook_calls import HookCalls
from cellkeep.actors.runtime.node.kernel_tasks import Tasks
from cellkeep.actors.runtime.node.pool import Pool
from cellkeep.actors.runtime.node.pruning import delete_old_sessions
from cellkeep.actors.runtime.node.run_resources import Services
from cellkeep.actors.runtime.node.scheduler import Scheduler
from cellkeep.actors.runtime.node.screener import Screener
from cellkeep.actors.runtime.node.wake_index import WakeIndex
from cellkeep.actors.runtime.observer import Observer, all_of
from cellkeep.actors.runtime.platform import Platform
from cellkeep.actors.runtime.session.fenced_stream import FencedStream
from cellkeep.actors.runtime.session.mailbox import Lane, closed_error
from cellkeep.actors.runtime.session.port import Driver
from cellkeep.store_sqlite.disk.connections import check_sqlite
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index
from cellkeep.store_sqlite.disk.pause import Pause
from cellkeep.store_sqlite.disk.session_file import SessionFile
from cellkeep.store_sqlite.disk.shard import Shard
from cellkeep.store_sqlite.rules.delivery import sends
from cellkeep.store_sqlite.rules.waits import timers
from cellkeep.store_sqlite.transaction import Environment, Transaction
from cellkeep.store_sqlite.values.cell_code import CellCode
from cellkeep.store_sqlite.values.errors import CellkeepError, WrongNodeError
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.store_sqlite.values.stored import Send

T = TypeVar("T")

_CLEAN_UP_SECONDS = 5
_PAUSE_POLL_SECONDS = 0.01


class Host:
    """It is the `Kernel` of `interfaces.py`. The first of `drivers` is a new session's default."""

    def __init__(
        self,
        folder: Folder,
        drivers: Mapping[str, Driver],
        observers: Sequence[Observer],
        *,
        cells: Mapping[str, CellCode],
        deps: Any,
        limits: Limits,
        platform: Platform,
        sync: bool,
        is_passive: bool,
    ) -> None:
        tasks, observer = Tasks(), all_of(observers)
        self.folder = folder
        self.cells = cells
        # In a cluster, the server sets this to reach the sessions of other nodes.
        self.forward: Callable[[str, list[Send]], Awaitable[sends.Received]] | None = None
        self.limits = limits
        self.platform = platform
        self.services = Services(deps, tasks, observer)
        self.index = Index(folder, sync=sync)
        self.wake_index = WakeIndex(self.index, folder)
        # A stream lasts while its session is awake, or has a subscriber.
        self.streams = weakref.WeakValueDictionary[str, FencedStream]()
        hooked = frozenset(
            (name, status) for name, each in drivers.items() for status in each.hooks
        )
        replicated = os.path.exists(folder.replicated_mark)
        screens = {n: functools.partial(d.screen, self) for n, d in drivers.items() if d.screen}
        self.screener = Screener(screens, platform, self.services, limits.mailbox)
        env = Environment(
            limits,
            tuple(drivers),
            hooked,
            platform.new_id,
            replicated,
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
            wake_index=self.wake_index,
            observer=observer,
            file_of=lambda id: SessionFile(folder.session_path(id), id, env, sync=sync),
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

    async def deliver(self, session_id: str, calls: list[Send]) -> sends.Received:
        try:
            return await self.deliver_here(session_id, calls)
        except WrongNodeError:
            if self.forward is None:
                raise
        return await self.forward(session_id, calls)

    async def deliver_here(self, session_id: str, calls: list[Send]) -> sends.Received:
        await self.before_an_exchange()
        receive = functools.partial(sends.receive, sends=calls)
        return await self.ask(
            session_id, lambda tx: tx.for_another_session(receive), Lane.UNBOUNDED
        )

    async def before_an_exchange(self) -> None:
        while self._pause is not None and self._pause.is_on:
            await trio.sleep(_PAUSE_POLL_SECONDS)

    def stream(self, session_id: str) -> FencedStream:
        if (stream := self.streams.get(session_id)) is None:
            stream = self.streams[session_id] = FencedStream(session_id)
        return stream

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Hold the folder until `stop`. Cancelling this is as abrupt as a crash."""
        tasks = self._shared.tasks
        with contextlib.ExitStack() as cleanup:
            check_sqlite()
            cleanup.enter_context(self.folder.locked())
            self._pause = cleanup.enter_context(contextlib.closing(Pause(self.folder)))
            cleanup.callback(setattr, self, "_pause", None)
            self.pool.shard = Shard.load(self.folder.root)
            cleanup.callback(self.index.close)
            cleanup.callback(self._close_streams)
            self.screener.start()
            await self._read_index()
            async with tasks.running():
                task_status.started()
                if not self._shared.is_passive:
                    tasks.start(self._act_of_own_accord)
                await self._stop.wait()
                self._begin_draining()
                await self.pool.shut_down()
                self.services.close()
                tasks.cancel_after(_CLEAN_UP_SECONDS)

    async def drain(self) -> None:
        """Start nothing new, and give what is under way its grace period."""
        if not self.is_draining:
            self._begin_draining()
            with trio.move_on_after(self.limits.shutdown_grace_seconds):
                await self._shared.tasks.wait_for_work()

    def stop(self) -> None:
        """Have `run` close every session in good order, and return."""
        self._stop.set()

    def halt(self) -> None:
        """Stop as a crash would, with no further write. This is for the test kit."""
        self.pool.close()
        self._shared.tasks.cancel()
        for stream in list(self.streams.values()):
            stream.disown()

    async def _read_index(self) -> None:
        shared, in_thread = self._shared, self.platform.in_storage_thread
        for session_id, due in await in_thread(shared.wake_index.open):
            shared.scheduler.set(session_id, due)
        if not shared.is_passive:
            waiting = await in_thread(self.index.waiting_for_others, list(shared.drivers))
            for name, session_ids in waiting.items():
                shared.observer.sessions_lack_driver(name, session_ids)

    async def _act_of_own_accord(self) -> None:
        """Wake sessions when they fall due, and delete old ones, until a shutdown begins."""
        with self._own_accord:
            async with trio.open_nursery() as nursery:
                if (days := self.limits.keep_days) is not None:
                    observer = self._shared.observer
                    nursery.start_soon(delete_old_sessions, self, self.index, observer, days)
                await self._shared.scheduler.run(at_once=max(1, min(16, self.pool.size // 2)))

    async def _wake(self, session_id: str) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        await self.pool.actor_for(session_id, False).mailbox.put(timers.fire_due).outcome()

    def _begin_draining(self) -> None:
        self._shared.tasks.is_draining = True
        self._own_accord.cancel()

    def _close_streams(self) -> None:
        self.pool.close()
        for stream in list(self.streams.values()):
            stream.close(closed_error())
