"""The real runtime and real SQL, under random clients and faults, on a virtual clock."""

import gc
import itertools
import logging
import math
import random
import signal
import tempfile
import traceback
from pathlib import Path

import trio

from cellkeep import testing
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import describe
from tests.simulation import mix
from tests.simulation.backups import Backups
from tests.simulation.cast import Cast
from tests.simulation.checker import Checker
from tests.simulation.clients import SESSIONS, Clients
from tests.simulation.fleet import Fleet
from tests.simulation.machine import Machine

SCRATCH = "/dev/shm" if Path("/dev/shm").is_dir() else None
DAY = 86400


class World:
    def __init__(self, seed, path, without):
        self.path, self.dice, self.checker = path, random.Random(seed), Checker(path)
        topology = mix.topology_of(seed, without)
        # A cluster has no folder to back up.
        features = mix.draw_features(self.dice, [*without, *["backups"] * (topology == "cluster")])
        self.limits = mix.draw_limits(self.dice, features)
        start = mix.draw_start(self.dice, features)
        self.machine = Machine(seed, self.dice, self.checker, features, start)
        self.machine.takes_short_cuts &= topology == "alone"  # They would mix processes' jobs.
        self.fleet = Fleet(topology, path, self.machine, self.limits, [self.checker.loop])
        self.cast = Cast(self.dice, self.checker, features)
        self.views = [self.checker.new_view(session_id) for session_id in SESSIONS]
        self.backups = None
        if "backups" in features:
            # Its own dice, since how many files it moves depends on their bytes.
            self.backups = Backups(
                path, random.Random(seed), self.checker, self.machine.faults, self.machine.now
            )
        damaged = Folder(path).session_path("damaged")
        damaged.parent.mkdir(parents=True)
        damaged.write_bytes(b"damaged")

    async def play(self):
        self.fleet.code = self.cast.code()
        self.checker.loop.tracing = self.dice.choice(["off", "content"])
        async with self.fleet.running() as self.runtime:
            self.clients = Clients(self.runtime, self.fleet, self.cast)
            with trio.move_on_after(2 * DAY) as scope:
                self.checker.on_problem = scope.cancel
                await self.storm()
                await self.come_to_rest()
                await self.finish_every_turn()
                await self.talk_to_everyone()
                if self.limits.keep_days:
                    await self.grow_old()
                if self.backups:
                    self.backups.take_the_last()
            self.checker.require(not scope.cancelled_caught, "progress", "a request never returned")

    async def storm(self):
        async with trio.open_nursery() as watchers:
            for view in self.views:
                watchers.start_soon(self.clients.watch, view)
                await self.clients.begin(view.session_id)
            async with trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(self.clients.act, 6)
                if self.fleet.others:
                    nursery.start_soon(self.disturb_the_fleet)
                if self.backups:
                    nursery.start_soon(self.backups.take_some)
            watchers.cancel_scope.cancel()

    async def disturb_the_fleet(self):
        for _ in range(4):
            await trio.sleep(self.dice.choice([0.5, 2, 6]))
            await self.fleet.disturb()

    async def come_to_rest(self):
        """The faults stop and nobody asks for anything, yet only a person may still be awaited."""
        self.machine.fault_rate = self.machine.full_until = 0
        self.machine.longest_sleep = math.inf
        for session_id in self.checker.with_repeating_alarms():
            await self.insist(self.runtime.session(session_id).cancel_alarm, "repeats")
        self.clients.install(None)
        await self.fleet.calm_down()
        await trio.sleep(30)
        self.cast.is_calm = True
        await trio.sleep(2000)
        self.checker.check_files()
        await self.checker.loop.check_lists(self.runtime)

    async def insist(self, operation, *arguments):
        while True:
            with self.clients.expected_errors():
                return await operation(*arguments)
            await trio.sleep(1)

    async def finish_every_turn(self):
        for _ in range(40):
            for session_id in (waiting := self.checker.waiting_for_callers()):
                with self.clients.expected_errors():
                    await self.clients.answer(session := self.runtime.session(session_id))
                    if self.checker.logs[session_id].waits.needs_a_signal():
                        await self.clients.signal(session, "go")
            if not waiting:
                break
            await trio.sleep(1000)
        self.checker.check_progress()
        results = {}
        for session in map(self.runtime.session, self.checker.living()):
            runs = (await session.runs(limit=999)).runs
            for turn_id in sorted({run.turn_id for run in runs}):
                result = (await session.read_turn(turn_id)).result
                results[session.id, turn_id] = codec.copy(result)
                if session.id in SESSIONS and is_unbroken(runs, turn_id):
                    await self.check_trace(session, result)
            await self.checker.check_failed_turns(session)
        self.checker.spending.check(results)
        await self.checker.spending.check_reports(self.runtime)

    async def check_trace(self, session, result):
        """The inspector's account of a turn agrees with the turn's result."""
        trace = await session._calls.call(session.id, "_trace", {"turn_id": result.turn_id})
        spans, turn = trace["spans"], trace["turn"]
        is_over = result.status not in ("running", "suspended")
        self.checker.require(
            len({span.id for span in spans}) == len(spans)
            and (turn.status, turn.usage) == (result.status, result.total_usage)
            and not (is_over and any(span.ended_at is None for span in spans)),
            "progress",
            f"the trace of {result} is {trace}",
        )

    async def talk_to_everyone(self):
        for session_id in self.checker.living():
            await self.talk_to(session_id)
        await trio.sleep(100)
        self.checker.check_files()
        for view in self.views:
            page = await self.runtime.session(view.session_id).read_events(view.cursor, limit=9999)
            for event in page.events:
                view.see(codec.copy(event), page.cursor)
            view.check_saw_everything()

    async def talk_to(self, session_id):
        result = await (await self.runtime.session(session_id).execute("plain")).result()
        self.checker.require(
            result.text == f"<{session_id}>", "progress", f"a plain message gave {result}"
        )

    async def grow_old(self):
        await trio.sleep(0.6 * DAY)
        await self.talk_to("a")
        await trio.sleep(0.6 * DAY)
        self.checker.check_only_file_is("a")


def is_unbroken(runs, turn_id):
    """A turn that was set aside has a trace for each stretch."""
    return [id for id, _ in itertools.groupby(run.turn_id for run in runs)].count(turn_id) == 1


async def _play(seed, path, without):
    world = World(seed, path, without)
    await world.play()
    world.checker.raise_problems()
    checker = world.checker
    return checker.fingerprint(), world.machine.faults + checker.tally(), checker.pairs()


def simulate(seed, without=()):
    """Raise if a promise is broken. Otherwise return a hash of all that happened, and counts."""
    # trio shuffles its tasks on purpose; these are the hooks that its own pytest plugin uses.
    scheduler = trio._core._run
    before, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = (
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING,
        True,
    )
    scheduler._r.seed(seed)
    gc.disable()  # The runtime keeps weak references, so a collection's moment would matter.
    try:
        with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
            return testing.run(_play, seed, Path(folder, "data"), without)
    finally:
        gc.enable()
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before


# These two are not in `__main__`, where a worker that was not forked could not find them.
def prepare_worker():
    logging.disable()
    gc.freeze()  # Otherwise every collection walks all that was imported.
    signal.signal(signal.SIGVTALRM, _give_up)


def _give_up(*_):
    signal.setitimer(signal.ITIMER_VIRTUAL, 1)  # In case this is swallowed.
    raise TimeoutError("It never ends.")


def attempt(without, seed):
    signal.setitimer(signal.ITIMER_VIRTUAL, 60)
    try:
        return seed, simulate(seed, without), None
    except Exception as error:
        return seed, None, (describe(error), traceback.format_exc())
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
