"""`cellkeep demo`."""

import tempfile
from pathlib import Path

import click

from cellkeep._cli import logs, options
from cellkeep._cli.app import App
from cellkeep._cli.demo_agents import assistant
from cellkeep._cli.serve import announce, run_server
from cellkeep.store_sqlite.limits import Limits
from cellkeep.transport.server.serving import Server


@click.command()
@options.option("--data", type=Path, help="Keep the sessions here, not in a temporary folder.")
@options.port
def demo(data: Path | None, port: int) -> None:
    """Serve a demo agent. It needs no key, no file and no network."""
    logs.configure("warning", as_json=False)
    with tempfile.TemporaryDirectory(prefix="cellkeep-demo-") as scratch:
        run_server(App([assistant]), data or Path(scratch), Limits(), True, {"port": port}, _greet)


def _greet(server: Server, app: App) -> None:
    announce(server, app)
    where = "" if server.url == options.DEFAULT_URL else f" --url {server.url}"
    click.echo(f"In another terminal, run `cellkeep chat{where}` and type: add 2 and 3")
