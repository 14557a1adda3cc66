"""Handing a connection to another worker of the same server, by its descriptor.

A websocket then needs no second process for each frame, and an idle connection outlives a deploy.
"""

import array
import contextlib
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio

from cellkeep.actors.runtime.ownership.networks import listen_at, private

# It gets the connection, what has been read from it, and whether TLS has been taken off it.
Handle = Callable[[trio.SocketStream, bytes, bool], Awaitable[None]]


class Siblings:
    """Each listens in one folder, under its member's id."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def has(self, member_id: str) -> bool:
        return member_id.isalnum() and (self._folder / member_id).exists()

    async def listen(self, member_id: str, handle: Handle, nursery: trio.Nursery) -> None:
        async def take(sibling: trio.SocketStream) -> None:
            async with sibling:
                try:
                    given = await _receive(sibling)
                except (OSError, trio.BrokenResourceError):
                    return
            if given is not None:
                await handle(*given)

        listener = await listen_at(str(self._folder / member_id))
        try:
            await trio.serve_listeners(take, [listener], handler_nursery=nursery)
        finally:
            (self._folder / member_id).unlink(missing_ok=True)

    async def give(
        self, member_id: str, connection: trio.SocketStream, taken: bytes, is_relayed: bool = False
    ) -> bool:
        """If that fails, the connection is as it was."""
        descriptor = array.array("i", [connection.socket.fileno()])
        with contextlib.suppress(OSError, trio.BrokenResourceError):
            async with await trio.open_unix_socket(self._folder / member_id) as sibling:
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor)]
                await private(sibling).socket.sendmsg([bytes([is_relayed])], rights)
                await sibling.send_all(taken)
                await sibling.send_eof()
                return bool(await sibling.receive_some())
        return False

    async def relay(self, member_id: str, stream: trio.abc.Stream, taken: bytes) -> None:
        """For TLS, whose state cannot be handed over."""
        ours, theirs = (private(trio.SocketStream(end)) for end in trio.socket.socketpair())

        async def copy(source: trio.abc.Stream, target: trio.abc.Stream) -> None:
            async for data in source:
                await target.send_all(data)
            nursery.cancel_scope.cancel()

        async with ours, trio.open_nursery() as nursery:
            async with theirs:
                await self.give(member_id, theirs, taken, True)
            nursery.start_soon(copy, ours, stream)
            nursery.start_soon(copy, stream, ours)


async def _receive(sibling: trio.SocketStream) -> tuple[trio.SocketStream, bytes, bool] | None:
    size = array.array("i").itemsize
    flag, rights, _, _ = await sibling.socket.recvmsg(1, socket.CMSG_SPACE(size))
    if not (rights and rights[0][2]):
        return None
    with contextlib.ExitStack() as on_failure:
        given = on_failure.enter_context(
            trio.socket.socket(fileno=array.array("i", rights[0][2])[0])
        )
        given.set_inheritable(False)
        taken = b"".join([bytes(data) async for data in sibling])
        await sibling.send_all(b"!")
        on_failure.pop_all()
    return private(trio.SocketStream(given)), taken, flag == b"\x01"
