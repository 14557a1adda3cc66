"""How users' code gets back to the runtime, wherever that code happens to run.

A context may be used on the trio loop, in a thread or under asyncio. An async tool may even hand
its context to a thread, so the place is known only when the context is used.
"""

import contextlib
import threading
from collections.abc import Callable

import trio

from cellkeep.actors.api.backends import Calls
from cellkeep.actors.api.board import Board
from cellkeep.actors.bridges.blocking import BlockingBoard
from cellkeep.actors.bridges.bridged_backend import BridgedBackend
from cellkeep.actors.bridges.portal import AsyncioPortal, Portal, is_on_asyncio
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    RunSupersededError,
)


def as_blocking(board: Board | BlockingBoard) -> BlockingBoard:
    if not isinstance(board, BlockingBoard):
        raise InvalidRequestError(
            "In an async function, use board() in place of blocking_board(), and await its methods."
        )
    return board


class WayBack:
    """Make it on the trio loop."""

    def __init__(self) -> None:
        self._loop_thread = threading.get_ident()
        self._token = trio.lowlevel.current_trio_token()

    def board(self, backend: Calls, id: str) -> Board | BlockingBoard:
        """A board that is awaited on a loop, and that blocks in a thread."""
        if (portal := self._portal()) is None:
            return Board(backend, id)
        board = Board(BridgedBackend(backend, portal), id)
        return board if isinstance(portal, AsyncioPortal) else BlockingBoard(board)

    def commit(self, port: Port, rule: Callable[[Transaction, str], object]) -> None:
        """A thread waits for the commit. A loop must not block, so there it is only begun."""

        def commit_unless_ended() -> None:
            with contextlib.suppress(CellkeepError):
                port.commit_soon(rule)

        if (portal := self._portal()) is None:
            port.commit_soon(rule)
        elif isinstance(portal, AsyncioPortal):
            portal.call_soon(commit_unless_ended)
        else:
            try:
                trio.from_thread.run(lambda: port.commit(rule), trio_token=self._token)
            except (trio.RunFinishedError, trio.Cancelled):
                raise RunSupersededError("The runtime has closed.") from None

    def _portal(self) -> Portal | None:
        if threading.get_ident() == self._loop_thread:
            return None
        return (AsyncioPortal if is_on_asyncio() else Portal)(self._token)
