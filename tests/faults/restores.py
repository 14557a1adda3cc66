"""Restores from a server that is killed under transfers and turns: `python -m tests.faults.restores 100`."""

import argparse
import functools
import random
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import trio

from cellkeep import open_runtime
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.restoring import history_of, restore_all
from cellkeep.store_sqlite.incremental.targets import FolderTarget
from cellkeep.store_sqlite.maintenance.verification import verify
from tests.actors.cells import bank
from tests.faults import chats, transfers
from tests.faults.kills import APP, OPTIONS
from tests.store_sqlite.backups.support import quietly
from tests.support.processes import ServerProcess


async def restore_at_random(folder, restores):
    """Give how many rounds were tried, and how many of those had sends on their way."""
    dice, target, times = random.Random(0), FolderTarget(folder / "backup"), []
    options = *OPTIONS.split(), "--backup-every", "0.1s", "--backup-to", target.label
    server = ServerProcess(APP, folder, *options)

    async def disturb():
        times.append(time.time())
        enough = count_rounds() + 1 + restores
        while (count := count_rounds()) < enough:
            wanted = count + dice.randint(1, 3)
            while count_rounds() < wanted:
                await trio.sleep(0.1)
            await trio.sleep(dice.uniform(0, 1))
            server.kill()
            await trio.to_thread.run_sync(server.start)

    def count_rounds():
        return len(list(target.root.glob("rounds/*.a")))

    server.start()
    try:
        with mock.patch("cellkeep.transport.client.link._LONGEST_BACKOFF", 0.25):
            beside = functools.partial(transfers.under_load, server.url, disturb)
            await chats.under_load(server.url, beside, sessions=2)
    finally:
        server.kill()
    rounds = [each for each in history_of(target, folder / "x").rounds if each.taken_at > times[0]]
    under_way = 0
    for listed in dice.sample(rounds, restores):
        shutil.rmtree(restored := folder / "restored", ignore_errors=True)
        assert not restore_all(target, Folder(restored), quietly, listed.taken_at).problems
        assert not verify(Folder(restored), quietly).problems
        under_way += await check_the_total(restored)
    return restores, under_way


async def check_the_total(folder):
    entries = transfers.sends_waiting_in(folder)
    async with open_runtime(folder, cells=[bank.account], sync=False) as runtime:
        with trio.fail_after(30):
            while transfers.sends_waiting_in(folder):
                await trio.sleep(0.02)
        total = sum([await bank.balance(runtime.session(id)) for id in transfers.ACCOUNTS])
    assert total == transfers.OPENING_CENTS * len(transfers.ACCOUNTS), total
    return bool(entries)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("restores", type=int)
    with tempfile.TemporaryDirectory() as scratch:
        done, under_way = trio.run(restore_at_random, Path(scratch), parser.parse_args().restores)
    print(f"{done} restores passed verify and kept the total. {under_way} had sends under way.")
