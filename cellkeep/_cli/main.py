"""The `cellkeep` command."""

import gc
import importlib
import sys
from collections.abc import Iterator

import click

from cellkeep._cli import environment
from cellkeep._cli.terminal import printable
from cellkeep.store_sqlite.values.errors import CellkeepError

# Each module lists its own as `COMMANDS`. The commonest come first.
_MODULES = (
    "server.command",
    "sessions",
    "operating",
    "chat",
    "maintenance",
    "backups",
    "demo.command",
    "check_model.command",
    "cluster",
)


def _commands() -> Iterator[click.Command]:
    for name in _MODULES:
        yield from importlib.import_module(f"cellkeep._cli.{name}").COMMANDS


class _LazyGroup(click.Group):
    """A server starts sooner without the imports of the other commands."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(str(command.name) for command in _commands())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for command in _commands():
            self.add_command(command)  # click suggests these after a misspelling.
            if command.name == cmd_name:
                return command
        return None


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="cellkeep")
def cellkeep() -> None:
    """Durable sessions for AI agents."""


def main() -> None:
    """Turn a user's mistake into one line and a non-zero exit."""
    gc.freeze()  # What the imports made is here to stay, so the collector need not look at it.
    gc.set_threshold(10_000)  # Nearly all that a turn makes is gone by itself within that many.
    try:
        environment.load()
        sys.exit(cellkeep.main(prog_name="cellkeep", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        _exit(error.format_message(), error.exit_code)
    except CellkeepError as error:
        _exit(error.message, 1)


def _exit(message: str, code: int) -> None:
    click.echo(f"Error: {printable(' '.join(message.split()))}", err=True)
    sys.exit(code)
