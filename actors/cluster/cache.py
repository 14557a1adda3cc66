"""The files of sleeping sessions that a node keeps, so that they wake without a download."""

from collections.abc import Callable

import msgspec
import trio

from cellkeep.actors.runtime.session.notifier import Notifier
from cellkeep.store_sqlite.disk import cached_file
from cellkeep.store_sqlite.disk.folder import Folder


class Standing(msgspec.Struct):
    """How a session stands in the store. The sizes are of its image and of the rest of its log."""

    version: int = 0
    image_bytes: int = 0
    log_bytes: int = 0
    has_artifacts: bool = False


class Cache:
    """Files are removed on the loop, so that no removal can meet a session that is waking."""

    def __init__(self, folder: Folder, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        # With their sizes. The least recently used comes first.
        self._kept: dict[str, tuple[Standing | None, int]] = {}
        self._bytes = 0
        self._stale: dict[str, None] = {}
        self._work = Notifier()

    def take(self, session_id: str) -> Standing | None:
        """For a session that wakes. If its file is not current, it is gone."""
        standing, size = self._kept.pop(session_id, (None, 0))
        self._bytes -= size
        if standing is None and (size or session_id in self._stale):
            self.discard(session_id)
        return standing

    def put(self, session_id: str, standing: Standing | None, size: int) -> None:
        """With no `standing`, there are only artifacts."""
        known, known_size = self._kept.pop(session_id, (None, 0))
        self._kept[session_id] = standing or known, known_size + size
        self._bytes += size
        while self._bytes > self._most_bytes:
            self._drop(next(iter(self._kept)))

    def discard(self, session_id: str) -> None:
        self._stale.pop(session_id, None)
        cached_file.discard(self._folder.session_path(session_id))

    def drop_all(self, is_gone: Callable[[str], bool]) -> None:
        for session_id in list(filter(is_gone, self._kept)):
            self._drop(session_id)

    async def run(self) -> None:
        while True:
            while not self._stale:
                await self._work.wait()
            self.discard(next(iter(self._stale)))
            await trio.lowlevel.checkpoint()

    def _drop(self, session_id: str) -> None:
        self._bytes -= self._kept.pop(session_id)[1]
        self._stale[session_id] = None
        self._work.notify()
