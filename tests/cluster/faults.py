"""Three nodes under every load, through one fault after another: `python -m tests.cluster.faults 300`."""

import argparse
import collections
import contextlib
import itertools
import random
import shutil
import signal
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import trio

from cellkeep import CellkeepError, connect
from cellkeep.actors.api.operations import find_operation
from cellkeep.transport.client.client import RemoteBackend
from tests.cluster import services
from tests.cluster.nodes import Node, Relay
from tests.faults import chats
from tests.faults.kills import APP, under_every_load
from tests.faults.newcomers import Newcomers
from tests.support.processes import succeeds

OPTIONS = "--log-level warning --limit idle_seconds=0.1 --limit recoveries=1000"
KINDS = ("kill", "freeze", "cut from postgres", "cut from peers", "skew", "postgres", "stop")
PAST_THE_LEASE = 6.5


def take_out_the_fence(database):
    """Both parts of it: a node's own row, and each session's version."""
    edits = {
        "cellkeep_write": [("IF NOT FOUND THEN RETURN NULL; END IF;", "IF NOT FOUND THEN PERFORM cellkeep_apply(changes, bodies); END IF;"),
                           ("'refused', last.refused", "'refused', ARRAY[]::text[]")],
        "cellkeep_apply": [("WHERE id = c.id AND version = c.version;", "WHERE id = c.id;"),
                           ("c.version + 1, substr", "(SELECT version FROM cellkeep_sessions WHERE id = c.id), substr")],
    }  # fmt: skip
    for name, changes in edits.items():
        ((text,),) = services.sql(database, "SELECT pg_get_functiondef(%s::regproc)", name)
        for guard, bug in changes:
            assert guard in text
            text = text.replace(guard, bug)
        services.sql(database, text)


@contextlib.contextmanager
def clients_that_try_again():
    """As a caller should, after a retryable error."""
    persist = RemoteBackend._persist

    async def insist(self, session_id, name, arguments):
        while True:
            try:
                return await persist(self, session_id, name, arguments)
            except CellkeepError as error:
                if not (error.retryable and find_operation(name).repeatable):
                    raise
            await trio.sleep(0.2)

    with mock.patch.object(RemoteBackend, "_persist", insist):
        yield


class Faults:
    def __init__(self, postgres, nodes, dice):
        self._postgres, self._nodes, self._dice = postgres, nodes, dice

    async def inflict(self, kind):
        node, in_thread = self._dice.choice(self._nodes), trio.to_thread.run_sync
        seconds = self._dice.choice([1, PAST_THE_LEASE, PAST_THE_LEASE])
        if kind in ("kill", "skew", "stop"):
            await in_thread(node.stop if kind == "stop" else node.kill)
            shutil.rmtree(node.data)
            if kind == "skew":
                node.env["CLOCK_SKEW"] = str(self._dice.choice([-3600, -7, 7, 3600]))
            await in_thread(node.start)
            await trio.sleep(0 if kind == "stop" else 4)
        elif kind == "freeze":
            node.process.send_signal(signal.SIGSTOP)
            await trio.sleep(PAST_THE_LEASE)
            node.process.send_signal(signal.SIGCONT)
        elif kind == "postgres":
            await in_thread(self._postgres.stop)
            await trio.sleep(seconds - 1)
            await in_thread(self._postgres.start)
        else:
            (relay := node.to_postgres if kind == "cut from postgres" else node.from_peers).cut()
            await trio.sleep(seconds)
            relay.mend()


async def through_faults(folder, kinds, *, has_a_fence=True):
    """Return what was counted, and the acknowledged writes that were lost."""
    dice, newcomers, numbers = random.Random(0), Newcomers(), itertools.count()
    tally = collections.Counter(kinds)
    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(services.postgres_server())
        nodes = [Node(APP, folder, name, postgres.url, *OPTIONS.split()) for name in "abc"]
        for node in nodes:
            stack.callback(node.close)
            node.start()
        if not has_a_fence:
            take_out_the_fence(postgres.url)
        stack.callback((balancer := Relay(lambda: dice.choice(nodes).port)).close)
        front = types.SimpleNamespace(url=f"http://127.0.0.1:{balancer.port}")
        stack.enter_context(clients_that_try_again())

        async def disturb():
            async with connect(front.url) as client, trio.open_nursery() as nursery:
                for _ in range(2):
                    nursery.start_soon(newcomers.arrive, client, dice, numbers, 0.1)
                for done, kind in enumerate(kinds, 1):
                    await trio.sleep(dice.uniform(0.5, 1.5))
                    await Faults(postgres, nodes, dice).inflict(kind)
                    if done % 25 == 0:
                        print(f"{done} of {len(kinds)}", file=sys.stderr)
                nursery.cancel_scope.cancel()
            # An alarm that was set by a fast clock is not due until the others catch up with it.
            if "skew" in kinds:
                for node in nodes:
                    node.env["CLOCK_SKEW"] = "3610"
                    await trio.to_thread.run_sync(node.stop)
                    await trio.to_thread.run_sync(node.start)

        await under_every_load(front, folder, disturb, tally)()
        async with connect(front.url) as client:
            lost = await newcomers.losses(client)
        chats.check_effects(folder, tally)
        succeeds("verify", "--cluster", postgres.url, seconds=90 + 3 * len(kinds))
    return dict(tally) | {kind: len(each) for kind, each in newcomers.acknowledged.items()}, lost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", type=int)
    parser.add_argument("--no-fence", action="store_true", help="it must then fail")
    options, scratch = parser.parse_args(), Path(tempfile.mkdtemp())
    print(f"Working in {scratch}, which is kept if anything fails.", file=sys.stderr)
    kinds = list(itertools.islice(itertools.cycle(KINDS), options.faults))
    random.Random(options.faults).shuffle(kinds)
    counts, lost = trio.run(
        lambda: through_faults(scratch, kinds, has_a_fence=not options.no_fence)
    )
    print(counts, f"{len(lost)} acknowledged writes were lost.", *lost[:10], sep="\n")
    if not lost:
        shutil.rmtree(scratch)
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
