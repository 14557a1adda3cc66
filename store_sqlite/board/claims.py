"""A work list. Taking an item is one step, and a claim that is not renewed runs out."""

from typing import Annotated

import attrs
from msgspec import Meta

from cellkeep.store_sqlite.board import authors
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Count, Json, Name, Period
from cellkeep.store_sqlite.values.board_records import WorkItem, WorkStatus
from cellkeep.store_sqlite.values.errors import (
    FencingTokenMismatchError,
    InvalidRequestError,
    NotFoundError,
)
from cellkeep.store_sqlite.values.events import WorkChanged


@attrs.frozen
class AddedWork:
    """`added` is false if the list already had this item."""

    added: bool
    item: WorkItem


@attrs.frozen
class Claimed:
    """The item as it is now, or `None` if there was none to take."""

    claim: WorkItem | None


@attrs.frozen
class WorkList:
    """A page of items in the order that they were added, and how many have each status."""

    items: tuple[WorkItem, ...]
    counts: dict[str, int]


def add_work(
    tx: Transaction,
    item_id: Name,
    payload: Json = None,
    *,
    max_attempts: Annotated[int, Meta(ge=1, le=1_000_000)] = 3,
) -> AddedWork:
    """Add an item. Adding the same one again changes nothing."""
    if (known := _find(tx, item_id)) is not None:
        if not codec.same(known.payload, payload):
            raise InvalidRequestError(f"The item {item_id!r} exists with another payload.")
        return AddedWork(False, known)
    key = codec.digest(tx.head.id, item_id, tx.env.new_id())
    item = WorkItem(
        item_id=item_id, payload=payload, idempotency_key=key, max_attempts=max_attempts
    )
    return AddedWork(True, _announce(tx, item))


def claim(
    tx: Transaction, holder: Name | None = None, ttl: Period = 60, *, item_id: Name | None = None
) -> Claimed:
    """Take the oldest ready item, or the item `item_id`, for `ttl` seconds.

    The answer's `claim` is `None` if no item is ready. Otherwise it holds the `fencing_token` that
    renews, releases or completes the claim. `holder` says who asks; a run may leave it out.
    """
    holder = authors.named(tx, holder, "holder")
    if item_id is None:
        item = tx.one(
            WorkItem, "SELECT body FROM _ck_work WHERE status = 'ready' ORDER BY rowid LIMIT 1"
        )
    else:
        item = _get(tx, item_id)
    if item is None or item.status != "ready":
        return Claimed(None)
    claimed = attrs.evolve(
        item,
        status="claimed",
        holder=holder,
        fencing_token=authors.next_token(tx),
        ttl=ttl,
        expires_at=tx.now + ttl,
    )
    return Claimed(_announce(tx, claimed))


def is_still_held(tx: Transaction, earlier: Claimed) -> bool:
    """A claim that was completed counts, so that its holder does not take another item."""
    assert earlier.claim is not None
    item = _get(tx, earlier.claim.item_id)
    return item.status in ("claimed", "done") and item.fencing_token == earlier.claim.fencing_token


def renew_claim(
    tx: Transaction, item_id: Name, fencing_token: Count, ttl: Period | None = None
) -> Claimed:
    """Extend a claim by `ttl` seconds from now; by default, as long as it was taken for."""
    item = _held(tx, item_id, fencing_token)
    ttl = ttl or item.ttl or 0
    return Claimed(_save(tx, attrs.evolve(item, ttl=ttl, expires_at=tx.now + ttl)))


def release_claim(
    tx: Transaction, item_id: Name, fencing_token: Count, *, error: str | None = None
) -> Claimed:
    """Give an item back. With an `error`, that uses up one of its attempts."""
    return Claimed(_give_back(tx, _held(tx, item_id, fencing_token), error))


def complete_claim(
    tx: Transaction, item_id: Name, fencing_token: Count, result: Json = None
) -> Claimed:
    """Mark an item done. Raises `FencingTokenMismatchError` if the claim has run out."""
    item = _get(tx, item_id)
    if item.status == "done" and item.fencing_token == fencing_token:
        return Claimed(item)
    held = _held(tx, item_id, fencing_token)
    return Claimed(_announce(tx, attrs.evolve(held, status="done", result=result, expires_at=None)))


def revive_work(tx: Transaction, item_id: Name) -> Claimed:
    """Put an item from the dead list back, with all its attempts."""
    item = _get(tx, item_id)
    if item.status != "dead":
        raise InvalidRequestError(f"The item {item_id!r} is {item.status}, not dead.")
    return Claimed(_announce(tx, attrs.evolve(item, status="ready", failures=0)))


def work(
    tx: Transaction,
    status: WorkStatus | None = None,
    *,
    after: Name | None = None,
    limit: Count = 200,
) -> WorkList:
    """The work list. The status "dead" gives the items that used up their attempts."""
    start = tx.value("SELECT rowid FROM _ck_work WHERE item_id = ?", after) if after else 0
    if start is None:
        raise NotFoundError(f"This board has no item {after!r}.")
    items = tx.all(
        WorkItem,
        "SELECT body FROM _ck_work WHERE rowid > ? AND status = coalesce(?, status)"
        " ORDER BY rowid LIMIT ?",
        start,
        status,
        limit,
    )
    counts = dict(tx.db.execute("SELECT status, count(*) FROM _ck_work GROUP BY status"))
    return WorkList(tuple(items), dict.fromkeys(("ready", "claimed", "done", "dead"), 0) | counts)


def sweep(tx: Transaction) -> None:
    query = "SELECT body FROM _ck_work WHERE status = 'claimed' AND expires_at <= ?"
    for item in tx.all(WorkItem, query, tx.now):
        _give_back(tx, item, f"The claim of {item.holder} ran out.")


def _give_back(tx: Transaction, item: WorkItem, error: str | None) -> WorkItem:
    failures = item.failures + (error is not None)
    returned = attrs.evolve(
        item,
        status="dead" if failures >= item.max_attempts else "ready",
        failures=failures,
        error=error or item.error,
        holder=None,
        expires_at=None,
    )
    return _announce(tx, returned)


def _find(tx: Transaction, item_id: str) -> WorkItem | None:
    return tx.one(WorkItem, "SELECT body FROM _ck_work WHERE item_id = ?", item_id)


def _get(tx: Transaction, item_id: str) -> WorkItem:
    if (item := _find(tx, item_id)) is None:
        raise NotFoundError(f"This board has no item {item_id!r}.")
    return item


def _held(tx: Transaction, item_id: str, fencing_token: int) -> WorkItem:
    # Claims that have run out were swept at the start of this batch.
    item = _get(tx, item_id)
    if item.status != "claimed" or item.fencing_token != fencing_token:
        raise FencingTokenMismatchError(
            f"That claim on {item_id!r} has ended, and the item is {item.status}. Stop work on it."
        )
    return item


def _save(tx: Transaction, item: WorkItem) -> WorkItem:
    tx.write(
        "INSERT INTO _ck_work VALUES (?1, ?2, ?3, ?4)"
        " ON CONFLICT DO UPDATE SET status = ?2, expires_at = ?3, body = ?4",
        item.item_id,
        item.status,
        item.expires_at,
        codec.pack(item),
    )
    return item


def _announce(tx: Transaction, item: WorkItem) -> WorkItem:
    tx.emit(WorkChanged(run_id=tx.caller.run_id, item=item))
    return _save(tx, item)
