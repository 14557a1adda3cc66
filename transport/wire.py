"""What the server and the client agree on."""

import urllib.parse

import trio

PROTOCOL = 1
DEFAULT_PORT = 8484
# As a websocket's `after`: only what happens from now on.
END = "end"
# With it, an admin acts for a user. It holds the JSON of a caller and claims, quoted as in a URL.
ACTING_FOR = "cellkeep-acting-for"
# In an ASGI scope: the path that the app is mounted at.
PREFIX = "cellkeep.prefix"


def session_path(session_id: str) -> str:
    return f"/v1/sessions/{urllib.parse.quote(session_id, safe='')}"


class StreamWrapper(trio.abc.Stream):
    """Passes everything on, so that a subclass can change one thing."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        return await self._stream.receive_some(max_bytes)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()
