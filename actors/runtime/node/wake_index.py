"""Keeping the index of sessions true enough that a restart wakes every session with work.

The index cannot commit together with a session. So a session is *marked*, which means listed to
be woken at once, before its first write, and the mark is cleared when it sleeps.
"""

import contextlib
from collections.abc import Callable, Container, Iterator

from cellkeep.store_sqlite.disk import census
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index, is_mark
from cellkeep.store_sqlite.disk.index_entries import scan
from cellkeep.store_sqlite.disk.session_file import AT_ONCE, View
from cellkeep.store_sqlite.values.errors import CellkeepError, StorageError


class WakeIndex:
    """Call its methods in a storage thread.

    `marking` and `unmarking` are for the loop. They queue a write and give the function that
    commits it, so that the first of a group to run commits the writes of all.
    """

    def __init__(self, index: Index, folder: Folder) -> None:
        self._folder = folder
        self._index = index
        self._marked: set[str] = set()
        # The marked sessions that are being made or deleted. Any other that lacks a file lost it.
        self._may_lack_file: set[str] = set()
        # The sessions whose files may be ahead of the index, with their views once those are read.
        self._ahead: dict[str, View | None] = {}
        # Those that have committed since they were marked. Their commits need nothing more of it.
        self.settled: set[str] = set()

    def open(self) -> list[tuple[str, float]]:
        """Each session that has work, and when to wake it."""
        waking = self._index.open()
        self._marked = {session_id for session_id, due in waking if is_mark(due)}
        self._may_lack_file = {session_id for session_id, due in waking if due == AT_ONCE}
        self._ahead = dict.fromkeys(self._marked)
        return waking

    def views_ahead_of_index(self, awake: Container[str]) -> list[View]:
        """After a crash, and until they wake, only their files say how these sessions stand."""
        views = []
        for session_id, view in self._ahead.copy().items():
            if session_id not in awake:
                with contextlib.suppress(CellkeepError):
                    views.append(view or scan(self._folder.session_path(session_id)))
                    if session_id in self._ahead:
                        self._ahead[session_id] = views[-1]
                        self.settled.discard(session_id)
        return views

    def is_marked(self, session_id: str) -> bool:
        return session_id in self._marked

    def marking(self, view: View, *, is_new: bool) -> Callable[[], None]:
        if self.is_marked(session_id := view.head.id):
            self._ahead[session_id] = None
            return lambda: None
        if is_new:
            self._may_lack_file.add(session_id)
        return self._storing(session_id, view, AT_ONCE, is_new=is_new, is_ahead=True)

    def note_committed(self, session_id: str) -> None:
        if session_id in self._may_lack_file:
            with contextlib.suppress(StorageError):  # The next commit tries again.
                self._index.note_file(session_id)
                self._may_lack_file.discard(session_id)
        if session_id not in self._may_lack_file:
            self.settled.add(session_id)

    def check_is_not_lost(self, session_id: str) -> None:
        """For a session that has no file."""
        if session_id not in self._may_lack_file and self._index.expects_a_file(session_id):
            raise StorageError(census.loss_of(session_id), cause="damaged")

    def unmarking(self, view: View) -> Callable[[], None]:
        """Replace the mark with the time at which the session really needs waking."""
        self._may_lack_file.discard(view.head.id)
        return self._storing(view.head.id, view if view.head.epoch else None, view.wake_at)

    @contextlib.contextmanager
    def removing(self, session_id: str) -> Iterator[None]:
        """Forget a session whose file the block removes, also if a crash comes between."""
        self._may_lack_file.add(session_id)
        self.settled.discard(session_id)
        try:
            self._index.set_wake_at(session_id, AT_ONCE)
        except StorageError as error:
            if error.cause != "disk_full":  # Then the removal is what makes room.
                raise
        yield
        self._storing(session_id, None, None)()
        self._may_lack_file.discard(session_id)

    def _storing(
        self,
        session_id: str,
        view: View | None,
        wake_at: float | None,
        *,
        is_new: bool = False,
        is_ahead: bool = False,
    ) -> Callable[[], None]:
        self._marked.discard(session_id)
        self.settled.discard(session_id)
        # If a power cut takes back the clearing of a mark, that costs one needless wake.
        commit = self._index.queue(
            session_id, view, wake_at, is_new=is_new, needs_a_sync=is_ahead or view is None
        )

        def store() -> None:
            commit()
            if is_ahead:
                self._ahead[session_id] = None
            else:
                self._ahead.pop(session_id, None)
            if view is not None and wake_at == AT_ONCE:
                self._marked.add(session_id)

        return store
