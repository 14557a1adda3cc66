"""Envelopes to other sessions, written in the commit that owes them."""

import contextlib

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.stored import Envelope

# Envelopes to one session, oldest first, by their numbers. Only sends travel several at a time.
OutboxBatch = dict[int, Envelope]

_MOST_SENDS = 64
_MOST_BATCH_BYTES = 256 * 1024
# A send that is failing holds up later sends. A sub-agent's report, say, must get past it.
NOT_HELD = """(SELECT * FROM _ck_outbox WHERE kind != 'send'
    OR recipient NOT IN (SELECT holds FROM _ck_deliveries WHERE holds NOT NULL))"""
_FIRST_FOR_ITS_RECIPIENT = f"""SELECT number, recipient FROM {NOT_HELD} AS envelope
    WHERE (kind = 'spawn') = ? AND number NOT IN (SELECT value FROM json_each(?))
    AND NOT EXISTS (
        SELECT 1 FROM {NOT_HELD} WHERE recipient = envelope.recipient AND number < envelope.number
    ) ORDER BY number LIMIT ?"""
_FOR_RECIPIENT = f"SELECT number, body FROM {NOT_HELD} WHERE recipient = ? ORDER BY number LIMIT ?"


def post(tx: Transaction, envelope: Envelope) -> None:
    tx.head.last_letter += 1
    row = (tx.head.last_letter, envelope.to, envelope.kind, codec.pack(envelope))
    tx.write("INSERT INTO _ck_outbox VALUES (?, ?, ?, ?)", *row)


def owes_sends(tx: Transaction) -> bool:
    return bool(tx.value("SELECT 1 FROM _ck_outbox WHERE kind = 'send' LIMIT 1"))


def recall_spawns(tx: Transaction, children: list[str]) -> None:
    listed = "recipient IN (SELECT value FROM json_each(?))"
    tx.write(f"DELETE FROM _ck_outbox WHERE kind = 'spawn' AND {listed}", codec.to_text(children))


def next_batches(tx: Transaction, held_up: set[int], count: int) -> list[OutboxBatch]:
    """The oldest envelopes that overtake none to the same recipient. Spawns come last."""
    firsts: list[tuple[int, str]] = []
    for are_spawns in (False, True):
        asked = (are_spawns, codec.to_text(list(held_up)), count - len(firsts))
        firsts += tx.db.execute(_FIRST_FOR_ITS_RECIPIENT, asked).fetchall()
    return [_batch_for(tx, recipient) for _, recipient in firsts]


def _batch_for(tx: Transaction, recipient: str) -> OutboxBatch:
    batch: OutboxBatch = {}
    room = _MOST_BATCH_BYTES
    with contextlib.closing(tx.db.execute(_FOR_RECIPIENT, (recipient, _MOST_SENDS))) as rows:
        for number, body in rows:
            envelope, room = codec.unpack(body, Envelope), room - len(body)
            if batch and (envelope.kind != "send" or room < 0):
                break
            batch[number] = envelope
            if envelope.kind != "send":
                break
    return batch


def find(tx: Transaction, number: int) -> Envelope | None:
    return tx.one(Envelope, "SELECT body FROM _ck_outbox WHERE number = ?", number)


def acknowledge(tx: Transaction, number: int) -> None:
    tx.write("DELETE FROM _ck_outbox WHERE number = ?", number)
