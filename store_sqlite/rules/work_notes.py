"""The table of work notes. They ride in a commit that the run makes anyway."""

import functools
from collections.abc import Iterable

from msgspec.structs import replace

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.work_notes import WorkNote


def store(tx: Transaction, run_id: str, notes: Iterable[WorkNote]) -> None:
    """A step that is still at work is being stopped."""
    stopped = functools.partial(replace, ended_at=tx.now, outcome="stopped")
    ended = [stopped(note) if note.ended_at is None else note for note in notes]
    rows = [(run_id, tx.head.seq, codec.to_text(note)) for note in ended]
    tx.write_many("INSERT INTO _ck_work_notes VALUES (?, ?, ?)", rows)


def of_runs(tx: Transaction, run_ids: list[str]) -> list[tuple[str, WorkNote]]:
    query = """SELECT run_id, body FROM _ck_work_notes
        WHERE run_id IN (SELECT value FROM json_each(?)) ORDER BY rowid"""
    rows = tx.db.execute(query, (codec.to_text(run_ids),))
    return [(run_id, codec.unpack(body, WorkNote)) for run_id, body in rows]


def trim(tx: Transaction) -> None:
    tx.write("DELETE FROM _ck_work_notes WHERE seq < ?", tx.head.trimmed_seq)
