"""Deleting a session: stop it, have its children deleted, and only then lose the file."""

import attrs

from cellkeep.store_sqlite.rules.delivery import outbox
from cellkeep.store_sqlite.rules.runs import interrupts
from cellkeep.store_sqlite.rules.waits import timers
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.arguments import Seconds
from cellkeep.store_sqlite.values.stored import Envelope


@attrs.frozen
class Deleted:
    """Whether a session was deleted."""

    deleted: bool


def delete(tx: Transaction, *, idle_for: Seconds | None = None) -> Deleted:
    """Delete the session, its sub-agents' sessions and its artifacts. A live turn is aborted.

    With `idle_for`, the session is deleted only if it waits for nothing, and has not been written
    to for that many seconds.
    """
    if tx.head.epoch is None and not tx.wrote:
        return Deleted(False)
    if idle_for is not None and (
        tx.wrote
        or tx.live_run
        or tx.value(timers.NEXT_DUE)
        or tx.value("SELECT 1 FROM _ck_outbox UNION ALL SELECT 1 FROM _ck_deliveries")
        or tx.head.updated_at > tx.now - idle_for
    ):
        return Deleted(False)
    if not tx.head.deleting:
        # The mark outlives a crash; the actor removes the file once the outbox is empty.
        tx.head.deleting = 1
        tx.write("INSERT OR IGNORE INTO _ck_tombstones SELECT run_id FROM _ck_queue")
        tx.write("DELETE FROM _ck_queue")
        tx.write("DELETE FROM _ck_alarms")
        tx.write("DELETE FROM _ck_deliveries WHERE payload NOT NULL")  # What it sent is still owed.
        interrupts.abort(tx, reason="The session was deleted.")
        for child in children(tx):
            outbox.post(tx, Envelope(to=child, kind="delete", body={}))
    return Deleted(True)


def children(tx: Transaction) -> list[str]:
    return tx.values("SELECT id FROM _ck_children")
