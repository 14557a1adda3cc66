"""Sends, alarms and hooks that have not got through. Each is tried for three days, and then parked.

A hook has a row from the commit that causes it until it has returned. A send has one from its first
failure, and the row *holds* all sends to that recipient between tries. An alarm counts its own
failures, and has a row once it is parked.
"""

import logging
from typing import Any, Literal

import attrs

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Failure

# With the waits below, these take three days.
MOST_TRIES = 442
_LONGEST_WAIT = 600.0
# A send that is being tried has no time in its row either, but has one in its body.
PARKED = "_ck_deliveries WHERE due IS NULL AND json_extract(body, '$.due') IS NULL"


@attrs.frozen(kw_only=True)
class Delivery:
    """A send, an alarm or a hook that has yet to get through.

    name: the method, or for a hook the agent.
    to: a send's recipient.
    due: the Unix time of its next try, or `None` if it is parked.
    error: why its last try failed, if that is known.
    parked_at: the Unix time at which it was parked.
    """

    id: str
    kind: Literal["send", "alarm", "hook"]
    name: str
    to: str | None = None
    tries: int = 0
    due: float | None = None
    error: Failure | None = None
    parked_at: float | None = None


def wait_after(tries: int) -> float:
    return min(2.0 ** min(tries, 10), _LONGEST_WAIT)


def find(tx: Transaction, id: str) -> Delivery | None:
    return tx.one(Delivery, "SELECT body FROM _ck_deliveries WHERE id = ?", id)


def payload_of(tx: Transaction, delivery: Delivery) -> str:
    payload: str = tx.value("SELECT payload FROM _ck_deliveries WHERE id = ?", delivery.id)
    return payload


def all_of(tx: Transaction) -> list[Delivery]:
    return tx.all(Delivery, "SELECT body FROM _ck_deliveries ORDER BY rowid")


def parked(tx: Transaction) -> list[Delivery]:
    return tx.all(Delivery, f"SELECT body FROM {PARKED} ORDER BY rowid")


def due_now(tx: Transaction) -> list[Delivery]:
    return tx.all(Delivery, "SELECT body FROM _ck_deliveries WHERE due <= ? ORDER BY rowid", tx.now)


def save(tx: Transaction, delivery: Delivery, payload: Any = None) -> None:
    """Without a `payload`, it keeps the one that it has."""
    tx.write(
        "INSERT INTO _ck_deliveries VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE"
        " SET due = ?2, holds = ?3, body = ?4, payload = coalesce(?5, payload)",
        delivery.id,
        delivery.due,
        delivery.to,
        codec.pack(delivery),
        payload and codec.pack(payload),
    )


def put_off(tx: Transaction, delivery: Delivery, payload: Any = None) -> None:
    """Count a try, and set the time of the next, if there is to be one."""
    tries = delivery.tries + 1
    due = tx.now + wait_after(tries) if tries < MOST_TRIES else None
    parked_at = tx.now if due is None else None
    save(tx, attrs.evolve(delivery, tries=tries, due=due, parked_at=parked_at), payload)
    if due is None:
        logging.getLogger("cellkeep").error(
            "The %s %r has failed for three days, and is parked. Retry or drop the delivery %r.",
            delivery.kind,
            delivery.name,
            delivery.id,
            extra={"session_id": tx.head.id},
        )


def release(tx: Transaction, delivery: Delivery) -> None:
    """Let the courier try a send again."""
    tx.write("UPDATE _ck_deliveries SET due = NULL, holds = NULL WHERE id = ?", delivery.id)


def is_held(tx: Transaction, delivery: Delivery) -> bool:
    return bool(tx.value("SELECT holds NOT NULL FROM _ck_deliveries WHERE id = ?", delivery.id))


def remove(tx: Transaction, id: str) -> None:
    tx.write("DELETE FROM _ck_deliveries WHERE id = ?", id)
