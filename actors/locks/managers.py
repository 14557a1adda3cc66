"""Lock managers: one interface over several places to keep a lease."""

import abc
import contextlib
import functools
import itertools
import math
import secrets
import threading
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

import anyio
import attrs

from cellkeep.actors.api.board import Board
from cellkeep.actors.api.heartbeat import renewing, tidy_up
from cellkeep.store_sqlite.board.locks import lease_ended, refusal
from cellkeep.store_sqlite.values.board_records import Lease
from cellkeep.store_sqlite.values.errors import (
    FencingTokenMismatchError,
    InvalidRequestError,
    LockHeldError,
)

_POLL_SECONDS = 0.1


class LockManager(abc.ABC):
    """Leases for your own work, under trio or asyncio. Times are in seconds."""

    async def acquire(self, resource: str, *, ttl: float = 30, holder: str | None = None) -> Lease:
        """Take the lock if it is free. If not, the lease says who has it and until when."""
        holder = holder or self._new_holder()
        for name in (resource, holder):
            if not (isinstance(name, str) and 0 < len(name) <= 256 and name.isprintable()):
                raise InvalidRequestError(f"{name!r:.80} is not 1 to 256 printable characters.")
        return await self._acquire(resource, holder, _checked(ttl))

    async def renew(self, lease: Lease, *, ttl: float | None = None) -> Lease:
        """Extend a lease from now, or raise `FencingTokenMismatchError` if it has ended."""
        renewed = None
        if lease.acquired:
            renewed = await self._renew(lease, _checked(lease.ttl if ttl is None else ttl))
        if renewed is None:
            raise lease_ended(lease.resource)
        return renewed

    async def release(self, lease: Lease) -> bool:
        """Give a lock back. `False` means that the lease had already ended."""
        return lease.acquired and await self._release(lease)

    @contextlib.asynccontextmanager
    async def hold(
        self, resource: str, *, ttl: float = 30, holder: str | None = None, wait: float = 0
    ) -> AsyncIterator[Lease]:
        """Hold the lock around a body, with a heartbeat. The body is cancelled if it is lost.

        Raises `LockHeldError` if the lock is not free within `wait` seconds.
        """
        give_up_at = anyio.current_time() + wait
        while True:
            taken_at = anyio.current_time()
            lease = await self.acquire(resource, ttl=ttl, holder=holder)
            if lease.acquired:
                break
            if anyio.current_time() >= give_up_at:
                raise LockHeldError(
                    f"{lease.holder} holds the lock on {resource!r}.",
                    holder=lease.holder,
                    expires_at=lease.expires_at,
                )
            await anyio.sleep(_POLL_SECONDS)
        try:
            async with self._renewing(lease, ttl, taken_at):
                yield lease
        finally:
            await tidy_up(lambda: self.release(lease))

    def _new_holder(self) -> str:
        return secrets.token_hex(8)

    def _renewing(
        self, lease: Lease, ttl: float, taken_at: float
    ) -> AbstractAsyncContextManager[None]:
        return renewing(lambda: self.renew(lease), ttl, taken_at)

    @abc.abstractmethod
    async def _acquire(self, resource: str, holder: str, ttl: float) -> Lease: ...

    @abc.abstractmethod
    async def _renew(self, lease: Lease, ttl: float) -> Lease | None: ...

    @abc.abstractmethod
    async def _release(self, lease: Lease) -> bool: ...


def _checked(ttl: float | None) -> float:
    if not (isinstance(ttl, int | float) and 0 < ttl < math.inf):
        raise InvalidRequestError(f"ttl must be a positive number of seconds, not {ttl!r}.")
    return ttl


def granted(resource: str, holder: str, ttl: float, expires_at: float, token: int) -> Lease:
    return Lease(
        resource=resource,
        acquired=True,
        holder=holder,
        expires_at=expires_at,
        fencing_token=token,
        ttl=ttl,
    )


class NoOpLockManager(LockManager):
    """Grants everything, for code that takes a manager where nothing can contend."""

    def __init__(self) -> None:
        # From the clock, so that tokens grow across restarts too.
        self._tokens = itertools.count(time.time_ns() // 1000)

    async def _acquire(self, resource: str, holder: str, ttl: float) -> Lease:
        await anyio.lowlevel.checkpoint()
        return granted(resource, holder, ttl, time.time() + ttl, next(self._tokens))

    async def _renew(self, lease: Lease, ttl: float) -> Lease | None:
        return attrs.evolve(lease, ttl=ttl, expires_at=time.time() + ttl)

    async def _release(self, lease: Lease) -> bool:
        return True


class InMemoryLockManager(NoOpLockManager):
    """For the tasks of one event loop. A restart forgets its leases."""

    def __init__(self) -> None:
        super().__init__()
        self._leases: dict[str, tuple[Lease, float]] = {}

    async def _acquire(self, resource: str, holder: str, ttl: float) -> Lease:
        lease = await super()._acquire(resource, holder, ttl)
        if (current := self._current(resource)) is not None:
            return refusal(current)
        return self._keep(lease, ttl)

    async def _renew(self, lease: Lease, ttl: float) -> Lease | None:
        renewed = await super()._renew(lease, ttl)
        return self._keep(renewed, ttl) if renewed and self._is_current(lease) else None

    async def _release(self, lease: Lease) -> bool:
        return self._is_current(lease) and bool(self._leases.pop(lease.resource))

    def _keep(self, lease: Lease, ttl: float) -> Lease:
        self._leases[lease.resource] = (lease, anyio.current_time() + ttl)
        return lease

    def _current(self, resource: str) -> Lease | None:
        lease, deadline = self._leases.get(resource, (None, -math.inf))
        return lease if deadline > anyio.current_time() else None

    def _is_current(self, lease: Lease) -> bool:
        current = self._current(lease.resource)
        return current is not None and current.fencing_token == lease.fencing_token


class SessionLockManager(LockManager):
    """Durable leases in a session: a runtime's, a client's, or `ctx.board(id)`."""

    def __init__(self, session: Board) -> None:
        self._session = session

    def _new_holder(self) -> str:
        return self._session._new_holder()

    @contextlib.asynccontextmanager
    async def _renewing(self, lease: Lease, ttl: float, taken_at: float) -> AsyncIterator[None]:
        renew = functools.partial(SessionLockManager(self._session._unrecorded()).renew, lease)
        async with renewing(renew, ttl, taken_at):
            with self._session._holding(renew):
                yield

    async def _acquire(self, resource: str, holder: str, ttl: float) -> Lease:
        return await self._session.acquire_lock(resource, holder, ttl)

    async def _renew(self, lease: Lease, ttl: float) -> Lease | None:
        return await self._session.renew_lock(lease.resource, lease.fencing_token or 0, ttl)

    async def _release(self, lease: Lease) -> bool:
        try:
            await self._session.release_lock(lease.resource, lease.fencing_token or 0)
        except FencingTokenMismatchError:
            return False
        return True


class FencingGuard:
    """Put this in front of a resource, to refuse a holder whose lease has passed to another."""

    def __init__(self) -> None:
        self._highest: dict[str, int] = {}
        self._lock = threading.Lock()

    def check(self, resource: str, fencing_token: int | None) -> None:
        """Raise `FencingTokenMismatchError` for a token below the highest seen."""
        with self._lock:
            highest = self._highest.get(resource, 0)
            if fencing_token is None or fencing_token < highest:
                raise FencingTokenMismatchError(
                    f"The token {fencing_token} for {resource!r} is behind {highest}."
                )
            self._highest[resource] = fencing_token
