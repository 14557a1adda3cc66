"""The simulated processes: one alone, workers on a folder, or the nodes of a cluster."""

import contextlib
import contextvars
import functools
import math

import trio
import trio.testing

from cellkeep.actors.background import open_background
from cellkeep.actors.opening import assemble
from cellkeep.actors.runtime.node.folder_storage import FolderStorage
from cellkeep.actors.runtime.ownership.file_roster import FileRoster
from cellkeep.actors.runtime.ownership.networks import Network
from cellkeep.actors.runtime.ownership.sharing import Sharing
from cellkeep.actors.testing.runtime import TestRuntime
from cellkeep.actors.testing.survivor import Survivor
from cellkeep.store_sqlite.disk.folder import Folder
from tests.simulation.database import Database, WatchedStorage

_OWN = contextvars.ContextVar("survivor")


class Wires(Network):
    """A network in memory. A link that is cut breaks at once."""

    silence_seconds = math.inf

    def __init__(self):
        self._listening, self.streams = {}, []

    async def listen(self, accept, task_status):
        async def serve(stream):
            try:
                await accept(stream)
            finally:
                await trio.aclose_forcefully(stream)

        async with trio.open_nursery() as nursery:
            self._listening[address := f"wire {len(self._listening)}"] = nursery, serve
            task_status.started(address)
            try:
                await trio.sleep_forever()
            finally:
                self._listening[address] = None

    async def dial(self, address):
        await trio.sleep(0.001)
        if self._listening[address] is None or self._listening[address][0]._closed:
            raise ConnectionRefusedError
        (nursery, serve), (ours, theirs) = (
            self._listening[address],
            trio.testing.memory_stream_pair(),
        )
        nursery.start_soon(serve, theirs)
        self.streams.append(ours)
        return ours


class Fleet:
    """Clients talk to the first process. The others are there only while the faults last."""

    def __init__(self, topology, path, machine, limits, observers):
        self.topology, self.machine = topology, machine
        self._path, self._limits, self._observers = path, limits, observers
        self._wires, self._is_calm = Wires(), False
        self.database = Database(path, machine) if topology == "cluster" else None
        self.code, self.others = None, []
        self._lives_of_others = trio.CancelScope()

    @contextlib.asynccontextmanager
    async def running(self):
        async with open_background() as nursery:
            self.first = await nursery.start(self._keep_running, 0)
            if self.topology != "alone":
                await nursery.start(self._keep_others)
            yield TestRuntime(self.first, self.machine)

    async def _keep_running(self, number, task_status):
        _OWN.set(survivor := Survivor(self.machine, functools.partial(self._assemble, number)))
        self.machine.halt = lambda: _OWN.get().halt()
        self.machine.is_up = lambda: _OWN.get()._up.is_set()
        async with open_background() as nursery:
            await nursery.start(survivor.keep_running)
            task_status.started(survivor)
            await trio.sleep_forever()

    async def _keep_others(self, task_status):
        with self._lives_of_others:
            async with trio.open_nursery() as nursery:
                self.others = [await nursery.start(self._keep_running, n) for n in (1, 2)]
                task_status.started()

    def _assemble(self, number):
        (agents, cells), machine, membership = self.code, self.machine, None
        id, name = machine.new_id(), f"process {number}"
        if self.topology == "alone":
            storage = FolderStorage(Folder(self._path), machine, sync=False)
        elif self.topology == "workers":
            storage = FolderStorage(Folder(self._path, id), machine, sync=False)
            roster = FileRoster(storage.folder, machine)
            roster.seconds_between_rounds = 10_000 if self._is_calm else 0.5
            membership = Sharing(roster, self._wires, id, name)
        else:
            storage = WatchedStorage(Folder(self._path.with_name(name)), id, self.database, number)
            membership = Sharing(storage.lease, self._wires, id, name)
        settings = {"deps": None, "limits": self._limits, "observers": self._observers}
        return assemble(
            storage, agents, cells=cells, platform=machine, membership=membership, **settings
        )

    async def disturb(self):
        """One fault that only several processes can have."""
        dice, machine = self.machine.dice, self.machine
        kinds = ["kill", "hand over", "hand over", "break a link"]
        kind = dice.choice(kinds + ["cut off from the database"] * 3 * (self.topology == "cluster"))
        machine.faults[f"{self.topology}: {kind}"] += 1
        survivor = dice.choice([self.first, *self.others, *self.others])
        host = await survivor.host()
        if kind == "kill":
            survivor.down_for = dice.choice([0, 3, 10])
            survivor.halt()
        elif kind == "hand over":
            with trio.move_on_after(60):
                await host.drain()
            if host is await survivor.host():
                survivor.down_for = dice.choice([0, 3, 10])
                survivor.stop()
        elif kind == "break a link":
            for stream in self._wires.streams[-3:]:
                await trio.aclose_forcefully(stream)
        else:
            self.database.cut_off(
                dice.sample(range(3), dice.choice([1, 1, 3])), dice.choice([1, 8, 15])
            )

    def restart_others(self):
        for survivor in self.others:
            if survivor._up.is_set():
                survivor.halt()

    async def calm_down(self):
        """All crash, and only the first comes back."""
        await self.first.host()
        self._is_calm, self.first.down_for = True, 1
        self.first.halt()
        self.restart_others()
        self._lives_of_others.cancel()
        await trio.sleep(0.5)
        if self.database is not None:
            self.database.calm_down()
        await self.first.host()
