"""What the kernel reports, as lines in the log."""

import logging
from collections.abc import Sequence

from cellkeep.actors.logs import about, log
from cellkeep.actors.runtime.observer import Observer
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.store_sqlite.values.events import (
    NumberedEvent,
    RunFinished,
    RunStarted,
    RunTerminated,
)
from cellkeep.store_sqlite.values.records import Run

_MOST_LISTED = 20


class Log(Observer):
    def committed(self, session_id: str, events: Sequence[NumberedEvent]) -> None:
        for event in events if log.isEnabledFor(logging.INFO) else ():
            if isinstance(event, RunStarted):
                about(session_id, event.run_id).info("%s: %s", event.type, event.entry)
            elif isinstance(event, RunFinished):
                about(session_id, event.run_id).info("%s: %s", event.type, event.status)
            elif isinstance(event, RunTerminated):
                about(session_id, event.run_id).info("%s: %s", event.type, event.reason)

    def batch_failed(self, session_id: str, error: Exception) -> None:
        is_expected = isinstance(error, CellkeepError)
        about(session_id).error("%s", error, exc_info=None if is_expected else error)

    def close_failed(self, session_id: str, error: Exception) -> None:
        about(session_id).warning("%s", error)

    def wake_failed(self, session_id: str, error: Exception) -> None:
        about(session_id).error("The session could not be woken: %s", error)

    def run_raised(self, session_id: str, run_id: str, error: BaseException) -> None:
        if isinstance(error, CellkeepError):
            about(session_id, run_id).warning("The run %s failed: %s", run_id, error)
        else:
            about(session_id, run_id).error("The run %s raised.", run_id, exc_info=error)

    def run_lacks_driver(self, session_id: str, run: Run) -> None:
        message = "A run waits for the agent %r, which is not registered."
        about(session_id, run.id).warning(message, run.agent)

    def sessions_lack_driver(self, name: str, session_ids: Sequence[str]) -> None:
        listed = ", ".join(map(repr, session_ids[:_MOST_LISTED]))
        if (more := len(session_ids) - _MOST_LISTED) > 0:
            listed += f" and {more} more"
        message = "These sessions wait for the agent %r, which is not registered: %s"
        log.warning(message, name, listed)

    def method_overran(self, session_id: str) -> None:
        about(session_id).warning(
            "A method or migration is still running after method_seconds. This session's other"
            " requests wait for it."
        )

    def delivery_delayed(self, session_id: str, error: Exception) -> None:
        about(session_id).warning("A message to another session must wait: %s", error)

    def pruned(self, session_id: str) -> None:
        about(session_id).info("Deleted, because it was older than keep_days.")

    def pruning_failed(self, error: Exception) -> None:
        log.warning("An old session could not be deleted this time: %s", error)

    def service_failed(self, error: Exception) -> None:
        log.warning("A shared connection ended: %r", error)
