"""A worker: one runtime, serving the supervisor's port."""

import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path

import attrs
import trio

from cellkeep._cli.app import App
from cellkeep._cli.server.channel import Channel, Order
from cellkeep._cli.server.settings import Settings
from cellkeep.actors.background import open_background
from cellkeep.actors.opening import Runtime, open_in
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.transport.server import serving
from cellkeep.transport.server.gate import Gate
from cellkeep.transport.server.service import Service

# After a deploy, for answers that follow a long turn in its new process.
_SECONDS_TO_LINGER = 3600


class Worker:
    def __init__(
        self,
        settings: Settings,
        number: int,
        listeners: list[trio.SocketListener],
        channel: Channel,
    ) -> None:
        self._settings, self._listeners, self._channel = settings, listeners, channel
        port = listeners[0].socket.getsockname()[1]
        self._server = serving.describe(settings.host, port, settings.tls_cert is not None)
        given = settings.topology
        self._topology = attrs.evolve(
            given, worker=number, server=(settings.host, self._server.url)
        )
        self._is_serving = False

    async def run(self, load_app: Callable[[], App]) -> bool:
        """`False` if it could not start."""
        channel, settings = self._channel, self._settings
        async with channel.stream, open_background() as nursery:
            nursery.start_soon(channel.listen)
            nursery.start_soon(self._give_up_starting, nursery.cancel_scope)
            try:
                app = load_app()
                tls = serving.tls_context(settings.tls_cert, settings.tls_key)
                async with app.open_deps() as deps:
                    await channel.say("loaded")
                    await channel.until("go")
                    code = app.agents, app.cells, deps, settings.limits, settings.telemetry
                    async with open_in(self._topology, *code) as runtime:
                        gate = self._gate_of(runtime, app)
                        await self._serve(app, gate, Service(gate, tls, settings.routes))
            except CellkeepError as error:
                if self._is_serving:
                    raise
                with trio.CancelScope(shield=True):
                    await channel.say("failed", error.message)
                return False
        return True

    def _gate_of(self, runtime: Runtime, app: App) -> Gate:
        given = self._settings
        sites = given.allowed_origins, given.allowed_hosts
        gate = Gate(runtime, given.host, given.token, *sites, app.authorize)
        gate.url = self._server.url
        gate.metrics.backup_target = given.back_up.label if given.back_up else None
        gate.folder.note_served_at(gate.url)
        return gate

    async def _give_up_starting(self, life: trio.CancelScope) -> None:
        await self._channel.until("stop", "leave")
        if not self._is_serving:
            life.cancel()

    async def _serve(self, app: App, gate: Gate, service: Service) -> None:
        channel = self._channel

        async def share() -> None:
            await self._topology.begin_to_share(gate.host)
            service.work_beside_others(Path(channel.heard["share"]))
            await channel.say("shared")

        async def announce() -> None:
            with contextlib.suppress(OSError):
                self._settings.announce(self._server, app)

        async def on(word: Order, obey: Callable[[], Awaitable[None]]) -> None:
            if await channel.until(word):
                await obey()

        async def free_the_port() -> None:
            """A supervisor that is killed must not keep its successor from starting."""
            await channel.until()
            service.stop_accepting()

        async with open_background() as nursery:
            self._is_serving = True
            await channel.say("ready")
            # Or a socket might open on a session that is about to move to a worker that is later.
            if self._topology.cluster is None:
                await channel.until("serve", "stop", "leave")
            await nursery.start(service.run, self._listeners)
            nursery.start_soon(on, "share", share)
            nursery.start_soon(on, "announce", announce)
            nursery.start_soon(free_the_port)
            await channel.until("stop", "leave")
            async with open_background() as grace:
                grace.start_soon(self._cancel_on_hurry, grace.cancel_scope)
                await self._wind_down(gate, service)
            await trio.sleep(0.05)

    async def _cancel_on_hurry(self, scope: trio.CancelScope) -> None:
        while not await self._channel.until("hurry"):
            await trio.sleep(0.1)  # With no supervisor, a signal may still say it.
        scope.cancel()

    async def _wind_down(self, gate: Gate, service: Service) -> None:
        """Subscribers stay connected for as long as their sessions are here."""
        if is_replaced := "leave" in self._channel.heard:
            service.stop_accepting()
        gate.is_stopping = not is_replaced
        has_handed_over = await gate.host.drain()
        await self._channel.say("left")
        if has_handed_over:
            async with open_background() as nursery:
                nursery.cancel_scope.relative_deadline = _SECONDS_TO_LINGER
                nursery.start_soon(self._limit_on_stop, nursery.cancel_scope)
                await service.finish_connections()

    async def _limit_on_stop(self, scope: trio.CancelScope) -> None:
        await self._channel.until("stop")
        scope.relative_deadline = self._settings.limits.shutdown_grace_seconds
