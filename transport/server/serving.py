"""Listening on the port."""

import errno
import functools
import os
import ssl
from collections.abc import Iterable, Sequence

import attrs
import trio
import trio_websocket
from starlette.routing import BaseRoute

from cellkeep.actors.logs import log
from cellkeep.actors.opening import Runtime
from cellkeep.actors.runtime.node.pool import spare_descriptors
from cellkeep.store_sqlite.disk.forking import keep_from_children
from cellkeep.store_sqlite.values.errors import InvalidRequestError, OverloadedError, TransportError
from cellkeep.transport import wire
from cellkeep.transport.server.app import build_app
from cellkeep.transport.server.connection import Connection
from cellkeep.transport.server.gate import Authorize, Gate
from cellkeep.transport.server.peers import Forwarder
from cellkeep.transport.server.routes import CONNECTION_ERRORS
from cellkeep.transport.server.upgrade import serve_websocket

# Connections over the limit that are told so; any more are just closed.
_POLITE_REFUSALS = 16

FilePath = str | os.PathLike[str]


@attrs.frozen
class Server:
    """Where a server listens."""

    url: str
    port: int


async def serve(
    runtime: Runtime,
    host: str = "127.0.0.1",
    port: int = wire.DEFAULT_PORT,
    *,
    token: str | None = None,
    allowed_origins: Iterable[str] = (),
    allowed_hosts: Iterable[str] = (),
    authorize: Authorize | None = None,
    tls_cert: FilePath | None = None,
    tls_key: FilePath | None = None,
    _routes: Sequence[BaseRoute] = (),
    task_status: trio.TaskStatus[Server] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve a runtime over HTTP and websockets, until cancelled.

    `await nursery.start(serve, runtime)` returns a `Server` once it listens. Port 0 picks any.

    token: the admin token, which is required unless `host` is a loopback address.
    allowed_origins, allowed_hosts: the web pages that may call it, and the names it answers to.
    authorize: a plain or async function that may refuse any request, by returning `False`.
    tls_cert, tls_key: files, to serve HTTPS.

    Raises `TransportError` if it cannot listen. Cancelling closes connections, and stops no run.
    """
    gate = Gate(runtime, host, token, allowed_origins, allowed_hosts, authorize)
    tls = _tls_context(tls_cert, tls_key)
    app = build_app(gate, _routes)
    limits = gate.host.limits
    most_connections = limits.connections or spare_descriptors() - _POLITE_REFUSALS // 4

    async def handle(socket: trio.SocketStream) -> None:
        keep_from_children(socket.socket)
        stream: trio.abc.Stream = socket
        if tls is not None:
            stream = trio.SSLStream(socket, tls, server_side=True, https_compatible=True)
        upgrade = functools.partial(serve_websocket, app, limits, None if tls else socket.socket)
        connection = Connection(stream, app, upgrade, limits.stall_seconds)
        gate.connections += 1
        try:
            if gate.connections <= most_connections:
                await connection.serve()
            elif gate.connections <= most_connections + _POLITE_REFUSALS:
                message = f"The server has its limit of {most_connections} connections."
                with trio.move_on_after(2):
                    await connection.refuse(OverloadedError(message, cause="too_many_connections"))
        except* (*CONNECTION_ERRORS, trio_websocket.ConnectionClosed):
            pass
        except* Exception:
            log.exception("A connection failed.")
        finally:
            gate.connections -= 1

    listeners = await _listen(host, port)
    for listener in listeners:
        keep_from_children(listener.socket)
    port = listeners[0].socket.getsockname()[1]
    shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    authority = f"[{shown}]:{port}" if ":" in shown else f"{shown}:{port}"
    gate.url = f"{'https' if tls else 'http'}://{authority}"
    gate.host.folder.note_served_at(gate.url)
    gate.host.forward = Forwarder(gate.host, token).forward
    async with trio.open_nursery() as nursery:
        await nursery.start(trio.serve_listeners, handle, listeners)
        task_status.started(Server(gate.url, port))


async def _listen(host: str, port: int) -> list[trio.SocketListener]:
    try:
        # With port 0, each address of "localhost" would get a port of its own.
        return await trio.open_tcp_listeners(
            port, host="127.0.0.1" if host == "localhost" else host
        )
    except (OSError, OverflowError) as error:
        in_use = getattr(error, "errno", None) == errno.EADDRINUSE
        reason = "the port is in use. Choose another, or 0 for any" if in_use else error
        raise TransportError(f"Cannot listen on {host}:{port}: {reason}.") from None


def _tls_context(cert: FilePath | None, key: FilePath | None) -> ssl.SSLContext | None:
    if cert is None and key is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert or "", key)
    except OSError as error:
        raise InvalidRequestError(
            f"Cannot load the certificate {cert} with the key {key}: {error.strerror}."
        ) from None
    return context
