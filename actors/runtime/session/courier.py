"""Delivering a session's outbox to other sessions.

An actor never waits for another. What it owes one is a *letter*, stored in the commit that causes
it. The courier has the recipient apply the letter, and then removes it from the outbox.
"""

import functools
import math

import trio

from cellkeep.actors.runtime.interfaces import Neighbours, OwnActor
from cellkeep.actors.runtime.node.dependencies import Surroundings
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.rules.delivery import outbox, sends, sub_agents
from cellkeep.store_sqlite.rules.delivery.outbox import Bundle
from cellkeep.store_sqlite.rules.delivery.sends import Received
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import CellkeepError, OverloadedError, describe
from cellkeep.store_sqlite.values.records import failure_of

# Each recipient is woken, and hundreds at once would crowd out all other work.
_RECIPIENTS_AT_ONCE = 2
# After this long, a slow recipient no longer counts as one of those.
_PATIENCE_SECONDS = 1.0


class Courier:
    def __init__(self, around: Surroundings, neighbours: Neighbours) -> None:
        self._around = around
        self._neighbours = neighbours
        self._round: _Round | None = None

    @property
    def is_busy(self) -> bool:
        return self._round is not None

    def start(self, actor: OwnActor) -> None:
        if self._round is not None:
            self._round.look_for_new_letters()
        elif not actor.mailbox.is_closed:
            self._round = _Round(self._around, self._neighbours, actor)
            self._around.tasks.start_work(self._go, actor, self._round)

    def cancel(self) -> None:
        if self._round is not None:
            self._round.scope.cancel()
            self._round = None

    async def _go(self, actor: OwnActor, round: "_Round") -> None:
        with round.scope:
            await round.deliver_all()
            if actor.view.owes_letters:
                # Let the actor sleep meanwhile: the recipient may need its place in the pool.
                self._around.scheduler.retry(actor.session_id)
                actor.release_deleters()
        if self._round is round:
            self._round = None
            actor.mailbox.ring()


class _Round:
    """Delivers letters until none is left that can go now. A bundle goes by its first number."""

    def __init__(self, around: Surroundings, neighbours: Neighbours, actor: OwnActor) -> None:
        self.scope = trio.CancelScope()
        self._around = around
        self._neighbours = neighbours
        self._actor = actor
        self._under_way: set[int] = set()
        # The letters whose recipients could not take them this time.
        self._held_up: set[int] = set()
        self._last_letter = 0
        self._news = trio.Event()

    def look_for_new_letters(self) -> None:
        if self._actor.view.head.last_letter != self._last_letter:
            self._news.set()

    async def deliver_all(self) -> None:
        async with trio.open_nursery() as nursery:
            while self._actor.view.owes_letters:
                self._news, self._last_letter = trio.Event(), self._actor.view.head.last_letter
                if bundles := await self._choose():
                    await self._start(nursery, bundles)
                elif self._under_way:
                    with trio.move_on_after(
                        _PATIENCE_SECONDS if self._held_up else math.inf
                    ) as wait:
                        await self._news.wait()
                    if wait.cancelled_caught:
                        self._held_up.clear()
                elif not self._news.is_set():
                    return

    async def _choose(self) -> list[Bundle]:
        actor, passed_over = self._actor, self._held_up | self._under_way
        try:
            waiting: list[Bundle] = await actor.mailbox.put(
                lambda tx: outbox.next_bundles(tx, passed_over, _RECIPIENTS_AT_ONCE)
            ).outcome()
        except CellkeepError as error:
            self._around.observer.letter_delayed(actor.session_id, error)
            return []
        # A spawn makes a file and starts a run, which is too much to do two at a time.
        room, chosen = min(1, self._neighbours.room_for_children(actor.session_id)), []
        for bundle in waiting:
            is_spawn = bundle[min(bundle)].kind == "spawn"
            room -= is_spawn
            if not is_spawn or room >= 0:
                chosen.append(bundle)
        return chosen

    async def _start(self, nursery: trio.Nursery, bundles: list[Bundle]) -> None:
        endings = [trio.Event() for _ in bundles]
        for bundle, ended in zip(bundles, endings, strict=True):
            self._under_way.add(min(bundle))
            nursery.start_soon(self._deliver, bundle, ended)
        with trio.move_on_after(_PATIENCE_SECONDS):
            for ended in endings:
                await ended.wait()

    async def _deliver(self, bundle: Bundle, ended: trio.Event) -> None:
        try:
            received = await self._hand_over(bundle)
            if not (received.count or received.failure):
                await self._actor.mailbox.put(
                    lambda tx: sends.hold_again(tx, min(bundle))
                ).outcome()
                raise OverloadedError(f"{bundle[min(bundle)].to!r} cannot take the call yet.")
            await self._actor.mailbox.put(lambda tx: _settle(tx, bundle, received)).outcome()
        except Exception as error:
            if not self._held_up:
                self._around.observer.letter_delayed(self._actor.session_id, error)
            self._held_up.add(min(bundle))
        self._under_way.remove(min(bundle))
        self._news.set()
        ended.set()

    async def _hand_over(self, bundle: Bundle) -> Received:
        kernel, letter = self._around.kernel, bundle[min(bundle)]
        if letter.kind == "send":
            # Only the recipient's own rule can refuse a send. A damaged file may yet be restored.
            return await kernel.deliver(letter.to, sends.sends_in(bundle))
        await kernel.before_an_exchange()

        def receive(tx: Transaction) -> None:
            tx.for_another_session(functools.partial(sub_agents.receive, letter=letter))

        lane = Lane.DELETE if letter.kind == "delete" else Lane.UNBOUNDED
        ask = functools.partial(kernel.ask, letter.to, lane=lane, is_urgent=letter.kind == "stop")
        try:
            if letter.kind == "spawn":
                await kernel.screener.ask(letter.to, receive, ask)
            else:
                await ask(receive)
        except Exception as error:
            if getattr(error, "retryable", False):
                raise
            refusal = error if isinstance(error, CellkeepError) else CellkeepError(describe(error))
            return Received(1, failure_of(refusal))
        return Received(1)


def _settle(tx: Transaction, bundle: Bundle, received: Received) -> None:
    if (letter := bundle[min(bundle)]).kind == "send":
        sends.settle(tx, bundle, received)
        return
    outbox.acknowledge(tx, min(bundle))
    if received.refusal is not None:
        sub_agents.bounce(tx, letter, received.refusal)
