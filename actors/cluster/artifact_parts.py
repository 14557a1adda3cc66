"""An artifact's bytes go to and from the store in parts, so that none is ever whole in memory."""

import contextlib
import itertools
from collections.abc import AsyncIterator
from pathlib import Path

from cellkeep.actors.cluster.store import PART_BYTES, Snapshot, Store
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.disk import blobs


async def read(path: Path, platform: Platform) -> AsyncIterator[tuple[int, bytes]]:
    """The last part is short, and may be empty."""
    for part in itertools.count():
        data = await platform.in_storage_thread(
            blobs.read_range, path, part * PART_BYTES, PART_BYTES
        )
        yield part, data
        if len(data) < PART_BYTES:
            return


async def fetch(
    source: Store | Snapshot, session_id: str, hash: str, staging: Path, platform: Platform
) -> Path | None:
    """Into `staging`. `None` if the store lacks it."""
    with contextlib.closing(blobs.Upload(staging)) as incoming:
        for part in itertools.count():
            if (data := await source.artifact_part(session_id, hash, part)) is None:
                return None
            await platform.in_storage_thread(incoming.write, data)
            if len(data) < PART_BYTES:
                break
        return staging / await platform.in_storage_thread(incoming.finish)
