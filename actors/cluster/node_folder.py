"""A node's data folder: a mark that says so, and a cache for each of its processes."""

import contextlib
import io
import shutil
from collections.abc import AsyncIterator

from cellkeep.actors.cluster import transfer
from cellkeep.actors.cluster.store import Store
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder


def cache_of(home: Folder, member_id: str) -> Folder:
    return Folder(home.root / ".cellkeep-cache" / member_id, member_id)


@contextlib.asynccontextmanager
async def held(
    home: Folder, cache: Folder, store: Store, platform: Platform
) -> AsyncIterator[None]:
    with contextlib.ExitStack() as cleanup:
        with await platform.in_storage_thread(home.wait_to_start):
            lock, is_first = await platform.in_storage_thread(home.lock_as_a_node)
            cleanup.enter_context(lock)
            if is_first:
                await transfer.bring_in(home, store, platform)
                durable.share_lock(lock)
            cleanup.enter_context(await platform.in_storage_thread(_start_afresh, home, cache))
        cleanup.callback(shutil.rmtree, cache.root, ignore_errors=True)
        yield


def _start_afresh(home: Folder, cache: Folder) -> io.FileIO:
    """A dead process's cache may be ahead of the store, or have sessions that are deleted."""
    with durable.storage_errors(cache.root):
        for other in cache.root.parent.glob("*/"):
            if (lock := durable.lock_file(other / "lock")) is not None:
                with lock:
                    shutil.rmtree(other, ignore_errors=True)
        durable.make_directory(home.members)
        durable.make_directory(cache.root)
        return durable.wait_for_lock(cache.root / "lock")
