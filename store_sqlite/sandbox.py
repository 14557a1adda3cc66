"""Running users' SQL on the connection that also holds cellkeep's own tables.

Two guards keep them apart. SQLite's authorizer sees what each statement does, inside triggers,
views and virtual tables too. It is not asked about everything: not the source of
`INSERT INTO a SELECT * FROM b`, the columns of a natural join, a foreign key's parent or a table's
new name. All of those must spell the name out, so the statement's text is checked as well.
"""

import contextlib
import itertools
import math
import re
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from cellkeep.store_sqlite.values.errors import MethodError
from cellkeep.store_sqlite.values.limits import Limits

T = TypeVar("T")

# A file that Litestream once replicated has two of its tables.
RESERVED = re.compile(r"(?<!\w)(_ck_|_litestream_|sqlite_dbpage)\w*", re.ASCII | re.IGNORECASE)
# These describe the whole file or connection, and a natural join reads them unasked.
_REVEALING_NAMES = re.compile(r"\b(dbstat|sqlite_stmt)\b", re.ASCII | re.IGNORECASE)
_FREES_SPACE = re.compile(r"\s*(DELETE|DROP)\b", re.IGNORECASE)
# Python caches statements by their text, and a cached one is not authorized again.
_USERS_MARK = "/* cell */ "
_STEPS_BETWEEN_LOOKS = 1000
_BYTES_FOR_EACH_VALUE = 16
_SECONDS_TO_COUNT = 0.2
_PLENTY_OF_ROOM = 256 * 2**20
_NO_PAGE_LIMIT = 2**30 - 1

_MODULES = {"fts3", "fts4", "fts4aux", "fts5", "fts5vocab", "geopoly", "rtree", "rtree_i32"}
_REVEALING_TABLES = {"bytecode", "dbstat", "sqlite_stmt", "tables_used"}
_UNSAFE_FUNCTIONS = {"fts3_tokenizer", "load_extension"}
_PRAGMAS_ABOUT_A_TABLE = {
    "foreign_key_check",
    "foreign_key_list",
    "index_info",
    "index_list",
    "index_xinfo",
    "quick_check",  # SQLite asks for it when a column with a constraint is added.
    "table_info",
    "table_xinfo",
}
_PRAGMAS_TO_READ = {"data_version", "freelist_count", "page_count", "page_size"}
_ON_ROWS = {
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_INSERT,
    sqlite3.SQLITE_UPDATE,
    sqlite3.SQLITE_DELETE,
}
_ON_THE_SCHEMA = {
    sqlite3.SQLITE_ALTER_TABLE,
    sqlite3.SQLITE_ANALYZE,
    sqlite3.SQLITE_REINDEX,
    *(
        getattr(sqlite3, f"SQLITE_{verb}_{kind}")
        for verb in ("CREATE", "DROP")
        for kind in ("INDEX", "TABLE", "TRIGGER", "VIEW", "VTABLE")
    ),
}
_DEFERRING_TABLES = """SELECT name FROM sqlite_master
    WHERE type = 'table' AND sql LIKE '%initially%deferred%'"""
# A table may not take one of cellkeep's names, or hide a function that cellkeep's SQL uses.
_GUARDED_NAMES = """SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND (
        lower(name) GLOB '_ck_*' OR lower(name) GLOB 'pragma_*' OR lower(name) = 'json_each'
    ) UNION ALL SELECT 'temp.' || name FROM sqlite_temp_master"""
_CHILDREN = """SELECT child.name FROM sqlite_master AS child, pragma_foreign_key_list(child.name)
    WHERE child.type = 'table' AND lower("table") = ?1 AND lower(child.name) != ?1"""


class Row(sqlite3.Row):
    """A row of a query. It gives a column by name or by position, and `dict(row)` gives all."""

    def __getitem__(self, key: Any) -> Any:
        try:
            return super().__getitem__(key)
        except IndexError:
            raise IndexError(f"There is no column {key!r} among {self.keys()}.") from None

    def __repr__(self) -> str:
        columns = zip(self.keys(), self, strict=True)
        return f"Row({', '.join(f'{key}={value!r}' for key, value in columns)})"


class _RowWithRepeatedNames(Row):
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and [name.lower() for name in self.keys()].count(key.lower()) > 1:
            raise MethodError(
                f"The query has several columns named {key}. Name each with AS.", cause="bad_result"
            )
        return super().__getitem__(key)


class Sandbox:
    """One for each connection. It costs cellkeep's own statements nothing until it is used."""

    def __init__(
        self, db: sqlite3.Connection, limits: Limits, is_disk_full: Callable[[], bool]
    ) -> None:
        # How many of users' statements have changed the schema, which `total_changes` leaves out.
        self.schema_changes = 0
        # The cell whose migrations the file is known to have had.
        self.migrated_for: object = None
        self._written: set[tuple[str, str]] | None = None
        self._db = db
        self._limits = limits
        self._is_disk_full = is_disk_full
        self._page_size = 0
        self._deadline = math.inf
        self._is_in_users_sql = False
        self._touched_schema = False
        self._dropped: str | None = None
        self._refusal: str | None = None
        self._own_tables: set[tuple[str]] = set()
        # The limit that SQLite has, and the one that the code under way must keep to.
        self._allowed_bytes = self._bound = math.inf
        # The file's size when `_other_bytes` were last counted, and their number.
        self._measured = (0, 0)
        # Whether any table has ever had a deferred foreign key on this connection.
        self._may_defer = False

    @contextlib.contextmanager
    def size_limited(self, *, with_headroom: bool) -> Iterator[None]:
        """The limit binds only methods, so that a full file can still record a turn or a stop.

        Migrations and deletions get headroom, or a full file could never be emptied.
        """
        if not self._page_size:
            self._install()
        size = self._db.execute("PRAGMA page_count").fetchone()[0] * self._page_size
        allowed = self._limits.cell_bytes * (2 if with_headroom else 1) + self._other_bytes(size)
        usual, self._bound = self._bound, allowed
        self._allow(allowed)
        try:
            yield
        finally:
            self._bound = usual
            # Where it is in nobody's way, the limit is left for the next method.
            if usual < math.inf or allowed - size < _PLENTY_OF_ROOM:
                self._allow(usual)

    @contextlib.contextmanager
    def noting_writes(self) -> Iterator[set[tuple[str, str]]]:
        """Gather each table that users' SQL writes to, with the column if it is an update."""
        self._db.set_authorizer(self._authorize)  # Cached statements are then authorized again.
        self._written = written = set[tuple[str, str]]()
        try:
            yield written
        finally:
            self._written = None

    def lift_size_limit(self) -> None:
        self._allow(math.inf)

    def _other_bytes(self, size: int) -> int:
        """What the file holds beside the cell's rows. It takes a scan, so only near the limit."""
        slack = self._limits.cell_bytes // 16
        if size > self._limits.cell_bytes - slack and size > self._measured[0] + slack:
            self._measured = size, max(0, size - _bytes_in_users_tables(self._db))
        return self._measured[1]

    def _allow(self, size: float) -> None:
        if size != self._allowed_bytes:
            self._allowed_bytes = size
            pages = max(1, int(min(size / self._page_size, _NO_PAGE_LIMIT)))
            self._db.execute(f"PRAGMA max_page_count = {pages}").fetchall()

    def hit_size_limit(self, error: BaseException) -> bool:
        """SQLite reports the limit exactly as it reports a full disk."""
        is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        return is_full and not self._is_disk_full()

    def run(
        self, query: str, parameters: Sequence[Any] | Mapping[str, Any], deadline: float
    ) -> list[Row]:
        """Raises `sqlite3.Error`, which is `SQLITE_INTERRUPT` once `deadline` has passed."""
        _check_text(query)
        if _FREES_SPACE.match(query):
            with self.size_limited(with_headroom=True):
                return self._run(query, parameters, deadline)
        return self._run(query, parameters, deadline)

    def read(
        self, query: str, first: int, limit: int, deadline: float
    ) -> tuple[list[str], list[Row], int | None]:
        """Give the columns, a page of rows, and their count if there is time to find it.

        A statement that would write raises `SQLITE_READONLY`.
        """
        _check_text(query)
        if not self._page_size:
            self._install()

        def page(cursor: sqlite3.Cursor) -> tuple[list[str], list[Row], int | None]:
            columns = [column[0] for column in cursor.description or ()]
            skipped = sum(1 for _ in itertools.islice(cursor, first))
            rows = self._fetch(itertools.islice(cursor, limit))
            self._deadline = min(deadline, time.monotonic() + _SECONDS_TO_COUNT)
            with contextlib.suppress(sqlite3.OperationalError):
                return columns, rows, skipped + len(rows) + sum(1 for _ in cursor)
            return columns, rows, None

        self._db.execute("PRAGMA query_only = ON")
        try:
            return self._as_the_user(query, (), deadline, page)
        finally:
            self._db.execute("PRAGMA query_only = OFF")

    def _run(self, query: str, parameters: Any, deadline: float) -> list[Row]:
        rows = self._as_the_user(query, parameters, deadline, self._fetch)
        if self._touched_schema:
            self.schema_changes += 1
            self._check_names()
            self._check_no_parent_was_dropped()
            self._may_defer = self._may_defer or self._has_deferred_keys()
        return rows

    def _as_the_user(
        self, query: str, parameters: Any, deadline: float, read: Callable[[sqlite3.Cursor], T]
    ) -> T:
        self._refusal, self._dropped, self._touched_schema = None, None, False
        longest = min(self._limits.query_bytes, 2**31 - 1)
        usual, cursor = self._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, longest), self._db.cursor()
        self._is_in_users_sql, self._deadline, cursor.row_factory = True, deadline, Row
        try:
            try:
                columns = cursor.execute(_USERS_MARK + query, parameters).description or ()
                if len(columns) > 1 and len({each[0].lower() for each in columns}) < len(columns):
                    cursor.row_factory = _RowWithRepeatedNames
                return read(cursor)
            finally:
                cursor.close()  # A traceback keeps it, and it would keep a closed file locked.
                self._is_in_users_sql, self._deadline = False, math.inf
                self._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, usual)
        except sqlite3.Error as error:
            if self._refusal is not None:
                raise sqlite3.ProgrammingError(self._refusal) from None
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_TOOBIG:
                raise self._too_large() from None
            if isinstance(error, sqlite3.IntegrityError):
                self._check_no_parent_was_dropped()
            raise

    def _check_names(self) -> None:
        """A rename can make names that neither the authorizer nor the statement's text shows."""
        for (name,) in set(self._db.execute(_GUARDED_NAMES)) - self._own_tables:
            raise MethodError(f"The name {name} is reserved. Choose another.", cause="exception")

    def _check_no_parent_was_dropped(self) -> None:
        """Foreign keys cannot be turned off in a transaction, so a drop would cascade."""
        if self._dropped is None:
            return
        for (child,) in self._db.execute(_CHILDREN, (self._dropped,)).fetchall():
            raise MethodError(
                f"The table {self._dropped} cannot be dropped while {child} refers to it. Make new"
                f" tables for both, copy their rows, drop {child} first, and rename the new ones.",
                cause="exception",
            )

    def _too_large(self) -> MethodError:
        return MethodError(
            f"A query's rows, or one value, are over {self._limits.query_bytes} bytes, which is"
            " the limit query_bytes. Read rows in pages, with LIMIT.",
            cause="too_large",
        )

    def check_deferred_keys(self) -> None:
        """SQLite would check them only in the commit, which other requests share."""
        for (table,) in self._db.execute(_DEFERRING_TABLES).fetchall() if self._may_defer else ():
            broken = "SELECT parent FROM pragma_foreign_key_check(?) LIMIT 1"
            for (parent,) in self._db.execute(broken, (table,)).fetchall():
                raise MethodError(
                    f"FOREIGN KEY constraint failed: a row of {table} has no parent in {parent}.",
                    cause="exception",
                )

    def _install(self) -> None:
        self._db.set_authorizer(self._authorize)
        self._db.set_progress_handler(
            lambda: time.monotonic() > self._deadline, _STEPS_BETWEEN_LOOKS
        )
        self._may_defer = self._has_deferred_keys()
        self._own_tables = set(self._db.execute(_GUARDED_NAMES))
        (self._page_size,) = self._db.execute("PRAGMA page_size").fetchone()

    def _has_deferred_keys(self) -> bool:
        return bool(self._db.execute(_DEFERRING_TABLES).fetchall())

    def _fetch(self, found: Iterable[Row]) -> list[Row]:
        rows, room = [], self._limits.query_bytes
        for row in found:
            rows.append(row)
            room -= _BYTES_FOR_EACH_VALUE * len(row)
            room -= sum(len(value) for value in row if isinstance(value, str | bytes))
            if room < 0:
                raise self._too_large()
        return rows

    def _authorize(
        self, action: int, first: str | None, second: str | None, schema: str | None, _: object
    ) -> int:
        if not self._is_in_users_sql:
            return sqlite3.SQLITE_OK
        first, second = (first or "").lower(), (second or "").lower()
        if action in (sqlite3.SQLITE_ANALYZE, sqlite3.SQLITE_REINDEX) and RESERVED.search(
            first.removeprefix("sqlite_autoindex_")
        ):
            return sqlite3.SQLITE_IGNORE  # Given no name, they go through the whole file.
        if (refusal := _objection(action, first, second, schema)) is not None:
            self._refusal = self._refusal or refusal
            return sqlite3.SQLITE_DENY
        if self._written is not None and action in _ON_ROWS - {sqlite3.SQLITE_READ}:
            self._written.add((first, second))
        if action == sqlite3.SQLITE_DROP_TABLE:
            self._dropped = first
        self._touched_schema = self._touched_schema or action in _ON_THE_SCHEMA
        return sqlite3.SQLITE_OK


def _check_text(query: str) -> None:
    if found := RESERVED.search(query):
        raise sqlite3.ProgrammingError(
            f"{_is_reserved(found[0])} If it is only text, pass it as a parameter."
        )
    if found := _REVEALING_NAMES.search(query):
        raise sqlite3.ProgrammingError(f"A method cannot read {found[0]}.")


def _is_reserved(name: str) -> str:
    return f"The name {name} is reserved: cellkeep's own tables begin with _ck_."


def _objection(action: int, first: str, second: str, schema: str | None) -> str | None:
    """Why users' SQL may not do this. Whatever is not known to be safe is refused."""
    if found := RESERVED.match(first) or RESERVED.match(second):
        return _is_reserved(found[0])
    if action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE):
        return None
    if action in _ON_ROWS:
        return f"A method cannot read {first}." if first in _REVEALING_TABLES else None
    if action == sqlite3.SQLITE_FUNCTION:
        return f"A method cannot call {second}()." if second in _UNSAFE_FUNCTIONS else None
    if action == sqlite3.SQLITE_PRAGMA:
        is_safe = first in (_PRAGMAS_ABOUT_A_TABLE if second else _PRAGMAS_TO_READ)
        return None if is_safe else f"A method cannot use PRAGMA {first} in this way."
    if action == sqlite3.SQLITE_CREATE_VTABLE and second not in _MODULES:
        return f"A method cannot use the module {second}. It can use {', '.join(sorted(_MODULES))}."
    if action in _ON_THE_SCHEMA and schema != "temp":
        return None
    if action in (sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_SAVEPOINT):
        return (
            "A method or migration is already one transaction. Leave out BEGIN, COMMIT and"
            " SAVEPOINT, and raise to roll it back."
        )
    if action in (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH):
        return "A method cannot attach another file."
    return "A method cannot make anything TEMP, since that would vanish when the session sleeps."


def _bytes_in_users_tables(db: sqlite3.Connection) -> int:
    """A virtual table keeps its rows in ordinary ones."""
    query = """SELECT t.name, c.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c
        WHERE t.type = 'table' AND t.rootpage AND t.name NOT GLOB '_ck_*'"""
    total = 0.0
    for table, rows in itertools.groupby(db.execute(query).fetchall(), lambda row: row[0]):
        sizes = ", ".join(f"total(length(CAST({quoted(name)} AS BLOB)))" for _, name in rows)
        total += sum(db.execute(f"SELECT count(*) * 8, {sizes} FROM {quoted(table)}").fetchone())
    return int(total)


def quoted(name: str) -> str:
    from sqlite_utils.db import quote_identifier  # Late, as in `schema.migrate`.

    return quote_identifier(name)
