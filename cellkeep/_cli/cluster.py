"""`cellkeep cluster`, and other commands' way to a cluster's sessions."""

import contextlib
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click
import trio

from cellkeep._cli import options
from cellkeep._cli.target import report
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.disk.folder import Folder

if TYPE_CHECKING:
    from cellkeep.actors.cluster.store import Store

T = TypeVar("T")


def database_of(folder: Folder, url: str | None) -> str | None:
    """A node's folder remembers it, without the password. A folder with sessions has none."""
    if url is not None and options.was_typed("cluster"):
        return url
    folder.refuse_in_mid_import()
    if url is not None and not folder.has_sessions:
        return url
    if url is not None and not options.was_typed("folder"):
        raise click.UsageError(
            f"CELLKEEP_CLUSTER is set, but {folder.root} has sessions. Give --cluster or --data."
        )
    return None if (known := folder.cluster()) is None else url or known[1]


def _with_store(url: str, use: Callable[["Store"], Awaitable[T]], *, may_create: bool = False) -> T:
    from cellkeep.actors.cluster.postgres.postgres_store import PostgresStore

    async def main() -> T:
        with contextlib.closing(PostgresStore(url)) as store:
            await store.open(may_create=may_create)
            return await use(store)

    return trio.run(main)


@contextlib.contextmanager
def readable(folder: Folder, url: str | None, relative: str | None = None) -> Iterator[Folder]:
    """The folder, or a copy of its cluster's sessions: all, or the family of `relative`."""
    if (url := database_of(folder, url)) is None:
        yield folder
        return
    from cellkeep.actors.cluster import transfer

    with tempfile.TemporaryDirectory(prefix="cellkeep-") as scratch:
        copy = Folder(Path(scratch))
        _with_store(url, lambda store: transfer.bring_out(store, copy, Platform(), relative))
        yield copy


@click.group(name="cluster")
def group() -> None:
    """Look after a cluster on Postgres."""


@group.command()
@options.cluster
@options.on_folder
def status(cluster: str | None, folder: Folder, as_json: bool) -> None:
    """List the nodes, with their leases and their shares of the sessions."""
    if (url := cluster or database_of(folder, None)) is None:
        raise click.UsageError("Give the database with --cluster, or a node's folder with --data.")
    from cellkeep.actors.cluster.store import SLOTS

    roll = _with_store(url, lambda store: store.update(None, joins=False, may_expel=False))
    nodes, lines = [], [f"{'STATE':9}{'LEASE':>7}{'SHARE':>7}{'TERM':>7}  ADDRESS"]
    for member in roll.members:
        left, share = max(0.0, roll.seconds_left[member.id]), len(member.slots) / SLOTS
        state = "expired" if not left else "leaving" if member.is_leaving else "up"
        facts = {"id": member.id, "address": member.address, "state": state, "term": member.term}
        nodes.append(
            facts | {"lease_seconds": round(left, 3), "slots": len(member.slots), "share": share}
        )
        lines.append(f"{state:9}{left:6.1f}s{share:7.0%}{member.term:7}  {member.address}")
    report({"nodes": nodes}, "\n".join(lines) if nodes else "No node is running.", as_json)


@group.command(name="import")
@options.cluster
@options.on_folder
def import_(cluster: str | None, folder: Folder, as_json: bool) -> None:
    """Move a stopped folder's sessions into a cluster, as its first start there would."""
    if cluster is None:
        raise click.UsageError("Give the database with --cluster.")
    from cellkeep.actors.cluster import transfer

    if not folder.exists:
        folder.require()
    lock, is_first = folder.lock_as_a_node()
    with lock:
        if not is_first:
            raise folder.in_use()
        count = _with_store(
            cluster, lambda s: transfer.bring_in(folder, s, Platform()), may_create=True
        )
    report({"sessions": count}, f"Moved {count} sessions into the cluster.", as_json)


COMMANDS = (group,)
