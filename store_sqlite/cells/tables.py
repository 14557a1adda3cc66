"""Users' tables as a whole: listing them, and copying them into a fork."""

import contextlib
import sqlite3

import attrs
import msgspec

from cellkeep.store_sqlite.sandbox import RESERVED, quoted
from cellkeep.store_sqlite.transaction import Transaction

_ROWS_IN_A_CHUNK = 1000
# Virtual tables come first, because each makes the ordinary tables that hold its data.
_OBJECTS = """SELECT iif(type = 'table' AND rootpage = 0, 'virtual', type) AS kind, name, sql
    FROM sqlite_master WHERE sql NOT NULL AND name NOT GLOB 'sqlite_*'
    ORDER BY kind != 'virtual', rowid"""
_EXISTS = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?"


@attrs.frozen
class _Rows:
    table: str
    columns: list[str]
    # As MessagePack, since millions of live objects would take ten times the memory.
    chunks: list[bytes]


@attrs.frozen
class TablesCopy:
    cell: str
    # Each object's kind, name and CREATE statement.
    objects: list[tuple[str, str, str]]
    rows: list[_Rows]


def read_copy(tx: Transaction) -> TablesCopy | None:
    if tx.head.cell is None:
        return None
    found = objects(tx.db)
    names = [name for kind, name, _ in found if kind == "table"]
    # The counters of AUTOINCREMENT come last, because inserting the other rows sets them too.
    names += ["_ck_migrations", "sqlite_sequence"]
    return TablesCopy(tx.head.cell, found, [_read_rows(tx, name) for name in names])


def write_copy(tx: Transaction, copy: TablesCopy) -> None:
    def create(*kinds: str) -> None:
        for wanted in kinds:
            for kind, name, sql in copy.objects:
                if kind == wanted and not (kind == "table" and tx.value(_EXISTS, name)):
                    tx.db.execute(sql)

    tx.head.cell = copy.cell
    # A virtual table may need the table that it indexes, and makes those named after itself.
    own_prefixes = tuple(f"{name}_" for kind, name, _ in copy.objects if kind == "virtual")
    for kind, name, sql in copy.objects:
        if kind == "view" or (kind == "table" and not name.startswith(own_prefixes)):
            tx.db.execute(sql)
    create("virtual", "table", "index")
    tx.db.execute("PRAGMA defer_foreign_keys = ON")
    for rows in copy.rows:
        if rows.table.startswith(own_prefixes):
            tx.db.execute(f"DELETE FROM {quoted(rows.table)}")
    for rows in copy.rows:
        if rows.table == "sqlite_sequence":
            tx.db.execute("DELETE FROM sqlite_sequence")
        insert = (
            f"INSERT INTO {quoted(rows.table)} ({', '.join(rows.columns)})"
            f" VALUES ({', '.join('?' * len(rows.columns))})"
        )
        for chunk in rows.chunks:
            tx.db.executemany(insert, msgspec.msgpack.decode(chunk))
    tx.db.execute("PRAGMA defer_foreign_keys = OFF")
    # Only now, so that no trigger fires for a row that is just being copied.
    create("trigger")


def objects(db: sqlite3.Connection) -> list[tuple[str, str, str]]:
    return [row for row in db.execute(_OBJECTS).fetchall() if not RESERVED.match(row[1])]


def _read_rows(tx: Transaction, table: str) -> _Rows:
    described = tx.db.execute("SELECT name, hidden FROM pragma_table_xinfo(?)", (table,)).fetchall()
    columns = [quoted(name) for name, is_generated in described if not is_generated]
    taken = {name.lower() for name, _ in described}
    for alias in [each for each in ("rowid", "_rowid_", "oid") if each not in taken][:1]:
        with contextlib.suppress(sqlite3.OperationalError):  # It is WITHOUT ROWID.
            tx.db.execute(f"SELECT {alias} FROM {quoted(table)} LIMIT 0")
            columns.append(alias)
    cursor, chunks = tx.db.execute(f"SELECT {', '.join(columns)} FROM {quoted(table)}"), []
    while rows := cursor.fetchmany(_ROWS_IN_A_CHUNK):
        chunks.append(msgspec.msgpack.encode(rows))
    return _Rows(table, columns, chunks)
