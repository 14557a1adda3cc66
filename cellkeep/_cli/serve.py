"""`cellkeep serve`."""

import contextlib
import functools
import gc
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click
import trio

from cellkeep._cli import logs, options, supervisor
from cellkeep._cli.app import App, load_app
from cellkeep.actors.background import open_background
from cellkeep.actors.observers.telemetry import Telemetry
from cellkeep.actors.opening import open_runtime
from cellkeep.store_sqlite.disk import forking
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.transport.server import serving

if TYPE_CHECKING:
    from cellkeep.actors.backups import Schedule

_STOPS = signal.SIGINT, signal.SIGTERM
_FILE = click.Path(exists=True, dir_okay=False)


def _parse_limits(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> Limits:
    names = attrs.fields_dict(Limits)
    values: dict[str, Any] = {}
    for setting in given:
        name, _, value = setting.partition("=")
        name = name.strip().replace("-", "_")
        if name not in names:
            raise click.BadParameter(f"there is no limit {name!r}; there are {', '.join(names)}")
        values[name] = (click.FLOAT if name.endswith(("_seconds", "_days")) else click.INT)(value)
    return Limits(**values)


@click.command()
@click.argument("app", envvar="CELLKEEP_APP")
@options.option("--data", default=options.DEFAULT_DATA, type=Path, help="The data folder.")
@options.option("--host", default="127.0.0.1", help="Other than loopback, it needs --token.")
@options.port
@options.option("--token", help="The admin token that callers must send.")
@options.option("--allow-origin", "allowed_origins", multiple=True, help="A site that may call.")
@options.option("--allow-host", "allowed_hosts", multiple=True, help="A name to answer to.")
@options.option("--tls-cert", type=_FILE, help="A PEM certificate chain.")
@options.option("--tls-key", type=_FILE, help="Its private key.")
@options.option("--limit", multiple=True, callback=_parse_limits, metavar="NAME=N", help="A limit.")
@options.option("--sync/--no-sync", default=True, help="Without it, a power cut can lose commits.")
@options.option("--backup-to", metavar="TARGET", help="Keep a backup in this folder or remote.")
@options.option(
    "--backup-every", default="1m", type=options.duration, metavar="TIME", help="How often."
)
@options.backup_keep
@options.option("--reload", is_flag=True, help="Restart when a Python file or .env changes.")
@options.option("--telemetry", is_flag=True, help="Export traces over OTLP. See OTEL_* variables.")
@options.option("--telemetry-content", is_flag=True, help="The same, with the text of messages.")
@options.option("--log-level", default="info", type=click.Choice(["debug", "info", "warning"]))
@options.option("--log-format", default="text", type=click.Choice(["text", "json"]))
def serve(
    app: str,
    data: Path,
    limit: Limits,
    sync: bool,
    backup_to: str | None,
    backup_every: float,
    backup_keep: float | None,
    reload: bool,
    telemetry: bool,
    telemetry_content: bool,
    log_level: str,
    log_format: str,
    **server: Any,
) -> None:
    """Serve every Agent and Cell at the top level of APP, a Python file or module."""
    if reload and not supervisor.is_supervised():
        supervisor.supervise(supervisor.on_change(Path(app).parent))
        return
    logs.configure(log_level, log_format == "json")
    traces = Telemetry(content=telemetry_content) if telemetry or telemetry_content else None
    back_up = _schedule_backups(data, backup_to, backup_every, backup_keep)
    run_server(load_app(app), data, limit, sync, server, telemetry=traces, back_up=back_up)


def _schedule_backups(
    data: Path, address: str | None, seconds: float, keep: float | None
) -> "Schedule | None":
    if address is None:
        for name in filter(options.was_typed, ("backup_every", "backup_keep")):
            raise click.UsageError(f"--{name.replace('_', '-')} needs --backup-to.")
        return None
    if seconds <= 0:
        raise click.UsageError("--backup-every must be longer than 0s.")
    from cellkeep.actors import backups  # Only a server that backs up pays for these imports.

    return backups.Schedule(Folder.at(data), address, seconds, keep)


def announce(server: serving.Server, app: App) -> None:
    names = [agent.name for agent in app.agents] + [cell.name for cell in app.cells]
    click.echo(f"Serving {', '.join(names)} at {server.url}")


def run_server(
    app: App,
    data: Path,
    limits: Limits,
    sync: bool,
    server: dict[str, Any],
    on_ready: Callable[[serving.Server, App], None] = announce,
    telemetry: Telemetry | None = None,
    back_up: "Schedule | None" = None,
) -> None:
    async def main() -> None:
        await until_a_signal()
        if back_up is not None:
            with trio.open_signal_receiver(*_STOPS) as signals:
                async with open_background() as patience:
                    patience.start_soon(_cancel_on_signal, signals, patience.cancel_scope)
                    await back_up.finish()

    async def until_a_signal() -> None:
        async with (
            app.open_deps() as deps,
            open_runtime(
                data,
                app.agents,
                cells=app.cells,
                deps=deps,
                limits=limits,
                sync=sync,
                telemetry=telemetry,
            ) as runtime,
            open_background() as nursery,
        ):
            with trio.open_signal_receiver(*_STOPS) as signals:
                start = functools.partial(serving.serve, runtime, authorize=app.authorize, **server)
                on_ready(await nursery.start(start), app)
                if back_up is not None:
                    runtime._metrics.backup_target = back_up.label
                    nursery.start_soon(back_up.run)
                await anext(signals)
                # Subscribers stay connected through the grace period. A second signal ends it.
                async with open_background() as grace:
                    grace.start_soon(_cancel_on_signal, signals, grace.cancel_scope)
                    await runtime._host.drain()
                await trio.sleep(0.05)

    if supervisor.is_supervised():
        supervisor.stop_with_supervisor()
    _raise_descriptor_limit()
    forking.in_each_child(_restore_signals)
    gc.freeze()  # What the app's imports made is here to stay too.
    # A request gives up the GIL dozens of times, and beside a busy thread it waits at each.
    sys.setswitchinterval(0.0005)
    trio.run(main)


def _restore_signals() -> None:
    """Or a pool could not end its workers."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


async def _cancel_on_signal(signals: Any, scope: trio.CancelScope) -> None:
    await anext(signals)
    scope.cancel()


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):  # macOS refuses more than the second.
        with contextlib.suppress(ValueError, OSError):
            wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return


COMMANDS = (serve,)
