"""The process as a whole: its settings, its signals, and its part as supervisor or worker."""

import contextlib
import gc
import os
import resource
import shutil
import signal
import sys
from collections.abc import AsyncIterator

import attrs
import trio

from cellkeep._cli.app import App
from cellkeep._cli.server import inheritance, watching
from cellkeep._cli.server.channel import Channel
from cellkeep._cli.server.inheritance import SIGNALS, Child, Inheritance, Rebirth
from cellkeep._cli.server.settings import Settings
from cellkeep._cli.server.supervisor import Supervisor
from cellkeep._cli.server.worker import Worker
from cellkeep.actors.background import open_background
from cellkeep.actors.logs import log
from cellkeep.store_sqlite.disk import forking
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.transport.server import serving


def run(settings: Settings, inherited: Inheritance | None) -> int:
    _raise_descriptor_limit()
    forking.in_each_child(_restore_signals)
    # A request gives up the GIL dozens of times, and beside a busy thread it waits at each.
    sys.setswitchinterval(0.0005)
    if inherited is not None:
        topology = attrs.evolve(settings.topology, shared=True)
        settings = attrs.evolve(settings, topology=topology)
        if inherited.worker is not None:
            signal.signal(signal.SIGHUP, lambda *_: None)  # It is meant for the supervisor.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            return _work(settings, inherited, inherited.worker)
    is_alone = inherited is None and settings.workers == 1 and not settings.is_supervised
    folder = inherited.working_folder if inherited else inheritance.working_folder()
    rebirth = Rebirth()
    trio.run(
        _supervise, settings, inherited, folder, rebirth, _load(settings) if is_alone else None
    )
    return 0


def _load(settings: Settings) -> App:
    app = settings.load_app()
    gc.freeze()  # What the app's imports made is here to stay too.
    return app


def _work(settings: Settings, inherited: Inheritance, me: Child) -> int:
    """The app is loaded before the loop runs, since its top level may run one of its own."""
    channel = forking.keep_from_children(trio.socket.socket(fileno=me.channel))
    try:
        loaded: App | CellkeepError = _load(settings)
    except CellkeepError as error:
        loaded = error
    taken = inheritance.take_listeners(inherited)
    listeners = [forking.keep_from_children(trio.socket.socket(fileno=each)) for each in taken]
    if not listeners:  # The supervisor is gone.
        return 1

    def load_app() -> App:
        if isinstance(loaded, CellkeepError):
            raise loaded
        return loaded

    async def main() -> bool:
        orders = Channel(channel)

        async def obey(signals: AsyncIterator[int]) -> None:
            for word in ("stop", "hurry"):
                await anext(signals)
                orders.note(word)

        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with open_background() as nursery:
                nursery.start_soon(obey, signals)
                worker = Worker(
                    settings, me.number, list(map(trio.SocketListener, listeners)), orders
                )
                has_served = await worker.run(load_app)
        with contextlib.suppress(OSError):
            if "stop" not in orders.heard and "leave" not in orders.heard and has_served:
                os.rmdir(inherited.meeting_place)  # Its supervisor is gone.
        return has_served

    return 0 if trio.run(main) else 1


async def _supervise(
    settings: Settings,
    state: Inheritance | None,
    working_folder: str,
    rebirth: Rebirth,
    app: App | None,
) -> None:
    if state is None:
        listeners = await serving.listen(settings.host, settings.port)
        state = Inheritance(
            data=str(settings.topology.folder.root),
            listeners=[each.socket.fileno() for each in listeners],
            meeting_place="",
            working_folder=working_folder,
        )
    else:
        listeners = [
            trio.SocketListener(trio.socket.socket(fileno=each)) for each in state.listeners
        ]
    with trio.open_signal_receiver(*SIGNALS) as signals:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        async with open_background() as nursery:
            supervisor, life = Supervisor(settings, state, nursery, rebirth), _Life()
            nursery.start_soon(life.follow, signals, supervisor)
            try:
                await life.serve(settings, supervisor, app)
            finally:
                for listener in listeners:
                    listener.socket.close()
                if not rebirth.is_planned:
                    with trio.CancelScope(shield=not nursery.cancel_scope.cancel_called):
                        await supervisor.stop()
                    shutil.rmtree(supervisor.meeting_place, ignore_errors=True)
                supervisor.close()
            if settings.back_up is not None and life.has_served:
                with trio.CancelScope() as life.stage:
                    await settings.back_up.finish()


class _Life:
    def __init__(self) -> None:
        # What the next SIGINT or SIGTERM ends.
        self.stage = trio.CancelScope()
        self.has_served = False
        self._wanted = trio.Event()

    async def follow(self, signals: AsyncIterator[int], supervisor: Supervisor) -> None:
        terminals = list(filter(os.isatty, range(3)))
        async for number in signals:
            # A terminal that closes sends the same signal.
            if number == signal.SIGHUP and all(map(os.isatty, terminals)):
                self._wanted.set()
            elif self.stage.cancel_called and number != signal.SIGHUP:
                await supervisor.tell_all("hurry")
            else:
                self.stage.cancel()

    async def serve(self, settings: Settings, supervisor: Supervisor, app: App | None) -> None:
        with self.stage:
            async with open_background() as nursery:
                if settings.watched is not None:
                    nursery.start_soon(watching.watch, settings.watched, lambda: self._wanted.set())
                try:
                    await supervisor.start(app)
                except CellkeepError as error:
                    if settings.watched is None:
                        raise
                    log.error("%s Save a file to try again.", error.message)
                self.has_served = True
                if settings.back_up is not None:
                    nursery.start_soon(settings.back_up.run)
                await self._deploy_when_wanted(supervisor)

    async def _deploy_when_wanted(self, supervisor: Supervisor) -> None:
        while True:
            await self._wanted.wait()
            self._wanted = trio.Event()
            try:
                await supervisor.deploy()
            except CellkeepError as error:
                log.error("The new code did not start, so the old goes on. %s", error.message)


def _restore_signals() -> None:
    """Or a pool could not end its workers."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):  # macOS refuses more than the second.
        with contextlib.suppress(ValueError, OSError):
            wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return
