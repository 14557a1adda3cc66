"""The tables of a workflow's open waits, and of the signals that no run has read.

A wait becomes *ready* in the commit that brings its time, its signal, its approval or its result.
The run then records it as it would a step, and only that commit removes the wait and its signal.
So a wait that is cancelled, or whose turn is replaced, loses no signal.
"""

import contextlib
from collections.abc import Container
from typing import Any

import attrs

from cellkeep.store_sqlite.rules import work_notes
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.stored import CallEnding, OpenWait
from cellkeep.store_sqlite.values.work_notes import WorkNote, cut

_OLDEST_FOR_SIGNAL = """SELECT path FROM _ck_waits
    WHERE ready_at IS NULL AND signal = ? ORDER BY rowid LIMIT 1"""
_FIRST_UNPROMISED = """SELECT time FROM _ck_signals WHERE name = ?1 ORDER BY number
    LIMIT 1 OFFSET (SELECT count(*) FROM _ck_waits WHERE has_signal AND signal = ?1)"""
_READY = "SELECT path, has_signal FROM _ck_waits WHERE ready_at NOT NULL ORDER BY ready_at, rowid"
_OLDEST_SIGNAL = "SELECT min(number) FROM _ck_signals WHERE name = ?"


@attrs.frozen
class Ready:
    path: str
    has_signal: bool
    data: Any = None


def find(tx: Transaction, path: str) -> OpenWait | None:
    return tx.one(OpenWait, "SELECT body FROM _ck_waits WHERE path = ?", path)


def all_open(tx: Transaction) -> list[OpenWait]:
    return tx.all(OpenWait, "SELECT body FROM _ck_waits ORDER BY rowid")


def add(tx: Transaction, wait: OpenWait) -> None:
    signal = wait.name if wait.kind == "signal" else None
    row = (wait.path, signal, wait.due, codec.pack(wait))
    tx.write("REPLACE INTO _ck_waits VALUES (?, ?, ?, NULL, 0, ?)", *row)
    if signal is not None:
        offer_signal(tx, signal)
    fire_due(tx)


def change(tx: Transaction, path: str, **fields: Any) -> None:
    if (wait := find(tx, path)) is not None:
        body = codec.pack(attrs.evolve(wait, **fields))
        tx.write("UPDATE _ck_waits SET body = ? WHERE path = ?", body, path)


def set_ready(tx: Transaction, path: str, is_ready: bool = True) -> None:
    tx.write("UPDATE _ck_waits SET ready_at = ? WHERE path = ?", tx.now if is_ready else None, path)


def end_call(tx: Transaction, path: str, ending: CallEnding) -> None:
    if (wait := find(tx, path)) is not None:
        ending = attrs.evolve(ending, exact=wait.exact, status=wait.status)
        change(tx, path, ending=ending, exact=None)
    set_ready(tx, path)


def fire_due(tx: Transaction) -> bool:
    query = "UPDATE _ck_waits SET ready_at = due WHERE ready_at IS NULL AND due <= ?"
    return bool(tx.write(query, tx.now))


def awaits_signal(tx: Transaction, name: str) -> bool:
    return tx.value(_OLDEST_FOR_SIGNAL, name) is not None


def offer_signal(tx: Transaction, name: str) -> None:
    """Promise a signal to the oldest wait for it, if there is one of each."""
    path = tx.value(_OLDEST_FOR_SIGNAL, name)
    if path is not None and (time := tx.value(_FIRST_UNPROMISED, name)) is not None:
        tx.write("UPDATE _ck_waits SET ready_at = ?, has_signal = 1 WHERE path = ?", time, path)


def any_is_open(tx: Transaction) -> bool:
    return bool(tx.value("SELECT 1 FROM _ck_waits LIMIT 1"))


def any_is_ready(tx: Transaction) -> bool:
    return bool(tx.value("SELECT 1 FROM _ck_waits WHERE ready_at NOT NULL LIMIT 1"))


def first_ready(tx: Transaction, among: Container[str]) -> Ready | None:
    with contextlib.closing(tx.db.execute(_READY)) as rows:
        path, has_signal = next((row for row in rows if row[0] in among), (None, False))
    if path is None or not has_signal:
        return None if path is None else Ready(path, False)
    name = tx.value("SELECT signal FROM _ck_waits WHERE path = ?", path)
    data = tx.value(f"SELECT data FROM _ck_signals WHERE number = ({_OLDEST_SIGNAL})", name)
    return Ready(path, True, codec.decode(data))


def remove(tx: Transaction, path: str, *, has_read_its_signal: bool = False) -> None:
    name = tx.value("SELECT signal FROM _ck_waits WHERE path = ? AND has_signal", path)
    tx.write("DELETE FROM _ck_waits WHERE path = ?", path)
    if name is not None and has_read_its_signal:
        oldest = f"FROM _ck_signals WHERE number = ({_OLDEST_SIGNAL})"
        for time, data in tx.db.execute(f"SELECT time, data {oldest}", (name,)).fetchall():
            note = WorkNote(
                "signal", name, round(time, 3), tx.now, seq=tx.head.seq, input=cut(data)
            )
            work_notes.store(tx, tx.head.run_id or "", [note])
        tx.write(f"DELETE {oldest}", name)
    elif name is not None:
        offer_signal(tx, name)


def remove_all(tx: Transaction) -> None:
    tx.write("DELETE FROM _ck_waits WHERE 1")


def offer_signals_anew(tx: Transaction) -> None:
    """For waits that were set aside, since another turn may have read their signals."""
    tx.write("UPDATE _ck_waits SET ready_at = NULL, has_signal = 0 WHERE has_signal")
    for name in tx.values("SELECT signal FROM _ck_waits WHERE signal NOT NULL"):
        offer_signal(tx, name)
