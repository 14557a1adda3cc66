"""Metrics for Prometheus."""

import contextlib
import math

from starlette.requests import Request
from starlette.responses import Response

from cellkeep.actors.observers import figures
from cellkeep.store_sqlite.disk import census
from cellkeep.store_sqlite.incremental.workplace import age_of_last_good
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.transport.server.gate import Gate
from cellkeep.transport.server.routes import guarded
from cellkeep.transport.server.visitor import Visitor

# name: its label, if it has one, and what it counts
_COUNTERS = {
    "commits": ("", "Transactions committed."),
    "runs_started": ("entry", "Runs started."),
    "runs_closed": ("status", "Runs ended or suspended."),
    "tool_results": ("outcome", "Tool results recorded."),
    "tokens": ("direction", "Tokens that models reported."),
    "storage_failures": ("", "Batches that a storage error failed."),
}
_GAUGES = {
    "awake_sessions": "Sessions that hold their file open.",
    "active_sessions": "Sessions with a running run.",
    "mailbox_requests": "Requests that wait in mailboxes.",
    "damaged_sessions": "Sessions whose file is gone, or was found damaged.",
    "connections": "Open HTTP and websocket connections.",
}


async def metrics(request: Request, visitor: Visitor) -> Response:
    await visitor.permit("admin", "metrics")
    gate = request.app.state.gate
    found = await figures.of_all_workers(gate.host)
    damaged = await gate.host.platform.in_storage_thread(_count_damaged, gate, found.damaged)
    return Response(_exposition(gate, found, damaged), media_type="text/plain; version=0.0.4")


def _count_damaged(gate: Gate, found: list[str]) -> int:
    """A file that is gone counts even if nobody has asked for its session."""
    folder, metrics = gate.host.folder, gate.metrics
    with contextlib.suppress(StorageError, OSError):
        if (signs := folder.signs_of_change()) is None or signs != metrics.lost[0]:
            metrics.lost = signs, census.take(folder, is_exact=False).lost
    gone = {id for id in found if not folder.session_path(id).exists()}
    metrics.damaged -= gone
    return len((set(found) - gone).union(metrics.lost[1]))


def _exposition(gate: Gate, found: figures.Figures, damaged: int) -> str:
    lines = []

    def family(name: str, kind: str, help: str, samples: dict[str, float]) -> None:
        lines.extend([f"# HELP {name} {help}", f"# TYPE {name} {kind}"])
        lines.extend(
            f"{name}{labels} {'+Inf' if value == math.inf else value}"
            for labels, value in samples.items()
        )

    for name, (label, help) in _COUNTERS.items():
        counts: dict[str, float] = {} if label else {"": 0}
        for value, count in found.counts.get(name, {}).items():
            counts[f'{{{label}="{value}"}}' if label else ""] = count
        family(f"cellkeep_{name}_total", "counter", help, counts)
    for name, help in _GAUGES.items():
        level = damaged if name == "damaged_sessions" else found.levels[name]
        family(f"cellkeep_{name}", "gauge", help, {"": level})
    if (age := age_of_last_good(gate.host.folder, gate.metrics.backup_target)) is not None:
        help = "Seconds since the last good incremental backup began."
        family("cellkeep_backup_age_seconds", "gauge", help, {"": round(age, 3)})
    family("process_cpu_seconds_total", "counter", "CPU time.", found.counts["cpu_seconds"])
    return "\n".join([*lines, ""])


ROUTES = [guarded("GET", "/metrics", metrics)]
