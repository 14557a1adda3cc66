"""A cluster's store in memory, over a network that delays and loses what it carries.

It keeps the rules of the functions in Postgres, and refuses what they refuse.
"""

import collections
import math

import trio
from msgspec.structs import replace

from cellkeep.actors.cluster.storage import ClusterStorage
from cellkeep.actors.cluster.store import SLOTS, Roll, Stored, UnreachableError, Written
from cellkeep.actors.runtime.node import listing
from cellkeep.actors.runtime.ownership.members import ExpelledError
from cellkeep.store_sqlite.disk import cached_file
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index_entries import Summary
from cellkeep.store_sqlite.disk.usage_sums import UsageSums
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.store_sqlite.values.session_ids import LEDGER_PREFIX, family_of, slot_of

FAULTS = ["crash before", "crash after", "request lost", "answer lost", "late", "refused"]


class Database:
    """The checker reads the files that it writes out at `path`."""

    def __init__(self, path, machine):
        self.folder, self.machine, self.lease_seconds = Folder(path), machine, 5.0
        self.members, self.expiries, self.batches, self.terms = {}, {}, {}, 0
        self.sessions, self.summaries, self.parts = {}, {}, {}
        self.used_ids, self.cut_until = collections.defaultdict(list), collections.Counter()

    def cut_off(self, nodes, seconds):
        for node in nodes:
            self.cut_until[node] = trio.current_time() + seconds

    def calm_down(self):
        """Every node is dead. The next has a lease that spares it renewals through long sleeps."""
        self.cut_until.clear()
        self.lease_seconds = 100_000.0
        for id in list(self.members):
            self.leave(id)

    def update(self, me, joins, may_expel):
        now = trio.current_time()
        if joins and me.id not in self.members:
            self.terms += 1
            self.members[me.id], self.expiries[me.id] = replace(me, term=self.terms), math.inf
        for id in list(self.members) if may_expel else ():
            if id != me.id and self.expiries[id] < now:
                self.machine.faults["cluster: leases that ran out"] += 1
                self.leave(id)
        if me is not None:
            known = self._member(me.id)
            taken = {s for each in self.members.values() if each is not known for s in each.slots}
            self.members[me.id] = replace(me, term=known.term, slots=me.slots - taken)
            self.expiries[me.id] = now + self.lease_seconds
        return Roll(
            list(self.members.values()), {i: self.expiries[i] - now for i in self.members}, 0
        )

    def _member(self, id):
        if id not in self.members:
            raise ExpelledError
        return self.members[id]

    def leave(self, id):
        self.members.pop(id, None)
        self.parts = {key: part for key, part in self.parts.items() if part[1] != id}

    def write(self, member_id, lane, number, changes):
        member = self._member(member_id)
        last, refused = self.batches.get((member_id, lane), (0, []))
        if number <= last:
            self.machine.faults["cluster: batches that came again"] += 1
            return Written(refused)
        kept = {family for each in self.members.values() for family in each.kept}
        for change, _ in changes:
            family = family_of(change.id)
            is_its_own = slot_of(family, SLOTS) in member.slots and family not in kept
            is_owner = is_its_own or family in member.kept
            self.machine.checker.require(
                is_owner or not change.id, "P1", f"a stranger wrote to {change.id}"
            )
        refused = [change.id for change, landed in changes if not self._apply(change, landed)]
        self.batches[member_id, lane] = number, refused
        return Written(refused)

    def _apply(self, change, landed):
        id, path = change.id, self.folder.session_path(change.id)
        version, log = self.sessions.get(id, (0, []))
        if change.version not in (None, version):
            return False
        for key in [key for key in self.parts if key[0] == id]:
            if change.kind == "delete" or (change.kept is not None and key[1] not in change.kept):
                del self.parts[key]
            elif key[1] in change.uploaded:
                self.parts[key] = self.parts[key][0], None
        if change.kind == "delete":
            self.sessions.pop(id, None)
            self.summaries.pop(id, None)
            self.used_ids[id] += [change.body] * bool(change.body)
            cached_file.discard(path)
        elif change.kind != "sweep":
            self.sessions[id] = version + 1, (log := [*log * (change.kind == "log"), change.body])
            known = self.summaries[id] if version else Summary(change.entry, [])
            self.summaries[id] = Summary(
                change.entry,
                list(known.pending if change.pending is None else change.pending),
                known.failures if change.failures is None else change.failures,
                tuple({row[:2]: row for row in (*known.usage, *change.usage)}.values()),
            )
            cached_file.rebuild(path, log)
            landed()
        return True

    def load(self, id):
        version, log = self.sessions.get(id, (0, []))
        return Stored(version, log, any(key[0] == id for key in self.parts), self.used_ids[id][:])

    def upload(self, member_id, id, hash, part, data):
        self._member(member_id)
        _, uploader = self.parts.get((id, hash, part), (None, member_id))
        self.parts[id, hash, part] = data, uploader and member_id

    def entries(self):
        return [summary.entry for summary in self.summaries.values()]

    # With these, it stands in for an index that has no rows.
    page = pending = failures = lambda *_: []

    def count_pending(self, *_):
        return 0

    def usage(self, *_):
        return UsageSums()


class Connection:
    """One node's `Store`."""

    label = "simulated"

    def __init__(self, database, node):
        self._database, self._node, self._machine = database, node, database.machine
        # By session: what tells the checker that the commit under way has landed.
        self.landings, self._sent = {}, {}

    @property
    def lease_seconds(self):
        return self._database.lease_seconds

    async def _ask(self, function, *arguments):
        await trio.sleep(self._machine.dice.random() * min(0.1, self._machine.slowness))
        if trio.current_time() < self._database.cut_until[self._node]:
            await trio.sleep(1)
            raise _unreachable()
        try:
            return function(*arguments)
        finally:
            await trio.sleep(0.001)

    async def open(self, *, may_create):
        pass

    def close(self):
        pass

    async def update(self, me, *, joins, may_expel):
        while joins or me is None:  # A process that cannot join is started again.
            try:
                return await self._ask(self._database.update, me, joins, may_expel)
            except UnreachableError:
                pass
        return await self._ask(self._database.update, me, joins, may_expel)

    async def leave(self, member_id):
        await self._ask(self._database.leave, member_id)

    async def write(self, member_id, lane, number, changes):
        machine, database = self._machine, self._database
        for change in changes:
            if id(change) not in self._sent:
                self._sent[id(change)] = change, self.landings.pop(change.id, lambda: None)
        batch = member_id, lane, number, [self._sent[id(change)] for change in changes]
        fault = machine.draw_fault(FAULTS)
        changes = [change for change in changes if change.id]
        fault = "refused" if trio.current_time() < machine.full_until and changes else fault
        machine.faults[f"cluster: {fault or 'batches without a fault'}"] += 1
        for change in changes if fault else ():
            machine.checker.met(change.id, "crashes")
        if fault == "late":
            trio.lowlevel.spawn_system_task(self._land_late, machine.dice.choice([1, 7, 20]), batch)
        elif fault in (None, "crash after", "answer lost"):
            written = await self._ask(database.write, *batch)
        if fault in ("crash before", "crash after") or (fault == "late" and number % 2):
            machine.halt()
        await trio.lowlevel.checkpoint()
        if fault == "refused":
            raise StorageError("Injected.", cause="injected")
        if fault:
            raise _unreachable()
        return written

    async def _land_late(self, seconds, batch):
        await trio.sleep(seconds)
        try:
            self._database.write(*batch)
        except ExpelledError:
            self._machine.faults["cluster: writes that the fence kept out"] += 1

    async def upload(self, *arguments):
        await self._ask(self._database.upload, *arguments)

    async def load(self, id):
        return await self._ask(self._database.load, id)

    async def artifact_part(self, *key):
        return await self._ask(lambda: self._database.parts.get(key, [None])[0])

    async def waking(self, slots):
        entries = await self._ask(self._database.entries)
        due = [each for each in entries if each.wake_at is not None]
        return {each.id: each.wake_at for each in due if slot_of(each.id, SLOTS) in slots}

    async def listing(self, query):
        database = self._database
        return await self._ask(listing.read, database, database.folder, query, database.summaries)

    async def idle_since(self, time):
        entries = await self._ask(self._database.entries)
        idle = [each for each in entries if each.wake_at is None and each.status != "paused"]
        return [e.id for e in idle if e.updated_at < time and not e.id.startswith(LEDGER_PREFIX)]

    async def waiting_for_others(self, agents):
        return {}


class WatchedStorage(ClusterStorage):
    def __init__(self, home, member_id, database, node):
        self._connection, self._machine = Connection(database, node), database.machine
        cache_bytes = self._machine.dice.choice([1, 2**30])
        super().__init__(home, member_id, self._connection, self._machine, cache_bytes)

    async def open(self, file):
        await super().open(file)
        self._connection.landings.pop(file.view.head.id, None)

    async def commit(self, file, batch, is_alone):
        self._connection.landings[batch.view.head.id] = self._machine.landing_of(file, batch)
        await super().commit(file, batch, is_alone)


def _unreachable():
    return UnreachableError("Injected.", cause="cluster_unreachable", retryable=True)
