"""One call of a method or a migration: its deadline, and what has already doomed it."""

import sqlite3
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from cellkeep.store_sqlite.sandbox import Row
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.cell_code import Socket
from cellkeep.store_sqlite.values.errors import InvalidRequestError, MethodError

T = TypeVar("T")

_FAULTS_OF_THE_FILE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_READONLY,
}


class Origin(msgspec.Struct, frozen=True, kw_only=True):
    """Whom a method works for: a caller, a socket that is opening, or a run's tool call."""

    subject: str | None = None
    claims: dict[str, Any] | None = None
    context: Any = None
    socket: Socket | None = None
    run_id: str | None = None
    call_id: str | None = None
    traceparent: str | None = None
    # The caller is Python code, which must get the very value that the method returned.
    is_typed: bool = False
    # Its caller may see what JSON hides or masks. A session token's bearer may not.
    is_trusted: bool = True
    # A failure ends the whole rule, which is undone anyway, so the method needs no savepoint.
    fails_its_rule: bool = False


class Frame:
    """Every use of the transaction by users' code goes through `apply`, `nest` or `sql`."""

    def __init__(self, tx: Transaction, cell: str, origin: Origin, seconds: float) -> None:
        self.tx = tx
        self.cell = cell
        self.origin = origin
        # A failure that the code cannot put right by catching it.
        self.doom: Exception | None = None
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._thread: int | None = threading.get_ident()

    def run(self, function: Callable[["Frame"], T]) -> T:
        try:
            result = function(self)
        except Exception:
            if self.doom is None:
                raise
        finally:
            self._thread = None
        if self.doom is not None:
            raise self.doom
        return result

    def check(self) -> None:
        if self._thread != threading.get_ident():
            raise InvalidRequestError("A method's ctx works only during its call, in its thread.")
        if self.doom is None and time.monotonic() > self._deadline:
            self.doom = self._too_slow()
        if self.doom is not None:
            raise self.doom

    def apply(self, rule: Callable[[Transaction], T]) -> T:
        """Apply a rule wholly or not at all, since the method may catch its error and go on."""
        try:
            return self.nest(lambda: rule(self.tx))
        except sqlite3.Error as error:
            self._note(error)
            raise

    def nest(self, function: Callable[[], T]) -> T:
        """`apply`, for users' code, whose SQLite errors may be those of some other database."""
        self.check()
        try:
            with self.tx.savepoint():
                return function()
        except RecursionError as error:
            self.doom = self.doom or error  # There may have been no stack left to roll back with.
            raise

    def sql(self, query: str, parameters: Sequence[Any] | Mapping[str, Any]) -> list[Row]:
        self.check()
        assert self.tx.sandbox is not None
        try:
            rows = self.tx.sandbox.run(query, parameters, self._deadline)
        except MethodError as error:
            self.doom = error  # The statement's writes stand, so the method must not.
            raise
        except (sqlite3.Error, MemoryError) as error:
            self._note(error)
            raise
        self.check()
        return rows

    def _note(self, error: Exception) -> None:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
            self.doom = self._too_slow()
        elif is_fault_of_the_file(error) or not self.tx.db.in_transaction:
            self.doom = self.doom or error

    def _too_slow(self) -> MethodError:
        return MethodError(
            f"It was stopped after {self._seconds:g} s. Do less in one call, add an index, or"
            " raise the limit method_seconds.",
            cause="timeout",
        )


def is_fault_of_the_file(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0)
    # A search index that users' SQL has put out of step with its table is their own affair.
    return code & 0xFF in _FAULTS_OF_THE_FILE and code != sqlite3.SQLITE_CORRUPT_VTAB
