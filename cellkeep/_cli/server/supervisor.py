"""Starting workers, replacing those that die, and putting new code in the place of old."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import tempfile

import attrs
import trio
from msgspec.structs import replace

from cellkeep._cli.app import App
from cellkeep._cli.server import inheritance
from cellkeep._cli.server.channel import Channel, Order, Report
from cellkeep._cli.server.inheritance import Child, Inheritance, Rebirth
from cellkeep._cli.server.settings import Settings
from cellkeep._cli.server.worker import Worker
from cellkeep.actors.logs import log
from cellkeep.actors.runtime.node import folder_storage
from cellkeep.store_sqlite.disk.forking import keep_from_children
from cellkeep.store_sqlite.values.errors import CellkeepError, InvalidRequestError

_SECONDS_TO_START = 600
# Beyond its grace periods. A worker that still has sessions by then is stuck, and is killed.
_SECONDS_TO_LET_GO = 20
_LONGEST_BACKOFF = 10


@attrs.define(eq=False)
class _Process:
    """`pid` is `None` for the worker in this process."""

    number: int
    channel: Channel
    pid: int | None
    started_as: subprocess.Popen[bytes] | None = None
    ended: trio.Event = attrs.Factory(trio.Event)

    def kill(self) -> None:
        if self.pid is not None and not self.channel.is_closed:
            os.kill(self.pid, signal.SIGKILL)


class Supervisor:
    def __init__(
        self, settings: Settings, state: Inheritance, nursery: trio.Nursery, rebirth: Rebirth
    ) -> None:
        self._rebirth = rebirth
        self._settings, self._state, self._nursery = settings, state, nursery
        self._locks = [keep_from_children(io.FileIO(each)) for each in state.locks]
        self._all: list[_Process] = []
        # Those that are not on their way in or out.
        self._current: list[_Process] = []
        self._one_change_at_a_time = trio.Lock()
        self._is_stopping = False

    @property
    def meeting_place(self) -> str:
        return self._state.meeting_place

    async def start(self, app: App | None) -> None:
        """With an `app`, this process is the one worker."""
        for child in self._state.children:
            channel = Channel(trio.socket.socket(fileno=child.channel))
            process = self._watch(_Process(child.number, channel, child.pid))
            self._current += [] if child.is_leaving else [process]
        if not self._state.children:
            async with self._one_change_at_a_time:
                await self._bring_in([self._start_here(app)] if app else self._start_all())

    async def deploy(self) -> None:
        """Raises if the new code does not start, and then the old goes on."""
        async with self._one_change_at_a_time:
            await self._bring_in(self._start_all())

    async def stop(self) -> None:
        self._is_stopping = True
        await self.tell_all("stop")
        with trio.move_on_after(self._patience + self._settings.limits.shutdown_grace_seconds):
            await self._until_all_have_ended()
        for process in self._all:
            process.kill()
        await self._until_all_have_ended()

    async def tell_all(self, word: Order) -> None:
        for process in list(self._all):
            await process.channel.say(word)

    def close(self) -> None:
        for lock in self._locks:
            lock.close()

    @property
    def _patience(self) -> float:
        return 2 * self._settings.limits.shutdown_grace_seconds + _SECONDS_TO_LET_GO

    async def _until_all_have_ended(self) -> None:
        while self._all:
            await self._all[0].ended.wait()

    # Starting.

    def _start_here(self, app: App) -> _Process:
        ours, theirs = map(Channel, trio.socket.socketpair())
        copies = [trio.socket.socket(fileno=os.dup(each)) for each in self._state.listeners]
        listeners = [trio.SocketListener(keep_from_children(each)) for each in copies]
        self._nursery.start_soon(Worker(self._settings, 0, listeners, theirs).run, lambda: app)
        return self._watch(_Process(0, ours, None))

    def _start_all(self) -> list[_Process]:
        return [self._start(number) for number in range(self._settings.workers)]

    def _start(self, number: int) -> _Process:
        if not self._locks:
            if (lock := self._settings.topology.folder.supervised()) is None:
                raise self._settings.topology.folder.in_use()
            self._locks.append(lock)
            self._state.meeting_place = tempfile.mkdtemp(prefix="cellkeep-")
        ours, theirs = socket.socketpair()
        giver, taker = socket.socketpair()
        self._nursery.start_soon(inheritance.give_listeners, giver, self._state.listeners)
        with theirs, taker:
            me = Child(number, 0, theirs.fileno())
            state = replace(
                self._state, worker=me, listeners=[taker.fileno()], locks=[], children=[]
            )
            try:
                # A file that is saved twice in a second could otherwise run as it first was.
                started = inheritance.start_worker(
                    state, caches_bytecode=not self._settings.watched
                )
            except OSError as error:
                raise InvalidRequestError(f"Cannot start a worker: {error}.") from None
        channel = Channel(trio.socket.from_stdlib_socket(ours))
        return self._watch(_Process(number, channel, started.pid, started))

    async def _bring_in(self, new: list[_Process], *, replaces_all: bool = True) -> None:
        try:
            await _all_report(new, "loaded")
            if new[0].pid is not None:
                await self._share([*self._current, *new])
            for process in new:
                await process.channel.say("go")
            await _all_report(new, "ready")
            for process in new:
                await process.channel.say("serve")
        except CellkeepError:
            self._send_off(new)
            raise
        if replaces_all:
            self._send_off(self._current)
            self._current = []
            await new[0].channel.say("announce")
        self._current += new

    async def _share(self, processes: list[_Process]) -> None:
        for process in processes:
            await process.channel.say("share", self._state.meeting_place)
        await _all_report([each for each in processes if each.pid is None], "shared")
        if len(self._locks) == 1 and self._settings.topology.cluster is None:
            # So that no other cellkeep takes the folder at a moment with no worker.
            folder = self._settings.topology.folder
            self._locks.append(await trio.to_thread.run_sync(folder_storage.join, folder))

    # Ending.

    def _send_off(self, processes: list[_Process]) -> None:
        async def send_off(process: _Process) -> None:
            await process.channel.say("leave")
            with trio.move_on_after(self._patience):
                await process.channel.until("left")
                return
            log.error("Worker %d has not let go of its sessions, and is killed.", process.number)
            process.kill()

        for process in processes:
            self._nursery.start_soon(send_off, process)

    def _watch(self, process: _Process) -> _Process:
        async def watch() -> None:
            async with process.channel.stream:
                await process.channel.listen()
            code = await trio.to_thread.run_sync(_exit_code, process, abandon_on_cancel=True)
            self._all.remove(process)
            process.ended.set()
            async with self._one_change_at_a_time:
                was_current = process in self._current
                if was_current:
                    self._current.remove(process)
                elif process.pid is None and self._current and not self._is_stopping:
                    self._drop_the_old_code()
            if was_current and not self._is_stopping:
                log.error(
                    "Worker %d has ended with code %d, and is replaced.", process.number, code
                )
                await self._replace(process.number)

        self._all.append(process)
        self._nursery.start_soon(watch)
        return process

    async def _replace(self, number: int) -> None:
        backoff = 0.25
        while True:
            async with self._one_change_at_a_time:
                if self._is_stopping or any(each.number == number for each in self._current):
                    return None
                try:
                    return await self._bring_in([self._start(number)], replaces_all=False)
                except CellkeepError as error:
                    if not self._is_stopping:
                        log.error("Worker %d did not start, and is tried again. %s", number, error)
            await trio.sleep(backoff := min(2 * backoff, _LONGEST_BACKOFF))

    def _drop_the_old_code(self) -> None:
        children = [
            Child(
                each.number,
                each.pid,
                each.channel.stream.socket.fileno(),
                each not in self._current,
            )
            for each in self._all
            if each.pid is not None and not each.channel.is_closed
        ]
        locks = [lock.fileno() for lock in self._locks]
        if len(children) == len(self._all) >= self._settings.workers:
            patience = self._settings.limits.shutdown_grace_seconds
            self._rebirth.plan(replace(self._state, locks=locks, children=children), patience)
            self._nursery.cancel_scope.cancel()


async def _all_report(processes: list[_Process], word: Report) -> None:
    with trio.move_on_after(_SECONDS_TO_START):
        for process in processes:
            if not await process.channel.until(word):
                ended = f"Worker {process.number} ended as it started."
                raise InvalidRequestError(process.channel.heard.get("failed", ended))
        return
    raise InvalidRequestError(f"A worker did not start within {_SECONDS_TO_START} s.")


def _exit_code(process: _Process) -> int:
    if process.started_as is not None:
        return process.started_as.wait()
    with contextlib.suppress(ChildProcessError):
        if process.pid is not None:
            return os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
    return 0
