"""What a step or a tool read from boards before it wrote to one, for when it runs again."""

from typing import Any

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec


def of(tx: Transaction, call: str) -> dict[str, Any]:
    rows = tx.db.execute("SELECT request, answer FROM _ck_earlier_reads WHERE call = ?", (call,))
    return {request: codec.decode(answer) for request, answer in rows}


def keep(tx: Transaction, run_id: str, call: str, answers: dict[str, Any]) -> None:
    rows = [(call, request, codec.to_text(answer)) for request, answer in answers.items()]
    tx.write_many("REPLACE INTO _ck_earlier_reads VALUES (?, ?, ?)", rows)


def forget(tx: Transaction, run_id: str, call: str, requests: list[str]) -> None:
    query = "DELETE FROM _ck_earlier_reads WHERE call = ? AND request = ?"
    tx.write_many(query, [(call, request) for request in requests])


def forget_all(tx: Transaction) -> None:
    tx.write("DELETE FROM _ck_earlier_reads WHERE 1")
