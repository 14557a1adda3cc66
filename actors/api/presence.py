"""An open websocket, as a cell's methods see it."""

import contextlib
from collections.abc import AsyncIterator, Awaitable

import trio

from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.runtime.interfaces import Kernel, Peer
from cellkeep.actors.runtime.ownership.forwarding import Handler, at_owner, route
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.cells import sockets
from cellkeep.store_sqlite.transaction import Caller, Transaction
from cellkeep.store_sqlite.values.cell_code import Connection, Socket
from cellkeep.store_sqlite.values.errors import CellkeepError, NotFoundError

# The request is in the mailbox by then, and stays there.
_WAIT_FOR_DISCONNECT_SECONDS = 2


@contextlib.asynccontextmanager
async def present(call: Call, cell: str | None) -> AsyncIterator[Connection]:
    """Be one of the session's connections. `cell` is for a session that belongs to none yet.

    That ends, as in a restart, if the session moves to another process.
    """
    async with contextlib.AsyncExitStack() as stack:

        async def there(peer: Peer) -> Connection:
            items = peer.open(_PRESENT.name, call.session_id, [call.caller, cell])
            stack.callback(items.close)
            connection: Connection = _PRESENT.result.decode(await items.next())
            return connection

        def here() -> Awaitable[Connection]:
            return stack.enter_async_context(_present_here(call, cell))

        yield await route(call.kernel, call.session_id, here, there, repeatable=True)


async def present_for_a_peer(
    kernel: Kernel, session_id: str, caller: Caller, cell: str | None
) -> AsyncIterator[Connection]:
    async with _present_here(Call(kernel, session_id, caller), cell) as connection:
        yield connection
        await trio.sleep_forever()


_PRESENT = Handler(present_for_a_peer)


@contextlib.asynccontextmanager
async def _present_here(call: Call, cell: str | None) -> AsyncIterator[Connection]:
    kernel = call.kernel
    if cell is not None and cell not in kernel.cells:
        raise NotFoundError(
            f"There is no cell {cell!r:.80}. The cells are: {', '.join(kernel.cells) or 'none'}.",
            cause="unknown_cell",
        )
    has_hooks = any(each.on_connect or each.on_disconnect for each in kernel.cells.values())
    connection = Connection(call.caller.connection or kernel.platform.new_id(), call.caller.subject)
    socket = Socket(connection, is_admitted=not has_hooks, claims=call.caller.claims)
    stream = kernel.stream(call.session_id)
    stream.sockets += (socket,)
    was_refused = False
    try:
        try:
            if has_hooks:
                await _connect(call, socket, cell)
        except CellkeepError:
            was_refused = True
            raise
        yield connection
    finally:
        stream.sockets = tuple(other for other in stream.sockets if other is not socket)
        if has_hooks and not (was_refused or kernel.is_draining):
            await _disconnect(call, socket)


async def check_is_welcome(call: Call) -> None:
    """A cell that would refuse a token's socket refuses its requests over HTTP too."""
    if any(each.on_connect for each in call.kernel.cells.values()):
        await _try_to_connect(call.kernel, call.session_id, call.caller)


@at_owner(repeatable=True)
async def _try_to_connect(kernel: Kernel, session_id: str, caller: Caller) -> None:
    socket = Socket(Connection(kernel.platform.new_id(), caller.subject), claims=caller.claims)

    def check(tx: Transaction) -> None:
        tx.caller = caller
        sockets.check(tx, socket, caller.cell)

    await kernel.ask(session_id, check, Lane.REQUEST)


async def _connect(call: Call, socket: Socket, cell: str | None) -> None:
    def connect(tx: Transaction) -> None:
        tx.caller = call.caller
        sockets.connect(tx, socket, cell)

    # A socket must open even in a full pool or a shutdown, since it may carry a stop.
    await call.kernel.ask(call.session_id, connect, Lane.UNBOUNDED, is_urgent=True)


async def _disconnect(call: Call, socket: Socket) -> None:
    with (
        trio.move_on_after(_WAIT_FOR_DISCONNECT_SECONDS, shield=True),
        contextlib.suppress(CellkeepError),
    ):
        await call.kernel.ask(
            call.session_id,
            lambda tx: sockets.disconnect(tx, socket),
            Lane.UNBOUNDED,
            is_urgent=True,
        )
