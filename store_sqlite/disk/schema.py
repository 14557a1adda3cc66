"""The session file's format. A released migration is never edited; a new one is added."""

from __future__ import annotations

import functools
import re
import sqlite3
import threading
from typing import TYPE_CHECKING

from cellkeep.store_sqlite.disk import older_usage
from cellkeep.store_sqlite.values.errors import StorageError

if TYPE_CHECKING:
    import sqlite_utils

APPLICATION_ID = int.from_bytes(b"CELL")
FORMAT_VERSION = 4
READ_MARKS = "SELECT * FROM pragma_application_id, pragma_user_version"

_FORMAT_1 = """
CREATE TABLE session (
    id TEXT NOT NULL, epoch TEXT NOT NULL, status TEXT NOT NULL, version INTEGER NOT NULL,
    seq INTEGER NOT NULL, trimmed_seq INTEGER NOT NULL, state_seq INTEGER NOT NULL,
    message_count INTEGER NOT NULL, checkpoint_id INTEGER NOT NULL, fencing_token INTEGER NOT NULL,
    run_id TEXT, agent TEXT, parent TEXT, deleting INTEGER NOT NULL, updated_at REAL NOT NULL);
CREATE TABLE events (seq INTEGER PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE messages (position INTEGER PRIMARY KEY, id TEXT NOT NULL, seq INTEGER NOT NULL);
CREATE TABLE checkpoints (
    id INTEGER PRIMARY KEY, run_id TEXT, kind TEXT NOT NULL, message_count INTEGER NOT NULL,
    state_seq INTEGER NOT NULL, time REAL NOT NULL);
CREATE TABLE runs (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, body TEXT NOT NULL);
CREATE TABLE tombstones (run_id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE queue (run_id TEXT NOT NULL, body TEXT NOT NULL);
CREATE TABLE call_ids (id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE open_calls (id TEXT NOT NULL UNIQUE, child TEXT, body TEXT NOT NULL);
CREATE TABLE questions (
    call_id TEXT NOT NULL UNIQUE, is_open INTEGER NOT NULL, due REAL, child TEXT,
    body TEXT NOT NULL);
CREATE INDEX open_questions ON questions (due) WHERE is_open;
CREATE TABLE steps (name TEXT NOT NULL, raised INTEGER NOT NULL, result TEXT NOT NULL);
CREATE TABLE alarms (name TEXT PRIMARY KEY, due REAL NOT NULL, body TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE children (id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE outbox (
    number INTEGER PRIMARY KEY AUTOINCREMENT, recipient TEXT NOT NULL, kind TEXT NOT NULL,
    body TEXT NOT NULL);
CREATE TABLE facts (id INTEGER PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE standing_facts (subject TEXT, id INTEGER, PRIMARY KEY (subject, id)) WITHOUT ROWID;
CREATE TABLE work (
    item_id TEXT NOT NULL UNIQUE, status TEXT NOT NULL, expires_at REAL, body TEXT NOT NULL);
CREATE INDEX work_by_status ON work (status);
CREATE TABLE documents (key TEXT NOT NULL UNIQUE, version INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE conflicts (id INTEGER PRIMARY KEY, key TEXT NOT NULL, body TEXT NOT NULL);
CREATE TABLE locks (
    resource TEXT PRIMARY KEY, expires_at REAL NOT NULL, body TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE artifacts (
    id TEXT NOT NULL UNIQUE, hash TEXT NOT NULL, pinned INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE artifact_copies (hash TEXT NOT NULL, bytes BLOB NOT NULL)
"""
_TABLES_OF_FORMAT_1 = re.findall(r"CREATE TABLE (\w+)", _FORMAT_1)

# It follows the renaming. The outbox stops using `sqlite_sequence`, which users' SQL can reach.
_FORMAT_2 = """
DROP TABLE IF EXISTS _sqlite_migrations;
DROP INDEX IF EXISTS messages_by_id;
DROP INDEX open_questions;
DROP INDEX work_by_status;
CREATE INDEX _ck_open_questions ON _ck_questions (due) WHERE is_open;
CREATE INDEX _ck_work_by_status ON _ck_work (status);
ALTER TABLE _ck_session ADD cell TEXT;
ALTER TABLE _ck_session ADD last_letter INTEGER NOT NULL DEFAULT 0;
ALTER TABLE _ck_session ADD labels TEXT NOT NULL DEFAULT '{}';
UPDATE _ck_session SET last_letter = (SELECT coalesce(max(number), 0) FROM outbox);
CREATE TABLE _ck_outbox (
    number INTEGER PRIMARY KEY, recipient TEXT NOT NULL, kind TEXT NOT NULL, body TEXT NOT NULL);
INSERT INTO _ck_outbox SELECT * FROM outbox;
DROP TABLE outbox;
CREATE INDEX _ck_outbox_by_recipient ON _ck_outbox (recipient);
CREATE TABLE _ck_migrations (number INTEGER PRIMARY KEY, title TEXT NOT NULL, digest TEXT NOT NULL);
CREATE TABLE _ck_receipts (
    id TEXT PRIMARY KEY, expires_at REAL NOT NULL, digest TEXT NOT NULL, result TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX _ck_receipts_by_expiry ON _ck_receipts (expires_at);
CREATE TABLE _ck_senders (epoch TEXT PRIMARY KEY, number INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE _ck_waits (
    path TEXT NOT NULL UNIQUE, signal TEXT, due REAL, ready_at REAL, has_signal INTEGER NOT NULL,
    body TEXT NOT NULL);
CREATE INDEX _ck_waits_in_order ON _ck_waits (ready_at, due);
CREATE TABLE _ck_signals (
    number INTEGER PRIMARY KEY, name TEXT NOT NULL, time REAL NOT NULL, data TEXT NOT NULL);
CREATE TABLE _ck_notes (
    key TEXT, position INTEGER, body TEXT NOT NULL, PRIMARY KEY (key, position)) WITHOUT ROWID;
CREATE TABLE _ck_model_calls (
    number INTEGER PRIMARY KEY, run INTEGER NOT NULL, seq INTEGER NOT NULL, setup INTEGER NOT NULL,
    instructions INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE _ck_work_notes (run_id TEXT NOT NULL, seq INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE _ck_texts (digest INTEGER PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE _ck_saved (
    number INTEGER PRIMARY KEY, position INTEGER NOT NULL, space TEXT NOT NULL, name TEXT,
    kind INTEGER NOT NULL, needs TEXT, shared INTEGER NOT NULL, body BLOB NOT NULL);
CREATE INDEX _ck_saved_by_name ON _ck_saved (space, name) WHERE name NOT NULL;
CREATE TABLE _ck_rewound (
    seq INTEGER PRIMARY KEY, position INTEGER NOT NULL, id TEXT NOT NULL, until INTEGER NOT NULL)
"""
_FORMAT_3 = """
ALTER TABLE _ck_children ADD usage TEXT;
CREATE TABLE _ck_deliveries (
    id TEXT NOT NULL UNIQUE, due REAL, holds TEXT, body TEXT NOT NULL, payload TEXT);
CREATE TABLE _ck_kept_keys (key TEXT PRIMARY KEY, seq INTEGER NOT NULL) WITHOUT ROWID;
ALTER TABLE _ck_session ADD failed_turns INTEGER NOT NULL DEFAULT 0;
ALTER TABLE _ck_session ADD exchanges INTEGER NOT NULL DEFAULT 0;
CREATE TABLE _ck_failed_turns (
    run_id TEXT NOT NULL, input_before INTEGER NOT NULL, message_count INTEGER NOT NULL,
    body TEXT NOT NULL);
CREATE TABLE _ck_earlier_reads (
    call TEXT, request TEXT, answer TEXT NOT NULL, PRIMARY KEY (call, request)) WITHOUT ROWID;
ALTER TABLE _ck_session ADD handoffs TEXT NOT NULL DEFAULT '[]';
CREATE TABLE _ck_spending (
    account TEXT, period TEXT, call TEXT, amount REAL NOT NULL, largest REAL NOT NULL,
    session TEXT, run TEXT, lost_at REAL NOT NULL, PRIMARY KEY (account, period, call)
) WITHOUT ROWID;
CREATE TABLE _ck_payers (key TEXT, keeper TEXT, PRIMARY KEY (key, keeper)) WITHOUT ROWID;
CREATE TABLE _ck_deleted_runs (digest TEXT PRIMARY KEY) WITHOUT ROWID
"""
_FORMAT_4 = """
CREATE TABLE _ck_usage (
    hour INTEGER, what TEXT, calls INTEGER NOT NULL, input INTEGER NOT NULL,
    output INTEGER NOT NULL, cached INTEGER NOT NULL, reasoning INTEGER NOT NULL,
    estimated INTEGER NOT NULL, PRIMARY KEY (hour, what)) WITHOUT ROWID
"""


def _run(db: sqlite_utils.Database, script: str) -> None:
    for statement in script.split(";"):
        db.execute(statement)


def _to_format_1(db: sqlite_utils.Database) -> None:
    _run(db, _FORMAT_1)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")


def _to_format_2(db: sqlite_utils.Database) -> None:
    for table in _TABLES_OF_FORMAT_1:
        if table != "outbox":
            db.rename_table(table, f"_ck_{table}")
    _run(db, _FORMAT_2)


def _to_format_3(db: sqlite_utils.Database) -> None:
    """Rows gain forms too, which an older release would misread."""
    _run(db, _FORMAT_3)
    began_in_2 = "json_set(json_remove(body, '$.apart'), '$.format', 2)"
    db.execute(f"UPDATE _ck_runs SET body = {began_in_2} WHERE json_extract(body, '$.apart')")


def _to_format_4(db: sqlite_utils.Database) -> None:
    _run(db, _FORMAT_4)
    db.execute(f"INSERT INTO _ck_usage {older_usage.query(has_model_calls=True)}")


_MIGRATIONS = (_to_format_1, _to_format_2, _to_format_3, _to_format_4)


def check_format(application_id: int, version: int, name: str) -> None:
    if application_id != APPLICATION_ID:
        raise StorageError(
            f"{name} is damaged, or is not a cellkeep session. Restore it from a backup.",
            cause="damaged",
        )
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{name} has format {version}, and this cellkeep reads up to {FORMAT_VERSION}."
            " Upgrade cellkeep.",
            cause="newer_format",
        )


def migrate(db: sqlite3.Connection) -> None:
    """Bring the file to the current format, inside the caller's transaction."""
    import sqlite_utils  # It would add a tenth to every start, and few starts migrate anything.

    (version,) = db.execute("PRAGMA user_version").fetchone()
    wrapped = sqlite_utils.Database(db, recursive_triggers=False, execute_plugins=False)
    for migration in _MIGRATIONS[version:]:
        migration(wrapped)
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def as_current_format(version: int) -> list[str]:
    """Statements after which a read-only connection sees an older file as the current format."""
    if version >= 4:
        return []
    since_4 = [
        "PRAGMA temp_store = MEMORY",
        f"CREATE TEMP VIEW _ck_usage AS {older_usage.query(has_model_calls=version > 1)}",
    ]
    if version == 3:
        return since_4
    since_2 = [
        *since_4,
        "CREATE TEMP VIEW _ck_deliveries AS SELECT NULL AS due, NULL AS holds, 0 AS body WHERE 0",
    ]
    since_3 = "0 AS failed_turns, 0 AS exchanges, '[]' AS handoffs"
    if version == 2:
        session = f"SELECT *, {since_3} FROM main._ck_session"
        return [*since_2, f"CREATE TEMP VIEW _ck_session AS {session}"]
    added = {"session": f", NULL AS cell, 0 AS last_letter, '{{}}' AS labels, {since_3}"}
    without_rowid = re.findall(r"CREATE TABLE (\w+)[^;]*WITHOUT ROWID", _FORMAT_1)
    return [
        *since_2,
        "CREATE TEMP VIEW _ck_waits AS SELECT NULL AS due, NULL AS ready_at WHERE 0",
        *(
            f"CREATE TEMP VIEW _ck_{table} AS SELECT *{added.get(table, '')}"
            f"{'' if table in without_rowid else ', rowid AS rowid'} FROM {table}"
            for table in _TABLES_OF_FORMAT_1
        ),
    ]


_making_the_template = threading.Lock()


def template() -> bytes:
    """An empty session. Copying it is far quicker than migrating each new file."""
    with _making_the_template:  # Or a crowd of new sessions would each make their own.
        return _template()


@functools.cache
def _template() -> bytes:
    db = sqlite3.connect(":memory:", isolation_level=None)
    try:
        # A commit rewrites a page of each table that it touches, and most rows are small.
        db.execute("PRAGMA page_size = 1024")
        migrate(db)
        return db.serialize()
    finally:
        db.close()
