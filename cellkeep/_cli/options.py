"""Options that several commands share. Each has a `CELLKEEP_*` variable."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from cellkeep.transport.wire import DEFAULT_PORT

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_DATA = "cellkeep-data"
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def duration(text: str) -> float:
    if (found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([smhd])", str(text).strip())) is None:
        raise click.BadParameter(f"{text!r} needs a number and a unit, as in 90s, 15m, 12h or 30d")
    return float(found[1]) * _SECONDS[found[2]]


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    variable = "CELLKEEP_" + flag.partition("/")[0].removeprefix("--").upper().replace("-", "_")
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


def port(function: F) -> F:
    kind = click.IntRange(0, 65535)
    return option("--port", default=DEFAULT_PORT, type=kind, help="0 picks a free port.")(function)


def client_token(function: F) -> F:
    return option("--token", help="The server's admin token, or a session token.")(function)


def as_json(function: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(function)
