"""Opening a data folder: the one place where the kernel, agents, cells and observers meet."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

import trio

from cellkeep.actors.agents.agent import Agent, register
from cellkeep.actors.agents.drivers import driver_for
from cellkeep.actors.api.handles import Sessions
from cellkeep.actors.api.local_backend import LocalBackend
from cellkeep.actors.background import open_background
from cellkeep.actors.cells import cell
from cellkeep.actors.cells.cell import Cell
from cellkeep.actors.observers import figures
from cellkeep.actors.observers.log import Log
from cellkeep.actors.observers.metrics import Metrics
from cellkeep.actors.observers.telemetry import Telemetry, observers_for
from cellkeep.actors.runtime.node.folder_storage import FolderStorage
from cellkeep.actors.runtime.node.host import Host, Membership
from cellkeep.actors.runtime.node.storage import Storage
from cellkeep.actors.runtime.observer import Observer
from cellkeep.actors.runtime.platform import Platform
from cellkeep.actors.tools.tool import method_of
from cellkeep.actors.topology import Topology
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.limits import Limits


class Runtime(Sessions):
    """An open data folder. `open_runtime` makes one."""

    def __init__(self, host: Host, agents: Mapping[str, Agent], metrics: Metrics) -> None:
        super().__init__(LocalBackend(host))
        self._host = host
        self._agents = agents
        self._metrics = metrics


def assemble(
    storage: Storage,
    agents: Iterable[Agent],
    *,
    cells: Iterable[Cell] = (),
    deps: Any,
    limits: Limits,
    platform: Platform,
    membership: Membership | None = None,
    is_passive: bool = False,
    observers: Iterable[Observer] = (),
) -> Runtime:
    """Give a kernel its drivers and observers. Its host does not run yet."""
    by_name, metrics = register(agents), Metrics(platform.now)
    methods = [method_of(tool) for agent in by_name.values() for tool in agent._own_tools]
    host = Host(
        storage,
        {name: driver_for(agent, by_name) for name, agent in by_name.items()},
        [metrics, Log(), *observers],
        cells=cell.register(cells, [method._cell for method in methods if method], deps),
        deps=deps,
        limits=limits,
        platform=platform,
        membership=membership,
        is_passive=is_passive,
    )
    return Runtime(host, by_name, metrics)


@contextlib.asynccontextmanager
async def open_runtime(
    path: str | os.PathLike[str],
    agents: Iterable[Agent] = (),
    *,
    cells: Iterable[Cell] = (),
    deps: Any = None,
    limits: Limits | None = None,
    sync: bool = True,
    telemetry: Telemetry | None = None,
    shared: bool = False,
    cluster: str | None = None,
    advertise: str | None = None,
) -> AsyncIterator[Runtime]:
    """Take the data folder and recover its sessions; on exit, shut down cleanly.

    path: the data folder. It is made if it is missing.
    agents: the first is the default for a new session. Sub-agents need not be listed.
    cells: the cells whose methods may be called. Those of agents' tools need not be listed.
    deps: anything; tools, workflows and methods get it as `ctx.deps`.
    sync: with `False`, commits survive a crash of the process but not a power cut.
    telemetry: export OpenTelemetry traces.
    shared: let other processes with the same code open the folder too. They share its sessions.
    cluster: the URL of a Postgres database, whose sessions this process shares with other nodes.
    advertise: in a cluster, the URL at which this process listens for the others. By default it
        takes a free port, at the address from which it reaches Postgres.

    Raises `StorageError` if another process has the folder. When the block ends, runs get
    `limits.shutdown_grace_seconds` to finish; if it raises or is cancelled, they are stopped at
    once. Either way, a run that was stopped goes on in another process, or at the next start.
    """
    if advertise is not None and cluster is None:
        raise InvalidRequestError("advertise is for a node of a cluster. Give cluster= too.")
    topology = Topology(
        Folder.at(path), sync=sync, shared=shared, cluster=cluster, advertise=advertise
    )
    async with open_in(topology, agents, cells, deps, limits or Limits(), telemetry) as runtime:
        yield runtime


@contextlib.asynccontextmanager
async def open_in(
    topology: Topology,
    agents: Iterable[Agent],
    cells: Iterable[Cell],
    deps: Any,
    limits: Limits,
    telemetry: Telemetry | None,
) -> AsyncIterator[Runtime]:
    storage, membership = topology.parts(platform := Platform(), limits)
    async with observers_for(telemetry) as observers:
        runtime = assemble(
            storage,
            agents,
            cells=cells,
            deps=deps,
            limits=limits,
            platform=platform,
            membership=membership,
            observers=observers,
        )
        async with _running(runtime._host):
            yield runtime


@contextlib.asynccontextmanager
async def open_for_maintenance(folder: Folder) -> AsyncIterator[Runtime]:
    """Take a stopped server's folder, and leave its runs, alarms and deadlines as they are."""
    folder.require()
    storage = FolderStorage(folder, platform := Platform(), sync=True)
    runtime = assemble(storage, (), deps=None, limits=Limits(), platform=platform, is_passive=True)
    async with _running(runtime._host):
        yield runtime


@contextlib.asynccontextmanager
async def _running(host: Host) -> AsyncIterator[None]:
    async with open_background() as nursery:
        # If it were cancelled, it would wait for ever for the task, which is shielded.
        with trio.CancelScope(shield=True):
            await nursery.start(_run_shielded, host)
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            yield
            await host.drain()
        finally:
            host.stop()
            figures.publish(host)


async def _run_shielded(host: Host, task_status: trio.TaskStatus[None]) -> None:
    # Even a cancelled program closes its sessions in good order.
    with trio.CancelScope(shield=True):
        await host.run(task_status)
