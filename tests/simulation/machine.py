"""The simulated machine: a disk that is slow, fails and fills up, and a clock that jumps."""

import collections
import math

import trio
from msgspec.structs import replace

from cellkeep import StorageError
from cellkeep.actors.runtime.node.storage_threads import StorageThreads
from cellkeep.actors.runtime.platform import Platform
from cellkeep.actors.runtime.session.mailbox import Answer
from cellkeep.actors.runtime.session.method_thread import AbandonedError
from cellkeep.actors.testing.platform import VirtualPlatform
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec

FAULTS = ["crash before", "crash after", "commit fails", "commit lands and fails"]


class Machine(VirtualPlatform):
    def __init__(self, seed, dice, checker, features, start):
        super().__init__(seed)
        self.dice, self.checker = dice, checker
        self.fault_rate = dice.choice([0.02, 0.1]) if "crashes" in features else 0
        self.slowness = dice.choice([0.01, 0.3, 1])
        self.full_until, checker.has_middleware = 0, "middleware" in features
        self.faults = collections.Counter()
        self.jump(start - self.now())
        self.takes_short_cuts = dice.random() < 0.5
        self._storage_threads = StorageThreads(self.in_place_of_a_thread)

    def draw_fault(self, kinds):
        return (
            self.dice.choice(kinds)
            if self.dice.random() < self.fault_rate and self.is_up()
            else None
        )

    def jump(self, seconds):
        self._offset += seconds

    async def in_storage_thread(self, function, *arguments):
        if self.dice.random() < 0.7:  # A thread can also be done before the loop runs again.
            await trio.sleep(self.dice.random() * self.slowness)
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            return function(*arguments)
        finally:
            await trio.sleep(self.dice.random() * self.slowness)

    async def in_a_group(self, function, grouping):
        def unless_crashed():
            if trio.current_effective_deadline() == -math.inf:
                raise AbandonedError  # An earlier job of its group has crashed the process.
            return function()

        if not self.takes_short_cuts:
            return await self.in_storage_thread(function)
        await self.wait_for_company()
        try:
            return await Platform.in_a_group(self, unless_crashed, grouping)
        except AbandonedError:
            await trio.lowlevel.checkpoint()
            raise

    async def start_method(self, function, is_likely_quick, alone):
        async def give_later():
            await trio.sleep(self.dice.random() * self.slowness)
            try:
                later.give(await answer.outcome())
            except Exception as error:
                later.give(error)

        if self.takes_short_cuts:
            await self.wait_for_company()
        # Whether the session's methods were quick depends on real time.
        answer, later = await Platform.start_method(self, function, True, alone), Answer()
        if self.takes_short_cuts and self.dice.random() < 0.7:
            return answer
        trio.lowlevel.spawn_system_task(give_later)
        return later

    async def wait_for_company(self):
        """Work falls due on a grid of times, so that groups form."""
        if self.dice.random() < 0.7:
            await trio.sleep_until((trio.current_time() // self.slowness + 1) * self.slowness)

    def in_place_of_a_thread(self, work, _):
        group, before = work.args[0], self.faults["jobs in groups"]
        self.faults["jobs in groups"] = before + len(group.waiting) * (group.size > 1)
        work()

    def may_commit_on_the_loop(self, session_id):
        may = super().may_commit_on_the_loop(session_id)
        self.faults["commits on the loop"] += may
        return may

    def newest_note(self, db):
        if self.checker.has_middleware:
            return db.execute("SELECT body, max(position) FROM _ck_notes").fetchone()[0]
        return None

    def check_the_view(self, file, batch):
        """Most commits carry the last view over, in place of reading it."""
        # Rows of usage are in no order, once the clock has gone back.
        view = replace(batch.view, usage=tuple(sorted(batch.view.usage)))
        tx = Transaction(file._db, file._env, 0, view.head, view.run, state=view.stored_state)
        fresh = file._view_of(tx, is_first=True)
        stale = [
            name for name in view.__struct_fields__ if getattr(fresh, name) != getattr(view, name)
        ]
        self.checker.require(not stale, "P5", f"the view's {stale} are stale")

    def landing_of(self, file, batch):
        """What tells the checker that the batch is durable."""
        self.check_the_view(file, batch)
        (first,) = file._db.execute("SELECT min(position) FROM _ck_messages").fetchone()
        head, events, notes = batch.view.head, codec.copy(batch.events), self.newest_note(file._db)
        return lambda: self.checker.landed(head.id, events, first or 0, head.trimmed_seq, notes)

    def commit(self, file, batch):
        head = batch.view.head
        if self.takes_short_cuts:
            for _ in range(10):  # A run is too short to earn trust at the real pace.
                self.note_commit(batch, 0)
            self._last_writers.append(self.dice.choice([head.id, head.id, "another"]))
        if trio.current_time() < self.full_until:
            self.faults["commits on a full disk"] += 1
            self.checker.met(head.id, "full disk")
            raise StorageError("Injected.", cause="disk_full", retryable=True)
        fault = self.draw_fault(FAULTS)
        self.faults[fault or "commits without a fault"] += 1
        if fault not in ("crash before", "commit fails"):
            landed = self.landing_of(file, batch)
            file.commit(batch)
            landed()
        if fault:
            self.checker.met(head.id, "crashes")
        if fault in ("crash before", "crash after"):
            self.halt()
            raise AbandonedError  # A short cut has no checkpoint at which the actor would stop.
        if fault:
            raise StorageError("Injected.", cause="injected", retryable=True)
