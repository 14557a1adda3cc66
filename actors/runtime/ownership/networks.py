"""How a request reaches its owner: the seam to Unix sockets, or to a cluster's HTTP."""

import contextlib
import hmac
import math
import os
import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from cellkeep.actors.runtime.ownership.members import Member
from cellkeep.store_sqlite.disk.forking import keep_from_children

Accept = Callable[[trio.abc.Stream], Awaitable[None]]

PATH = "/v1/members/"
_UPGRADE = b"connection: upgrade\r\nupgrade: cellkeep-member\r\n\r\n"
_LARGEST_HEAD = 4096


class Network(Protocol):
    # A link that is silent for so long counts as broken.
    silence_seconds: float

    async def listen(self, accept: Accept, task_status: trio.TaskStatus[str]) -> None:
        """It reports its address once it listens."""

    async def dial(self, address: str) -> trio.abc.Stream: ...

    @property
    def certificate(self) -> str:
        """For the roster. With it, a dialler knows that it has reached this member."""
        return ""

    def seal_dialled(self, stream: trio.abc.Stream, member: Member) -> trio.abc.Stream:
        """A network that strangers can reach encrypts here, and in `seal_accepted`."""
        return stream

    def seal_accepted(self, stream: trio.abc.Stream) -> trio.abc.Stream:
        return stream


class UnixSockets(Network):
    # A process that is only slow keeps its sessions, so there is nobody else to ask.
    silence_seconds = math.inf

    async def listen(self, accept: Accept, task_status: trio.TaskStatus[str]) -> None:
        # A socket's path must be short, and that of a data folder need not be.
        place = tempfile.mkdtemp(prefix="cellkeep-")
        try:
            listener = await listen_at(address := os.path.join(place, "member"))
            task_status.started(address)
            await trio.serve_listeners(accept, [listener])
        finally:
            shutil.rmtree(place, ignore_errors=True)

    async def dial(self, address: str) -> trio.abc.Stream:
        return private(await trio.open_unix_socket(address))


def remove_socket_of(member: Member) -> None:
    """For one that has died."""
    with contextlib.suppress(OSError):
        os.unlink(member.address)
        os.rmdir(os.path.dirname(member.address))


async def listen_at(path: str) -> trio.SocketListener:
    socket = keep_from_children(trio.socket.socket(trio.socket.AF_UNIX))
    await socket.bind(path)
    socket.listen(1024)
    return trio.SocketListener(socket)


def private(stream: trio.SocketStream) -> trio.SocketStream:
    keep_from_children(stream.socket)
    return stream


# A link opens as an HTTP upgrade, so that it can share a server's port. Once it is sealed, the
# dialler shows that it has read the roster.


async def introduce(network: Network, stream: trio.abc.Stream, member: Member) -> trio.abc.Stream:
    host = re.sub(r"^\w+://", "", member.address).partition("/")[0] or "localhost"
    request = f"GET {PATH}{member.id} HTTP/1.1\r\nhost: {host}\r\n"
    await stream.send_all(request.encode() + _UPGRADE)
    if not (head := await read_head(stream)).startswith(b"HTTP/1.1 101 "):
        raise trio.BrokenResourceError(f"it answered {head.splitlines()[0]!r:.80}")
    sealed = network.seal_dialled(stream, member)
    await sealed.send_all(member.secret.encode())
    return sealed


async def admit(
    network: Network, stream: trio.abc.Stream, me: Member, wanted: str
) -> trio.abc.Stream | None:
    """`wanted` is the id in the request's path."""
    if wanted != me.id:
        await stream.send_all(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
        return None
    await stream.send_all(b"HTTP/1.1 101 Switching Protocols\r\n" + _UPGRADE)
    sealed, secret, given = network.seal_accepted(stream), me.secret.encode(), b""
    while len(given) < len(secret) and (
        more := await sealed.receive_some(len(secret) - len(given))
    ):
        given += more
    return sealed if hmac.compare_digest(given, secret) else None


async def read_head(stream: trio.abc.Stream) -> bytes:
    """Its sender sends nothing more until it has had an answer."""
    head = b""
    while b"\r\n\r\n" not in head:
        if len(head) > _LARGEST_HEAD or not (more := await stream.receive_some(_LARGEST_HEAD)):
            raise trio.BrokenResourceError("the connection closed")
        head += more
    return head


def id_wanted_in(head: bytes) -> str:
    found = re.match(rb"GET %b(\w+) " % PATH.encode(), head)
    return found[1].decode() if found else ""
