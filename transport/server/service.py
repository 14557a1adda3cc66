"""The server's connections: taking them, passing some on, and letting them go in a deploy."""

import contextlib
import functools
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import trio
import trio_websocket
from starlette.routing import BaseRoute

from cellkeep.actors.logs import log
from cellkeep.actors.runtime.node.pool import spare_descriptors
from cellkeep.store_sqlite.disk.forking import keep_from_children
from cellkeep.store_sqlite.values.errors import NotFoundError, OverloadedError
from cellkeep.transport.server import request_heads, sockets
from cellkeep.transport.server.app import build_app
from cellkeep.transport.server.connection import AsgiMessage, Connection
from cellkeep.transport.server.gate import Gate
from cellkeep.transport.server.routes import CONNECTION_ERRORS
from cellkeep.transport.server.upgrade import serve_websocket

if TYPE_CHECKING:
    from cellkeep.transport.server.siblings import Siblings

# Connections over the limit that are told so; any more are just closed.
_POLITE_REFUSALS = 16
_POLL_SECONDS = 0.1


class Service:
    def __init__(
        self, gate: Gate, tls: ssl.SSLContext | None, more_routes: Sequence[BaseRoute] = ()
    ) -> None:
        self._gate, self._tls, self._app = gate, tls, build_app(gate, more_routes)
        self._host, self._limits = gate.host, gate.host.limits
        self._most = self._limits.connections or spare_descriptors() - _POLITE_REFUSALS // 4
        self._connections: set[Connection] = set()
        # Of those, the links that it carries for a sibling. They never end by themselves.
        self._relays = 0
        self._accepting = trio.CancelScope()
        self._siblings: Siblings | None = None
        self._nursery: trio.Nursery

    async def run(
        self, listeners: list[trio.SocketListener], task_status: trio.TaskStatus[None]
    ) -> None:
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._accept, listeners)
            task_status.started()
            await trio.sleep_forever()

    def work_beside_others(self, folder: Path) -> None:
        """The workers of one server meet in `folder`."""
        from cellkeep.transport.server.siblings import Siblings

        self._siblings = Siblings(folder)
        self._nursery.start_soon(self._take_from_siblings, self._siblings)

    def stop_accepting(self) -> None:
        self._accepting.cancel()

    async def finish_connections(self) -> None:
        """Answer what has been asked. Send subscribers to the processes that have taken over."""
        self.stop_accepting()
        self._gate.is_leaving = True
        while len(self._connections) > self._relays:
            self._host.evict_remote_readers()
            for connection in self._connections:
                connection.is_closing = True
                if connection.idle is not None and self._heir() is not None:
                    connection.idle.cancel()
            await trio.sleep(_POLL_SECONDS)

    async def _accept(self, listeners: list[trio.SocketListener]) -> None:
        with self._accepting:
            await trio.serve_listeners(self._handle, listeners, handler_nursery=self._nursery)

    async def _take_from_siblings(self, siblings: "Siblings") -> None:
        """A node that has lost its lease joins again under a new id."""
        while router := self._host.router:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(
                    siblings.listen, id := router.member_id, self._handle, self._nursery
                )
                while router.member_id == id:
                    await trio.sleep(1)
                nursery.cancel_scope.cancel()

    def _heir(self) -> str | None:
        """A worker that can take over a connection."""
        if self._tls or self._siblings is None or self._host.router is None:
            return None
        return next(filter(self._siblings.has, self._host.router.heirs()), None)

    async def _handle(
        self, socket: trio.SocketStream, taken: bytes = b"", is_relayed: bool = False
    ) -> None:
        keep_from_children(socket.socket)
        stream: trio.abc.Stream = socket
        if self._tls is not None and not is_relayed:
            stream = trio.SSLStream(socket, self._tls, server_side=True, https_compatible=True)
        upgrade = functools.partial(self._upgrade, stream, bool(taken))
        connection = Connection(stream, self._app, upgrade, self._limits.stall_seconds)
        self._connections.add(connection)
        self._gate.metrics.connections += 1
        try:
            if len(self._connections) <= self._most:
                await connection.serve(taken)
                while connection.was_idle and not await self._give(self._heir(), stream, b""):
                    await connection.serve()
            elif len(self._connections) <= self._most + _POLITE_REFUSALS:
                message = f"The server has its limit of {self._most} connections."
                with trio.move_on_after(2):
                    await connection.refuse(OverloadedError(message, cause="too_many_connections"))
        except* (*CONNECTION_ERRORS, trio_websocket.ConnectionClosed):
            pass
        except* Exception:
            log.exception("A connection failed.")
        finally:
            self._connections.discard(connection)
            self._gate.metrics.connections -= 1
            with contextlib.suppress(OSError):
                socket.socket.close()

    async def _give(self, member_id: str | None, stream: trio.abc.Stream, taken: bytes) -> bool:
        if self._siblings is None or not isinstance(stream, trio.SocketStream):
            return False
        return member_id is not None and await self._siblings.give(member_id, stream, taken)

    async def _upgrade(
        self, stream: trio.abc.Stream, was_given: bool, scope: AsgiMessage, head: bytes, rest: bytes
    ) -> None:
        router = self._host.router
        if request_heads.is_from_a_member(scope):
            await self._link(stream, scope["path"].rpartition("/")[2], head)
            return
        found = None if was_given else sockets.PATH.fullmatch(scope["path"])
        if router and found and await self._give(router.holder_of(found[1]), stream, head + rest):
            return
        socket = stream.socket if isinstance(stream, trio.SocketStream) else None
        await serve_websocket(self._app, self._limits, socket, scope, stream, rest)

    async def _link(self, stream: trio.abc.Stream, wanted: str, head: bytes) -> None:
        if (router := self._host.router) is None:
            raise NotFoundError("This server is not a node of a cluster.")
        if wanted == router.member_id or not (self._siblings and self._siblings.has(wanted)):
            await router.accept(stream, wanted)
        elif not await self._give(wanted, stream, head):
            self._relays += 1
            try:
                await self._siblings.relay(wanted, stream, head)
            finally:
                self._relays -= 1
