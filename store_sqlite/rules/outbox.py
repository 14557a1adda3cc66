"""Letters to other sessions, written in the commit that owes them."""

from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.stored import Letter
from cellkeep.store_sqlite.transaction import Transaction


def post(tx: Transaction, letter: Letter) -> None:
    tx.write(
        "INSERT INTO outbox (recipient, kind, body) VALUES (?, ?, ?)",
        letter.to,
        letter.kind,
        codec.pack(letter),
    )


def recall_spawn(tx: Transaction, child: str) -> None:
    tx.write("DELETE FROM outbox WHERE recipient = ? AND kind = 'spawn'", child)


def first_letters(tx: Transaction) -> list[tuple[int, Letter]]:
    """The oldest letter to each recipient; later ones must not overtake it."""
    rows = tx.db.execute(
        "SELECT min(number), body FROM outbox GROUP BY recipient ORDER BY 1"
    ).fetchall()
    return [(number, codec.unpack(body, Letter)) for number, body in rows]


def acknowledge(tx: Transaction, number: int) -> None:
    tx.write("DELETE FROM outbox WHERE number = ?", number)
