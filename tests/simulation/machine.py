"""The simulated machine: a disk that is slow, fails and fills up, and a clock that jumps."""

import collections

import trio

from cellkeep import StorageError
from cellkeep.actors.runtime.platform import result_or_error
from cellkeep.actors.runtime.session.mailbox import Answer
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

    def start_method(self, function, is_likely_quick):
        async def give_later():
            await trio.sleep(self.dice.random() * self.slowness)
            answer.give(outcome)

        answer, outcome = Answer(), result_or_error(function)
        trio.lowlevel.spawn_system_task(give_later)
        return answer

    def newest_note(self, db):
        if self.checker.has_middleware:
            return db.execute("SELECT body, max(position) FROM _ck_notes").fetchone()[0]
        return None

    def check_the_view(self, file, batch):
        """Most commits carry the last view over, in place of reading it."""
        view = batch.view
        tx = Transaction(file._db, file._env, 0, view.head, view.run, state=view.stored_state)
        fresh = file._view_of(tx, is_first=True)
        stale = [
            name for name in view.__struct_fields__ if getattr(fresh, name) != getattr(view, name)
        ]
        self.checker.require(not stale, "P5", f"the view's {stale} are stale")

    def commit(self, file, batch):
        head = batch.view.head
        if trio.current_time() < self.full_until:
            self.faults["commits on a full disk"] += 1
            self.checker.met(head.id, "full disk")
            raise StorageError("Injected.", cause="disk_full", retryable=True)
        fault = self.dice.choice(FAULTS) if self.dice.random() < self.fault_rate else None
        self.faults[fault or "commits without a fault"] += 1
        if fault not in ("crash before", "commit fails"):
            self.check_the_view(file, batch)
            (first,) = file._db.execute("SELECT min(position) FROM _ck_messages").fetchone()
            notes = self.newest_note(file._db)
            file.commit(batch)
            self.checker.landed(
                head.id, codec.copy(batch.events), first or 0, head.trimmed_seq, notes
            )
        if fault:
            self.checker.met(head.id, "crashes")
        if fault in ("crash before", "crash after"):
            self.halt()
        elif fault:
            raise StorageError("Injected.", cause="injected", retryable=True)
