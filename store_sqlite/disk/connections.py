"""Connecting to a session's file, and checking that it is one."""

import contextlib
import os
import sqlite3
import threading
from pathlib import Path

from cellkeep.store_sqlite.disk import durable, schema
from cellkeep.store_sqlite.disk.guarded import GuardedConnection
from cellkeep.store_sqlite.transaction import HEAD_COLUMNS, Environment
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.store_sqlite.values.stored import Head

LOAD_HEAD = f"SELECT {', '.join(HEAD_COLUMNS)} FROM _ck_session"
_OLDEST_SQLITE = (3, 36)
# Each is a statement that fails on a build without the feature.
_FEATURES = {
    "JSON functions": "SELECT value FROM json_each('[]')",
    "pragmas as tables": schema.READ_MARKS,
    "common table expressions": "WITH RECURSIVE one AS (SELECT 1) SELECT * FROM one",
}
# SQLite opens a file's log later than the file, by name. No deletion may come in between, or a
# reader could take the log of a new session of that name, which its own process does not lock.
WHILE_OPENING = threading.Lock()


class EmptiedError(StorageError):
    """The file is what a deleted session left in a folder that Litestream replicated."""


def uri_of(path: Path, *, read_only: bool, frozen: bool = False) -> str:
    """A `frozen` file is read with no lock, and without its log."""
    if not read_only:
        return f"{path.absolute().as_uri()}?mode=rw"
    # Reading a WAL file makes helper files beside it. Where nobody can, nobody is writing.
    frozen = frozen or not (os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists())
    return f"{path.absolute().as_uri()}?mode=ro&immutable={int(frozen)}"


def check_sqlite() -> None:
    lacking = [] if sqlite3.threadsafety else ["support for threads"]
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        lacking += [] if hasattr(db, "serialize") else ["serialization"]
        for feature, statement in _FEATURES.items():
            try:
                db.execute(statement)
            except sqlite3.OperationalError:
                lacking.append(feature)
    if lacking or sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise StorageError(
            f"This Python has SQLite {sqlite3.sqlite_version}, which lacks"
            f" {', '.join(lacking) or 'statements that cellkeep uses'}. Use a Python whose SQLite"
            " is a standard build of 3.40 or later.",
            cause="unsupported_sqlite",
        )


def connect(path: Path, *, read_only: bool = False, frozen: bool = False) -> GuardedConnection:
    db = _connect(uri := uri_of(path, read_only=read_only, frozen=frozen))
    try:
        (mode,) = db.execute("PRAGMA journal_mode").fetchone()
        if mode == "wal" and not uri.endswith("immutable=1"):
            db.guard(path)
    except BaseException:
        db.close()
        raise
    return db


def connect_as_owner(path: Path) -> tuple[GuardedConnection, bool]:
    """Also say whether a full disk made it keep the log's index in memory, for itself alone."""
    try:
        return connect(path), False
    except sqlite3.Error as error:
        if not durable.lacks_room_for_log_index(error):
            raise
    (db := _connect(uri_of(path, read_only=False))).execute("PRAGMA locking_mode = EXCLUSIVE")
    return db, True


def _connect(uri: str) -> GuardedConnection:
    return GuardedConnection(uri, uri=True, isolation_level=None, check_same_thread=False)


def configure(db: sqlite3.Connection, env: Environment, *, sync: bool) -> None:
    """As one script, since each `execute` in a thread fights four times for the GIL."""
    db.executescript(f"""
        PRAGMA synchronous = {"FULL" if sync else "NORMAL"};
        -- macOS only reaches the platter when asked this way.
        PRAGMA fullfsync = {int(sync)};
        PRAGMA cache_size = 64;
        -- What was dropped must not stay in free space. Builds of SQLite differ in their default.
        PRAGMA secure_delete = ON;
        -- A short log is soon written over, and a sync is cheaper when the file has not grown.
        PRAGMA wal_autocheckpoint = 200;
        PRAGMA journal_size_limit = 300000""")
    configure_for_rules(db, env)


def configure_for_rules(db: sqlite3.Connection, env: Environment) -> None:
    """Users' SQL may sort more than memory holds."""
    db.executescript(f"""
        -- Before 3.50.2, a spill followed by a savepoint's rollback can lose acknowledged writes.
        PRAGMA cache_spill = OFF;
        PRAGMA temp_store = {"FILE" if env.cells else "MEMORY"};
        PRAGMA foreign_keys = {"ON" if env.cells else "OFF"}""")


def read_format(db: sqlite3.Connection, path: Path) -> int:
    """Check that the file is a session which this release can read."""
    (application_id,) = db.execute("PRAGMA application_id").fetchone()
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    schema.check_format(application_id, version, str(path))
    return version


def begin_reading(db: sqlite3.Connection, path: Path) -> Head:
    """Open a transaction in which a file of any format reads as the current one."""
    db.execute("BEGIN")
    for statement in schema.as_current_format(read_format(db, path)):
        db.execute(statement)
    return read_head(db, path)


def read_head(db: sqlite3.Connection, path: Path) -> Head:
    row = db.execute(LOAD_HEAD).fetchone()
    if row is None:
        raise EmptiedError(f"The session in {path} was deleted.", cause="deleted")
    return Head(*row)
