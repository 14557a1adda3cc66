"""An actor's waiting requests, in order of arrival."""

import collections
import enum
from typing import Any

import msgspec
import trio

from cellkeep.actors.runtime.session.notifier import Notifier
from cellkeep.store_sqlite.disk.session_file import Rule
from cellkeep.store_sqlite.values.errors import OverloadedError, TransportError

_LARGEST_BATCH = 256


def closed_error() -> TransportError:
    return TransportError("The runtime has closed.", cause="closed", retryable=True)


class Lane(enum.IntEnum):
    """The kind of a request. All kinds share one queue, and keep their order in it.

    Each has its own bound, so that a flood of one kind cannot keep another out.
    """

    REQUEST = enum.auto()
    # It may wake a session when the pool is full, and is taken during a shutdown.
    STOP = enum.auto()
    # Its answer comes only once the file is gone. A damaged file is removed without the rule.
    DELETE = enum.auto()
    # A deletion that has a condition, and so always needs its rule to run.
    DELETE_IF_IDLE = enum.auto()
    # A session that is being deleted takes it, since a parked send may be holding that up.
    DELIVERY = enum.auto()
    # For runs, couriers and subscribers, which bound themselves. A subscriber's read may wake a
    # session when the pool is full.
    UNBOUNDED = enum.auto()

    @property
    def deletes(self) -> bool:
        return self in (Lane.DELETE, Lane.DELETE_IF_IDLE)


class Answer(msgspec.Struct, eq=False, kw_only=True):
    """A value, or an exception to raise, that one task gives and another waits for."""

    is_given: bool = False
    given: Notifier = msgspec.field(default_factory=Notifier)
    _answer: Any = None

    def give(self, answer: Any) -> None:
        self._answer, self.is_given = answer, True
        if self.given.waiting:
            self.given.notify()

    async def wait(self) -> None:
        await (trio.lowlevel.checkpoint() if self.is_given else self.given.wait())

    async def outcome(self) -> Any:
        await (trio.lowlevel.checkpoint() if self.is_given else self.given.wait())
        return self.unwrap()

    def unwrap(self) -> Any:
        if isinstance(self._answer, BaseException):
            raise self._answer
        return self._answer


class Request(Answer, eq=False):
    """A rule to apply. If it `is_small`, it touches a few rows, and needs no thread to do so."""

    rule: Rule
    lane: Lane = Lane.UNBOUNDED
    is_small: bool = False


class Mailbox:
    """Once it is closed it takes no more requests, but still gives out those that it holds."""

    def __init__(self, bound: int) -> None:
        self.is_closed = False
        self._bound = bound
        self.waiting: list[Request] = []
        self._counts: collections.Counter[Lane] = collections.Counter()
        self.arrivals = Notifier()

    def put(self, rule: Rule, lane: Lane = Lane.UNBOUNDED, *, is_small: bool = False) -> Request:
        if self.is_closed:
            raise closed_error()
        if lane is not Lane.UNBOUNDED:
            if self._counts[lane] >= self._bound:
                raise OverloadedError(
                    f"{self._bound} requests already wait for this session. Try again shortly.",
                    cause="mailbox_full",
                )
            self._counts[lane] += 1
        self.waiting.append(request := Request(rule, lane, is_small=is_small))
        self.arrivals.notify()
        return request

    def take_batch(self) -> list[Request]:
        batch = self.waiting[:_LARGEST_BATCH]
        del self.waiting[:_LARGEST_BATCH]
        for request in batch:
            if request.lane is not Lane.UNBOUNDED:
                self._counts[request.lane] -= 1
        return batch

    def take_all(self) -> list[Request]:
        waiting, self.waiting = self.waiting, []
        self._counts.clear()
        return waiting

    def notify(self) -> None:
        """Have the actor look again at its mailbox, and at whether it is idle."""
        self.arrivals.notify()

    def close(self) -> None:
        self.is_closed = True
        self.notify()
