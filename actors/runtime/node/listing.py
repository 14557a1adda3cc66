"""What spans sessions, from the index and the awake actors."""

import contextlib
import datetime
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import attrs

from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index
from cellkeep.store_sqlite.disk.index_entries import Filters, IndexEntry, PendingInfo, Summary
from cellkeep.store_sqlite.disk.usage_sums import Grain, UsageSums
from cellkeep.store_sqlite.rules.given_up import FailureInfo
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.records import SessionStatus
from cellkeep.store_sqlite.values.spent import DAY, HOUR

_YEAR_10000 = 253_402_300_800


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
    """The calls that have waited longest first. Pass `next` as `after` for the following page.

    `count` is that of all pages.
    """

    calls: tuple[PendingInfo, ...]
    next: str | None
    count: int


# What a store finds for a query of each kind.
Found = SessionPage | PendingPage | list[FailureInfo] | UsageSums


@attrs.frozen(kw_only=True)
class Query(Filters):
    """One page of a list, or a report of usage."""

    of: Literal["sessions", "pending", "failures", "usage"]
    after: str | None = None
    limit: int = 100
    since: float = 0
    cause: str | None = None
    by: str = "agent"

    @property
    def label(self) -> str | None:
        return self.by.removeprefix("label:") if self.by.startswith("label:") else None

    @property
    def grain(self) -> Grain:
        return Grain(int(self.since // HOUR), 1 if self.by == "hour" else DAY // HOUR, self.label)

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.limit, int) and 1 <= self.limit <= 1000):
            raise InvalidRequestError(f"The limit must be from 1 to 1000, not {self.limit!r}.")
        if self.status not in (None, *(statuses := get_args(SessionStatus))):
            raise InvalidRequestError(
                f"There is no status {self.status!r:.40}. There are: {', '.join(statuses)}."
            )
        if not (isinstance(self.labels, Mapping) and len(self.labels) <= 32):
            raise InvalidRequestError('labels takes up to 32, as in labels={"owner": "ada"}.')
        optional = [text for text in (self.agent, self.after, self.cause) if text is not None]
        for text in (self.search, self.by, *optional, *self.labels, *self.labels.values()):
            if not (isinstance(text, str) and text == codec.repair(text)):
                raise InvalidRequestError(f"A filter takes text, not {text!r:.40}.")
        if not (self.label or self.by in ("agent", "model", "day", "hour")):
            raise InvalidRequestError(
                f"Usage is grouped by agent, model, day, hour or label:NAME, not {self.by!r:.40}."
            )
        if not (type(self.since) in (int, float) and abs(self.since) < _YEAR_10000):
            raise InvalidRequestError(
                "since takes a Unix time in seconds, or a datetime with a zone,"
                f" not {self.since!r:.60}."
            )


def unix_time(since: datetime.datetime | float | None) -> Any:
    """What is not a time is left for `Query` to refuse."""
    if isinstance(since, datetime.datetime) and since.utcoffset() is not None:
        return since.timestamp()
    return 0 if since is None else since


def read(index: Index, folder: Folder, query: Query, fresh: Mapping[str, Summary | None]) -> Found:
    """`fresh` are the sessions whose rows in the index are out of date."""
    admitted = [each for each in fresh.values() if each and query.admit(each.entry)]
    if query.of == "usage":
        return index.usage(query.grain, list(fresh)).add(admitted, query.grain)
    if query.of == "failures":
        found = [each for own in admitted for each in own.failures if each.failed_at >= query.since]
        return found + index.failures(query.since, query, list(fresh))
    if query.of == "pending":
        count = index.count_pending(query, list(fresh)) + sum(len(s.pending) for s in admitted)
        after = pending_position(query)
        calls = index.pending(after, query, list(fresh), query.limit + 1)
        calls += [call for each in admitted for call in each.pending if _place_of(call) > after]
        return page_of_calls(sorted(calls, key=_place_of), query.limit, count)
    before = session_position(query)
    rows = [
        row
        for row in index.page(before, query, query.limit + len(fresh) + 1)
        if row.id not in fresh
    ]
    rows += [row for each in admitted if ((row := each.entry).updated_at, row.id) < before]
    rows.sort(key=lambda row: (row.updated_at, row.id), reverse=True)
    infos = [describe(row, _size_of(folder, row.id)) for row in rows[: query.limit + 1]]
    return page_of_sessions(infos, query.limit)


def session_position(query: Query) -> tuple[float, str]:
    return _position(query.after, math.inf)


def failure_position(query: Query) -> tuple[float, str]:
    return _position(query.after, -math.inf)


def pending_position(query: Query) -> tuple[float, str, int]:
    time, rest = _position(query.after, -math.inf)
    session_id, _, seq = rest.rpartition("/")
    if query.after and not (seq.isascii() and seq.isdigit() and len(seq) < 16):
        raise _not_a_cursor(query.after)
    return time, session_id, int(seq or 0)


def page_of_sessions(infos: Sequence[SessionInfo], limit: int) -> SessionPage:
    last = infos[limit - 1] if len(infos) > limit else None
    return SessionPage(tuple(infos[:limit]), f"{last.updated_at!r}/{last.id}" if last else None)


def page_of_calls(calls: Sequence[PendingInfo], limit: int, count: int) -> PendingPage:
    next = "/".join(map(str, _place_of(calls[limit - 1]))) if len(calls) > limit else None
    return PendingPage(tuple(calls[:limit]), next, count)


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


def _size_of(folder: Folder, session_id: str) -> int:
    path, size = folder.session_path(session_id), 0
    for part in (path, Path(f"{path}-wal")):
        with contextlib.suppress(OSError):
            size += part.stat().st_size
    return size


def describe(row: IndexEntry, size: int) -> SessionInfo:
    fields: dict[str, Any] = attrs.asdict(row) | {"wake_at": row.wake_at or None}
    return SessionInfo(**fields, file=str(Folder(Path()).session_path(row.id)), size=size)
