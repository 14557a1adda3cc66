"""Holding back exchanges between sessions, so that a backup can copy them as of one moment.

An *exchange* is one session's request of another: a send, a sub-agent's report, or a run's use of a
board. The pause is a lock on the data folder, so it reaches any process and ends with its holder.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from cellkeep.store_sqlite.disk import forking
from cellkeep.store_sqlite.disk.folder import Folder


class Pause:
    def __init__(self, folder: Folder) -> None:
        self._descriptor = os.open(folder.root, os.O_RDONLY)
        forking.keep_from_children(self)

    def fileno(self) -> int:
        return self._descriptor

    @property
    def is_on(self) -> bool:
        try:
            fcntl.flock(self, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)


@contextlib.contextmanager
def of_exchanges(folder: Folder) -> Iterator[None]:
    with contextlib.closing(Pause(folder)) as pause:
        fcntl.flock(pause, fcntl.LOCK_EX)
        yield
