"""`cellkeep demo`."""

import signal
import tempfile
import threading
from pathlib import Path

import click

from cellkeep._cli import logs, options, supervisor
from cellkeep._cli.app import App
from cellkeep._cli.demo import agents, tour
from cellkeep._cli.serve import announce, run_server
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.transport.server.serving import Server


@click.command()
@options.option("--data", type=Path, help="Keep the sessions here, not in a temporary folder.")
@options.port
def demo(data: Path | None, port: int) -> int:
    """Serve a demo agent and a guided tour. It needs no key, no file and no network."""
    if data is None or not supervisor.is_supervised():
        # The tour really kills the server, so something must be there to start it again.
        with tempfile.TemporaryDirectory(prefix="cellkeep-demo-") as scratch:
            return supervisor.supervise(_was_killed, ["--data", str(data or scratch)], stays=False)
    # Its tools need little stack, and a memory cap may count what is only reserved.
    threading.stack_size(1024 * 1024)
    logs.configure("warning", as_json=False)
    app = App([agents.assistant, *tour.AGENTS])
    run_server(app, data, Limits(), True, {"port": port, "_routes": tour.ROUTES}, _greet)
    return 0


def _was_killed(code: int | None) -> bool:
    return code == -signal.SIGKILL


def _greet(server: Server, app: App) -> None:
    announce(server, App(app.agents[:1]))
    where = "" if server.url == options.DEFAULT_URL else f" {server.url}"
    click.echo(f"Take the tour at {server.url}/#/tour")
    click.echo(f"Or, in another terminal, run `cellkeep chat{where}` and type: add 2 and 3")


COMMANDS = (demo,)
