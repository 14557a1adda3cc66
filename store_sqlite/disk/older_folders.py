"""Making an ordinary folder of one that was a node of a slot map, or that Litestream replicated."""

import contextlib

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.connections import EmptiedError
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index_entries import scan
from cellkeep.store_sqlite.values.errors import StorageError


def upgrade(folder: Folder) -> None:
    """Under Litestream, a deleted session left an emptied file."""
    with durable.storage_errors(folder.root):
        if (folder.root / "replicated").exists():
            for path in list(folder.session_paths()):
                with contextlib.suppress(StorageError):
                    try:
                        scan(path)
                    except EmptiedError:
                        durable.remove_database(path)
                        durable.sync_path(path.parent)
        for name in ("replicated", "shard.json"):
            (folder.root / name).unlink(missing_ok=True)
