"""What the command line asks of a server."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs
import click
from starlette.routing import BaseRoute

from cellkeep._cli.app import App
from cellkeep.actors.observers.telemetry import Telemetry
from cellkeep.actors.topology import Topology
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.transport.server.serving import Server

if TYPE_CHECKING:
    from cellkeep.actors.backups import Schedule


def announce(server: Server, app: App) -> None:
    names = [agent.name for agent in app.agents] + [cell.name for cell in app.cells]
    click.echo(f"Serving {', '.join(names)} at {server.url}")


@attrs.frozen(kw_only=True)
class Settings:
    load_app: Callable[[], App]
    topology: Topology
    port: int
    host: str = "127.0.0.1"
    limits: Limits = attrs.Factory(Limits)
    workers: int = 1
    # Whether even one worker has a process of its own, and the folder whose changes deploy.
    is_supervised: bool = False
    watched: str | None = None
    token: str | None = None
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    tls_cert: str | None = None
    tls_key: str | None = None
    routes: Sequence[BaseRoute] = ()
    telemetry: Telemetry | None = None
    back_up: "Schedule | None" = None
    announce: Callable[[Server, App], None] = announce
