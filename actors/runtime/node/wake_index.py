"""Keeping the index of sessions true enough that a restart wakes every session with work.

The index cannot commit together with a session. So a session is *marked*, which means listed to
be woken at once, before its first write, and the mark is cleared when it sleeps.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

from cellkeep.store_sqlite.disk import census, marks
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index, is_mark
from cellkeep.store_sqlite.disk.index_entries import Summary, scan
from cellkeep.store_sqlite.disk.session_file import AT_ONCE, View
from cellkeep.store_sqlite.values.errors import CellkeepError, StorageError


class WakeIndex:
    """Call its methods in a storage thread.

    `marking` and `unmarking` are for the loop. They queue a write and give the function that
    commits it, so that the first of a group to run commits the writes of all.
    """

    def __init__(self, index: Index, folder: Folder, *, sync: bool) -> None:
        self._folder, self._sync = folder, sync
        self._index = index
        self._marked: set[str] = set()
        # The marked sessions that are being made or deleted. Any other that lacks a file lost it.
        self._may_lack_file: set[str] = set()
        # The sessions whose files may be ahead of the index, with their views once those are read.
        self._ahead: dict[str, View | None] = {}
        # Those that have committed since they were marked. Their commits need nothing more of it.
        self.settled: set[str] = set()

    def adopt(self, is_new: Callable[[str], bool]) -> dict[str, float]:
        """Each of the new sessions that has work, and when to wake it."""
        waking = {id: due for id, due in self._index.waking().items() if is_new(id)}
        marked = [session_id for session_id, due in waking.items() if is_mark(due)]
        self._marked.update(marked)
        self._may_lack_file.update(id for id in marked if waking[id] == AT_ONCE)
        self._ahead.update(dict.fromkeys(marked))
        return waking

    def forget(self, is_gone: Callable[[str], bool]) -> None:
        for session_id in filter(is_gone, {*self._marked, *self._ahead, *self._may_lack_file}):
            for known in (self._marked, self._may_lack_file, self.settled):
                known.discard(session_id)
            self._ahead.pop(session_id, None)

    def ahead_of_index(self, awake: Collection[str]) -> dict[str, Summary | None]:
        """After a crash, and until they wake, only their files say how these sessions stand.

        The same goes for those of a process that does not answer. `None` stands for no session.
        """
        found: dict[str, Summary | None] = {}
        others: dict[str, View | None] = {}
        if self._index.is_shared:
            marked = marks.read(self._folder, awake)
            found = {id: None for id, may_lack_file in marked.items() if may_lack_file}
            others = dict.fromkeys([*marked, *self._index.marked()])
        for session_id, view in (others | self._ahead).items():
            if session_id not in awake:
                with contextlib.suppress(CellkeepError):
                    view = view or scan(self._folder.session_path(session_id))
                    found[session_id] = Summary.of(view)
                    if session_id in self._ahead:
                        self._ahead[session_id] = view
                        self.settled.discard(session_id)
        return found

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
                if self._index.is_shared:
                    marks.put(self._folder, session_id, may_lack_file=False, sync=False)
                else:
                    self._index.note_file(session_id)
                self._may_lack_file.discard(session_id)
        if session_id not in self._may_lack_file:
            self.settled.add(session_id)

    def check_is_not_lost(self, session_id: str) -> None:
        """For a session that has no file."""
        if session_id not in self._may_lack_file and (
            session_id in self._marked or self._index.expects_a_file(session_id)
        ):
            raise StorageError(census.loss_of(session_id), cause="damaged")

    def unmarking(self, view: View) -> Callable[[], None]:
        """Replace the mark with the time at which the session really needs waking."""
        return self._storing(view.head.id, view if view.head.epoch else None, view.wake_at)

    @contextlib.contextmanager
    def removing(self, session_id: str) -> Iterator[None]:
        """Forget a session whose file the block removes, also if a crash comes between."""
        self._may_lack_file.add(session_id)
        self.settled.discard(session_id)
        try:
            if self._index.is_shared:
                marks.put(self._folder, session_id, may_lack_file=True, sync=self._sync)
            else:
                self._index.note_removal(session_id)
        except StorageError as error:
            if error.cause != "disk_full":  # Then the removal is what makes room.
                raise
        yield
        try:
            self._storing(session_id, None, None)()
        except StorageError as error:
            if error.cause != "busy":  # Then the mark hides its row until its actor sleeps.
                raise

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
        is_shared = self._index.is_shared
        if is_shared and is_ahead:
            put = functools.partial(marks.put, may_lack_file=is_new, sync=self._sync)
            commit: Callable[[], None] = functools.partial(put, self._folder, session_id)
        else:
            # If a power cut takes back the clearing of a mark, that costs one needless wake.
            needs_a_sync = is_ahead or is_shared or view is None
            commit = self._index.queue(
                session_id, view, wake_at, is_new=is_new, needs_a_sync=needs_a_sync
            )

        def store() -> None:
            try:
                commit()
            except StorageError as error:
                if error.cause == "busy":
                    self._marked.add(session_id)
                raise
            if is_ahead:
                self._ahead[session_id] = None
            else:
                self._ahead.pop(session_id, None)
                self._may_lack_file.discard(session_id)
                if is_shared:
                    marks.remove(self._folder, session_id)
            if view is not None and wake_at == AT_ONCE:
                self._marked.add(session_id)

        return store
