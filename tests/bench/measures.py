"""What is measured. Each function yields (measure, contender, value) for one round."""

import contextlib
import math
import re
import resource
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

from cellkeep import connect_blocking
from tests.bench.backups import backup_history, backups
from tests.bench.graphs import graph_disk, graphs
from tests.bench.inspector import inspector
from tests.bench.live import live_streams
from tests.bench.rig import (
    cpu_seconds,
    fill_with_sessions,
    from_proc,
    megabytes,
    seconds_to_start,
    size_of,
)
from tests.bench.stalls import growth, stalls
from tests.bench.workflows import sleepers, steps
from tests.support.helpers import ROOT
from tests.support.processes import ServerProcess, wait_for

LANGGRAPH = {
    "LangGraph, MessagesState, threads": [],
    "LangGraph, MessagesState, asyncio": ["async"],
    "LangGraph, DeltaChannel, threads": ["delta"],
    "LangGraph, DeltaChannel, asyncio": ["delta", "async"],
}


def counts(rig, scale):
    for contender in rig.ours:
        measured = rig.in_process("counts", scale(100, 2), env=rig.environment_of(contender))
        del measured["bytes"]
        for measure, value in measured.items():
            yield f"Counts / {measure}", contender, value


def in_process(rig, scale):
    for label, at_once in (("1 session", 1), ("30 sessions", scale(30, 2))):
        measure, turns = f"Turns a second in process, {label}", scale(10, 1)
        quick, slow = (scale(50, 1), scale(10, 1)) if at_once == 1 else (scale(3, 1), 1)
        runs = {
            **dict.fromkeys(rig.ours, ("cellkeep", quick, turns)),
            **{name: ("langgraph", slow, turns, *flags) for name, flags in LANGGRAPH.items()},
            "floor": ("floor", quick, turns),
            "DBOS": ("dbos", min(slow, 2), turns if at_once == 1 else 1),
            "cellkeep, no sync": ("cellkeep", quick, turns, "no-sync"),
        }
        for contender, (name, *arguments) in runs.items():
            measured = rig.in_process(name, at_once, *arguments, env=rig.environment_of(contender))
            yield measure, contender, measured["turns_per_second"]


def over_websockets(rig, scale):
    shapes = {
        "1 session": (1, scale(30, 1), scale(10, 1)),
        "30 sessions": (scale(30, 2), 1, scale(10, 1)),
        "100 sessions": (scale(100, 2), 1, scale(10, 1)),
    }
    for contender in (*rig.ours, "workerd", "Agents SDK"):
        is_sdk = contender == "Agents SDK"
        turns = "agent_turns" if is_sdk else "turns"
        with rig.server(contender) as server:
            rig.drive(server, turns, 1, scale(10, 1), 2)  # Warm up: workerd compiles as it goes.
            for label, shape in list(shapes.items())[: 2 if is_sdk else None]:
                cpu = cpu_seconds(server.pid)
                rate = rig.drive(server, turns, *shape)["turns_per_second"]
                used = (cpu_seconds(server.pid) - cpu) / math.prod(shape)
                yield f"Turns a second over websockets, {label}", contender, rate
            if not is_sdk:
                yield "The server's CPU for each turn at 100 sessions, ms", contender, 1000 * used


def small_requests(rig, scale):
    for contender, how in {
        "cellkeep": ["cellkeep"],
        "workerd": ["workerd"],
        "workerd, frames packed by hand": ["workerd", "batch"],
    }.items():
        with rig.server(*how) as server:
            rig.drive(server, "turns", 1, scale(10, 1), 2)
            took = rig.drive(server, "first_request", scale(100, 2))["milliseconds"]
            yield "First request to a new session, ms", contender, took
            rate = rig.drive(server, "fan_out", scale(100, 2), 1000)["deliveries_per_second"]
            yield "Fan-out to 100 sockets, deliveries a second", contender, rate


def methods(rig, scale):
    many = scale(100, 2)
    for contender in (*rig.ours, "workerd"):
        with rig.server(contender) as server:
            rig.drive(server, "methods", 1, 1, scale(300, 1))  # Warm up.
            for label, arguments in {
                "1 session with 1 caller": (1, 1, scale(2000, 2)),
                "1 session with 100 callers": (1, many, scale(50, 2)),
                "100 sessions with 1 caller each": (many, 1, scale(30, 2)),
            }.items():
                rate = rig.drive(server, "methods", *arguments)["calls_per_second"]
                yield f"Method calls a second, {label}", contender, rate


def memory(rig, scale):
    sessions = scale(500, 5)
    for contender in (*rig.ours, "workerd"):
        with rig.server(contender) as server:
            if contender != "workerd":
                yield "Idle server, MB", contender, megabytes(server.pid)
            rig.drive(server, "turns", 10, 1, 2)
            before = megabytes(server.pid)
            with rig.holding(server, sessions):
                yield (
                    "Memory for each awake session, MB",
                    contender,
                    (megabytes(server.pid) - before) / sessions,
                )


def flood(rig, scale):
    with rig.server("cellkeep") as server:
        measured = rig.drive(server, "beside_a_flood", scale(30, 2))
    for key in ("p50", "worst"):
        yield f"A turn beside a flooded session: {key}, ms", "cellkeep", measured[key]


def slow_disk(rig, scale):
    env = {"LD_PRELOAD": str(rig.home / "slow_sync.so")}
    measured = rig.in_process("cellkeep", scale(100, 2), 1, scale(10, 2), "slow-disk", env=env)
    yield "10 ms syncs, 100 sessions: turns a second", "cellkeep", measured["turns_per_second"]
    for share in ("p50", "p99"):
        yield (
            f"10 ms syncs, 100 sessions: loop lag {share}, ms",
            "cellkeep",
            1000 * measured[f"lag_{share}"],
        )


def disk_use(rig, scale):
    measure, turns = "Disk after 200 turns, MB", scale(200, 2)
    runs = {
        **dict.fromkeys(rig.ours, ("cellkeep",)),
        "LangGraph, MessagesState": ["langgraph"],
        "LangGraph, DeltaChannel": ["langgraph", "delta"],
        "LangGraph, DeltaChannel with no snapshot": ["langgraph", "delta", "rare-snapshots"],
    }
    for contender, (name, *flags) in runs.items():
        measured = rig.in_process(name, 1, 1, turns, *flags, env=rig.environment_of(contender))
        yield measure, contender, measured["bytes"] / 1e6
    with rig.server("workerd") as server:
        rig.drive(server, "turns", 1, 1, turns)
        server.kill()
        server.wait()
        for path in server.folder.rglob("*.sqlite"):  # Fold its logs in, as a clean close would.
            with contextlib.closing(sqlite3.connect(path)) as db:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        yield measure, "workerd", size_of(server.folder / "data") / 1e6


def long_session(rig, scale):
    lengths = {"2,000": scale(2000, 20), "10,000": scale(10_000, 140)}
    ratios = rig.in_process("long_session", *lengths.values())
    for name, length in lengths.items():
        yield f"Cost of turn {name} against turn 20", "cellkeep", ratios[str(length)]


def inbox(rig, scale):
    measured = rig.in_process("inbox", scale(10_000, 10))
    for key, query in {
        "inbox": "The inbox",
        "inbox_by_label": "The inbox of one owner",
        "rare_label": "A label that one has",
        "common_label": "A label that all have, and a status",
        "two_labels": "Both labels",
        "no_match": "A label that all have, and a status that none has",
    }.items():
        yield f"A list at 10,000 sessions / {query} / Slowest of 20, ms", "cellkeep", measured[key]


def start_up(rig, scale):
    with rig.folder() as few, rig.folder() as many, rig.folder() as old:
        fill_with_sessions(few, 10)
        for contender in rig.ours[1:]:
            seconds_to_start(old, rig.environment_of(contender))  # It makes its index.
        fill_with_sessions(many, scale(100_000, 20))
        for _ in range(scale(31, 1)):
            small, large = seconds_to_start(few), seconds_to_start(many)
            yield "Start-up, s", "cellkeep", small
            for contender in rig.ours[1:]:
                yield "Start-up, s", contender, seconds_to_start(old, rig.environment_of(contender))
            yield "Start-up with 100,000 sessions against 10", "cellkeep", large / small


def edge(rig, scale):
    with (
        rig.server("cellkeep", "--limit", "idle_seconds=1") as server,
        rig.holding(server, scale(5000, 5)),
    ):
        wait_for(lambda: not any(server.folder.glob("data/sessions/*/*-wal")))
        time.sleep(scale(3, 0))
        yield (
            "5,000 sleeping sessions with a socket each, MB",
            "cellkeep",
            megabytes(server.pid),
        )
        written = _disk_writes(server.pid)
        time.sleep(scale(35, 0))
        yield (
            "Bytes written to disk in 35 idle seconds",
            "cellkeep",
            _disk_writes(server.pid) - written,
        )


def _disk_writes(pid):
    return from_proc(pid, "io", "write_bytes")


def demo_under_a_cap(rig, scale):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (256_000_000, 256_000_000))

    with rig.folder() as folder:
        server = ServerProcess(None, folder, preexec_fn=cap)
        server.start()
        try:
            with connect_blocking(server.url) as client:
                turns = [
                    client.session(str(n)).execute("word " * scale(400, 2))
                    for n in range(scale(100, 2))
                ]
                assert all(turn.result().status == "completed" for turn in turns)
            pid = server.process.pid
            (child,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            peak = megabytes(pid, "VmHWM") + megabytes(child, "VmHWM")
        finally:
            server.stop()
    yield "The demo with 100 live streams under a 256 MB cap: peak MB", "cellkeep", peak


def syscalls(rig, scale):
    turns, trace = scale(200, 2), rig.home / "trace"
    strace = ["strace", "-f", "-o", trace, "-e", "trace=fsync,fdatasync,pwrite64"]
    rig.in_process("cellkeep", 1, 1, turns, under=strace)
    calls = trace.read_text()
    yield "Syncs for each turn", "cellkeep", calls.count("sync(") / turns
    written = sum(map(int, re.findall(r"pwrite64.*= (\d+)$", calls, re.MULTILINE)))
    yield "Written for each turn, kB", "cellkeep", written / turns / 1000
    with (
        rig.server("workerd") as server,
        subprocess.Popen([*strace, "-p", str(server.pid)], stderr=subprocess.PIPE) as tracing,
    ):
        tracing.stderr.readline()
        rig.drive(server, "turns", 1, 1, turns)
        tracing.terminate()
    yield "Syncs for each turn", "workerd", trace.read_text().count("sync(") / turns


def install_size(rig, scale):
    with rig.folder() as folder:
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, ROOT],
            check=True,
        )
        yield "Install size with dependencies, MB", "cellkeep", size_of(folder) / 1e6


EVERY_ROUND = [
    in_process,
    over_websockets,
    methods,
    steps,
    graphs,
    memory,
    live_streams,
    small_requests,
    slow_disk,
    flood,
    stalls,
    growth,
]
ONCE = [
    counts,
    disk_use,
    graph_disk,
    sleepers,
    inbox,
    inspector,
    backups,
    backup_history,
    long_session,
    start_up,
    edge,
    demo_under_a_cap,
    syscalls,
    install_size,
]
