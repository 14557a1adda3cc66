"""`cellkeep demo`."""

import contextlib
import tempfile
import threading
from pathlib import Path

import click

from cellkeep._cli import logs, options
from cellkeep._cli.app import App
from cellkeep._cli.demo import agents, tour
from cellkeep._cli.server import inheritance, running
from cellkeep._cli.server.settings import Settings, announce
from cellkeep.actors.topology import Topology
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.transport.server.serving import Server


@click.command()
@options.option("--data", type=Path, help="Keep the sessions here, not in a temporary folder.")
@options.port
def demo(data: Path | None, port: int) -> int:
    """Serve a demo agent and a guided tour. It needs no key, no file and no network."""
    # Its tools need little stack, and a memory cap may count what is only reserved.
    threading.stack_size(1024 * 1024)
    logs.configure("warning", as_json=False)
    with contextlib.ExitStack() as cleanup:
        if (inherited := inheritance.receive()) is not None:
            data = Path(inherited.data)
        folder = data or cleanup.enter_context(tempfile.TemporaryDirectory(prefix="cellkeep-demo-"))
        settings = Settings(
            load_app=lambda: App([agents.assistant, *tour.AGENTS]),
            topology=Topology(Folder.at(folder)),
            port=port,
            # The tour really kills the server, so something must be there to start it again.
            is_supervised=True,
            routes=tour.ROUTES,
            announce=_greet,
        )
        return running.run(settings, inherited)


def _greet(server: Server, app: App) -> None:
    announce(server, App(app.agents[:1]))
    where = "" if server.url == options.DEFAULT_URL else f" {server.url}"
    click.echo(f"Take the tour at {server.url}/#/tour")
    click.echo(f"Or, in another terminal, run `cellkeep chat{where}` and type: add 2 and 3")


COMMANDS = (demo,)
