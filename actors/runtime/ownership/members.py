"""Who owns a slot: the seam to file locks, or to a cluster's leases."""

import functools
import hashlib
from collections.abc import Iterable
from typing import Protocol

import msgspec

from cellkeep.store_sqlite.values.errors import InvalidRequestError

# Of all that members tell each other. A change to that, or to a stored format, raises it.
PROTOCOL = 2


class Member(msgspec.Struct, frozen=True, kw_only=True):
    """Of members with one `name`, the newest gets the share, and so takes the others' place."""

    id: str
    name: str
    address: str = ""
    # What another must show, to pass requests to this one.
    secret: str = ""
    certificate: str = ""
    protocol: int = PROTOCOL
    # The roster sets it. A later member has a higher one.
    term: int = 0
    is_leaving: bool = False
    slots: frozenset[int] = frozenset()
    kept: frozenset[str] = frozenset()


class ExpelledError(Exception):
    """The member's lease ran out, and others may have all that it had."""


class Roster(Protocol):
    slot_count: int
    seconds_between_rounds: float
    # It changes when sessions have been added behind their owners' backs.
    imports: int

    @property
    def doubt(self) -> str | None:
        """Why the member cannot be sure, just now, that it still has its slots."""

    async def join(self, me: Member) -> list[Member]:
        """Give all members. After `ExpelledError`, join again with a new id."""

    async def update(self, me: Member) -> list[Member]:
        """Publish `me`, then hold as many of its slots as are free and no others, then list all.

        In that order, so that whoever takes a slot learns which of its families are kept.
        """

    def leave(self) -> None:
        """Free everything at once, as death does."""

    async def say_goodbye(self) -> None:
        """Before `leave`, and with every session closed: spare the others any wait."""


def check_all_speak_alike(members: Iterable[Member]) -> None:
    if any(member.protocol != PROTOCOL for member in members):
        raise InvalidRequestError(
            "The running processes have a release of cellkeep that cannot work beside this one."
            " Stop them all, and then start this."
        )


def heirs(members: Iterable[Member]) -> dict[str, Member]:
    """The members that get a share, by name."""
    in_order = sorted(members, key=lambda member: member.term)
    return {member.name: member for member in in_order if not member.is_leaving}


@functools.lru_cache(maxsize=16)
def shares(names: frozenset[str], slot_count: int) -> dict[str, frozenset[int]]:
    """Even shares, of which little moves when a name comes or goes.

    Each slot goes to the name that hashes highest with it, among those that still have room.
    """
    found: dict[str, set[int]] = {name: set() for name in names}
    for slot in range(slot_count):
        least, extra = divmod(slot_count, len(names))
        room = least + (sum(len(share) > least for share in found.values()) < extra)
        with_room = [name for name in names if len(found[name]) < room]
        best = max(with_room, key=lambda name: hashlib.sha256(f"{slot} {name}".encode()).digest())
        found[best].add(slot)
    return {name: frozenset(share) for name, share in found.items()}
