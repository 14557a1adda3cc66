"""The commands that look after a data folder, and `token`."""

import sys
import time
from pathlib import Path
from typing import Any, Protocol

import click

from cellkeep._cli import options
from cellkeep._cli.cluster import readable
from cellkeep._cli.target import Target, on_target, report
from cellkeep.actors.api.handles import Session
from cellkeep.actors.runtime.node.listing import SessionInfo
from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.maintenance import exports, verification
from cellkeep.store_sqlite.maintenance.copies import Progress
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.transport.access import SCOPES
from cellkeep.transport.tokens import create_token


def show_progress(verb: str) -> Progress:
    """A count on standard error, once the work has taken a second."""
    on_screen = sys.stderr.isatty()
    due, shown = time.monotonic() + 1, False

    def show(done: int, total: int) -> None:
        nonlocal due, shown
        if time.monotonic() >= due or (shown and done == total):
            due, shown = time.monotonic() + (0.2 if on_screen else 5), True
            line = f"{verb} {done} of {total} sessions"
            click.echo(
                f"\r{line}" if on_screen else line, nl=not on_screen or done == total, err=True
            )

    return show


class _Outcome(Protocol):
    @property
    def problems(self) -> list[str]: ...


def conclude(outcome: _Outcome, as_json: bool, summary: str) -> int:
    tally = f"{summary} Problems: {len(outcome.problems) or 'none'}."
    report(outcome, "\n".join([*outcome.problems, tally]), as_json)
    return 1 if outcome.problems else 0


@click.command()
@click.option("--rebuild-index", is_flag=True, help="Do that first. The server must be stopped.")
@options.cluster
@options.on_folder
def verify(rebuild_index: bool, cluster: str | None, folder: Folder, as_json: bool) -> int:
    """Check every session's file, artifacts and invariants, and the index."""
    with readable(folder, cluster) as folder:
        found = verification.verify(folder, show_progress("Checked"), rebuild_index=rebuild_index)
    return conclude(found, as_json, f"Checked {found.sessions} sessions.")


@click.command()
@click.argument("session_id")
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@options.cluster
@options.on_folder
def export(
    session_id: str, file: Path | None, cluster: str | None, folder: Folder, as_json: bool
) -> None:
    """Save a session, with its children and artifacts, as the zip FILE.

    With no FILE, or one that ends in .jsonl, write only its transcript, as JSON Lines.
    """
    with readable(folder, cluster, session_id) as folder:
        _export(session_id, file, folder, as_json)


def _export(session_id: str, file: Path | None, folder: Folder, as_json: bool) -> None:
    if file is None or file.name == "-":
        sys.stdout.buffer.writelines(exports.transcript_lines(folder, session_id))
        return
    if file.exists():
        raise click.ClickException(f"{file} exists. Choose another name.")
    if file.suffix.lower() not in (".zip", ".jsonl") or not file.parent.is_dir():
        raise click.ClickException(f"{file} must end in .zip or .jsonl, in a folder that exists.")
    ids = [session_id]
    if file.suffix.lower() == ".jsonl":
        with durable.storage_errors(file):
            lines = b"".join(exports.transcript_lines(folder, session_id))
            with open(file, "xb", opener=durable.private_opener) as output:
                output.write(lines)
    else:
        ids = exports.export_session(folder, session_id, file.absolute(), show_progress("Packed"))
    report({"sessions": ids}, f"Exported {', '.join(ids)} to {file}.", as_json)


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.on_folder
def import_(file: Path, folder: Folder, as_json: bool) -> None:
    """Add an exported session to a data folder whose server is stopped. It gets a new epoch."""
    ids = exports.import_session(folder, file, show_progress("Imported"))
    report({"sessions": ids}, f"Imported {', '.join(ids)}.", as_json)


@click.command()
@click.option(
    "--older-than", required=True, type=options.duration, metavar="TIME", help="Such as 30d."
)
@on_target
async def prune(target: Target, older_than: float) -> None:
    """Delete the sessions that have not been written for a time, and wait for nothing.

    A failed turn does not count as waiting, so retry those first.
    """
    deleted, after = [], f"{time.time() - older_than}/"
    async with target.open() as source:
        while after:
            page = await source.sessions(after=after)
            for info in page.sessions:
                if await _delete_if_idle(source.session(info.id), info, older_than):
                    deleted.append(info.id)
            after = page.next or ""
    target.report({"deleted": deleted}, f"Deleted {len(deleted)} sessions.")


async def _delete_if_idle(session: Session, listed: SessionInfo, seconds: float) -> bool:
    try:
        return (await session.delete(idle_for=seconds)).deleted
    except StorageError as error:
        if error.cause != "damaged":
            raise
    # The file cannot say whether the session waits for anything, so the list must.
    waits = listed.status in ("active", "paused") or listed.wake_at is not None
    return not waits and (await session.delete()).deleted


@click.command()
@click.argument("session_id")
@click.option("--agent", help="The one agent that its bearer may run.")
@click.option("--cell", help="The cell whose public methods its bearer may call.")
@click.option(
    "--scope",
    "scopes",
    multiple=True,
    help=f"Of {', '.join(SCOPES)}.  [default: read, chat with --agent, invoke with --cell]",
)
@click.option(
    "--ttl", default="1h", type=options.duration, metavar="TIME", help="How long it lasts."
)
@click.option("--subject", help="Who it is for. Tools and methods see this as ctx.caller.")
@click.option("--claims", metavar="JSON", help="They see this as ctx.claims.")
@options.option("--token", "admin_token", required=True, help="The server's admin token.")
@options.as_json
def token(
    session_id: str, scopes: tuple[str, ...], admin_token: str, as_json: bool, **given: Any
) -> None:
    """Print a token that opens one session."""
    if scopes:
        given["scopes"] = " ".join(scopes).replace(",", " ").split()
    if given["claims"] is not None:
        given["claims"] = codec.parse(
            given["claims"], """--claims, which should be like '{"a": 1}',"""
        )
    made = create_token(admin_token, session_id, **given)
    report({"token": made}, made, as_json)


COMMANDS = (verify, export, import_, prune, token)
