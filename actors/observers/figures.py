"""The figures of `/metrics`, summed over the processes that have one data folder.

Each writes its figures to a file when asked. The file outlives it, so that no counter ever falls.
"""

import contextlib
import os

import msgspec

from cellkeep.actors.observers.metrics import Metrics
from cellkeep.actors.runtime.node.host import Host
from cellkeep.actors.runtime.ownership.forwarding import of_any_member


class Figures(msgspec.Struct):
    # By the counter's name, and then the value of its label.
    counts: dict[str, dict[str, int | float]]
    levels: dict[str, int | float]
    damaged: list[str]


async def of_all_workers(host: Host) -> Figures:
    if host.router is None:
        return _own(host)
    total, own = _own(host), publish(host)
    alive = (await host.router.ask_all(_PUBLISH.name, [], _PUBLISH.result.decode)).values()
    for path in host.storage.home.members.glob("*.figures"):
        if path.name != own:
            other = msgspec.json.decode(path.read_bytes(), type=Figures)
            for name, counts in other.counts.items():
                _add(total.counts.setdefault(name, {}), counts)
            if path.name in alive:
                _add(total.levels, other.levels)
                total.damaged += other.damaged
    return total


def publish(host: Host) -> str:
    """Give the file's name."""
    path = host.storage.home.members / f"{host.folder.member or 'first'}.figures"
    with contextlib.suppress(OSError):
        if host.router is not None:
            (staged := path.with_suffix(".staged")).write_bytes(msgspec.json.encode(_own(host)))
            staged.rename(path)
    return path.name


async def publish_figures(host: Host, _: str) -> str:
    return publish(host)


_PUBLISH = of_any_member(publish_figures)


def _own(host: Host) -> Figures:
    metrics = next(each for each in host.observers if isinstance(each, Metrics))
    counts: dict[str, dict[str, float]] = {"cpu_seconds": {"": sum(os.times()[:2])}}
    for (name, label), count in metrics.counts.items():
        counts.setdefault(name, {})[label] = count
    actors = host.pool.awake.values()
    levels: dict[str, float] = {
        "awake_sessions": len(actors),
        "active_sessions": sum(actor.view.head.status == "active" for actor in actors),
        "mailbox_requests": sum(len(actor.mailbox.waiting) for actor in actors),
        "connections": metrics.connections,
    }
    return Figures(counts, levels, list(metrics.damaged))


def _add(total: dict[str, float], more: dict[str, float]) -> None:
    for name, count in more.items():
        total[name] = total.get(name, 0) + count
