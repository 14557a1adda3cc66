"""Deleting a session: stop it, have its children deleted, and only then lose the file."""

import attrs

from cellkeep.store_sqlite.rules import outbox, stops
from cellkeep.store_sqlite.stored import Letter
from cellkeep.store_sqlite.transaction import Transaction


@attrs.frozen
class Deleted:
    """Whether there was such a session."""

    deleted: bool


def delete(tx: Transaction) -> Deleted:
    """Delete the session, its sub-agents' sessions and its artifacts."""
    if tx.head.epoch is None and not tx.wrote:
        return Deleted(False)
    if not tx.head.deleting:
        # The mark outlives a crash; the actor removes the file once the outbox is empty.
        tx.head.deleting = 1
        tx.write("DELETE FROM queue")
        tx.write("DELETE FROM alarms")
        stops.abort(tx, reason="The session was deleted.")
        for child in tx.values("SELECT id FROM children"):
            outbox.post(tx, Letter(to=child, kind="delete", body={}))
    return Deleted(True)
