"""Getting each request to its session's owner, and waiting while a session has none."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import trio

from cellkeep.actors.background import open_background
from cellkeep.actors.logs import log
from cellkeep.actors.runtime.interfaces import Kernel, Peer
from cellkeep.actors.runtime.ownership import networks
from cellkeep.actors.runtime.ownership.answering import Answering
from cellkeep.actors.runtime.ownership.forwarding import LinkLostError
from cellkeep.actors.runtime.ownership.frames import BROKEN, Kind
from cellkeep.actors.runtime.ownership.link import Link
from cellkeep.actors.runtime.ownership.members import Member
from cellkeep.actors.runtime.ownership.slots import Slots
from cellkeep.actors.runtime.session.mailbox import closed_error
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    OverloadedError,
    StorageError,
    TransportError,
    WrongNodeError,
    is_shutting_down,
)

T = TypeVar("T")

_HANDSHAKE_SECONDS = 10
_SECONDS_TO_GATHER = 0.5
_SECONDS_TO_PART = 1.0
_SECONDS_TO_REPORT = 8


class Router:
    """It is the `Routes` of `interfaces.py`."""

    def __init__(self, kernel: Kernel, slots: Slots, network: networks.Network) -> None:
        self.slots = slots
        self._kernel, self._network = kernel, network
        self._links: dict[str, Link] = {}
        self._tickets = itertools.count()
        # The requests that wait for each session's owner, in the order that they came.
        self._lines: dict[str, list[tuple[int, trio.Event]]] = {}
        self._visitors = 0
        self._out_of_reach: dict[str, float] = {}
        self._is_closed = False
        self._nursery: trio.Nursery
        slots.on_news = self._spread_news

    @property
    def member_id(self) -> str:
        return self.slots.me.id

    @property
    def doubt(self) -> str | None:
        return self.slots.roster.doubt

    def owns(self, session_id: str) -> bool:
        return self.slots.owns(session_id)

    def holder_of(self, session_id: str) -> str | None:
        member = None if self.owns(session_id) else self.slots.holder_of(session_id)
        return None if member is None or member.is_leaving else member.id

    def heirs(self) -> list[str]:
        return [member.id for member in self._others() if not member.is_leaving]

    async def until_sure(self) -> None:
        while self.doubt is not None:
            await self.slots.rounds.wait()

    async def run(self, task_status: trio.TaskStatus[str]) -> None:
        """It reports the address at which other members reach this one."""
        async with open_background() as self._nursery:
            task_status.started(await self._nursery.start(self._network.listen, self._accept))
            with contextlib.closing(self):
                await self._close_needless_links()

    async def _close_needless_links(self) -> None:
        while True:
            await self.slots.rounds.wait()
            for link in self._links.values():
                member = self.slots.members.get(link.member.id)
                if member is None or not (link.open_requests or _may_be_asked(member)):
                    link.life.cancel()

    def close(self) -> None:
        self._is_closed = True
        self.slots.rounds.notify()

    # Asking.

    async def route(
        self,
        session_id: str,
        here: Callable[[], Awaitable[T]],
        there: Callable[[Peer], Awaitable[T]],
        repeatable: bool,
        is_patient: bool,
    ) -> T:
        ticket, give_up_at = next(self._tickets), math.inf
        obstacle: CellkeepError | None = None
        may_have_landed = False
        while True:
            if self._is_closed:
                raise closed_error()
            owner = None if obstacle or session_id in self._lines else self._owner_of(session_id)
            if owner is None:
                if not is_patient:
                    patience = self._kernel.limits.stall_seconds
                    give_up_at = min(give_up_at, trio.current_time() + patience)
                with trio.move_on_at(give_up_at):
                    owner = await self._wait_in_line(session_id, ticket, is_patient)
                if owner is None:
                    raise self._no_owner(session_id, obstacle, may_have_landed)
            is_here = owner is self.slots.me
            try:
                return await (here() if is_here else there(self._link_to(owner)))
            except LinkLostError:
                obstacle = _lost_answer()
            except CellkeepError as error:
                # A user's error may have any cause.
                has_closed = isinstance(error, TransportError) and error.cause == "closed"
                is_going = not is_here and (has_closed or is_shutting_down(error))
                if not (is_going or isinstance(error, WrongNodeError)):
                    raise
                obstacle = _lost_answer() if has_closed else error
            may_have_landed |= obstacle.cause == "connection_lost"
            if may_have_landed and not repeatable:
                raise obstacle

    def _owner_of(self, session_id: str) -> Member | None:
        if self.slots.roster.doubt is not None:
            return None
        return self.slots.me if self.slots.owns(session_id) else self.slots.holder_of(session_id)

    async def _wait_in_line(self, session_id: str, ticket: int, is_patient: bool) -> Member | None:
        line, place = self._lines.setdefault(session_id, []), (ticket, trio.Event())
        bisect.insort(line, place)
        try:
            await (self.slots.next_round() if line[0] is place else place[1].wait())
            while line[0] is not place or (owner := self._owner_of(session_id)) is None:
                if self._is_the_end or (self.doubt and not is_patient):
                    return None
                await self.slots.next_round()
            return None if self._is_the_end and owner is not self.slots.me else owner
        finally:
            line.remove(place)
            if line:
                line[0][1].set()
            else:
                del self._lines[session_id]

    @property
    def _is_the_end(self) -> bool:
        return self._is_closed or (self._kernel.is_draining and not self.slots.has_heirs)

    def _no_owner(
        self, session_id: str, obstacle: CellkeepError | None, may_have_landed: bool
    ) -> CellkeepError:
        details: dict[str, Any] = {"outcome_unknown": True} if may_have_landed else {}
        if self._is_the_end:
            message = "The server is shutting down. Try again."
            return OverloadedError(message, cause="shutting_down", **details)
        if (doubt := self.doubt) is not None:
            return StorageError(doubt, cause="cluster_unreachable", retryable=True, **details)
        message = f"No process has taken the session {session_id!r} in time. {obstacle or ''}"
        return StorageError(message.strip(), cause="no_owner", retryable=True, **details)

    def peer(self, member_id: str) -> Peer:
        if (member := self.slots.members.get(member_id)) is None:
            self.slots.hurry()
            raise WrongNodeError("The process that sent the request is not on the roster.")
        return self._link_to(member)

    async def ask_all(
        self, name: str, arguments: Sequence[Any], decode: Callable[[bytes], T]
    ) -> dict[str, T]:
        answers: dict[str, T] = {}

        async def ask(member: Member) -> None:
            with contextlib.suppress(CellkeepError, LinkLostError):
                answers[member.id] = await self._link_to(member).call(name, "", arguments, decode)

        with trio.move_on_after(_SECONDS_TO_GATHER):
            async with trio.open_nursery() as nursery:
                for member in self._others():
                    nursery.start_soon(ask, member)
        return answers

    def _others(self) -> list[Member]:
        members = self.slots.members.values()
        return [
            each
            for each in members
            if each.id != self.member_id and _may_be_asked(each) and not self._is_closed
        ]

    def _link_to(self, member: Member) -> Link:
        if self._is_closed:
            raise closed_error()
        if (link := self._links.get(member.id)) is None:
            link = self._links[member.id] = Link(member, self._network)
            self._nursery.start_soon(self._keep, link)
        return link

    async def _keep(self, link: Link) -> None:
        try:
            await link.run()
            if link.refusal is None:
                self._out_of_reach.pop(link.member.id, None)
            elif not link.life.cancel_called:
                self._report(link.member, link.refusal)
        finally:
            del self._links[link.member.id]
            self.slots.hurry()

    def _report(self, member: Member, refusal: str) -> None:
        """Only one that stays on the roster for longer than a dead one would."""
        now = trio.current_time()
        known = {id: time for id, time in self._out_of_reach.items() if id in self.slots.members}
        self._out_of_reach = known
        if now - known.setdefault(member.id, now) > _SECONDS_TO_REPORT:
            log.error("Cannot reach %s: %s. Check its --advertise.", member.address, refusal)
            known[member.id] = now + 60

    def _spread_news(self) -> None:
        for member in self._others():
            self._link_to(member).frames.send(Kind.NEWS)

    # Being asked.

    async def _accept(self, stream: trio.abc.Stream) -> None:
        if isinstance(stream, trio.SocketStream):
            networks.private(stream)
        with contextlib.suppress(*BROKEN):
            with trio.fail_after(_HANDSHAKE_SECONDS):
                head = await networks.read_head(stream)
            await self.accept(stream, networks.id_wanted_in(head))

    async def accept(self, stream: trio.abc.Stream, wanted: str) -> None:
        if self._is_closed:
            return
        with trio.fail_after(_HANDSHAKE_SECONDS):
            sealed = await networks.admit(self._network, stream, self.slots.me, wanted)
        if sealed is None:
            return
        self._visitors += 1
        try:
            answering = Answering(self._kernel, self.slots, self._network.silence_seconds)
            await answering.serve(sealed, self._start_answering)
        finally:
            self._visitors -= 1

    def _start_answering(self, function: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        if self._is_closed:
            raise trio.ClosedResourceError
        self._nursery.start_soon(function, *arguments)

    async def part(self) -> None:
        """With no session left: let the others hang up, so that none doubts a request's fate."""
        with trio.move_on_after(_SECONDS_TO_PART):
            while self._visitors and self.slots.has_nothing:
                await self.slots.next_round()


def _may_be_asked(member: Member) -> bool:
    return bool(member.slots or member.kept or not member.is_leaving)


def _lost_answer() -> CellkeepError:
    return TransportError(
        "The process that had the session is gone, so the request may or may not have happened."
        " Read the session before you send it again.",
        cause="connection_lost",
        outcome_unknown=True,
    )
