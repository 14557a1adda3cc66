"""`cellkeep backup` and `cellkeep restore`."""

import os
import re
import tempfile
import time
from pathlib import Path

import click

from cellkeep._cli import options
from cellkeep._cli.cluster import database_of, readable
from cellkeep._cli.maintenance import conclude, show_progress
from cellkeep._cli.target import report
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental import restoring
from cellkeep.store_sqlite.incremental.history import in_utc
from cellkeep.store_sqlite.incremental.rounds import BackedUp, Backup
from cellkeep.store_sqlite.incremental.targets import Target, looks_remote, target_at
from cellkeep.store_sqlite.maintenance import backups
from cellkeep.store_sqlite.maintenance.copies import Progress
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

_PATIENCE_SECONDS = 300


@click.command()
@click.argument("to")
@click.option("--incremental", is_flag=True, help="Add a round to the backup at TO.")
@click.option("--list", "lists", is_flag=True, help="Only print the times that TO can restore.")
@options.backup_keep
@options.cluster
@options.on_folder
def backup(
    to: str,
    incremental: bool,
    lists: bool,
    backup_keep: float | None,
    cluster: str | None,
    folder: Folder,
    as_json: bool,
) -> int:
    """Copy the data folder, or a cluster, into the new folder TO. Servers may keep running.

    With --incremental, copy only what changed since the last time. TO may then also be an rclone
    remote, such as store:bucket/app.
    """
    progress = show_progress("Copied")
    if lists:
        with tempfile.TemporaryDirectory() as scratch:
            rounds = restoring.history_of(_target_of(to), Path(scratch, "downloads")).rounds
        times = list(dict.fromkeys(in_utc(each.taken_at) for each in rounds))
        report({"times": times}, "\n".join(times), as_json)
        return 0
    if incremental and database_of(folder, cluster):
        raise click.UsageError(
            "A cluster has no incremental backup of its own. Take a full one, or use Postgres's."
        )
    if incremental:
        done = _wait_and_run(Backup(folder, target := target_at(to), backup_keep), progress)
        changes = f"Copied {done.copied} sessions and deleted {done.deleted}"
        return conclude(done, as_json, f"{changes}; {target.label} holds {done.sessions}.")
    if options.was_typed("backup_keep"):
        raise click.UsageError("--backup-keep needs --incremental.")
    # The name of a folder may hold a time of day.
    if looks_remote(re.sub(r"(?<=\d\d):(?=\d\d)", "", to)):
        raise click.UsageError(
            "That looks like a remote or a URL, and a full backup goes to a local folder. Add"
            " --incremental to reach an rclone remote, or put ./ before a folder's name."
        )
    with readable(folder, cluster) as folder:
        copied = backups.back_up(folder, copy := Folder.at(to), progress)
    return conclude(copied, as_json, f"Backed up {copied.sessions} sessions to {copy.root}.")


def _wait_and_run(backup: Backup, progress: Progress) -> BackedUp:
    """A folder does one round at a time. The wait is bounded, so that cron jobs do not pile up."""
    give_up_at, has_waited = time.monotonic() + _PATIENCE_SECONDS, False
    while True:
        try:
            return backup.run(progress)
        except StorageError as error:
            if error.cause != "backup_under_way" or time.monotonic() > give_up_at:
                raise
        if not has_waited:
            click.echo("Waiting for the backup that is under way.", err=True)
        has_waited = True
        time.sleep(0.1)


@click.command()
@click.argument("backup")
@click.option("--session", metavar="ID", help="Add only this session and its children.")
@click.option("--replace", is_flag=True, help="With --session, write over one that exists.")
@click.option(
    "--at",
    type=options.moment,
    metavar="TIME",
    help="Use the last round at or before this time, or this long ago, as in 2h.",
)
@options.on_folder
def restore(
    backup: str, session: str | None, replace: bool, at: float | None, folder: Folder, as_json: bool
) -> int:
    """Fill an empty data folder from BACKUP, a folder or an rclone remote.

    The folder's server must be stopped. Each session gets a new epoch.
    """
    if replace and session is None:
        raise click.UsageError("--replace needs --session. To restore all, use an empty folder.")
    try:
        done = _restore(backup, folder, session, replace, at)
    except InvalidRequestError as error:
        if error.cause != "session_exists":
            raise
        raise click.ClickException(
            f"{folder.root} already has {session!r}, or a child of it."
            " Add --replace to write over it."
        ) from None
    summary = f"Restored {done.sessions} sessions to {folder.root}"
    if isinstance(done, restoring.Restored):
        summary += f", as of {in_utc(done.taken_at)}"
    return conclude(done, as_json, f"{summary}.")


def _restore(
    address: str, folder: Folder, session: str | None, replace: bool, at: float | None
) -> backups.Copied:
    local, progress = Folder.at(address), show_progress("Restored")
    if at is None and os.path.exists(local.backup_seal):
        if session is None:
            return backups.restore(local, folder, progress)
        return backups.restore_one(local, folder, session, progress, replace=replace)
    if session is None:
        return restoring.restore_all(_target_of(address), folder, progress, at)
    return restoring.restore_one(
        _target_of(address), folder, session, progress, at, replace=replace
    )


def _target_of(address: str) -> Target:
    """For reading."""
    if os.path.exists((local := Folder.at(address)).backup_seal):
        raise click.UsageError(f"{local.root} is a full backup, which holds only one moment.")
    if looks_remote(address) and os.path.exists(local.root):
        raise click.UsageError(
            f"{address} may be a remote, and is also a folder here. Put ./ before it to mean the"
            " folder, or move that away."
        )
    return target_at(address)


COMMANDS = (backup, restore)
