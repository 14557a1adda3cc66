"""Running `on_input` middleware for a rule, which cannot await.

A caller's rule stops where it needs the middleware, and is asked again with the result, so the
session serves others meanwhile. A method or a tool cannot be run again, so its thread waits.
"""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import attrs
import trio

from cellkeep.actors.runtime.node.run_resources import Services
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import OverloadedError
from cellkeep.store_sqlite.values.stored import NewInput, Screened

R = TypeVar("R")
Rule = Callable[[Transaction], R]
Screen = Callable[[NewInput], Awaitable[Screened]]


class _NotScreenedError(Exception):
    def __init__(self, given: NewInput) -> None:
        self.given = given


class Screener:
    def __init__(
        self, screens: Mapping[str, Screen], platform: Platform, services: Services, most: int
    ) -> None:
        self.agents = frozenset(screens)
        self._screens = screens
        self._platform = platform
        self._services = services
        self._most_waiting = most

    def start(self) -> None:
        self._token = trio.lowlevel.current_trio_token()

    async def ask(
        self, session_id: str, rule: Rule[R], ask: Callable[[Rule[R]], Awaitable[R]]
    ) -> R:
        """Have `ask` apply a rule that may store input. Inputs keep the order that they came in."""
        if not self._screens:
            return await ask(rule)
        in_order = self._services.limiter(("inputs", session_id), 1)
        if in_order.statistics().tasks_waiting >= self._most_waiting:
            raise OverloadedError(
                "Too many inputs wait for this session's middleware. Try again.",
                cause="mailbox_full",
            )
        # The rule's agent may differ the second time, if the session has moved to another.
        screened: dict[str, Screened] = {}

        def look_up(given: NewInput) -> Screened:
            if given.agent not in screened:
                raise _NotScreenedError(given)
            return screened[given.agent]

        def with_screen(tx: Transaction) -> R:
            tx.screen = look_up
            return rule(tx)

        async with in_order:
            while True:
                try:
                    return await ask(with_screen)
                except _NotScreenedError as stopped:
                    given = stopped.given
                screened[given.agent] = await self.screen(given)

    async def screen(self, given: NewInput) -> Screened:
        return await self._screens[given.agent](given)

    def from_thread(self, given: NewInput) -> Screened:
        screen = functools.partial(self.screen, attrs.evolve(given, holds_its_session=True))
        return self._platform.wait_from_thread(screen, self._token)
