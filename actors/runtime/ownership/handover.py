"""Closing the families that a member has kept, each at a moment when that cuts nothing off."""

from collections.abc import Callable

import trio

from cellkeep.actors.runtime.node.pool import Pool
from cellkeep.actors.runtime.session.notifier import Notifier
from cellkeep.store_sqlite.values.session_ids import family_of

# A family that waits for its turn is still served, and one that is closing is not.
_CLOSING_AT_ONCE = 8
_POLL_SECONDS = 0.05


class Handover:
    """A family has one grace period to come to rest.

    After that its runs stop as soon as none of their tools is running, which may take one more.
    """

    def __init__(self, pool: Pool, grace: float, on_closed: Callable[[str], None]) -> None:
        self._pool, self._grace, self._on_closed = pool, grace, on_closed
        # When each was kept.
        self.kept: dict[str, float] = {}
        self.closing: set[str] = set()
        self._news = Notifier()

    def keep(self, families: set[str]) -> None:
        self.kept |= dict.fromkeys(sorted(families), trio.current_time())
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
        now, busy = trio.current_time(), set()
        for session_id in self._pool.at_work() if self.kept else ():
            if (since := self.kept.get(family := family_of(session_id))) is not None:
                if now > since + self._grace and (actor := self._pool.awake.get(session_id)):
                    actor.stop_between_tools()
                if now < since + 2 * self._grace:
                    busy.add(family)
        return [family for family in self.kept if not (family in busy or family in self.closing)]

    async def _finish(self, family: str, endings: list[trio.Event]) -> None:
        for ended in endings:
            await ended.wait()
        self.closing.discard(family)
        if self.kept.pop(family, None) is not None:
            self._on_closed(family)
        self._pool.rests.notify()
