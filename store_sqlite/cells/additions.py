"""Whether a migration only added things, so that code from before it still works on its tables."""

import re

import attrs

from cellkeep.store_sqlite.cells import tables
from cellkeep.store_sqlite.transaction import Transaction

_COLUMNS = """SELECT lower(name), type, "notnull", dflt_value, pk FROM pragma_table_xinfo(?)"""
_PARENTS = 'SELECT lower("table") FROM pragma_foreign_key_list(?)'
_TABLE_OF = "SELECT lower(tbl_name) FROM sqlite_master WHERE name = ?"


@attrs.frozen
class Part:
    """A table, an index, a view or a trigger. `table` is the one that it is, or belongs to."""

    kind: str
    table: str
    sql: str
    columns: list[tuple[str, str, int, str | None, int]]
    parents: list[str]


def shape_of(tx: Transaction) -> dict[str, Part]:
    return {
        name.lower(): Part(
            kind,
            tx.value(_TABLE_OF, name),
            sql,
            tx.db.execute(_COLUMNS, (name,)).fetchall() if kind == "table" else [],
            tx.values(_PARENTS, name) if kind == "table" else [],
        )
        for kind, name, sql in tables.objects(tx.db)
    }


def only_added(
    before: dict[str, Part], after: dict[str, Part], written: set[tuple[str, str]]
) -> bool:
    """`written` are the tables that it wrote to, each with a column if that was an update.

    What may refuse or change the old code's writes is more than an addition.
    """
    for name, old in before.items():
        if (new := after.get(name)) is None or not _is_only_wider(old, new):
            return False
        known = {"", *(column[0] for column in old.columns)}
        if any(table == name and column in known for table, column in written):
            return False
    return not any(_binds(part, before) for name, part in after.items() if name not in before)


def _is_only_wider(old: Part, new: Part) -> bool:
    if old.kind != "table" or old == new:
        return old == new
    added = new.columns[len(old.columns) :]
    has_a_value = all(not is_required or default for _, _, is_required, default, _ in added)
    checks = [len(re.findall(r"\bCHECK\b", each.sql, re.IGNORECASE)) for each in (old, new)]
    is_same_so_far = new.columns[: len(old.columns)] == old.columns and old.parents == new.parents
    return bool(added) and is_same_so_far and has_a_value and checks[0] == checks[1]


def _binds(part: Part, before: dict[str, Part]) -> bool:
    is_unique = part.kind == "index" and part.sql.upper().startswith("CREATE UNIQUE")
    if (is_unique or part.kind == "trigger") and part.table in before:
        return True
    return any(parent in before for parent in part.parents)
