"""How logs, metrics and traces hear of what the kernel does. The kernel counts nothing itself."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from cellkeep.actors.logs import log
from cellkeep.store_sqlite.values.activities import Activity, Tracing
from cellkeep.store_sqlite.values.events import NumberedEvent
from cellkeep.store_sqlite.values.records import Run


class Observer:
    """Override the methods that you need. None may block, since every session waits for it."""

    # Activities cost time to note, so the rules note them only if an observer asks.
    tracing: Tracing = "off"

    def committed(self, session_id: str, events: Sequence[NumberedEvent]) -> None:
        """A transaction is on disk, with these events."""

    def ended(self, session_id: str, activities: Sequence[Activity]) -> None:
        """These pieces of work are over, and whatever they wrote is on disk."""

    def batch_failed(self, session_id: str, error: Exception) -> None:
        """The session's file could not be read or written, and its actor is starting afresh."""

    def close_failed(self, session_id: str, error: Exception) -> None:
        """The session could not tidy up as it went to sleep. Nothing is lost."""

    def wake_failed(self, session_id: str, error: Exception) -> None:
        """The scheduler could not wake the session, and trying again would not help."""

    def run_raised(self, session_id: str, run_id: str, error: BaseException) -> None:
        """A driver raised, so its run is about to fail."""

    def run_lacks_driver(self, session_id: str, run: Run) -> None:
        """A run waits, because no driver has the name that it was started under."""

    def sessions_lack_driver(self, name: str, session_ids: Sequence[str]) -> None:
        """At start-up, these sessions are in mid-turn, and no driver has this name."""

    def method_overran(self, session_id: str) -> None:
        """A batch that may call users' methods has taken longer than one method should."""

    def delivery_delayed(self, session_id: str, error: Exception) -> None:
        """An envelope in the session's outbox could not be delivered yet."""

    def pruned(self, session_id: str) -> None:
        """The session was deleted for its age."""

    def pruning_failed(self, error: Exception) -> None:
        """An old session could not be deleted this time."""

    def service_failed(self, error: Exception) -> None:
        """A connection that runs share has ended."""


def all_of(observers: Sequence[Observer]) -> Observer:
    """One observer that tells each of these. An observer that raises harms no session."""
    return cast("Observer", _Broadcast(observers))


class _Broadcast:
    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers

    def __getattr__(self, name: str) -> Callable[..., None]:
        methods = [getattr(observer, name) for observer in self._observers]

        def tell_each(*arguments: Any) -> None:
            for method in methods:
                try:
                    method(*arguments)
                except Exception:
                    log.exception("The observer %r raised.", method)

        setattr(self, name, tell_each)
        return tell_each
