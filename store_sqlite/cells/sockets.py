"""The methods that run when a websocket opens and closes."""

from cellkeep.store_sqlite.cells import failures, methods
from cellkeep.store_sqlite.cells.frames import Origin
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.cell_code import Socket
from cellkeep.store_sqlite.values.errors import OverloadedError


def connect(tx: Transaction, socket: Socket, wanted: str | None) -> None:
    """Admit a socket, or raise. `wanted` is the cell to ask if the session has none yet."""
    socket.is_admitted = False
    socket.cell = cell = tx.env.cells.get(tx.head.cell or wanted or "")
    if cell is not None and cell.on_connect is not None:
        if tx.head.deleting:
            raise OverloadedError("The session is being deleted. Try again.", cause="deleting")
        with failures.as_seen_by(tx.caller):
            methods.call(tx, cell.on_connect, {"given": socket.connection}, _origin(socket))
    socket.is_admitted = True


def check(tx: Transaction, socket: Socket, wanted: str | None) -> None:
    """For a request over HTTP: raise if `connect` would, and keep nothing that it does."""
    tx.try_out(lambda tx: connect(tx, socket, wanted))


def disconnect(tx: Transaction, socket: Socket) -> None:
    cell = tx.env.cells.get(tx.head.cell) if tx.head.cell else socket.cell
    method = cell and cell.on_disconnect
    if method and socket.is_admitted and not tx.head.deleting:
        methods.call(tx, method, {"given": socket.connection}, _origin(socket))


def _origin(socket: Socket) -> Origin:
    return Origin(subject=socket.connection.caller, claims=socket.claims, socket=socket)
