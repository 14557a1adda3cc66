"""Trying a delivery again, when it falls due or an operator asks, and dropping one."""

import attrs

from cellkeep.store_sqlite.rules.delivery import hooks, sends
from cellkeep.store_sqlite.rules.delivery import undelivered as table
from cellkeep.store_sqlite.rules.delivery.undelivered import Delivery
from cellkeep.store_sqlite.rules.waits import alarms
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import NotFoundError, OverloadedError


@attrs.frozen
class Deliveries:
    """What has yet to get through, oldest first."""

    deliveries: tuple[Delivery, ...]


def deliveries(tx: Transaction) -> Deliveries:
    """The sends that have failed, the hooks that have not returned, and the parked alarms."""
    return Deliveries(tuple(table.all_of(tx)))


def retry_delivery(tx: Transaction, id: str) -> Deliveries:
    """Try a delivery now, and for three more days if need be. The answer lists them all."""
    if (delivery := _find(tx, id)).kind != "send" or table.is_held(tx, delivery):
        table.save(tx, attrs.evolve(delivery, tries=0, due=tx.now, parked_at=None))
    return deliveries(tx)


def drop_delivery(tx: Transaction, id: str) -> Deliveries:
    """Give a delivery up for good. A send then counts as refused, and those behind it go on."""
    if (delivery := _find(tx, id)).kind == "send":
        if not table.is_held(tx, delivery):
            raise OverloadedError("That send is being tried now, and may yet land. Ask again.")
        sends.drop(tx, delivery)
    table.remove(tx, id)
    return deliveries(tx)


def fire_due(tx: Transaction) -> None:
    for delivery in table.due_now(tx):
        _TRY_AGAIN[delivery.kind](tx, delivery)


def _find(tx: Transaction, id: str) -> Delivery:
    if (delivery := table.find(tx, id)) is None:
        raise NotFoundError(f"There is no delivery {id!r:.100}. It may have got through.")
    return delivery


_TRY_AGAIN = {"send": table.release, "alarm": alarms.ring_parked, "hook": hooks.call_again}
