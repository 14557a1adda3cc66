"""Listening on the port."""

import errno
import os
import ssl
from collections.abc import Iterable

import attrs
import trio

from cellkeep.actors.opening import Runtime
from cellkeep.store_sqlite.disk.forking import keep_from_children
from cellkeep.store_sqlite.values.errors import InvalidRequestError, TransportError
from cellkeep.transport import wire
from cellkeep.transport.server.gate import Authorize, Gate
from cellkeep.transport.server.service import Service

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
    tls = tls_context(tls_cert, tls_key)
    listeners = await listen(host, port)
    server = describe(host, listeners[0].socket.getsockname()[1], tls is not None)
    gate.url = server.url
    gate.folder.note_served_at(server.url)
    async with trio.open_nursery() as nursery:
        await nursery.start(Service(gate, tls).run, listeners)
        task_status.started(server)


def describe(host: str, port: int, is_secure: bool) -> Server:
    shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    authority = f"[{shown}]:{port}" if ":" in shown else f"{shown}:{port}"
    return Server(f"{'https' if is_secure else 'http'}://{authority}", port)


async def listen(host: str, port: int) -> list[trio.SocketListener]:
    try:
        # With port 0, each address of "localhost" would get a port of its own.
        listeners = await trio.open_tcp_listeners(
            port, host="127.0.0.1" if host == "localhost" else host
        )
    except (OSError, OverflowError) as error:
        in_use = getattr(error, "errno", None) == errno.EADDRINUSE
        reason = "the port is in use. Choose another, or 0 for any" if in_use else error
        raise TransportError(f"Cannot listen on {host}:{port}: {reason}.") from None
    for listener in listeners:
        keep_from_children(listener.socket)
    return listeners


def tls_context(cert: FilePath | None, key: FilePath | None) -> ssl.SSLContext | None:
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
