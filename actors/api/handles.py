"""Sessions and turns as callers hold them, whether the runtime is here or across a socket."""

from __future__ import annotations

import collections
import datetime
from collections.abc import AsyncIterator, Mapping
from typing import Any, cast

from cellkeep.actors.api.backends import Backend, Feed, TrustedBackend
from cellkeep.actors.api.board import Board
from cellkeep.actors.api.operation_row import BaseOperation
from cellkeep.actors.api.operations import Operations
from cellkeep.actors.reports.failures import FailurePage
from cellkeep.actors.reports.usage import UsageReport
from cellkeep.actors.runtime.node.listing import PendingPage, Query, SessionPage, unix_time
from cellkeep.actors.runtime.session.stream import Item, position_after
from cellkeep.store_sqlite.rules.reads import TurnState
from cellkeep.store_sqlite.values.cursors import format_cursor, parse_cursor
from cellkeep.store_sqlite.values.events import (
    AnyEvent,
    CallPending,
    InputWithdrawn,
    NumberedEvent,
    Reset,
    RunFinished,
    RunStarted,
    StatusChanged,
    with_its_state,
)
from cellkeep.store_sqlite.values.identities import checked_claims, checked_subject
from cellkeep.store_sqlite.values.records import Run, SessionStatus, TurnResult

# A turn can only come to rest with one of these.
_SETTLING = (RunFinished, RunStarted, CallPending, StatusChanged, InputWithdrawn, Reset)


class Sessions:
    """What a runtime and a client have in common."""

    def __init__(self, backend: TrustedBackend) -> None:
        self._backend = backend

    def session(
        self, id: str, *, caller: str | int | None = None, claims: Mapping[str, Any] | None = None
    ) -> Session:
        """A cheap handle. The session comes into being with its first write.

        caller, claims: act for this user. Tools, methods and middleware see them as they would a
            token's. The handle may still do anything, so a client needs the admin token for it.
        """
        if caller is None and claims is None:
            return Session(self._backend, id)
        return Session(
            self._backend.acting_for(checked_subject(caller), checked_claims(claims)), id
        )

    async def sessions(
        self,
        *,
        search: str = "",
        labels: Mapping[str, str] | None = None,
        status: SessionStatus | None = None,
        agent: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> SessionPage:
        """A page of the sessions that pass every filter. This wakes none of them.

        search: a part of the id, in any case. The other filters must match exactly.
        """
        query = Query(
            of="sessions",
            search=search,
            labels=labels or {},
            status=status,
            agent=agent,
            after=after,
            limit=limit,
        )
        return cast("SessionPage", await self._backend.listing(query))

    async def pending(
        self,
        *,
        search: str = "",
        labels: Mapping[str, str] | None = None,
        agent: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> PendingPage:
        """A page of the calls that wait for `submit`, in all sessions. This wakes none of them.

        The filters choose sessions, as for `sessions`. A sub-agent's call is listed once, under
        the session at the top of its family.
        """
        query = Query(
            of="pending", search=search, labels=labels or {}, agent=agent, after=after, limit=limit
        )
        return cast("PendingPage", await self._backend.listing(query))

    async def failures(
        self,
        *,
        since: datetime.datetime | float | None = None,
        cause: str | None = None,
        search: str = "",
        labels: Mapping[str, str] | None = None,
        agent: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> FailurePage:
        """Failed turns, and parked sends, alarms and hooks, in all sessions. This wakes none.

        since: a Unix time, or a `datetime` with a zone. The last filters are as for `sessions`.
        cause: a whole one, or its part before the colon.
        """
        query = Query(
            of="failures",
            since=unix_time(since),
            cause=cause,
            search=search,
            labels=labels or {},
            agent=agent,
            after=after,
            limit=limit,
        )
        return cast("FailurePage", await self._backend.listing(query))

    async def usage(
        self, *, by: str = "agent", since: datetime.datetime | float | None = None
    ) -> UsageReport:
        """The tokens that all sessions have spent, and their cost. This wakes none of them.

        by: "agent", "model", "day", "hour", or "label:" and a label's name.
        since: as for `failures`. It counts from the start of that hour.
        """
        query = Query(of="usage", by=by, since=unix_time(since))
        return cast("UsageReport", await self._backend.listing(query))


class Session(Operations, Board):
    """A handle on one session. `runtime.session(id)` and `client.session(id)` make one.

    Each method returns once what it wrote is on disk. Cancelling a method stops the wait, and its
    write may still happen. Any method may raise `InvalidRequestError` for a bad argument,
    `OverloadedError` if it did nothing and should be sent again later, or `StorageError`.
    """

    def __init__(self, backend: Backend, id: str) -> None:
        super().__init__(backend, id)
        self._backend = backend

    def events(self, after: str | int | None = None) -> EventStream:
        """Iterate over the stored events after a cursor, or from the start, and then live ones.

        It never ends by itself. If the cursor's events are no longer kept, the first event is a
        `reset`, which holds a snapshot to start from.
        """
        return EventStream(self, after)

    async def turn(self, id: str) -> Turn:
        """Attach to a turn by its id, or by the id of any of its runs."""
        return Turn(self, (await self.read_turn(id)).run, replayed=True)

    async def _perform(self, operation: BaseOperation, arguments: dict[str, Any]) -> Any:
        if not operation.starts_a_turn:
            return await super()._perform(operation, arguments)
        started, feed = await self._backend.enter(self.id, operation.name, arguments)
        return Turn(self, started.run, started.replayed, feed)


class EventStream:
    """An async iterator of events. `cursor` resumes just after the last one that it gave."""

    def __init__(self, session: Session, after: str | int | None) -> None:
        self._session = session
        self._position = parse_cursor(after)
        self._feed: Feed | None = None
        self._ready: collections.deque[Item] = collections.deque()

    @property
    def cursor(self) -> str:
        """Pass it to `events(after=)`."""
        return format_cursor(*self._position)

    def __aiter__(self) -> EventStream:
        return self

    async def __anext__(self) -> AnyEvent:
        if self._feed is None:
            self._feed = await self._session._backend.subscribe(self._session.id, self.cursor)
        if not self._ready:
            self._ready.extend(await self._feed.receive())
        event = self._ready.popleft().event
        epoch = parse_cursor(self._feed.cursor)[0]
        self._position = position_after(event, epoch, self._position[1])
        return cast("AnyEvent", with_its_state(event))

    async def aclose(self) -> None:
        """Stop following. Dropping the iterator does the same."""
        if self._feed is not None:
            self._feed.close()
            self._feed = None
            self._ready.clear()


class Turn:
    """The runs that answer one input. `run` is the run that the entry started or found."""

    def __init__(
        self, session: Session, run: Run, replayed: bool, feed: Feed | None = None
    ) -> None:
        self.id = run.turn_id
        self.run = run
        self.replayed = replayed
        self._session = session
        # It has listened since before the entry, so `events` misses no delta of a quick model.
        self._early_feed = feed

    def __repr__(self) -> str:
        return f"<Turn {self.id!r} of session {self._session.id!r}>"

    async def result(self) -> TurnResult:
        """Wait until the turn ends or needs an answer. The wait lasts through any recoveries.

        A turn that fails does not raise: look at the result's `status` and `error`. Cancelling the
        wait does not stop the turn; `session.interrupt` does.
        """
        state = await self._session.read_turn(self.id)
        if state.result.seq is None:
            state = await self._wait(state, until_started=False)
        if self._early_feed is not None:
            self._early_feed.close()
            self._early_feed = None
        return state.result

    async def events(self) -> AsyncIterator[AnyEvent]:
        """Iterate over the turn's events from `run`'s start, until it ends or needs an answer.

        Leaving the loop early does not stop the turn.
        """
        feed, self._early_feed = self._early_feed, None
        start_seq = self.run.start_seq
        if feed is None or start_seq is None or self.replayed:
            state = await self._session.read_turn(self.id)
            if start_seq is None:
                state = await self._wait(state, until_started=True)
            # With its epoch, so that a session which is deleted meanwhile ends the wait.
            epoch = parse_cursor(state.cursor)[0]
            after = format_cursor(epoch, (start_seq or state.run.start_seq or 1) - 1)
            feed = await self._session._backend.subscribe(self._session.id, after)
        own_runs = {self.run.id}
        try:
            while True:
                for item in await feed.receive():
                    event = item.event
                    if isinstance(event, RunStarted) and (
                        event.turn_id == self.id or event.continues in own_runs
                    ):
                        own_runs.add(event.run_id or "")
                    # Ask before yielding: the caller may answer the very event that ends the wait.
                    is_last = isinstance(event, _SETTLING) and await self._ends_with(event)
                    if event.run_id in own_runs or isinstance(event, Reset):
                        yield with_its_state(event)
                    if is_last:
                        return
        finally:
            feed.close()

    async def _ends_with(self, event: NumberedEvent | Reset) -> bool:
        if isinstance(event, RunStarted) and event.turn_id == self.id:
            return False
        if isinstance(event, RunFinished) and event.status == "completed":
            return True
        settled_at = (await self._session.read_turn(self.id)).result.seq
        reached = event.seq if isinstance(event, NumberedEvent) else event.snapshot.seq
        return settled_at is not None and settled_at <= reached

    async def _wait(self, state: TurnState, until_started: bool) -> TurnState:
        feed = await self._session._backend.subscribe(self._session.id, state.cursor)
        try:
            while (state.run.start_seq if until_started else state.result.seq) is None:
                if any(isinstance(item.event, _SETTLING) for item in await feed.receive()):
                    state = await self._session.read_turn(self.id)
        finally:
            feed.close()
        return state
