"""Kill a real server again and again, under every load at once: `python -m tests.faults.kills 1000`."""

import argparse
import collections
import functools
import itertools
import random
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import trio

from cellkeep import connect
from tests.faults import chats, errands, transfers
from tests.faults.forgetful_disk import ForgetfulDisk
from tests.faults.newcomers import Newcomers
from tests.support.processes import ServerProcess, succeeds

APP = Path(__file__).with_name("mixed_app.py")
# With so many kills, an unlucky turn would use up the usual three recoveries.
OPTIONS = "--log-level warning --limit idle_seconds=0.1 --limit recoveries=1000 --backup-every 2s"


async def kill_under_load(
    folder, kills, *, power_cuts=False, sync=True, frameworks=False, quick=False
):
    """Return what was counted, and the acknowledged writes that were lost."""
    dice, newcomers, numbers = random.Random(0), Newcomers(), itertools.count()
    disk = ForgetfulDisk(folder, dice) if power_cuts else None
    env = (disk.env if disk else {}) | ({"WITH_FRAMEWORKS": "1"} if frameworks else {})
    options = *OPTIONS.split(), "--backup-to", "disk/backup", "--sync" if sync else "--no-sync"
    server, tally = (
        ServerProcess(APP, folder, *options, env=env, data="disk/data", quick=quick),
        collections.Counter(),
    )

    async def disturb():
        for done in range(1, kills + 1):
            async with connect(server.url) as client, trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(newcomers.arrive, client, dice, numbers)
                await trio.sleep(dice.uniform(0.3, 1.5))
                server.kill()
                nursery.cancel_scope.cancel()
            if disk:
                disk.cut_power()
            await trio.to_thread.run_sync(server.start)
            if done % 50 == 0:
                print(f"{done} of {kills}", file=sys.stderr)

    # A load whose writes vanish cannot go on, so without syncing there are only newcomers.
    everything = under_every_load(server, folder, disturb, tally, frameworks) if sync else disturb
    server.start()
    try:
        # The server lives for about a second, which a client's usual pause would mostly miss.
        with mock.patch("cellkeep.transport.client.link._LONGEST_BACKOFF", 0.25):
            await everything()
        async with connect(server.url) as client:
            lost = await newcomers.losses(client)
    finally:
        server.kill()
    if sync:
        chats.check_effects(folder, tally)
        if disk:
            disk.cut_power()
        check_the_files(server, folder, seconds=90 + 3 * kills)
    return dict(tally) | {kind: len(each) for kind, each in newcomers.acknowledged.items()}, lost


def under_every_load(server, folder, disturb, tally, frameworks=False):
    """Give a function that keeps up all the loads while `disturb` runs, and then checks them."""

    async def beside(load, inner, **settings):
        tally.update(await load.under_load(server.url, inner, **settings))

    agents = ("payer", "payer", *["graph", "typed"] * frameworks)
    loads = {chats: {"sessions": 4, "agents": agents}, transfers: {}, errands: {"folder": folder}}
    for load, settings in loads.items():
        disturb = functools.partial(beside, load, disturb, **settings)
    return disturb


def check_the_files(server, folder, seconds):
    """After all the rounds that were cut off, one more must leave a backup of every session."""
    run = functools.partial(succeeds, seconds=seconds)
    verified = run("verify", "--data", server.data)
    run("backup", "--incremental", folder / "disk/backup", "--data", server.data)
    run("restore", folder / "disk/backup", "--data", folder / "restored")
    assert run("verify", "--data", folder / "restored") == verified


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int)
    parser.add_argument("--power-cuts", action="store_true", help="also lose what was not synced")
    parser.add_argument("--no-sync", dest="sync", action="store_false")
    parser.add_argument("--frameworks", action="store_true", help="add LangGraph and Pydantic AI")
    options, scratch = vars(parser.parse_args()), Path(tempfile.mkdtemp())
    print(f"Working in {scratch}, which is kept if anything fails.", file=sys.stderr)
    counts, lost = trio.run(functools.partial(kill_under_load, scratch, **options))
    print(counts, f"{len(lost)} acknowledged writes were lost.", *lost[:10], sep="\n")
    if not lost:
        shutil.rmtree(scratch)
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
