"""The lists of sessions and of pending calls, from the index and the awake actors."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import attrs

from cellkeep.actors.runtime.node.host import Host
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index_entries import Filters, IndexEntry, PendingInfo, pending_in
from cellkeep.store_sqlite.disk.session_file import View
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.records import SessionStatus


@attrs.frozen(kw_only=True)
class SessionInfo(IndexEntry):
    """A row of the session list. `file` is relative to the data folder; `size` is in bytes."""

    file: str
    size: int
    awake: bool = False
    subscribers: int = 0


@attrs.frozen
class SessionPage:
    """The most recently written sessions first. Pass `next` as `after` for the following page."""

    sessions: tuple[SessionInfo, ...]
    next: str | None


@attrs.frozen
class PendingPage:
    """The calls that have waited longest first. Pass `next` as `after` for the following page."""

    calls: tuple[PendingInfo, ...]
    next: str | None


@attrs.frozen(kw_only=True)
class Query(Filters):
    """One page of either list."""

    of: Literal["sessions", "pending"]
    after: str | None = None
    limit: int = 100

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.limit, int) and 1 <= self.limit <= 1000):
            raise InvalidRequestError(f"The limit must be from 1 to 1000, not {self.limit!r}.")
        if self.status not in (None, *(statuses := get_args(SessionStatus))):
            raise InvalidRequestError(
                f"There is no status {self.status!r:.40}. There are: {', '.join(statuses)}."
            )
        if not (isinstance(self.labels, Mapping) and len(self.labels) <= 32):
            raise InvalidRequestError('labels takes up to 32, as in labels={"owner": "ada"}.')
        optional = [text for text in (self.agent, self.after) if text is not None]
        for text in (self.search, *optional, *self.labels, *self.labels.values()):
            if not (isinstance(text, str) and text == codec.repair(text)):
                raise InvalidRequestError(f"A filter takes text, not {text!r:.40}.")


async def answer(host: Host, query: Query) -> SessionPage | PendingPage:
    # An awake session's entry in the index is as old as its wake.
    views = {
        actor.session_id: actor.view
        for actor in host.pool.newest.values()
        if actor.view.head.epoch is not None
    }

    def read() -> SessionPage | PendingPage:
        fresh = {view.head.id: view for view in host.wake_index.views_ahead_of_index(views)} | views
        return (_sessions if query.of == "sessions" else _pending)(host, query, fresh)

    page = await host.platform.in_storage_thread(read)
    if isinstance(page, PendingPage):
        return page
    return SessionPage(tuple(_with_presence(host, info) for info in page.sessions), page.next)


def _sessions(host: Host, query: Query, fresh: dict[str, View]) -> SessionPage:
    before = _position(query.after, math.inf)
    stored = host.index.page(before, query, query.limit + len(fresh) + 1)
    rows = [row for row in stored if row.id not in fresh]
    for view in fresh.values():
        if (view.head.updated_at, view.head.id) < before:
            rows += filter(query.admit, [IndexEntry.of(view, view.due)])
    rows.sort(key=lambda row: (row.updated_at, row.id), reverse=True)
    infos = tuple(_describe(host.folder, row) for row in rows[: query.limit + 1])
    return merge_sessions([SessionPage(infos, None)], query.limit)


def _pending(host: Host, query: Query, fresh: dict[str, View]) -> PendingPage:
    time, rest = _position(query.after, -math.inf)
    session_id, _, seq = rest.rpartition("/")
    if query.after and not (seq.isascii() and seq.isdigit() and len(seq) < 16):
        raise _not_a_cursor(query.after)
    after = time, session_id, int(seq or 0)
    calls = host.index.pending(after, query, list(fresh), query.limit + 1)
    for view in fresh.values():
        if view.inbox and query.admit(IndexEntry.of(view, None)):
            calls += [call for call in pending_in(view) if _place_of(call) > after]
    return merge_pending([PendingPage(tuple(calls), None)], query.limit)


def merge_sessions(pages: Sequence[SessionPage], limit: int) -> SessionPage:
    infos = [info for page in pages for info in page.sessions]
    infos.sort(key=lambda info: (info.updated_at, info.id), reverse=True)
    has_more = len(infos) > limit or any(page.next for page in pages)
    del infos[limit:]
    return SessionPage(
        tuple(infos), f"{infos[-1].updated_at!r}/{infos[-1].id}" if has_more else None
    )


def merge_pending(pages: Sequence[PendingPage], limit: int) -> PendingPage:
    calls = sorted((call for page in pages for call in page.calls), key=_place_of)
    has_more = len(calls) > limit or any(page.next for page in pages)
    del calls[limit:]
    return PendingPage(tuple(calls), "/".join(map(str, _place_of(calls[-1]))) if has_more else None)


def _place_of(call: PendingInfo) -> tuple[float, str, int]:
    return call.asked_at, call.session_id, call.seq


def _position(after: str | None, first: float) -> tuple[float, str]:
    time, _, rest = (after or "").partition("/")
    try:
        return float(time) if after else first, rest
    except ValueError:
        raise _not_a_cursor(after) from None


def _not_a_cursor(after: str | None) -> InvalidRequestError:
    return InvalidRequestError(f"{after!r} is not the `next` of an earlier page.")


def _describe(folder: Folder, row: IndexEntry) -> SessionInfo:
    path, size = folder.session_path(row.id), 0
    for part in (path, Path(f"{path}-wal")):
        with contextlib.suppress(OSError):
            size += part.stat().st_size
    fields: dict[str, Any] = attrs.asdict(row) | {"wake_at": row.wake_at or None}
    return SessionInfo(**fields, file=str(path.relative_to(folder.root)), size=size)


def _with_presence(host: Host, info: SessionInfo) -> SessionInfo:
    stream = host.streams.get(info.id)
    subscribers = len(stream.readers) if stream else 0
    return attrs.evolve(info, awake=info.id in host.pool.awake, subscribers=subscribers)
