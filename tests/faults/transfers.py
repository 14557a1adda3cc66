"""A load of transfers between 50 accounts, whose total must never change."""

import collections
import itertools
import random

import trio

from cellkeep import MethodError, connect
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.maintenance.copies import reading
from tests.actors.cells import bank

ACCOUNTS = [f"account {number}" for number in range(50)]
OPENING_CENTS = 100


async def under_load(url, disturb):
    """Transfer until `disturb` returns. The client resends, and each transfer must land once."""
    dice, done, numbers = random.Random(0), trio.Event(), itertools.count()
    expected, tally = {id: ["deposit"] for id in ACCOUNTS}, collections.Counter()

    async def keep_transferring():
        while not done.is_set():
            (payer, payee), label = dice.sample(ACCOUNTS, 2), str(next(numbers))
            arguments = {"to": payee, "cents": dice.randint(1, 60), "label": label}
            try:
                invoked = await client.session(payer).invoke("account.transfer", arguments)
            except MethodError:
                tally["refused"] += 1
                continue
            tally["transfers"] += 1
            tally["answered from a receipt"] += invoked.replayed
            expected[payer].append(f"out {label}")
            expected[payee].append(f"in {label}")

    async with connect(url) as client:
        for id in ACCOUNTS:
            await bank.deposit(client.session(id), OPENING_CENTS)
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(keep_transferring)
            await disturb()
            done.set()
        total = 0
        for id in ACCOUNTS:
            with trio.move_on_after(30):
                while len(labels := await bank.labels(client.session(id))) < len(expected[id]):
                    await trio.sleep(0.1)
            assert sorted(labels) == sorted(expected[id])
            total += await bank.balance(client.session(id))
    assert total == OPENING_CENTS * len(ACCOUNTS)
    return tally


def sends_waiting_in(data):
    waiting = 0
    for path in map(Folder(data).session_path, ACCOUNTS):
        with reading(path) as tx:
            waiting += tx.value("SELECT count(*) FROM _ck_outbox")
    return waiting
