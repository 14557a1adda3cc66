"""Options that several commands share. Each has a `CELLKEEP_*` variable."""

import contextlib
import datetime
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import click

from cellkeep._cli.terminal import SHOWN_TIME
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.transport.wire import DEFAULT_PORT

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_DATA = "cellkeep-data"
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def duration(text: str) -> float:
    if (found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([smhdw])", str(text).strip())) is None:
        raise click.BadParameter(f"{text!r} needs a number and a unit, as in 90s, 15m, 12h or 30d")
    return float(found[1]) * _SECONDS[found[2]]


def moment(text: str) -> float:
    """An age, or a time in ISO 8601. One with no offset could be in either of two zones."""
    with contextlib.suppress(click.BadParameter):
        return time.time() - duration(text)
    try:
        written = text.strip().upper().replace(" UTC", "Z")
        given = datetime.datetime.fromisoformat(re.sub(r"^([0-9-]{10})Z$", r"\1T00:00Z", written))
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is neither an age, such as 2h, nor a time, such as 2030-01-31T09:00Z"
        ) from None
    if given.tzinfo is None:
        local = given.astimezone().isoformat()
        raise click.BadParameter(f"{text!r} needs an offset: Z for UTC, or as in {local}")
    return given.timestamp()


def shown_moment(text: str) -> float:
    """Also a local time, as the commands print one."""
    with contextlib.suppress(ValueError):
        return datetime.datetime.strptime(text.strip(), SHOWN_TIME).timestamp()
    return moment(text)


def was_typed(name: str) -> bool:
    """Whether the option is on the command line, and not in a variable that others share."""
    source = click.get_current_context().get_parameter_source(name)
    return source is click.core.ParameterSource.COMMANDLINE


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    variable = "CELLKEEP_" + flag.partition("/")[0].removeprefix("--").upper().replace("-", "_")
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


def port(function: F) -> F:
    kind = click.IntRange(0, 65535)
    return option("--port", default=DEFAULT_PORT, type=kind, help="0 picks a free port.")(function)


def cluster(function: F) -> F:
    return option("--cluster", metavar="URL", help="A cluster's Postgres database.")(function)


def backup_keep(function: F) -> F:
    def longer_than_0(text: str) -> float:
        if (seconds := duration(text)) <= 0:
            raise click.BadParameter("it must be longer than 0s")
        return seconds

    help = "How far back a restore can go.  [default: 7d, or as the target was last told]"
    return option("--backup-keep", type=longer_than_0, metavar="TIME", help=help)(function)


def client_token(function: F) -> F:
    return option("--token", help="The server's admin token, or a session token.")(function)


def as_json(function: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(function)


def on_folder(command: Callable[..., Any]) -> Callable[..., Any]:
    folder = option(
        "--data",
        "folder",
        default=DEFAULT_DATA,
        type=Folder.at,
        metavar="PATH",
        help="The data folder.",
    )
    return folder(as_json(command))
