"""A server's backups, on a schedule."""

import functools
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from cellkeep.actors.logs import log
from cellkeep.actors.observers.metrics import Metrics
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import target_at
from cellkeep.store_sqlite.values.errors import CellkeepError

_MOST_PROBLEMS_LOGGED = 10
_LEAST_PAUSE_SECONDS = 1


def schedule(
    folder: Folder, address: str, seconds: float
) -> Callable[[Metrics], Awaitable[NoReturn]]:
    """Check the address now, and return what the server should run."""
    return functools.partial(_back_up_every, seconds, Backup(folder, target_at(address)))


async def _back_up_every(seconds: float, backup: Backup, metrics: Metrics) -> NoReturn:
    """Whatever goes wrong is logged, and the server goes on. Cancelling cuts a round short."""
    metrics.backup_target = backup.target.label
    while True:
        due = trio.current_time() + seconds
        try:
            done = await trio.to_thread.run_sync(backup.run, _go_on, abandon_on_cancel=True)
        except CellkeepError as error:
            level = logging.WARNING if error.cause == "backup_under_way" else logging.ERROR
            log.log(level, "The backup failed, and will be tried again. %s", error.message)
        except Exception:
            log.exception("The backup failed, and will be tried again.")
        else:
            for problem in done.problems[:_MOST_PROBLEMS_LOGGED]:
                log.error("The backup is not whole. %s", problem)
            if done.copied or done.deleted:
                summary = "Backed up to %s: %d sessions copied, and %d deleted."
                log.info(summary, backup.target.label, done.copied, done.deleted)
        finally:
            backup.target.interrupt()
        # Even after a long round it pauses, so that a waiting `cellkeep backup` gets a turn.
        await trio.sleep(max(due - trio.current_time(), min(seconds, _LEAST_PAUSE_SECONDS)))


def _go_on(done: int, total: int) -> None:
    trio.from_thread.check_cancelled()
