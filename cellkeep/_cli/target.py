"""What a command works on: a running server, or a data folder that nobody has."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import attrs
import click
import trio

from cellkeep._cli import options
from cellkeep._cli.terminal import printable
from cellkeep.actors.api.handles import Session, Sessions
from cellkeep.actors.opening import Runtime, open_for_maintenance
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import NotFoundError, StorageError
from cellkeep.transport.client.client import connect_to
from cellkeep.transport.client.endpoint import Endpoint

_PATIENCE_SECONDS = 30


@attrs.frozen
class Target:
    url: str | None
    data: Path | None
    token: str | None
    as_json: bool

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Sessions]:
        folder = Folder.at(self.data or options.DEFAULT_DATA)
        async with contextlib.AsyncExitStack() as stack:
            url = self.url
            if url is None and self.data is None and not (folder.exists or folder.cluster()):
                url = options.DEFAULT_URL
            if url is None:
                try:
                    sessions: Sessions = await stack.enter_async_context(
                        open_for_maintenance(folder)
                    )
                except StorageError as error:
                    is_served = error.cause in ("folder_in_use", "in_a_cluster")
                    if not is_served:
                        raise
                    if not (url := folder.served_at()):
                        raise _no_address(error) from None
            if url is not None:
                sessions = await stack.enter_async_context(
                    connect_to(Endpoint(url, self.token, None, is_unseen=True), _PATIENCE_SECONDS)
                )
            yield sessions

    @contextlib.asynccontextmanager
    async def open_served(self) -> AsyncIterator[Sessions]:
        """For what needs the app's code."""
        async with self.open() as sessions:
            if isinstance(sessions, Runtime):
                message = "No server has this folder. Start `cellkeep serve` first."
                raise click.ClickException(message)
            yield sessions

    def report(self, value: Any, text: str) -> None:
        report(value, text, self.as_json)


def _no_address(error: StorageError) -> StorageError:
    advice = "If your own app has it, pass --url with the address of its mount, and --token."
    return StorageError(f"{error.message} {advice}", cause=error.cause)


def report(value: Any, text: str, as_json: bool) -> None:
    click.echo(codec.to_text(value) if as_json else printable(codec.repair(text)))


async def existing(sessions: Sessions, session_id: str) -> Session:
    session = sessions.session(session_id)
    if (await session.snapshot(0)).epoch is None:
        raise NotFoundError(f"There is no session {session_id!r}. `cellkeep sessions` lists them.")
    return session


def on_target(command: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    """Give an async command the options that choose its target, and run it."""

    @options.option("--url", help="A running server.")
    @options.option("--data", type=Path, help=f"A data folder.  [default: {options.DEFAULT_DATA}]")
    @options.client_token
    @options.as_json
    @functools.wraps(command)
    def run(
        url: str | None, data: Path | None, token: str | None, as_json: bool, **rest: Any
    ) -> Any:
        source = click.get_current_context().get_parameter_source
        if data is not None and source("data") is click.core.ParameterSource.COMMANDLINE:
            if url is not None and source("url") is click.core.ParameterSource.COMMANDLINE:
                raise click.UsageError("Give --url or --data, not both.")
            url = None
        return trio.run(functools.partial(command, Target(url, data, token, as_json), **rest))

    return run
