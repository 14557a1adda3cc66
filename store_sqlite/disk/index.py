"""The list of sessions, so that start-up and listing need not open their files.

The index cannot commit together with a session, so it errs towards waking: a session is marked
before its first write of each wake, and the mark is cleared when it sleeps.

A mark is a `wake_at` of `AT_ONCE` while the session is being made or deleted, and so may lack a
file. Otherwise it is `_MARK_WITH_FILE`, and a missing file was lost.

Processes that share a folder write here one at a time, and keep their marks in `marks.py`.
"""

import contextlib
import functools
import json
import logging
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from cellkeep.store_sqlite.disk import durable, index_tables, marks
from cellkeep.store_sqlite.disk.connections import (
    EmptiedError,
    connect_as_owner,
)
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.guarded import GuardedConnection
from cellkeep.store_sqlite.disk.index_entries import (
    Filters,
    IndexEntry,
    PendingInfo,
    entry_from,
    scan,
)
from cellkeep.store_sqlite.disk.session_file import AT_ONCE, View
from cellkeep.store_sqlite.disk.usage_sums import SUMS, Grain, UsageSums
from cellkeep.store_sqlite.rules.given_up import FailureInfo
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.store_sqlite.values.session_ids import LEDGER_PREFIX

_log = logging.getLogger("cellkeep")

_MARK_WITH_FILE = -1.0
LONGEST_BUDGET_SECONDS = 31 * 86400
_PATIENCE_SECONDS = 0.25
_WAKING = "SELECT id, wake_at FROM sessions WHERE wake_at NOT NULL ORDER BY wake_at"


def is_mark(wake_at: float | None) -> bool:
    return wake_at in (AT_ONCE, _MARK_WITH_FILE)


def _mark(may_lack_file: bool) -> float:
    return AT_ONCE if may_lack_file else _MARK_WITH_FILE


def page_query(before: tuple[float, str], filters: Filters, limit: int) -> tuple[str, list[Any]]:
    """The sessions that pass the filters, the most recently written first."""
    passes, values = filters.as_sql()
    order = "ORDER BY updated_at DESC, id DESC LIMIT ?"
    query = f"SELECT * FROM sessions WHERE (updated_at, id) < (?, ?) AND {passes} {order}"
    return query, [*before, *values, limit]


@attrs.define(eq=False)
class _Write:
    session_id: str
    view: View | None
    wake_at: float | None
    is_new: bool = False
    keeps_row: bool = False
    needs_a_sync: bool = True
    done: bool = False
    error: StorageError | None = None


class Index:
    """Thread-safe. Writes that wait together share one commit."""

    def __init__(self, folder: Folder, *, sync: bool = True) -> None:
        self._folder = folder
        self._sync = sync
        self._lock = threading.Lock()
        self._waiting: list[_Write] = []
        self._db: GuardedConnection
        # The log still has the rows of a session that was deleted.
        self._has_residue = False
        self.is_shared = False
        # Until then, another process is taken to be stuck with the right to write.
        self._impatient_until = 0.0

    def open(self) -> None:
        """With the folder to itself. A lost or damaged index is rebuilt."""
        with durable.storage_errors(self._folder.index_path):
            try:
                self._connect()
                (version,) = self._db.execute("PRAGMA user_version").fetchone()
                if version in (2, 3):
                    index_tables.upgrade(self._db, version, self._folder)
                if version in (2, 3, index_tables.VERSION):
                    self._take_in_marks()
                    self._db.execute(_WAKING).fetchall()
                    return
            except sqlite3.DatabaseError as error:
                if not durable.is_damage(error):
                    raise
                _log.warning("The index is damaged (%s), so it is being rebuilt.", error)
            self.rebuild()

    def join(self) -> None:
        """Connect to an index that another process has opened."""
        self.is_shared = True
        with durable.storage_errors(self._folder.index_path):
            self._connect()

    def _take_in_marks(self) -> None:
        if found := marks.read(self._folder):
            self._db.execute("BEGIN")
            self._db.executemany(
                "INSERT INTO sessions (id, wake_at) VALUES (?1, ?2)"
                " ON CONFLICT DO UPDATE SET wake_at = ?2",
                [(id, _mark(may_lack_file)) for id, may_lack_file in found.items()],
            )
            self._db.execute("COMMIT")
        shutil.rmtree(self._folder.marks, ignore_errors=True)

    def _connect(self) -> None:
        path = self._folder.index_path
        if not path.exists():
            path.touch(mode=0o600)
        self._db, self._is_exclusive = connect_as_owner(path)
        # Each wake rewrites a few pages for one small row. An existing file keeps its size of page.
        self._db.execute("PRAGMA page_size = 1024")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA secure_delete = ON")
        self._set_syncing(self._sync)
        self._db.execute(f"PRAGMA fullfsync = {int(self._sync)}")
        if not self._is_exclusive:  # A new file has had no log until now.
            self._db.execute("PRAGMA schema_version")
            self._db.guard(path)

    def _set_syncing(self, is_on: bool) -> None:
        self._db.execute(f"PRAGMA synchronous = {'FULL' if is_on else 'NORMAL'}")
        self._is_syncing = is_on

    def waking(self) -> dict[str, float]:
        """Each session that has work, and when."""
        marked = {
            id: _mark(may_lack_file) for id, may_lack_file in marks.read(self._folder).items()
        }
        return dict(self._read(_WAKING, [])) | marked

    def marked(self) -> list[str]:
        return [id for (id,) in self._read("SELECT id FROM sessions WHERE wake_at <= 0", [])]

    def rebuild(self) -> None:
        """Scan the folder. No session may be awake."""
        self.close()
        durable.remove_database(self._folder.index_path)
        self._connect()
        self._db.executescript(index_tables.SCHEMA)
        self._db.execute("BEGIN")
        for path in self._folder.session_paths():
            try:
                view = scan(path)
                self._write(_Write(view.head.id, view, view.wake_at))
            except EmptiedError:
                pass
            except StorageError as error:
                if error.retryable:
                    raise
                _log.error("Left out of the index: %s", error)
        # The version goes in last, so a scan that was cut short starts again.
        self._db.execute(f"PRAGMA user_version = {index_tables.VERSION}")
        self._db.execute("COMMIT")
        shutil.rmtree(self._folder.marks, ignore_errors=True)
        durable.sync_path(self._folder.root)

    def store(
        self, session_id: str, view: View | None, wake_at: float | None, *, is_new: bool = False
    ) -> None:
        """Durably replace what is known of a session. With no `view`, forget the session."""
        self.queue(session_id, view, wake_at, is_new=is_new, needs_a_sync=True)()

    def queue(
        self,
        session_id: str,
        view: View | None,
        wake_at: float | None,
        *,
        is_new: bool,
        needs_a_sync: bool,
    ) -> Callable[[], None]:
        """The first half of `store`, which does not block. It gives the second."""
        write = _Write(session_id, view, wake_at, is_new, needs_a_sync=needs_a_sync)
        self._waiting.append(write)
        return functools.partial(self._finish, write)

    def note_removal(self, session_id: str) -> None:
        """The session, if it is listed, may lack a file from now on."""
        self._submit(_Write(session_id, None, AT_ONCE, keeps_row=True))

    def note_file(self, session_id: str) -> None:
        """A new session has its file. This is not synced, since the next commit will be."""
        self._submit(_Write(session_id, None, _MARK_WITH_FILE, keeps_row=True, needs_a_sync=False))

    def _submit(self, write: _Write) -> None:
        self._waiting.append(write)
        self._finish(write)

    def _finish(self, write: _Write) -> None:
        with self._turn_among_processes(write) as may_write, self._lock:
            if not write.done and may_write:
                self._commit_waiting()
            elif not write.done:
                self._waiting.remove(write)
                raise StorageError("Another process has the index.", cause="busy", retryable=True)
        if write.error is not None:
            raise write.error

    @contextlib.contextmanager
    def _turn_among_processes(self, write: _Write) -> Iterator[bool]:
        """It covers checkpoints too, which SQLite before 3.51.3 lets race with another's write."""
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        while self.is_shared and not write.done:
            with durable.storage_errors("the index"):
                lock = durable.lock_file(self._folder.members / "index.lock")
            if lock is not None:
                with lock:
                    self._impatient_until = 0
                    yield True
                return
            if (now := time.monotonic()) > give_up_at or now < self._impatient_until:
                self._impatient_until = now + 10 * _PATIENCE_SECONDS
                break
            time.sleep(0.002)
        yield not self.is_shared

    def _commit_waiting(self) -> None:
        writes = self._waiting[:]
        del self._waiting[: len(writes)]
        failure = None
        try:
            if (sync := self._sync and any(w.needs_a_sync for w in writes)) != self._is_syncing:
                self._set_syncing(sync)
            self._db.execute("BEGIN IMMEDIATE")
            for write in writes:
                self._write(write)
            self._db.commit()
            if self._has_residue:
                self._empty_the_log()
            if self._is_exclusive:  # There is room again, so let backups and readers back in.
                self.close()
                self._connect()
        except sqlite3.Error as error:
            failure = self._failure(error)
        for write in writes:
            write.done, write.error = True, failure

    def _empty_the_log(self) -> None:
        """If a reader or a full disk is in the way, the next commit tries again."""
        (patience,) = self._db.execute("PRAGMA busy_timeout").fetchone()
        self._db.execute("PRAGMA busy_timeout = 0")
        with contextlib.suppress(sqlite3.Error):
            is_busy, _, _ = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            self._has_residue = bool(is_busy)
        self._db.execute(f"PRAGMA busy_timeout = {patience}")

    def _write(self, write: _Write) -> None:
        db, id = self._db, write.session_id
        if write.keeps_row:
            db.execute("UPDATE sessions SET wake_at = ? WHERE id = ?", (write.wake_at, id))
        elif write.view is None:
            self._has_residue |= index_tables.remove(db, id)
        else:
            wake_at = _mark(write.is_new) if write.wake_at == AT_ONCE else write.wake_at
            index_tables.put(db, write.view, wake_at)

    def _failure(self, error: sqlite3.Error) -> StorageError:
        with contextlib.suppress(sqlite3.Error):
            self._db.execute("ROLLBACK")
        if not durable.is_damage(error):
            return durable.storage_error(error, "the index")
        with contextlib.suppress(sqlite3.Error):
            self._db.execute("PRAGMA user_version = 0")
        return StorageError(
            f"The index is damaged ({error}). Restart the server to have it rebuilt.",
            cause="damaged_index",
        )

    def expects_a_file(self, session_id: str) -> bool:
        query = "SELECT 1 FROM sessions WHERE id = ? AND wake_at IS NOT ?"
        return bool(self._read(query, [session_id, AT_ONCE]))

    def page(self, before: tuple[float, str], filters: Filters, limit: int) -> list[IndexEntry]:
        return [entry_from(row) for row in self._read(*page_query(before, filters, limit))]

    def pending(
        self, after: tuple[float, str, int], filters: Filters, without: list[str], limit: int
    ) -> list[PendingInfo]:
        """The oldest calls that wait, apart from those of the sessions in `without`."""
        rest = "(asked_at, own.id, seq) > (?, ?, ?) ORDER BY asked_at, own.id, seq LIMIT ?"
        rows = self._joined("body", "pending", filters, without, rest, *after, limit)
        return [codec.unpack(body, PendingInfo) for (body,) in rows]

    def count_pending(self, filters: Filters, without: list[str]) -> int:
        return int(self._joined("count(*)", "pending", filters, without)[0][0])

    def failures(self, since: float, filters: Filters, without: list[str]) -> list[FailureInfo]:
        rows = self._joined("body", "failures", filters, without, "failed_at >= ?", since)
        return [codec.unpack(body, FailureInfo) for (body,) in rows]

    def _joined(
        self,
        columns: str,
        table: str,
        filters: Filters,
        without: list[str],
        rest: str = "1",
        *more: Any,
    ) -> list[Any]:
        passes, values = filters.as_sql()
        query = f"""SELECT {columns} FROM {table} AS own JOIN sessions USING (id)
            WHERE {passes} AND own.id NOT IN (SELECT value FROM json_each(?)) AND {rest}"""
        return self._read(query, [*values, json.dumps(without), *more])

    def usage(self, grain: Grain, without: list[str]) -> UsageSums:
        query = f"""SELECT iif(?1 IS NULL, '', id), hour / ?2 * ?2, what, {SUMS} FROM usage
            WHERE hour >= ?3 AND id NOT IN (SELECT value FROM json_each(?4)) GROUP BY 1, 2, 3"""
        rows = self._read(query, [grain.label, grain.hours, grain.first, json.dumps(without)])
        query = """SELECT sessions.id, value, parent FROM sessions LEFT JOIN labels
            ON labels.id = sessions.id AND name = ? WHERE value NOT NULL OR parent NOT NULL"""
        owners = [] if grain.label is None else self._read(query, [grain.label])
        return UsageSums(rows, {id: (value, parent) for id, value, parent in owners})

    def _read(self, query: str, values: list[Any]) -> list[Any]:
        with self._lock:
            try:
                return self._db.execute(query, values).fetchall()
            except sqlite3.Error as error:
                raise self._failure(error) from error

    def idle_since(self, time: float) -> list[str]:
        """The sessions that were last written before `time` and wait for nothing."""
        query = """SELECT id FROM sessions
            WHERE updated_at < ? AND wake_at IS NULL AND status != 'paused'
            AND (instr(id, ?) != 1 OR updated_at < ?)"""
        with self._lock, durable.storage_errors("the index"):
            values = time, LEDGER_PREFIX, time - LONGEST_BUDGET_SECONDS
            return [id for (id,) in self._db.execute(query, values)]

    def waiting_for_others(self, agents: list[str]) -> dict[str, list[str]]:
        """The sessions in mid-turn whose agent is not among `agents`, by their agent."""
        query = """SELECT agent, id FROM sessions WHERE status IN ('active', 'paused')
            AND agent NOT IN (SELECT value FROM json_each(?)) ORDER BY id"""
        waiting: dict[str, list[str]] = {}
        with self._lock, durable.storage_errors("the index"):
            for agent, id in self._db.execute(query, (json.dumps(agents),)):
                waiting.setdefault(agent, []).append(id)
        return waiting

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error, AttributeError):
            self._db.close()
