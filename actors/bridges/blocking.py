"""The handles for code with no event loop. They drive the async ones, whose portal never yields."""

from __future__ import annotations

import contextlib
import datetime
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar

from cellkeep.actors.api.board import Board, LoserPath, Updated
from cellkeep.actors.api.handles import Session, Sessions, Turn
from cellkeep.actors.api.operation_row import BaseOperation, Blocking
from cellkeep.actors.api.operations import BoardOperations, Operations
from cellkeep.actors.reports.failures import FailurePage
from cellkeep.actors.reports.usage import UsageReport
from cellkeep.actors.runtime.node.listing import PendingPage, SessionPage
from cellkeep.store_sqlite.values.board_records import WorkItem
from cellkeep.store_sqlite.values.errors import CellkeepError, InvalidRequestError
from cellkeep.store_sqlite.values.events import AnyEvent
from cellkeep.store_sqlite.values.records import SessionStatus, TurnResult

T = TypeVar("T")


def _finish(awaitable: Awaitable[T]) -> T:
    try:
        next(awaitable.__await__())
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise InvalidRequestError("A blocking handle takes plain functions, not async ones.")


def _iterate(events: AsyncIterator[AnyEvent]) -> Iterator[AnyEvent]:
    with contextlib.suppress(StopAsyncIteration):
        while True:
            yield _finish(anext(events))


class BlockingBoard(BoardOperations, Blocking):
    """`Board` without `await`."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self.id = board.id

    def update_document(
        self,
        key: str,
        derive: Callable[[Any], Any],
        *,
        on_conflict: LoserPath = "rederive",
        attempts: int = 1000,
    ) -> Updated:
        """See `Board.update_document`."""
        board = self._board
        return _finish(
            board.update_document(key, derive, on_conflict=on_conflict, attempts=attempts)
        )

    @contextlib.contextmanager
    def claimed(
        self, holder: str | None = None, ttl: float = 60, *, item_id: str | None = None
    ) -> Iterator[WorkItem | None]:
        """See `Board.claimed`. A thread cannot be cancelled, so a lost claim raises at the end."""
        if (item := self.claim(holder, ttl, item_id=item_id).claim) is None:
            yield None
            return
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(ttl / 3):
                with contextlib.suppress(CellkeepError):
                    _finish(self._board._keep(item))

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield item
        except BaseException as error:
            with contextlib.suppress(CellkeepError):
                _finish(self._board._give_back(item, error))
            raise
        finally:
            ended.set()
        _finish(self._board._finish(item))

    def _perform(self, operation: BaseOperation, arguments: dict[str, Any]) -> Any:
        answer = _finish(self._board._perform(operation, arguments))
        return BlockingTurn(answer) if isinstance(answer, Turn) else answer


class BlockingSession(Operations, BlockingBoard):
    """`Session` without `await`."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._session = session

    def events(self, after: str | int | None = None) -> Iterator[AnyEvent]:
        """All events after a cursor, or from the start, then live ones without end."""
        return _iterate(self._session.events(after))

    def turn(self, id: str) -> BlockingTurn:
        """Attach to a turn by its id, or by the id of any of its runs."""
        return BlockingTurn(_finish(self._session.turn(id)))


class BlockingTurn:
    """`Turn` without `await`."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self.id, self.run, self.replayed = turn.id, turn.run, turn.replayed

    def result(self) -> TurnResult:
        """Wait until the turn ends or needs an answer."""
        return _finish(self._turn.result())

    def events(self) -> Iterator[AnyEvent]:
        """The turn's events, until it ends or needs an answer."""
        return _iterate(self._turn.events())


class BlockingSessions:
    """A runtime or a client without `await`. It may be shared between threads."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def session(
        self, id: str, *, caller: str | int | None = None, claims: Mapping[str, Any] | None = None
    ) -> BlockingSession:
        """See `Runtime.session`."""
        return BlockingSession(self._sessions.session(id, caller=caller, claims=claims))

    def sessions(
        self,
        *,
        search: str = "",
        labels: Mapping[str, str] | None = None,
        status: SessionStatus | None = None,
        agent: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> SessionPage:
        """A page of the sessions that pass every filter."""
        return _finish(
            self._sessions.sessions(
                search=search, labels=labels, status=status, agent=agent, after=after, limit=limit
            )
        )

    def pending(
        self,
        *,
        search: str = "",
        labels: Mapping[str, str] | None = None,
        agent: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> PendingPage:
        """A page of the calls that wait for `submit`, in all sessions."""
        return _finish(
            self._sessions.pending(
                search=search, labels=labels, agent=agent, after=after, limit=limit
            )
        )

    def failures(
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
        """Failed turns, and parked sends, alarms and hooks, in all sessions."""
        chosen: dict[str, Any] = {"search": search, "labels": labels, "agent": agent}
        return _finish(
            self._sessions.failures(since=since, cause=cause, after=after, limit=limit, **chosen)
        )

    def usage(
        self, *, by: str = "agent", since: datetime.datetime | float | None = None
    ) -> UsageReport:
        """The tokens that all sessions have spent, and their cost."""
        return _finish(self._sessions.usage(by=by, since=since))
