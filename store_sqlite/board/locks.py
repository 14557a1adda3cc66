"""Leases on the user's own resources."""

import attrs

from cellkeep.store_sqlite.board import authors
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Count, Name, Period
from cellkeep.store_sqlite.values.board_records import Lease
from cellkeep.store_sqlite.values.errors import FencingTokenMismatchError
from cellkeep.store_sqlite.values.events import LockChanged


def acquire_lock(
    tx: Transaction, resource: Name, holder: Name | None = None, ttl: Period = 60
) -> Lease:
    """Take a lock for `ttl` seconds, or learn who has it and until when."""
    holder = authors.named(tx, holder, "holder")
    if (current := _current(tx, resource)) is not None:
        return refusal(current)
    # With it go any others that have run out, so that the table stays small.
    tx.write("DELETE FROM _ck_locks WHERE expires_at <= ?", tx.now)
    lease = Lease(
        resource=resource,
        acquired=True,
        holder=holder,
        expires_at=tx.now + ttl,
        fencing_token=authors.next_token(tx),
        ttl=ttl,
    )
    tx.emit(LockChanged(run_id=tx.caller.run_id, lease=lease))
    return _save(tx, lease)


def is_still_held(tx: Transaction, earlier: Lease) -> bool:
    current = _current(tx, earlier.resource)
    return current is not None and current.fencing_token == earlier.fencing_token


def renew_lock(
    tx: Transaction, resource: Name, fencing_token: Count, ttl: Period | None = None
) -> Lease:
    """Extend a lease by `ttl` seconds from now; by default, as long as it was taken for."""
    lease = _held(tx, resource, fencing_token)
    ttl = ttl or lease.ttl or 0
    return _save(tx, attrs.evolve(lease, ttl=ttl, expires_at=tx.now + ttl))


def release_lock(tx: Transaction, resource: Name, fencing_token: Count) -> Lease:
    """Give a lock back."""
    _held(tx, resource, fencing_token)
    tx.write("DELETE FROM _ck_locks WHERE resource = ?", resource)
    free = Lease(resource=resource, acquired=False)
    tx.emit(LockChanged(run_id=tx.caller.run_id, lease=free))
    return free


def refusal(held: Lease) -> Lease:
    return attrs.evolve(held, acquired=False, fencing_token=None, ttl=None)


def lease_ended(resource: str) -> FencingTokenMismatchError:
    return FencingTokenMismatchError(f"That lease on {resource!r} has ended. Stop using it.")


def _current(tx: Transaction, resource: str) -> Lease | None:
    query = "SELECT body FROM _ck_locks WHERE resource = ? AND expires_at > ?"
    return tx.one(Lease, query, resource, tx.now)


def _held(tx: Transaction, resource: str, fencing_token: int) -> Lease:
    lease = _current(tx, resource)
    if lease is None or lease.fencing_token != fencing_token:
        raise lease_ended(resource)
    return lease


def _save(tx: Transaction, lease: Lease) -> Lease:
    row = lease.resource, lease.expires_at, codec.pack(lease)
    tx.write("REPLACE INTO _ck_locks VALUES (?, ?, ?)", *row)
    return lease
