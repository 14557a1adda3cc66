"""The index's tables, and a session's rows in them."""

import contextlib
import logging
import sqlite3

import attrs

from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index_entries import IndexEntry, pending_in, scan
from cellkeep.store_sqlite.disk.session_file import View
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import StorageError

VERSION = 4
_SINCE_3 = "ALTER TABLE sessions ADD failed_turns INTEGER NOT NULL DEFAULT 0;"
_SINCE_4 = """
CREATE TABLE failures (id TEXT NOT NULL, failed_at REAL NOT NULL, body TEXT NOT NULL);
CREATE INDEX failures_by_session ON failures (id);
CREATE TABLE usage (
    id TEXT, hour INTEGER, what TEXT, calls INTEGER, input INTEGER, output INTEGER, cached INTEGER,
    reasoning INTEGER, estimated INTEGER, PRIMARY KEY (id, hour, what)) WITHOUT ROWID
"""
SCHEMA = f"""
CREATE TABLE sessions (
    id TEXT PRIMARY KEY, status TEXT NOT NULL DEFAULT 'new', agent TEXT, parent TEXT,
    message_count INTEGER NOT NULL DEFAULT 0, updated_at REAL NOT NULL DEFAULT 0, wake_at REAL,
    labels TEXT NOT NULL DEFAULT '{{}}', failed_turns INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX waking ON sessions (wake_at) WHERE wake_at NOT NULL;
CREATE INDEX recent ON sessions (updated_at);
CREATE TABLE labels (id TEXT, name TEXT, value TEXT NOT NULL, PRIMARY KEY (id, name)) WITHOUT ROWID;
CREATE INDEX labelled ON labels (name, value);
CREATE TABLE pending (id TEXT NOT NULL, seq INTEGER, asked_at REAL NOT NULL, body TEXT NOT NULL);
CREATE INDEX pending_by_session ON pending (id);
CREATE INDEX pending_in_order ON pending (asked_at, id, seq);
{_SINCE_4}"""


def upgrade(db: sqlite3.Connection, version: int, folder: Folder) -> None:
    """From version 2 or 3. To rebuild it would forget the sessions whose files are lost."""
    logging.getLogger("cellkeep").info("Reading each session once, for its failures and usage.")
    db.executescript(f"BEGIN; {_SINCE_3 if version == 2 else ''} {_SINCE_4}")
    for (session_id,) in db.execute("SELECT id FROM sessions").fetchall():
        with contextlib.suppress(StorageError):  # Whoever asks the session hears why.
            _put_reports(db, scan(folder.session_path(session_id)))
    db.execute(f"PRAGMA user_version = {VERSION}")
    db.execute("COMMIT")


def remove(db: sqlite3.Connection, session_id: str) -> bool:
    _clear(db, session_id)
    return bool(db.execute("DELETE FROM sessions WHERE id = ?", (session_id,)).rowcount)


def put(db: sqlite3.Connection, view: View, wake_at: float | None) -> None:
    entry = IndexEntry.of(view, wake_at)
    _clear(db, entry.id)
    row = *attrs.astuple(entry, recurse=False)[:7], view.head.labels, entry.failed_turns
    db.execute("REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
    for label in entry.labels.items():
        db.execute("INSERT INTO labels VALUES (?, ?, ?)", (entry.id, *label))
    for call in pending_in(view):
        values = entry.id, call.seq, call.asked_at, codec.pack(call)
        db.execute("INSERT INTO pending VALUES (?, ?, ?, ?)", values)
    _put_reports(db, view)


def _put_reports(db: sqlite3.Connection, view: View) -> None:
    id = view.head.id
    for failure in view.failures:
        values = id, failure.failed_at, codec.pack(failure)
        db.execute("INSERT INTO failures VALUES (?, ?, ?)", values)
    rows = [(id, *row) for row in view.usage]
    db.executemany("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


def _clear(db: sqlite3.Connection, session_id: str) -> None:
    for table in ("labels", "pending", "failures", "usage"):
        db.execute(f"DELETE FROM {table} WHERE id = ?", (session_id,))
