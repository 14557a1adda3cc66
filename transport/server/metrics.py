"""Metrics for Prometheus."""

import contextlib
import math
import resource

from starlette.requests import Request
from starlette.responses import Response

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


async def metrics(request: Request, visitor: Visitor) -> Response:
    await visitor.permit("admin", "metrics")
    gate = request.app.state.gate
    damaged = await gate.host.platform.in_storage_thread(_count_damaged, gate)
    return Response(_exposition(gate, damaged), media_type="text/plain; version=0.0.4")


def _count_damaged(gate: Gate) -> int:
    """A file that is gone counts even if nobody has asked for its session."""
    folder, metrics = gate.host.folder, gate.metrics
    with contextlib.suppress(StorageError, OSError):
        if (signs := folder.signs_of_change()) is None or signs != metrics.lost[0]:
            metrics.lost = signs, census.take(folder, is_exact=False).lost
    metrics.damaged -= {id for id in metrics.damaged.copy() if not folder.session_path(id).exists()}
    return len({*metrics.damaged, *metrics.lost[1]})


def _exposition(gate: Gate, damaged: int) -> str:
    host, lines = gate.host, []

    def family(name: str, kind: str, help: str, samples: dict[str, float]) -> None:
        lines.extend([f"# HELP {name} {help}", f"# TYPE {name} {kind}"])
        lines.extend(
            f"{name}{labels} {'+Inf' if value == math.inf else value}"
            for labels, value in samples.items()
        )

    for name, (label, help) in _COUNTERS.items():
        counts: dict[str, float] = {} if label else {"": 0}
        for (counter, value), count in gate.metrics.counts.items():
            if counter == name:
                counts[f'{{{label}="{value}"}}' if label else ""] = count
        family(f"cellkeep_{name}_total", "counter", help, counts)
    actors = list(host.pool.awake.values())
    for name, help, level in [
        ("awake_sessions", "Sessions that hold their file open.", len(actors)),
        (
            "active_sessions",
            "Sessions with a running run.",
            sum(a.view.head.status == "active" for a in actors),
        ),
        (
            "mailbox_requests",
            "Requests that wait in mailboxes.",
            sum(len(a.mailbox.waiting) for a in actors),
        ),
        ("damaged_sessions", "Sessions whose file is gone, or was found damaged.", damaged),
        ("connections", "Open HTTP and websocket connections.", gate.connections),
    ]:
        family(f"cellkeep_{name}", "gauge", help, {"": level})
    if (age := age_of_last_good(host.folder, gate.metrics.backup_target)) is not None:
        help = "Seconds since the last good incremental backup began."
        family("cellkeep_backup_age_seconds", "gauge", help, {"": round(age, 3)})
    usage = resource.getrusage(resource.RUSAGE_SELF)
    family(
        "process_cpu_seconds_total", "counter", "CPU time.", {"": usage.ru_utime + usage.ru_stime}
    )
    return "\n".join([*lines, ""])


ROUTES = [guarded("GET", "/metrics", metrics)]
