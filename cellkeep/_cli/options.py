"""Options that several commands share. Each has a `CELLKEEP_*` variable."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from cellkeep.transport.wire import DEFAULT_PORT

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_DATA = "cellkeep-data"
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"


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
