"""Delivering a session's outbox to other sessions.

An actor never waits for another. What it owes one is an *envelope*, stored in the commit that
causes it. The courier has the recipient apply the envelope, and then removes it from the outbox.
"""

import functools
import math

import trio

from cellkeep.actors.runtime.interfaces import Kernel, Neighbours, OwnActor
from cellkeep.actors.runtime.node.dependencies import Dependencies
from cellkeep.actors.runtime.ownership.forwarding import at_owner
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.rules.delivery import outbox, sends, sub_agents
from cellkeep.store_sqlite.rules.delivery.outbox import OutboxBatch
from cellkeep.store_sqlite.rules.delivery.sends import Received
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import CellkeepError, OverloadedError, describe
from cellkeep.store_sqlite.values.records import failure_of
from cellkeep.store_sqlite.values.stored import Send

# Each recipient is woken, and hundreds at once would crowd out all other work.
_RECIPIENTS_AT_ONCE = 2
# After this long, a slow recipient no longer counts as one of those.
_PATIENCE_SECONDS = 1.0


class Courier:
    def __init__(self, shared: Dependencies, neighbours: Neighbours) -> None:
        self._shared = shared
        self._neighbours = neighbours
        self._round: _Round | None = None

    @property
    def is_busy(self) -> bool:
        return self._round is not None

    def start(self, actor: OwnActor) -> None:
        if self._round is not None:
            self._round.look_at_the_outbox()
        elif not actor.mailbox.is_closed:
            self._round = _Round(self._shared, self._neighbours, actor)
            self._shared.tasks.start_work(self._go, actor, self._round)

    def cancel(self) -> None:
        if self._round is not None:
            self._round.scope.cancel()
            self._round = None

    async def _go(self, actor: OwnActor, round: "_Round") -> None:
        with round.scope:
            await round.deliver_all()
            if actor.view.has_outgoing:
                # Let the actor sleep meanwhile: the recipient may need its place in the pool.
                self._shared.scheduler.retry(actor.session_id)
                actor.release_deleters()
        if self._round is round:
            self._round = None
            actor.mailbox.notify()


class _Round:
    """Delivers envelopes until none is left that can go now. A batch goes by its first number."""

    def __init__(self, shared: Dependencies, neighbours: Neighbours, actor: OwnActor) -> None:
        self.scope = trio.CancelScope()
        self._shared = shared
        self._neighbours = neighbours
        self._actor = actor
        self._under_way: set[int] = set()
        # The envelopes whose recipients could not take them this time.
        self._held_up: set[int] = set()
        self._last_number = 0
        self._news = trio.Event()

    def look_at_the_outbox(self) -> None:
        if self._actor.view.head.last_letter != self._last_number:
            self._news.set()

    async def deliver_all(self) -> None:
        async with trio.open_nursery() as nursery:
            while self._actor.view.has_outgoing:
                self._news, self._last_number = trio.Event(), self._actor.view.head.last_letter
                if batches := await self._choose():
                    await self._start(nursery, batches)
                elif self._under_way:
                    with trio.move_on_after(
                        _PATIENCE_SECONDS if self._held_up else math.inf
                    ) as wait:
                        await self._news.wait()
                    if wait.cancelled_caught:
                        self._held_up.clear()
                elif not self._news.is_set():
                    return

    async def _choose(self) -> list[OutboxBatch]:
        actor, passed_over = self._actor, self._held_up | self._under_way
        try:
            waiting: list[OutboxBatch] = await actor.mailbox.put(
                lambda tx: outbox.next_batches(tx, passed_over, _RECIPIENTS_AT_ONCE)
            ).outcome()
        except CellkeepError as error:
            self._shared.observer.delivery_delayed(actor.session_id, error)
            return []
        # A spawn makes a file and starts a run, which is too much to do two at a time.
        room, chosen = min(1, self._neighbours.room_for_children(actor.session_id)), []
        for batch in waiting:
            is_spawn = batch[min(batch)].kind == "spawn"
            room -= is_spawn
            if not is_spawn or room >= 0:
                chosen.append(batch)
        return chosen

    async def _start(self, nursery: trio.Nursery, batches: list[OutboxBatch]) -> None:
        endings = [trio.Event() for _ in batches]
        for batch, ended in zip(batches, endings, strict=True):
            self._under_way.add(min(batch))
            nursery.start_soon(self._deliver, batch, ended)
        with trio.move_on_after(_PATIENCE_SECONDS):
            for ended in endings:
                await ended.wait()

    async def _deliver(self, batch: OutboxBatch, ended: trio.Event) -> None:
        try:
            received = await self._hand_over(batch)
            if not (received.count or received.failure):
                await self._actor.mailbox.put(lambda tx: sends.hold_again(tx, min(batch))).outcome()
                raise OverloadedError(f"{batch[min(batch)].to!r} cannot take the call yet.")
            await self._actor.mailbox.put(lambda tx: _settle(tx, batch, received)).outcome()
        except Exception as error:
            if not self._held_up:
                self._shared.observer.delivery_delayed(self._actor.session_id, error)
            self._held_up.add(min(batch))
        self._under_way.remove(min(batch))
        self._news.set()
        ended.set()

    async def _hand_over(self, batch: OutboxBatch) -> Received:
        kernel, envelope = self._shared.kernel, batch[min(batch)]
        if envelope.kind == "send":
            # Only the recipient's own rule can refuse a send. A damaged file may yet be restored.
            return await deliver_sends(kernel, envelope.to, sends.sends_in(batch))
        await kernel.before_an_exchange()

        def receive(tx: Transaction) -> None:
            tx.for_another_session(functools.partial(sub_agents.receive, envelope=envelope))

        lane = Lane.DELETE if envelope.kind == "delete" else Lane.UNBOUNDED
        ask = functools.partial(
            kernel.ask, envelope.to, lane=lane, is_urgent=envelope.kind == "stop"
        )
        try:
            if envelope.kind == "spawn":
                await kernel.screener.ask(envelope.to, receive, ask)
            else:
                await ask(receive)
        except Exception as error:
            if getattr(error, "retryable", False):
                raise
            refusal = error if isinstance(error, CellkeepError) else CellkeepError(describe(error))
            return Received(1, failure_of(refusal))
        return Received(1)


@at_owner(repeatable=True)
async def deliver_sends(kernel: Kernel, session_id: str, calls: list[Send]) -> Received:
    await kernel.before_an_exchange()
    receive = functools.partial(sends.receive, sends=calls)
    return await kernel.ask(session_id, lambda tx: tx.for_another_session(receive), Lane.UNBOUNDED)


def _settle(tx: Transaction, batch: OutboxBatch, received: Received) -> None:
    if (envelope := batch[min(batch)]).kind == "send":
        sends.settle(tx, batch, received)
        return
    outbox.acknowledge(tx, min(batch))
    if received.refusal is not None:
        sub_agents.bounce(tx, envelope, received.refusal)
