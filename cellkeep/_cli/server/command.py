"""`cellkeep serve`."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from cellkeep._cli import logs, options
from cellkeep._cli.app import load_app
from cellkeep._cli.server import inheritance, running
from cellkeep._cli.server.settings import Settings
from cellkeep.actors.observers.telemetry import Telemetry
from cellkeep.actors.topology import Topology
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values.limits import Limits

if TYPE_CHECKING:
    from cellkeep.actors.backups import Schedule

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
@options.option(
    "--workers", default=1, type=click.IntRange(1, 64), help="How many processes serve."
)
@options.cluster
@options.option("--advertise", metavar="URL", help="Where other nodes reach this one.")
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
@options.option("--reload", is_flag=True, help="Deploy when a Python file or .env changes.")
@options.option("--telemetry", is_flag=True, help="Export traces over OTLP. See OTEL_* variables.")
@options.option("--telemetry-content", is_flag=True, help="The same, with the text of messages.")
@options.option("--log-level", default="info", type=click.Choice(["debug", "info", "warning"]))
@options.option("--log-format", default="text", type=click.Choice(["text", "json"]))
def serve(
    app: str,
    data: Path,
    cluster: str | None,
    advertise: str | None,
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
) -> int:
    """Serve every Agent and Cell at the top level of APP, a Python file or module."""
    logs.configure(log_level, log_format == "json")
    if advertise is not None and cluster is None:
        raise click.UsageError("--advertise needs --cluster.")
    if backup_to is not None and cluster is not None:
        raise click.UsageError(
            "A cluster's sessions are in Postgres, and not in the folder that --backup-to copies."
            " Back up the database, or run `cellkeep backup --cluster`."
        )
    if (inherited := inheritance.receive()) is not None:
        data = Path(inherited.data)
    settings = Settings(
        load_app=functools.partial(load_app, app),
        topology=Topology(Folder.at(data), sync=sync, cluster=cluster, advertise=advertise),
        limits=limit,
        is_supervised=reload,
        watched=str(Path(app).parent) if reload else None,
        telemetry=Telemetry(content=telemetry_content) if telemetry or telemetry_content else None,
        back_up=_schedule_backups(data, backup_to, backup_every, backup_keep),
        **server,
    )
    return running.run(settings, inherited)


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


COMMANDS = (serve,)
