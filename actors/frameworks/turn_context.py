"""What a framework's tools may know of their turn, and their way to other code in cellkeep."""

from typing import Any, cast

from cellkeep.actors.api.board import Board
from cellkeep.actors.api.run_backend import RunBackend
from cellkeep.actors.bridges.blocking import BlockingBoard
from cellkeep.actors.bridges.way_back import WayBack, as_blocking
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.state.states import State


class TurnContext:
    """What the function that you pass as `deps=` or `context=` is given, once for each run.

    session_id, caller, claims, context, deps: as on a `ToolContext`.
    turn_id: the same in every run of the turn, so also after a crash or an approval.
    state: a copy of the session's state, as the run began.
    """

    def __init__(self, port: Port, state: State, way_back: WayBack) -> None:
        self._port, self._way_back = port, way_back
        self.session_id: str = port.session_id
        self.turn_id: str = port.run.turn_id
        self.caller: str | None = port.run.caller
        self.claims: dict[str, Any] = codec.copy(port.run.claims or {})
        self.context: Any = codec.copy(port.run.context)
        self.state: Any = state.value()
        self.deps: Any = port.kernel.services.deps

    def board(self, id: str | None = None) -> Board:
        """The methods and shared state of the session `id`, or of this one, for an async tool.

        A run that has lost its session is refused. If a tool runs again, so do its writes, unless
        it gives `invoke` a `request_id`, made of the session's, the turn's and the call's ids.
        """
        return cast("Board", self._board(id))

    def blocking_board(self, id: str | None = None) -> BlockingBoard:
        """`board`, for a plain function."""
        return as_blocking(self._board(id))

    def _board(self, id: str | None) -> Board | BlockingBoard:
        port = self._port
        backend = RunBackend(port, port.check_fence, lambda _: port.kernel.platform.new_id())
        return self._way_back.board(backend, self.session_id if id is None else id)
