"""Taking commits to the store. All that wait share one round trip, and each lands exactly once.

A batch whose answer is lost is sent again under the same number, until its fate is known. Its
callers are told to stop waiting once the lease is in doubt, and it may still land after that.
"""

import collections
import contextlib

import msgspec
import trio

from cellkeep.actors.cluster.lease import Lease
from cellkeep.actors.cluster.store import LANES, Change, Store, UnreachableError
from cellkeep.actors.logs import log
from cellkeep.actors.runtime.ownership.members import ExpelledError
from cellkeep.actors.runtime.session.mailbox import Answer
from cellkeep.actors.runtime.session.notifier import Notifier
from cellkeep.store_sqlite.values.errors import StorageError

_LARGE_BYTES = 256 * 1024
_BATCH_BYTES = 2 * 1024 * 1024
_RETRY_SECONDS = 0.1
# After a refusal, this takes the batch's number, unless an earlier try has. It fits no session, so
# the answer says which of the two landed, however often it is asked for.
_VOID = Change(id="", kind="sweep", version=-1)


class _Write(msgspec.Struct, eq=False):
    member_id: str
    change: Change
    answer: Answer = msgspec.field(default_factory=Answer)


class Writer:
    def __init__(self, store: Store, lease: Lease) -> None:
        self._store, self._lease = store, lease
        self._queues = [collections.deque[_Write]() for _ in range(LANES)]
        self._arrivals = [Notifier() for _ in range(LANES)]
        # By session. Each has at most one.
        self.unsettled: dict[str, _Write] = {}

    async def write(self, member_id: str, change: Change) -> None:
        """`member_id` is who this node was when it read the session."""
        write = self.unsettled[change.id] = _Write(member_id, change)
        self._queues[lane := len(change.body) > _LARGE_BYTES].append(write)
        self._arrivals[lane].notify()
        await write.answer.outcome()

    async def until_settled(self, session_id: str) -> None:
        while session_id in self.unsettled:
            if self._lease.doubt is not None:
                raise self._doubt()
            await trio.sleep(_RETRY_SECONDS)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for lane in range(LANES):
                nursery.start_soon(self._run_lane, lane)
            while True:
                await trio.sleep_until(max(self._lease.sure_until, trio.current_time() + 0.1))
                for write in self.unsettled.values() if self._lease.doubt else ():
                    if not write.answer.is_given:
                        write.answer.give(self._doubt(outcome_unknown=True))

    def _doubt(self, **details: bool) -> StorageError:
        message = self._lease.doubt or ""
        if details:
            message += " The write may or may not have been kept."
        return StorageError(message, cause="cluster_unreachable", retryable=True, **details)

    async def _run_lane(self, lane: int) -> None:
        queue, number = self._queues[lane], 0
        while True:
            while not queue:
                await self._arrivals[lane].wait()
            await trio.lowlevel.checkpoint()  # For the rest of this round's commits.
            batch = [queue.popleft()]
            room = _BATCH_BYTES - len(batch[0].change.body)
            while queue and room > 0 and queue[0].member_id == batch[0].member_id:
                batch.append(queue.popleft())
                room -= len(batch[-1].change.body)
            refused = await self._send(batch, lane, number := number + 1)
            for write in batch:
                del self.unsettled[write.change.id]
                if not write.answer.is_given:
                    write.answer.give(refused.get(write.change.id))

    async def _send(self, batch: list[_Write], lane: int, number: int) -> dict[str, StorageError]:
        """Give the sessions whose changes have not landed, or may not have."""
        changes, member_id = [write.change for write in batch], batch[0].member_id
        ids, refusal = [change.id for change in changes], None
        with contextlib.suppress(ExpelledError):
            while member_id == self._lease.member_id:
                try:
                    sent = [_VOID] if refusal else changes
                    written = await self._store.write(member_id, lane, number, sent)
                except UnreachableError:
                    await trio.sleep(_RETRY_SECONDS)
                    continue
                except StorageError as error:
                    if refusal is None:
                        log.error("Postgres refused a write. %s", error.details.get("why", error))
                    else:
                        await trio.sleep(_RETRY_SECONDS)
                    refusal = StorageError(error.message, cause=error.cause, retryable=True)
                    continue
                if refusal is not None and _VOID.id in written.refused:
                    return dict.fromkeys(ids, refusal)
                return {
                    id: _lost("has changed in the cluster's database") for id in written.refused
                }
        return {id: _lost("has moved to another node", outcome_unknown=True) for id in ids}


def _lost(what: str, **details: bool) -> StorageError:
    return StorageError(
        f"The session {what}. Try again.", cause="fenced", retryable=True, **details
    )
