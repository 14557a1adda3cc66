"""Closing the families that a member has kept, each at a moment when that cuts nothing off."""

import math
from collections.abc import Callable

import trio

from cellkeep.actors import logs
from cellkeep.actors.runtime.node.pool import Pool
from cellkeep.actors.runtime.session.notifier import Notifier
from cellkeep.store_sqlite.values.session_ids import family_of

# A family that waits for its turn is still served, and one that is closing is not.
_CLOSING_AT_ONCE = 8
_POLL_SECONDS = 0.05


class Handover:
    """A member that stays keeps a family for as long as it is at work.

    If the member leaves, the family has one grace period to come to rest. After that its runs stop
    as soon as none of their tools or steps is running, which may take one more.
    """

    def __init__(self, pool: Pool, grace: float, on_closed: Callable[[str], None]) -> None:
        self._pool, self._grace, self._on_closed = pool, grace, on_closed
        self.kept: dict[str, None] = {}
        self.leaving_since = math.inf
        self.closing: set[str] = set()
        self._news = Notifier()

    def keep(self, families: set[str]) -> None:
        self.kept |= dict.fromkeys(sorted(families))
        self._news.notify()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                for family in self._ready()[: _CLOSING_AT_ONCE - len(self.closing)]:
                    self.closing.add(family)
                    nursery.start_soon(self._finish, family, self._pool.close_families({family}))
                if not self.kept:
                    await self._news.wait()
                else:
                    with trio.move_on_after(_POLL_SECONDS):
                        await self._pool.rests.wait()

    def _ready(self) -> list[str]:
        waited, busy = trio.current_time() - self.leaving_since, set()
        for session_id in self._pool.at_work() if self.kept else ():
            if (family := family_of(session_id)) in self.kept and family not in self.closing:
                if waited > self._grace and (actor := self._pool.awake.get(session_id)):
                    actor.stop_between_tools()
                if waited < 2 * self._grace:
                    busy.add(family)
                elif len(self.closing) < _CLOSING_AT_ONCE:
                    logs.about(session_id).warning(
                        "The session must move, and its work is cut off as by a crash."
                        " For longer tools and steps, raise shutdown_grace_seconds."
                    )
        return [family for family in self.kept if not (family in busy or family in self.closing)]

    async def _finish(self, family: str, endings: list[trio.Event]) -> None:
        for ended in endings:
            await ended.wait()
        self.closing.discard(family)
        if family in self.kept:
            del self.kept[family]
            self._on_closed(family)
        self._pool.rests.notify()
