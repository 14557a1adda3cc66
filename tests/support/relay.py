"""A TCP relay on loopback that can lose what passes through it."""

import contextlib

import trio

from cellkeep.actors.background import open_background


class Relay:
    def __init__(self, port):
        self.port = port
        self.drops_requests = self.drops_answers = False
        self.has_dropped = trio.Event()
        self._connections = set()

    def cut(self):
        """Break every connection; new ones lose nothing."""
        self.drops_requests = self.drops_answers = False
        for scope in self._connections:
            scope.cancel()

    async def handle(self, client):
        async def pump(source, sink, drops):
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    if getattr(self, drops):
                        self.has_dropped.set()
                    else:
                        await sink.send_all(data)
            nursery.cancel_scope.cancel()

        async with (
            await trio.open_tcp_stream("127.0.0.1", self.port) as server,
            trio.open_nursery() as nursery,
        ):
            self._connections.add(nursery.cancel_scope)
            nursery.start_soon(pump, client, server, "drops_requests")
            nursery.start_soon(pump, server, client, "drops_answers")


@contextlib.asynccontextmanager
async def relay_to(port):
    relay = Relay(port)
    async with open_background() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, relay.handle, listeners)
        relay.url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        yield relay
