"""`cellkeep backup` and `cellkeep restore`."""

import os
import time

import click

from cellkeep._cli.maintenance import conclude, on_folder, show_progress
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental import restoring
from cellkeep.store_sqlite.incremental.catalog import in_utc
from cellkeep.store_sqlite.incremental.rounds import BackedUp, Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget, looks_remote, target_at
from cellkeep.store_sqlite.maintenance import backups
from cellkeep.store_sqlite.maintenance.copies import Progress
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

_PATIENCE_SECONDS = 300


@click.command()
@click.argument("to")
@click.option("--incremental", is_flag=True, help="Bring the backup at TO up to date.")
@click.option(
    "--forget-missing", is_flag=True, help="Drop the copies of sessions that a rebuilt index lacks."
)
@on_folder
def backup(to: str, incremental: bool, forget_missing: bool, folder: Folder, as_json: bool) -> int:
    """Copy the data folder into the new folder TO. Its server may keep running.

    With --incremental, copy only what changed since the last time. TO may then also be an rclone
    remote, such as store:bucket/app.
    """
    progress = show_progress("Copied")
    if incremental:
        done = _wait_and_run(Backup(folder, target := target_at(to)), progress, forget_missing)
        changes = f"Copied {done.copied} sessions and deleted {done.deleted}"
        return conclude(done, as_json, f"{changes}; {target.label} holds {done.sessions}.")
    if forget_missing:
        raise click.UsageError("--forget-missing needs --incremental.")
    _warn_if_mistakable(to, "Only --incremental reaches a remote.")
    copied = backups.back_up(folder, copy := Folder.at(to), progress)
    return conclude(copied, as_json, f"Backed up {copied.sessions} sessions to {copy.root}.")


def _wait_and_run(backup: Backup, progress: Progress, forget_missing: bool) -> BackedUp:
    """A folder does one round at a time. The wait is bounded, so that cron jobs do not pile up."""
    give_up_at, has_waited = time.monotonic() + _PATIENCE_SECONDS, False
    while True:
        try:
            return backup.run(progress, forget_missing=forget_missing)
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
@on_folder
def restore(backup: str, session: str | None, replace: bool, folder: Folder, as_json: bool) -> int:
    """Fill an empty data folder from BACKUP, a folder or an rclone remote.

    The folder's server must be stopped. Each session gets a new epoch.
    """
    if replace and session is None:
        raise click.UsageError("--replace needs --session. To restore all, use an empty folder.")
    try:
        done = _restore(backup, folder, session, replace)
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


def _restore(address: str, folder: Folder, session: str | None, replace: bool) -> backups.Copied:
    local, progress = Folder.at(address), show_progress("Restored")
    if is_local := os.path.exists(local.root):
        _warn_if_mistakable(address, "To reach the remote, move that folder away.")
    if os.path.exists(local.backup_seal):
        if session is None:
            return backups.restore(local, folder, progress)
        return backups.restore_one(local, folder, session, progress, replace=replace)
    target = FolderTarget(local.root) if is_local else target_at(address)
    if session is None:
        return restoring.restore_all(target, folder, progress)
    return restoring.restore_one(target, folder, session, progress, replace=replace)


def _warn_if_mistakable(address: str, advice: str) -> None:
    """The name of a full backup's folder may have a colon, as a time of day does."""
    if looks_remote(address):
        click.echo(f"Warning: using the local folder {Folder.at(address).root}. {advice}", err=True)


COMMANDS = (backup, restore)
