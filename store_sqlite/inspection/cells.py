"""A cell's tables and connections, and queries that only read."""

import sqlite3
import time
from typing import Any

from cellkeep.store_sqlite.cells import tables
from cellkeep.store_sqlite.cells.frames import is_fault_of_the_file
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.arguments import Count
from cellkeep.store_sqlite.values.errors import InvalidRequestError, MethodError

_PAGE = 50
_LONGEST_VALUE = 2000
# The session does nothing else meanwhile.
_SECONDS = 2


def cell(tx: Transaction) -> dict[str, Any]:
    listed = [
        {"name": name, "kind": kind, "sql": sql}
        for kind, name, sql in tables.objects(tx.db)
        if kind in ("table", "virtual", "view")
    ]
    connections = [socket.connection for socket in tx.sockets if socket.is_admitted]
    return {"tables": listed, "connections": connections}


def query(tx: Transaction, sql: str, first: Count = 0) -> dict[str, Any]:
    """`count` is `None` if there was no time to count all the rows."""
    assert tx.sandbox is not None
    try:
        columns, rows, count = tx.sandbox.read(sql, first, _PAGE, time.monotonic() + _SECONDS)
    except (sqlite3.Error, MethodError) as error:
        raise InvalidRequestError(_complaint(error), cause="bad_query") from None
    shown = [[_shown(value) for value in row] for row in rows]
    return {"columns": columns, "rows": shown, "first": first, "page": _PAGE, "count": count}


def _complaint(error: Exception) -> str:
    code = getattr(error, "sqlite_errorcode", None)
    if code == sqlite3.SQLITE_READONLY:
        return "This box only reads, so nothing was changed. To write, call a method."
    if code == sqlite3.SQLITE_INTERRUPT:
        return f"The query was stopped after {_SECONDS} seconds. Narrow it, or add an index."
    if is_fault_of_the_file(error):
        raise error
    return f"The query failed: {str(error).replace('A method', 'A query')}"


def _shown(value: Any) -> tuple[str, str]:
    """As a kind and a text, since JSON holds neither bytes nor infinity."""
    if isinstance(value, bytes):
        return "blob", f"{len(value)} bytes: {value[:32].hex()}{'…' * (len(value) > 32)}"
    if isinstance(value, str) and len(value) > _LONGEST_VALUE:
        return "text", f"{value[:_LONGEST_VALUE]}… ({len(value)} characters in all)"
    if value is None:
        return "null", "NULL"
    return "text" if isinstance(value, str) else "number", str(value)
