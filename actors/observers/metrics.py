"""What the kernel reports, as counts for `/metrics` and a sign of trouble for `/healthz`."""

import collections
import math
from collections.abc import Callable, Sequence

from cellkeep.actors.runtime.observer import Observer
from cellkeep.store_sqlite.values.events import (
    MessageAdded,
    NumberedEvent,
    RunFinished,
    RunStarted,
    RunTerminated,
)

_DISK_FULL_SECONDS = 10


class Metrics(Observer):
    def __init__(self, now: Callable[[], float]) -> None:
        # By the counter's name and the value of its label.
        self.counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self.connections = 0
        # The label of the target that the server itself backs up to.
        self.backup_target: str | None = None
        # The sessions that have been found damaged, and have not worked since.
        self.damaged: set[str] = set()
        # Those whose files were gone when the folder last showed these signs of change.
        self.lost: tuple[object, list[str]] = None, []
        self._now = now
        self._disk_was_full_at = -math.inf

    @property
    def was_disk_full_lately(self) -> bool:
        return self._now() - self._disk_was_full_at < _DISK_FULL_SECONDS

    def committed(self, session_id: str, events: Sequence[NumberedEvent]) -> None:
        counts = self.counts
        counts["commits", ""] += 1
        self.damaged.discard(session_id)
        for event in events:
            if isinstance(event, MessageAdded) and event.message.outcome:
                counts["tool_results", event.message.outcome] += 1
            elif isinstance(event, RunStarted):
                counts["runs_started", event.entry] += 1
            elif isinstance(event, RunTerminated):
                counts["runs_closed", event.reason] += 1
            elif isinstance(event, RunFinished):
                counts["runs_closed", event.status] += 1
                counts["tokens", "input"] += event.usage.input_tokens
                counts["tokens", "output"] += event.usage.output_tokens

    def batch_failed(self, session_id: str, error: Exception) -> None:
        self.counts["storage_failures", ""] += 1
        if getattr(error, "cause", None) == "damaged":
            self.damaged.add(session_id)
        if getattr(error, "cause", None) == "disk_full":
            self._disk_was_full_at = self._now()
