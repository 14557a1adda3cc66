"""Delivers a session's outbox. It waits for other actors so that the actor never has to."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import trio

from cellkeep.actors import logs
from cellkeep.actors.runtime.mailbox import Lane
from cellkeep.store_sqlite.errors import CellkeepError, describe
from cellkeep.store_sqlite.rules import letters, outbox
from cellkeep.store_sqlite.stored import Letter
from cellkeep.store_sqlite.transaction import Transaction

if TYPE_CHECKING:
    from cellkeep.actors.runtime.actor import Actor


class Courier:
    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._scope: trio.CancelScope | None = None

    @property
    def busy(self) -> bool:
        return self._scope is not None

    def start(self) -> None:
        if self._scope is None and not self._actor.closing:
            self._scope = trio.CancelScope()
            self._actor.host.start_work(self._deliver_all, self._scope)

    def cancel(self) -> None:
        if self._scope is not None:
            self._scope.cancel()
            self._scope = None

    async def _deliver_all(self, scope: trio.CancelScope) -> None:
        actor = self._actor
        with scope:
            undelivered: list[Exception] = []
            while actor.view.owes_letters and not undelivered:
                try:
                    waiting = await actor.post(outbox.first_letters).outcome()
                except CellkeepError as error:
                    undelivered.append(error)
                    break
                async with trio.open_nursery() as nursery:
                    for number, letter in waiting:
                        nursery.start_soon(self._deliver, number, letter, undelivered)
            if undelivered:
                # Give up the actor's place meanwhile: the recipient may be waiting for one.
                logs.about(actor.session_id).warning("A letter must wait: %s", undelivered[0])
                actor.host.scheduler.retry(actor.session_id)
                actor.release_deleters()
        if self._scope is scope:
            self._scope = None
            actor.nudge()

    async def _deliver(self, number: int, letter: Letter, undelivered: list[Exception]) -> None:
        lane = Lane.DELETE if letter.kind == "delete" else Lane.OWN
        refusal = None
        try:
            await self._actor.host.ask(
                letter.to, functools.partial(letters.receive, letter=letter), lane
            )
        except Exception as error:
            if getattr(error, "retryable", False):
                undelivered.append(error)
                return
            refusal = describe(error)

        def settle(tx: Transaction) -> None:
            outbox.acknowledge(tx, number)
            if refusal is not None:
                letters.bounce(tx, letter, refusal)

        try:
            await self._actor.post(settle).outcome()
        except Exception as error:
            undelivered.append(error)
