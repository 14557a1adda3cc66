"""A server's backups: a round on a schedule, and one more when it has shut down."""

import logging
from typing import NoReturn

import trio

from cellkeep.actors.logs import log
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import target_at
from cellkeep.store_sqlite.values.errors import CellkeepError

_MOST_PROBLEMS_LOGGED = 10
_LEAST_PAUSE_SECONDS = 1
_LAST_ROUND_SECONDS = 60


class Schedule:
    """Whatever goes wrong is logged. Cancelling cuts a round short."""

    def __init__(self, folder: Folder, address: str, every: float, keep: float | None) -> None:
        self._backup, self._every = Backup(folder, target_at(address), keep), every
        self.label = self._backup.target.label

    async def run(self) -> NoReturn:
        while True:
            due = trio.current_time() + self._every
            await self._round()
            # Even after a long round it pauses, so that a waiting `cellkeep backup` gets a turn.
            await trio.sleep(max(due - trio.current_time(), min(self._every, _LEAST_PAUSE_SECONDS)))

    async def finish(self) -> None:
        """A round that was cut short may still hold the lock for a moment."""
        with trio.move_on_after(_LAST_ROUND_SECONDS) as patience:
            while not await self._round(is_last=True):
                await trio.sleep(0.1)
        if patience.cancelled_caught:
            log.error("The last backup took too long. Run `cellkeep backup --incremental`.")

    async def _round(self, *, is_last: bool = False) -> bool:
        """`False` if another round was under way."""
        failed = "The last backup failed." if is_last else "The backup failed, and will be retried."
        try:
            done = await trio.to_thread.run_sync(self._backup.run, _go_on, abandon_on_cancel=True)
        except CellkeepError as error:
            if not ((is_busy := error.cause == "backup_under_way") and is_last):
                log.log(
                    logging.WARNING if is_busy else logging.ERROR, "%s %s", failed, error.message
                )
            return not is_busy
        except Exception:
            log.exception(failed)
        else:
            for problem in done.problems[:_MOST_PROBLEMS_LOGGED]:
                log.error("The backup is not whole. %s", problem)
            if done.copied or done.deleted:
                summary = "Backed up to %s: %d sessions copied, and %d deleted."
                log.info(summary, self.label, done.copied, done.deleted)
        finally:
            self._backup.target.interrupt()
        return True


def _go_on(done: int, total: int) -> None:
    trio.from_thread.check_cancelled()
