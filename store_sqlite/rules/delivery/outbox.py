"""Letters to other sessions, written in the commit that owes them."""

import contextlib

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.stored import Letter

# Letters to one session, oldest first, by their numbers. Only sends travel several at a time.
Bundle = dict[int, Letter]

_MOST_SENDS = 64
_MOST_BUNDLE_BYTES = 256 * 1024
# A send that is failing holds up later sends. A sub-agent's report, say, must get past it.
NOT_HELD = """(SELECT * FROM _ck_outbox WHERE kind != 'send'
    OR recipient NOT IN (SELECT holds FROM _ck_deliveries WHERE holds NOT NULL))"""
_FIRST_FOR_ITS_RECIPIENT = f"""SELECT number, recipient FROM {NOT_HELD} AS letter
    WHERE (kind = 'spawn') = ? AND number NOT IN (SELECT value FROM json_each(?))
    AND NOT EXISTS (
        SELECT 1 FROM {NOT_HELD} WHERE recipient = letter.recipient AND number < letter.number
    ) ORDER BY number LIMIT ?"""
_FOR_RECIPIENT = f"SELECT number, body FROM {NOT_HELD} WHERE recipient = ? ORDER BY number LIMIT ?"


def post(tx: Transaction, letter: Letter) -> None:
    tx.head.last_letter += 1
    row = (tx.head.last_letter, letter.to, letter.kind, codec.pack(letter))
    tx.write("INSERT INTO _ck_outbox VALUES (?, ?, ?, ?)", *row)


def owes_sends(tx: Transaction) -> bool:
    return bool(tx.value("SELECT 1 FROM _ck_outbox WHERE kind = 'send' LIMIT 1"))


def recall_spawns(tx: Transaction, children: list[str]) -> None:
    listed = "recipient IN (SELECT value FROM json_each(?))"
    tx.write(f"DELETE FROM _ck_outbox WHERE kind = 'spawn' AND {listed}", codec.to_text(children))


def next_bundles(tx: Transaction, held_up: set[int], count: int) -> list[Bundle]:
    """The oldest letters that overtake none to the same recipient. Spawns come last."""
    firsts: list[tuple[int, str]] = []
    for are_spawns in (False, True):
        asked = (are_spawns, codec.to_text(list(held_up)), count - len(firsts))
        firsts += tx.db.execute(_FIRST_FOR_ITS_RECIPIENT, asked).fetchall()
    return [_bundle_for(tx, recipient) for _, recipient in firsts]


def _bundle_for(tx: Transaction, recipient: str) -> Bundle:
    bundle: Bundle = {}
    room = _MOST_BUNDLE_BYTES
    with contextlib.closing(tx.db.execute(_FOR_RECIPIENT, (recipient, _MOST_SENDS))) as rows:
        for number, body in rows:
            letter, room = codec.unpack(body, Letter), room - len(body)
            if bundle and (letter.kind != "send" or room < 0):
                break
            bundle[number] = letter
            if letter.kind != "send":
                break
    return bundle


def find(tx: Transaction, number: int) -> Letter | None:
    return tx.one(Letter, "SELECT body FROM _ck_outbox WHERE number = ?", number)


def acknowledge(tx: Transaction, number: int) -> None:
    tx.write("DELETE FROM _ck_outbox WHERE number = ?", number)
