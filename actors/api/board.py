"""A handle on a session's shared state, and the patterns that take more than one operation."""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import attrs

from cellkeep.actors import logs
from cellkeep.actors.api.backends import Calls
from cellkeep.actors.api.operation_row import Awaiting, BaseOperation
from cellkeep.actors.api.operations import BoardOperations
from cellkeep.actors.awaiting import resolved
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.board_records import Conflict, WorkItem
from cellkeep.store_sqlite.values.errors import (
    FencingTokenMismatchError,
    InvalidRequestError,
    StaleStateError,
)
from cellkeep.store_sqlite.values.session_ids import check_session_id

LoserPath = Literal["rederive", "escalate"] | Callable[[Any, Any, Any], Any]


@attrs.frozen
class Updated:
    """The document afterwards. If the change was escalated, it is in `conflict` instead."""

    value: Any
    version: int
    conflict: Conflict | None = None


class Board(BoardOperations, Awaiting):
    """Facts, work, documents, locks and artifacts in the session `id`."""

    def __init__(self, backend: Calls, id: str) -> None:
        self._calls = backend
        self.id = check_session_id(id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    async def update_document(
        self,
        key: str,
        derive: Callable[[Any], Any],
        *,
        on_conflict: LoserPath = "rederive",
        attempts: int = 1000,
    ) -> Updated:
        """Write `derive(current value)`. If another write got there first, `on_conflict` decides.

        "rederive" calls `derive` on the new value. A function `(base, mine, theirs)` merges.
        "escalate" records a conflict. After `attempts` losses, `StaleStateError` is raised.
        Each loss is another writer's win, so that many writers at once all land.
        """
        if attempts < 1 or not (callable(on_conflict) or on_conflict in ("rederive", "escalate")):
            raise InvalidRequestError(
                "on_conflict is 'rederive', 'escalate' or a function, and attempts is at least 1."
            )
        read = await self.read_document(key)
        base, version = read.value, read.version
        mine = await _call(derive, base)
        while True:
            try:
                written = await self.write_document(key, mine, version)
                return Updated(written.value, written.version)
            except StaleStateError as stale:
                theirs = stale.current_value
                if on_conflict == "escalate":
                    conflict = (await self.escalate(key, mine, version)).conflict
                    return Updated(theirs, stale.current_version, conflict)
                if not (attempts := attempts - 1):
                    raise
                if callable(on_conflict):
                    mine = await _call(on_conflict, base, mine, theirs)
                else:
                    mine = await _call(derive, theirs)
                base, version = theirs, stale.current_version

    @contextlib.asynccontextmanager
    async def claimed(
        self, holder: str | None = None, ttl: float = 60, *, item_id: str | None = None
    ) -> AsyncIterator[WorkItem | None]:
        """Claim an item, or get `None`, and renew the claim while the body works.

        The item is completed when the body ends, and given back if it raises. If the claim is
        lost, the body is cancelled and `FencingTokenMismatchError` is raised.
        """
        import anyio

        from cellkeep.actors.api.heartbeat import renewing, tidy_up

        taken_at = anyio.current_time()
        if (item := (await self.claim(holder, ttl, item_id=item_id)).claim) is None:
            yield None
            return
        try:
            renew = functools.partial(self._unrecorded()._keep, item)
            async with renewing(renew, ttl, taken_at):
                with self._holding(renew):
                    yield item
        except BaseException as error:
            await tidy_up(functools.partial(self._give_back, item, error))
            raise
        await self._finish(item)

    # A workflow's board records its requests, and needs more of these three.

    def _unrecorded(self) -> Board:
        """For renewals, since time decides how many there are."""
        return self

    def _new_holder(self) -> str:
        return secrets.token_hex(8)

    def _holding(self, renew: Callable[[], Awaitable[object]]) -> AbstractContextManager[None]:
        """Around the body of a lease that has just been taken."""
        return contextlib.nullcontext()

    async def _keep(self, item: WorkItem) -> None:
        try:
            await self.renew_claim(item.item_id, item.fencing_token or 0)
        except FencingTokenMismatchError:
            # If the body completed the item itself, this is a replay; otherwise it raises too.
            await self._finish(item)

    async def _finish(self, item: WorkItem) -> None:
        await self.complete_claim(item.item_id, item.fencing_token or 0)

    async def _give_back(self, item: WorkItem, error: BaseException) -> None:
        reason, what = None, f"The work on {item.item_id!r}, in claim {item.fencing_token},"
        if isinstance(error, Exception):
            reason = logs.for_everyone(error, what, logs.about(self.id))[:1000]
        await self.release_claim(item.item_id, item.fencing_token or 0, error=reason)

    async def _perform(self, operation: BaseOperation, arguments: dict[str, Any]) -> Any:
        return await self._calls.call(self.id, operation.name, arguments)


async def _call(function: Callable[..., Any], *values: Any) -> Any:
    result = await resolved(function(*codec.copy(list(values))))
    if result is None:
        raise InvalidRequestError("The function returned None. It must return the new value.")
    return result
