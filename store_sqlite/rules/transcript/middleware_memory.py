"""What middleware remembers. A note belongs to a place in the transcript, and moves with it."""

from typing import Any

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec

# A key, the number of messages when the note was made, and its JSON.
Note = tuple[str, int, str]


def recall(tx: Transaction, key: str) -> Any:
    body = tx.value("SELECT body FROM _ck_notes WHERE key = ? ORDER BY position DESC LIMIT 1", key)
    return None if body is None else codec.decode(body)


def remember(tx: Transaction, run_id: str, key: str, value: Any) -> None:
    store(tx, (key, tx.head.message_count, codec.to_text(value)))


def store(tx: Transaction, note: Note) -> None:
    tx.write("REPLACE INTO _ck_notes VALUES (?, ?, ?)", *note)


def up_to(tx: Transaction, position: int) -> list[Note]:
    query = "SELECT * FROM _ck_notes WHERE position <= ? ORDER BY position"
    return tx.db.execute(query, (position,)).fetchall()


def drop_after(tx: Transaction, position: int) -> None:
    tx.write("DELETE FROM _ck_notes WHERE position > ?", position)


def trim(tx: Transaction, first_position: int) -> None:
    """Of a key's notes from before the first message, a rewind can reach only the newest."""
    tx.write(
        "DELETE FROM _ck_notes AS old WHERE EXISTS (SELECT 1 FROM _ck_notes"
        " WHERE key = old.key AND position > old.position AND position <= ?)",
        first_position,
    )
