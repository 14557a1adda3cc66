"""What the index knows of a session, and the filters that choose among such entries."""

import contextlib
import fnmatch
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.connections import begin_reading, connect
from cellkeep.store_sqlite.disk.session_file import AT_ONCE, OUTLOOK, View, read_inbox
from cellkeep.store_sqlite.rules import given_up
from cellkeep.store_sqlite.rules.given_up import FailureInfo
from cellkeep.store_sqlite.rules.runs import run_table, usage_log
from cellkeep.store_sqlite.transaction import NO_PROCESS, Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import PendingCall, SessionStatus
from cellkeep.store_sqlite.values.spent import UsageRow


@attrs.frozen
class IndexEntry:
    """What the index knows of one session. `failed_turns` counts those that were set aside."""

    id: str
    status: SessionStatus
    agent: str | None
    parent: str | None
    message_count: int
    updated_at: float
    wake_at: float | None
    labels: dict[str, str] = attrs.field(factory=dict, hash=False)
    failed_turns: int = 0

    @classmethod
    def of(cls, view: View, wake_at: float | None) -> "IndexEntry":
        """The entry for a session as `view` shows it."""
        head = view.head
        return cls(
            head.id,
            head.status,
            head.agent,
            head.parent,
            head.message_count,
            head.updated_at,
            wake_at,
            codec.decode(head.labels),
            head.failed_turns,
        )


def entry_from(row: Any) -> IndexEntry:
    """An older index lacks the last columns. Both kinds of mark read as `AT_ONCE`."""
    fields: list[Any] = [*row[:6], row[6] and max(row[6], AT_ONCE), *map(codec.decode, row[7:8])]
    return IndexEntry(*fields, *row[8:])


@attrs.frozen(kw_only=True)
class PendingInfo(PendingCall):
    """A call that waits for `submit`, with its session. `seq` numbers the event that asked."""

    session_id: str
    agent: str | None
    labels: dict[str, str]
    asked_at: float
    seq: int


def pending_in(view: View) -> list[PendingInfo]:
    head = view.head
    return [
        PendingInfo(
            **attrs.asdict(question.pending, recurse=False),
            session_id=head.id,
            agent=head.agent,
            labels=codec.decode(head.labels),
            asked_at=question.asked_at or round(head.updated_at, 3),
            seq=question.seq,
        )
        for question in view.inbox
    ]


@attrs.frozen
class Summary:
    """All that the lists show of one session."""

    entry: IndexEntry
    pending: list[PendingInfo]
    failures: tuple[FailureInfo, ...] = ()
    usage: tuple[UsageRow, ...] = ()

    @classmethod
    def of(cls, view: View) -> "Summary":
        return cls(IndexEntry.of(view, view.due), pending_in(view), view.failures, view.usage)


@attrs.frozen(kw_only=True)
class Filters:
    """A session must pass all of them. The index applies `as_sql`, and awake sessions `admit`."""

    search: str = ""
    labels: Mapping[str, str] = attrs.Factory(dict)
    status: str | None = None
    agent: str | None = None

    def admit(self, entry: IndexEntry) -> bool:
        return (
            self.status in (None, entry.status, "failed" if entry.failed_turns else None)
            and self.agent in (None, entry.agent)
            and self.labels.items() <= entry.labels.items()
            and (not self.search or fnmatch.fnmatchcase(entry.id, _containing(self.search)))
        )

    def as_sql(self) -> tuple[str, list[str]]:
        conditions = [("sessions.id GLOB ?", [_containing(self.search)])]
        has_status = "(status = ? OR failed_turns)" if self.status == "failed" else "status = ?"
        conditions += [(has_status, [self.status])] if self.status is not None else []
        conditions += [("agent = ?", [self.agent])] if self.agent is not None else []
        labelled = "sessions.id IN (SELECT id FROM labels WHERE name = ? AND value = ?)"
        conditions += [(labelled, list(label)) for label in self.labels.items()]
        return " AND ".join(sql for sql, _ in conditions), [v for _, vs in conditions for v in vs]


def _containing(search: str) -> str:
    """A GLOB pattern that ignores case. SQLite's own `lower` knows only ASCII."""
    search = search[:201]  # No id is longer, and SQLite refuses a very long pattern.
    cases = [{c, c.lower()[0], c.upper()[0] if len(c.upper()) == 1 else c} for c in search]
    sets = ["".join(sorted(each)) for each in cases]
    return (
        "*"
        + "".join(f"[{each}]" if len(each) > 1 or each in "*?[" else each for each in sets)
        + "*"
    )


def scan(path: Path) -> View:
    """As much of a session's view as the index needs, from a file that may be in use."""
    with durable.storage_errors(path), contextlib.closing(connect(path, read_only=True)) as db:
        head = begin_reading(db, path)
        due, owes, holds, has_parked, *_ = db.execute(OUTLOOK).fetchone()
        tx = Transaction(db, NO_PROCESS, 0, head, None)
        tx.run = run_table.find(tx, head.run_id or "")
        return View(
            head,
            due=due,
            has_outgoing=owes,
            has_held_outgoing=holds,
            inbox=read_inbox(db, head),
            failures=given_up.failures(tx, has_parked),
            usage=usage_log.read(tx),
        )
