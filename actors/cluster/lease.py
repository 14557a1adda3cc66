"""A node's lease, which is its place on the roster. Only the store's clock says when it ends."""

import math

import trio

from cellkeep.actors.cluster.store import SLOTS, Store
from cellkeep.actors.logs import log
from cellkeep.actors.runtime.ownership.members import ExpelledError, Member, check_all_speak_alike
from cellkeep.store_sqlite.values.errors import StorageError

# The node stops trusting its lease this much sooner, in case its clock runs slow.
_MARGIN_SECONDS = 0.5
# After an outage that may have hit all nodes, the others get so long to come back too.
_SECONDS_OF_AMNESTY = 3.0


class Lease:
    """A `Roster`."""

    slot_count = SLOTS

    def __init__(self, store: Store) -> None:
        self._store = store
        self.seconds_between_rounds = store.lease_seconds / 10
        self.member_id = ""
        self.imports = 0
        self.sure_until = -math.inf
        self._may_expel_at = -math.inf
        self._is_failing = False

    @property
    def doubt(self) -> str | None:
        if trio.current_time() < self.sure_until:
            return None
        return "This node cannot reach the cluster's database. Try again shortly."

    async def join(self, me: Member) -> list[Member]:
        self.member_id, self.sure_until = me.id, -math.inf
        roll = await self._store.update(None, joins=False, may_expel=False)
        check_all_speak_alike(each for each in roll.members if roll.seconds_left[each.id] > 0)
        return await self._renew(me, joins=True)

    async def update(self, me: Member) -> list[Member]:
        if self.doubt is not None:
            self._may_expel_at = trio.current_time() + _SECONDS_OF_AMNESTY
        return await self._renew(me, joins=False)

    async def _renew(self, me: Member, *, joins: bool) -> list[Member]:
        began = trio.current_time()
        try:
            roll = await self._store.update(me, joins=joins, may_expel=began > self._may_expel_at)
        except ExpelledError:
            self.sure_until = -math.inf
            raise
        except StorageError as error:
            if not self._is_failing:
                log.error("This node cannot renew its lease. %s", error.details.get("why", error))
            self._is_failing = True
            raise
        if self._is_failing:
            log.warning("This node has renewed its lease again.")
        self.sure_until, self._is_failing = (
            began + self._store.lease_seconds - _MARGIN_SECONDS,
            False,
        )
        self.imports = roll.imports
        return roll.members

    async def say_goodbye(self) -> None:
        self.sure_until = -math.inf
        await self._store.leave(self.member_id)

    def leave(self) -> None:
        self.sure_until = -math.inf
