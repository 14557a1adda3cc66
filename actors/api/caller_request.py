"""One caller's request of one session, on its way to the actor."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.rules.runs.fence import fence
from cellkeep.store_sqlite.transaction import Caller, Transaction
from cellkeep.store_sqlite.values.errors import OverloadedError

R = TypeVar("R")


class Call(msgspec.Struct, frozen=True):
    kernel: Kernel
    session_id: str
    caller: Caller
    is_small: bool = False

    async def read(self, rule: Callable[[Transaction], R], lane: Lane = Lane.REQUEST) -> R:
        # A socket must read where its stream stands before it can carry a stop.
        is_urgent = lane is Lane.UNBOUNDED
        return await self.kernel.ask(
            self.session_id,
            lambda tx: tx.only_read(rule),
            lane,
            is_urgent=is_urgent,
            is_small=self.is_small,
        )

    async def write(self, rule: Callable[[Transaction], R], lane: Lane = Lane.REQUEST) -> R:
        is_stop = lane is Lane.STOP
        if self.kernel.is_draining and not is_stop and self.caller.run_id is None:
            raise OverloadedError("The server is shutting down. Try again.", cause="shutting_down")

        def as_caller(tx: Transaction) -> R:
            if tx.head.deleting and not (lane.deletes or lane is Lane.DELIVERY):
                raise OverloadedError("The session is being deleted. Try again.", cause="deleting")
            if self.caller.run_session == self.session_id:
                fence(tx.run, self.caller.run_id or "")
            tx.caller = self.caller
            if self.caller.is_trying_out:
                return tx.try_out(rule)
            is_an_exchange = self.caller.run_session not in (None, self.session_id)
            return tx.for_another_session(rule) if is_an_exchange else rule(tx)

        return await self.kernel.ask(
            self.session_id, as_caller, lane, is_urgent=is_stop, is_small=self.is_small
        )
