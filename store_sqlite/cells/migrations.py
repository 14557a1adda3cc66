"""Bringing one session's tables up to date with its cell."""

import itertools

from cellkeep.store_sqlite.cells import additions, failures
from cellkeep.store_sqlite.cells.frames import Frame, Origin
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.cell_code import CellCode, MigrationCode
from cellkeep.store_sqlite.values.errors import MethodError

# A migration may have to rewrite a whole table, so it gets this many times a method's time.
_TIME_FACTOR = 30
# It follows the stored title of a migration that older code can live with.
_ONLY_ADDED = " [only added]"


def bring_up_to_date(tx: Transaction, cell: CellCode) -> None:
    assert tx.sandbox is not None
    if tx.sandbox.migrated_for is cell:
        return
    applied = tx.db.execute("SELECT title, digest FROM _ck_migrations ORDER BY number").fetchall()
    for number, (stored, migration) in enumerate(
        itertools.zip_longest(applied, cell.migrations), 1
    ):
        if stored is None:
            _apply(tx, cell, number)
        elif migration is None:
            if not stored[0].endswith(_ONLY_ADDED):
                raise MethodError(
                    f"This session has had {_name(cell, number, stored[0])}, which this code lacks,"
                    " and which did more than add things. Run the newer code again.",
                    cause="migration_unknown",
                )
        elif not _is_same(migration, *stored):
            raise MethodError(
                f"This session has had {_name(cell, number, stored[0])}, which has been edited"
                " since. Put it back as it was, and add the change as a new migration.",
                cause="migration_edited",
            )
    # Only what is committed is sure to be there next time.
    if len(applied) >= len(cell.migrations) and not tx.wrote and tx.methods_called == 1:
        tx.sandbox.migrated_for = cell


def _is_same(migration: MigrationCode, title: str, digest: str) -> bool:
    if migration.digest and digest:
        return migration.digest == digest
    return migration.title == title.removesuffix(_ONLY_ADDED)


def _apply(tx: Transaction, cell: CellCode, number: int) -> None:
    migration = cell.migrations[number - 1]
    frame = Frame(tx, cell.name, Origin(), tx.env.limits.method_seconds * _TIME_FACTOR)
    name = _name(cell, number, migration.title)
    assert tx.sandbox is not None
    before = additions.shape_of(tx)
    try:
        with tx.sandbox.noting_writes() as written:
            failures.run(frame, migration.run, name, is_migration=True)
    except MethodError as error:
        message = error.message if name in error.message else f"{name} failed: {error.message}"
        raise MethodError(message[0].upper() + message[1:], cause="migration_failed") from error
    only_added = additions.only_added(before, additions.shape_of(tx), written)
    row = (number, migration.title + _ONLY_ADDED * only_added, migration.digest)
    tx.write("INSERT INTO _ck_migrations VALUES (?, ?, ?)", *row)


def _name(cell: CellCode, number: int, title: str) -> str:
    return f"migration {number} of the cell {cell.name!r} ({title.removesuffix(_ONLY_ADDED)})"
