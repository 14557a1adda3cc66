"""A session's shared state, one page of one kind at a time."""

from typing import Any, Literal

from cellkeep.store_sqlite.board import facts
from cellkeep.store_sqlite.rules.runs import run_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Count
from cellkeep.store_sqlite.values.board_records import Artifact, Conflict, Document, Lease, WorkItem

Kind = Literal["contradictions", "facts", "work", "locks", "documents", "conflicts", "artifacts"]

_PAGE = 50
# The type of each row, and where the rows are. Dead work comes first, since it needs a person.
_TABLES: dict[str, tuple[type, str]] = {
    "work": (WorkItem, "_ck_work ORDER BY status != 'dead', status != 'claimed', rowid"),
    "locks": (Lease, "_ck_locks WHERE expires_at > :now ORDER BY resource"),
    "documents": (Document, "_ck_documents ORDER BY key"),
    "conflicts": (Conflict, "_ck_conflicts ORDER BY id"),
    "artifacts": (Artifact, "_ck_artifacts ORDER BY rowid"),
}


def shared(tx: Transaction, kind: Kind, first: Count = 0) -> dict[str, Any]:
    """`agents` names the agent of each author or holder that is a run of this session."""
    rows: list[Any]
    if kind in _TABLES:
        row_type, source = _TABLES[kind]
        given = {"now": tx.now, "page": _PAGE, "first": first}
        (count,) = tx.db.execute(f"SELECT count(*) FROM {source}", given).fetchone()
        page = tx.db.execute(f"SELECT body FROM {source} LIMIT :page OFFSET :first", given)
        rows = [codec.unpack(body, row_type) for (body,) in page]
    else:
        known = facts.facts(tx)
        clashing = [fact for clash in known.contradictions for fact in clash.facts]
        every = clashing if kind == "contradictions" else list(known.view.values())
        count, rows = len(every), every[first : first + _PAGE]
    names = {getattr(row, "author", None) or getattr(row, "holder", None) or "" for row in rows}
    agents = {name: run.agent for name in names if (run := run_table.find(tx, name))}
    return {"rows": rows, "first": first, "page": _PAGE, "count": count, "agents": agents}
