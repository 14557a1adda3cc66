"""Workers under every load at once: `python -m tests.faults.workers kills 200`, or `deploys 20`."""

import argparse
import collections
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import httpx2
import trio

from cellkeep import connect
from tests.faults import chats
from tests.faults.kills import APP, OPTIONS, check_the_files, under_every_load
from tests.faults.newcomers import Newcomers
from tests.support.processes import ServerProcess, still_alive, wait_for


def _server(folder, workers):
    options = *OPTIONS.split(), "--backup-to", "disk/backup", "--workers", workers
    return ServerProcess(APP, folder, *options, data="disk/data")


async def kill_workers(folder, kills):
    """Every fifth kill is of the supervisor. Return counts, and the writes that were lost."""
    dice, newcomers, numbers = random.Random(0), Newcomers(), itertools.count()
    server, tally, seen = _server(folder, 2), collections.Counter(), set()

    async def kill_one(is_the_supervisor):
        seen.update(workers := await trio.to_thread.run_sync(wait_for, server.workers))
        if is_the_supervisor:
            os.kill(server.process.pid, signal.SIGKILL)
            server.process.wait()
            await trio.sleep(0.1)
            await trio.to_thread.run_sync(server.start)
        else:
            os.kill(dice.choice(workers), signal.SIGKILL)

    async def disturb():
        async with connect(server.url) as client, trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(newcomers.arrive, client, dice, numbers)
            for done in range(1, kills + 1):
                await trio.sleep(dice.uniform(0.5, 2))
                await kill_one(done % 5 == 0)
            nursery.cancel_scope.cancel()

    server.start()
    try:
        await under_every_load(server, folder, disturb, tally)()
        async with connect(server.url) as client:
            lost = await newcomers.losses(client)
        seen.update(server.workers())
        assert server.stop() == 0
        wait_for(lambda: not still_alive(seen))
    finally:
        server.kill()
    chats.check_effects(folder, tally)
    check_the_files(server, folder, seconds=90 + 3 * kills)
    return dict(tally) | {kind: len(each) for kind, each in newcomers.acknowledged.items()}, lost


async def deploy_under_load(folder, deploys, workers=2):
    """Any request that fails raises. Return counts, and the longest wait for an idle session."""
    server, tally, waits = _server(folder, workers), collections.Counter(), []

    async def keep_asking(ask):
        for number in itertools.count():
            began = trio.current_time()
            await ask(f"idle {number % 40}")
            waits.append(trio.current_time() - began)
            await trio.sleep(0.01)

    async def disturb():
        async with (
            connect(server.url) as client,
            httpx2.AsyncClient(base_url=server.url, trust_env=False, timeout=60) as http,
            trio.open_nursery() as nursery,
        ):

            async def post(id):
                fact = {"subject": "http", "value": 1, "author": "me"}
                (await http.post(f"/v1/sessions/{id}/add_fact", json=fact)).raise_for_status()

            async def take_long():
                while True:
                    slow = {"input": "go", "agent": "plodder", "wait": True}
                    answer = await http.post("/v1/sessions/plodding/execute", json=slow)
                    tally[f"slow tool {answer.raise_for_status().json()['result']['text']}"] += 1

            nursery.start_soon(take_long)
            nursery.start_soon(keep_asking, post)
            nursery.start_soon(
                keep_asking, lambda id: client.session(id).add_fact("socket", 1, author="me")
            )
            for _ in range(deploys):
                await trio.sleep(1.5)
                await trio.to_thread.run_sync(server.deploy)
            await trio.to_thread.run_sync(wait_for, lambda: len(server.workers()) == workers)
            nursery.cancel_scope.cancel()

    server.start()
    try:
        await under_every_load(server, folder, disturb, tally)()
        assert server.stop() == 0
    finally:
        server.kill()
    chats.check_effects(folder, tally)
    return dict(tally) | {"requests to idle sessions": len(waits)}, max(waits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["kills", "deploys"])
    parser.add_argument("count", type=int)
    options, scratch = parser.parse_args(), Path(tempfile.mkdtemp())
    print(f"Working in {scratch}, which is kept if anything fails.", file=sys.stderr)
    if options.kind == "kills":
        counts, lost = trio.run(kill_workers, scratch, options.count)
        print(counts, f"{len(lost)} acknowledged writes were lost.", *lost[:10], sep="\n")
    else:
        counts, longest = trio.run(deploy_under_load, scratch, options.count)
        print(counts, f"The longest wait for an idle session was {longest:.2f} s.", sep="\n")
        lost = [name for name in counts if name.endswith("unknown")]
    if not lost:
        shutil.rmtree(scratch)
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
