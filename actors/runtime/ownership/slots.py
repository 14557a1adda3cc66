"""One member's slots: taking its share, giving up the rest, and knowing who has the others."""

from collections.abc import Callable, Collection
from typing import Protocol

import trio
from msgspec.structs import replace

from cellkeep.actors.logs import log
from cellkeep.actors.runtime.node.pool import Pool
from cellkeep.actors.runtime.ownership.handover import Handover
from cellkeep.actors.runtime.ownership.members import ExpelledError, Member, Roster, heirs, shares
from cellkeep.actors.runtime.platform import Platform
from cellkeep.actors.runtime.session.notifier import Notifier
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.store_sqlite.values.session_ids import family_of, slot_of

_LEAST_PAUSE_SECONDS = 0.02
# Processes that are told to stop together learn of each other within this.
_SECONDS_TO_HEAR = 0.1


class Node(Protocol):
    """The host, as its slots see it."""

    pool: Pool
    limits: Limits
    platform: Platform

    async def adopt(self, is_new: Callable[[str], bool], slots: Collection[int] | None) -> None: ...
    async def disown(self, is_gone: Callable[[str], bool]) -> None: ...
    def evict_readers(self, is_gone: Callable[[str], bool]) -> None: ...


class Slots:
    def __init__(self, node: Node, roster: Roster, me: Member) -> None:
        self.me, self.roster = me, roster
        self.members: dict[str, Member] = {}
        # After each round. `on_news` is called if others should look at the roster.
        self.rounds = Notifier()
        self.on_news: Callable[[], None] = lambda: None
        self._node = node
        self._handover = Handover(node.pool, node.limits.shutdown_grace_seconds, self._note_closed)
        self._held: frozenset[int] = frozenset()
        self._holders: dict[int, Member] = {}
        # Families that are not this member's even if their slots are, each with its keeper.
        self._elsewhere: dict[str, Member | None] = {}
        self._may_give_up_at = 0.0
        # How often sessions have gone, and how many of those times the node has heard of.
        self._losses = self._losses_seen_to = 0
        self._imports = 0
        self._hurry = trio.Event()

    def owns(self, session_id: str) -> bool:
        if (family := family_of(session_id)) in self._handover.kept:
            return family not in self._handover.closing
        return self._slot_of(family) in self._held and family not in self._elsewhere

    def holder_of(self, session_id: str) -> Member | None:
        """Another member that had the session at the last round."""
        family = family_of(session_id)
        member = self._elsewhere.get(family, self._holders.get(self._slot_of(family)))
        return None if member is None or member.id == self.me.id else member

    @property
    def has_heirs(self) -> bool:
        return any(member.id != self.me.id for member in heirs(self.members.values()).values())

    @property
    def has_nothing(self) -> bool:
        """And the roster says so too."""
        listed = self.members.get(self.me.id, self.me)
        return not (self._held or self._handover.kept or listed.slots or listed.kept)

    def hurry(self) -> None:
        self._hurry.set()

    async def next_round(self) -> None:
        self.hurry()
        await self.rounds.wait()

    async def join(self, *, has_all: bool) -> None:
        """`has_all`: the process has had its folder to itself until now."""
        everything = frozenset(range(self.roster.slot_count * has_all))
        self._note(await self.roster.join(replace(self.me, slots=everything)))
        self._held = everything

    async def until_it_has_its_share(self) -> None:
        while self._share() - self._held:
            await self.next_round()

    async def leave(self) -> None:
        """Return when others have every session, or when there is nobody to take them."""
        if not self.me.is_leaving:
            self.me = replace(self.me, is_leaving=True)
            self._may_give_up_at = trio.current_time() + _SECONDS_TO_HEAR
            self._handover.leaving_since = self._may_give_up_at
            await self.next_round()
        while self.roster.doubt is None and not self.has_nothing:
            if not (self.has_heirs or self._handover.kept):
                return
            await self.next_round()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._handover.run)
            while True:
                self._hurry, began = trio.Event(), trio.current_time()
                try:
                    await self._round()
                except ExpelledError:
                    await self._start_afresh()
                except CellkeepError as error:
                    log.debug("The list of processes is out of reach. %s", error.message)
                    self._hurry = trio.Event()
                    await trio.sleep(self.roster.seconds_between_rounds / 4)
                    self.hurry()
                if self.roster.doubt is not None:
                    self._node.evict_readers(lambda _: True)
                self.rounds.notify()
                with trio.move_on_at(began + self.roster.seconds_between_rounds):
                    await self._hurry.wait()
                await trio.sleep_until(began + _LEAST_PAUSE_SECONDS)

    def _slot_of(self, session_id: str) -> int:
        return slot_of(session_id, self.roster.slot_count)

    def _is_gone(self, session_id: str) -> bool:
        return not (self.owns(session_id) or family_of(session_id) in self._handover.kept)

    def _share(self) -> frozenset[int]:
        named = heirs({**self.members, self.me.id: self._as_listed()}.values())
        if not named or trio.current_time() < self._may_give_up_at:
            return self._held
        if (heir := named.get(self.me.name)) is None or heir.id != self.me.id:
            return frozenset()
        return shares(frozenset(named), self.roster.slot_count)[self.me.name]

    def _as_listed(self) -> Member:
        return replace(self.members.get(self.me.id, self.me), is_leaving=self.me.is_leaving)

    async def _round(self) -> None:
        if self.me.id not in self.members:
            await self.join(has_all=False)
        before, share = self.members.get(self.me.id), self._share()
        if giving := self._held - share:
            awake = {family_of(id) for id in self._node.pool.in_use() if self.owns(id)}
            kept = {family for family in awake if self._slot_of(family) in giving}
            self._handover.keep(kept - self._handover.kept.keys())
            self._held, self._losses = self._held - giving, self._losses + 1
        me = replace(self.me, slots=share, kept=frozenset(self._handover.kept))
        if (losses := self._losses) != self._losses_seen_to:
            await self._node.disown(self._is_gone)
            self._losses_seen_to = losses
        self._note(await self.roster.update(me))
        await self._adopt()
        if self.members[self.me.id] != before:
            self.on_news()
        if self._share() != share:
            self.hurry()

    def _note(self, members: list[Member]) -> None:
        self.members = {member.id: member for member in members}
        self._holders = {slot: member for member in members for slot in member.slots}

    async def _adopt(self) -> None:
        keepers = {family: each for each in self.members.values() for family in each.kept}
        keepers = {name: each for name, each in keepers.items() if name not in self._handover.kept}
        held, freed = self.members[self.me.id].slots, self._elsewhere.keys() - keepers.keys()
        imports, kept = self.roster.imports, set(self._handover.kept)
        gained = held - self._held if imports == self._imports else held

        def is_new(session_id: str) -> bool:
            family, slot = family_of(session_id), self._slot_of(session_id)
            is_gained = slot in gained or (family in freed and slot in held)
            return is_gained and not (family in keepers or family in kept)

        if slots := gained | held.intersection(map(self._slot_of, freed)):
            await self._node.adopt(is_new, slots)
        self._elsewhere = {name: None for name in self._elsewhere if name not in freed} | keepers
        self._held, self._imports = held, imports

    def _note_closed(self, family: str) -> None:
        self._elsewhere[family], self._losses = None, self._losses + 1
        self.hurry()

    async def _start_afresh(self) -> None:
        log.error("This node's lease ran out, so others have its sessions. It is joining again.")
        self._held, self._holders, self._elsewhere, self.members = frozenset(), {}, {}, {}
        self._handover.kept.clear()
        self._node.evict_readers(lambda _: True)
        for ended in self._node.pool.close_families(set(map(family_of, self._node.pool.newest))):
            await ended.wait()
        self.me, self._losses = replace(self.me, id=self._node.platform.new_id()), self._losses + 1
        self.hurry()
