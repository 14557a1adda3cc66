"""The figures of the scaling page: `python -m tests.cluster.measure [NAME ...]`."""

import concurrent.futures
import contextlib
import functools
import os
import re
import resource
import signal
import sqlite3
import statistics
import sys
import tempfile
import time
import types
from pathlib import Path

import httpx2
import trio

from cellkeep import Agent, Limits, ModelError, connect, open_runtime, open_runtime_blocking
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.testing import ScriptedModel
from tests.bench.rig import Rig, cpu_seconds, fill_with_sessions, serve_command
from tests.cluster import services
from tests.support.helpers import ROOT, finish, scripted
from tests.support.processes import ServerProcess, children_of, free_port, service, succeeds

TURNS = 3000
APP = """
from cellkeep import Agent
bot = Agent("bot", "demo")
"""


def _own_children_s_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _steady_rate(port):
    """From a tenth of the turns to seven tenths. Later, a worker may have run out of sessions."""
    marks = []
    with httpx2.Client(trust_env=False) as http:
        for share in (0.1, 0.7):
            done = 0
            while done < share * TURNS:
                time.sleep(0.4)
                text = http.get(f"http://127.0.0.1:{port}/metrics").text
                done = int(re.search(r'runs_closed_total{status="completed"} (\d+)', text)[1])
            marks.append((done, time.perf_counter()))
    return (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])


def _turns(rig, *options):
    """100 sessions over websockets: turns a second, and milliseconds of CPU for each turn."""
    with rig.folder() as folder:
        server = types.SimpleNamespace(port=free_port())
        command = [*serve_command(folder / "data", server.port), *options]
        with service(command, server.port, folder) as process:
            rig.drive(server, "turns", 100, 1, 1)
            pids = [process.pid, *children_of(process.pid)]
            before = sum(map(cpu_seconds, pids)), _own_children_s_cpu()
            with concurrent.futures.ThreadPoolExecutor() as threads:
                steady = threads.submit(_steady_rate, server.port)
                rate = rig.drive(server, "turns", 100, 1, TURNS // 100)["turns_per_second"]
            after = sum(map(cpu_seconds, pids)), _own_children_s_cpu()
    cpu = (1000 * (late - early) / TURNS for early, late in zip(before, after, strict=True))
    return rate, steady.result(), *cpu


def throughput(postgres):
    (rig := Rig(os.environ.get("BENCH_HOME", ROOT / "build/bench"))).install()
    ways = {
        "one process": tuple,
        "two workers": lambda: ("--workers", "2"),
        "one node": lambda: ("--cluster", postgres.new_database()),
    }
    rounds = [{name: _turns(rig, *options()) for name, options in ways.items()} for _ in range(5)]
    for name in ways:
        rate, steady, server, client = (
            statistics.median(c) for c in zip(*(r[name] for r in rounds), strict=True)
        )
        print(
            f"{name}: {rate:.0f} turns a second, {steady:.0f} while all are at work, {server:.2f} ms of CPU, and {client:.2f} in the client"
        )


async def _timed(function, *arguments):
    began = time.perf_counter()
    await function(*arguments)
    return 1000 * (time.perf_counter() - began)


def latency(postgres):
    bot = scripted("0123456789" * 50, each_turn=True)

    async def main(folder, url):
        for name, options in {"alone": {}, "cluster": {"cluster": url}}.items():
            async with open_runtime(folder / name, [bot], **options) as runtime:
                session = runtime.session("commits")
                times = [await _timed(session.save_state, n, n) for n in range(1000)]
                print(f"{name}: {statistics.median(times):.2f} ms for a commit")
        async with open_runtime(folder / "cluster", [bot], cluster=url) as runtime:
            for number in range(5):
                for _ in range(200):
                    await finish(runtime.session(f"long {number}"))
        limits = Limits(cache_bytes=1)
        async with open_runtime(folder / "cold", [bot], cluster=url, limits=limits) as runtime:
            await runtime.session("commits").snapshot(1)
            times = [await _timed(runtime.session(f"long {n}").snapshot, 1) for n in range(5)]
            size = (await runtime.sessions(search="long")).sessions[0].size
        print(
            f"A cold session of 200 turns ({size} bytes) wakes in {statistics.median(times):.1f} ms"
        )

    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, Path(folder), postgres.new_database())


@contextlib.contextmanager
def _three_nodes(url):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        nodes = [ServerProcess(APP, Path(folder), "--cluster", url, data=name) for name in "abc"]
        for node in nodes:
            node.start()
            stack.callback(node.kill)
        yield nodes


def failover(postgres):
    async def main(first, second, third):
        async with connect(first.url) as client:
            sessions = [client.session(f"s{number}") for number in range(30)]

            async def longest_wait_during(function):
                waits = []

                async def keep_asking(session):
                    while True:
                        waits.append(await _timed(session.set_labels, {"at": str(time.time())}))
                        await trio.sleep(0.1)

                async with trio.open_nursery() as nursery:
                    for session in sessions:
                        nursery.start_soon(keep_asking, session)
                    await trio.to_thread.run_sync(function)
                    await trio.sleep(8)
                    nursery.cancel_scope.cancel()
                return max(waits) / 1000

            def freeze():
                third.process.send_signal(signal.SIGSTOP)

            events = {"stop": second.stop, "join": second.start, "kill": second.kill}
            for name, event in (events | {"restart": second.start, "freeze": freeze}).items():
                print(f"{name}: the longest wait was {await longest_wait_during(event):.2f} s")

    with _three_nodes(postgres.new_database()) as nodes:
        trio.run(main, *nodes)


def idle(postgres):
    done = """SELECT xact_commit, tup_returned + tup_fetched FROM pg_stat_database
        WHERE datname = %s"""
    for count in (100, 100_000):
        url = postgres.new_database()
        with tempfile.TemporaryDirectory() as folder:
            fill_with_sessions(Path(folder), count)
            began = time.perf_counter()
            succeeds("cluster", "import", "--cluster", url, "--data", folder, seconds=3600)
            took = time.perf_counter() - began
        services.sql(url, "VACUUM ANALYZE")
        with _three_nodes(url):
            counts = []
            for seconds in (15, 20):
                time.sleep(seconds)
                counts += services.sql(postgres.url, done, url.rpartition("/")[2])
        statements, rows = ((late - early) / 20 for early, late in zip(*counts, strict=True))
        print(
            f"{count} sessions, imported in {took:.0f} s: {statements:.0f} statements and {rows:.0f} rows a second"
        )


def _after_an_outage(folder, count):
    """Each session has a tenant of a thousand, a failed turn, and a week's usage."""
    model = ScriptedModel([lambda _, reply: reply.usage(900, 90), ModelError("Down.")])
    model.name = "gpt-4o"
    with open_runtime_blocking(folder, [Agent("bot", model)]) as runtime:
        runtime.session("original").execute("hi").result()
        runtime.session("original").set_labels({"tenant": "tenant xyz"})
    layout = Folder(folder)
    with contextlib.closing(sqlite3.connect(layout.session_path("original"))) as db, db:
        hour, *row = db.execute("SELECT * FROM _ck_usage").fetchone()
        days = [(hour - 24 * day, *row) for day in range(1, 7)]
        db.executemany(f"INSERT INTO _ck_usage VALUES (?{', ?' * len(row)})", days)
    image = layout.session_path("original").read_bytes()
    for id in (f"{number:08}" for number in range(count - 1)):
        layout.session_path(id).parent.mkdir(exist_ok=True)
        copy = image.replace(b"original", id.encode()).replace(b"t xyz", f"t {id[-3:]}".encode())
        layout.session_path(id).write_bytes(copy)
    succeeds("verify", "--rebuild-index", "--data", folder, seconds=600)


def views(postgres):
    async def main(name, url):
        async with connect(url) as client:
            asks = {"pending": client.pending, "failures": client.failures}
            for by in ("agent", "day", "label:tenant"):
                asks[f"usage by {by}"] = functools.partial(client.usage, by=by)
            for view, ask in asks.items():
                times = [await _timed(ask) for _ in range(5)]
                print(
                    f"{name}, {view}: {times[0]:.0f} ms at first, then at most {max(times[1:]):.0f}"
                )
            assert (await client.failures()).causes[0].count == 10_000
            assert (await client.usage()).total.calls == 70_000
            assert not any(info.awake for info in (await client.sessions(limit=1000)).sessions)

    with tempfile.TemporaryDirectory() as folder:
        _after_an_outage(Path(folder, "data"), 10_000)
        for options in ((), ("--workers", "2"), ("--cluster", postgres.new_database())):
            (server := ServerProcess(APP, Path(folder), *options)).start()
            try:
                trio.run(main, options[0] if options else "one process", server.url)
            finally:
                server.stop()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with services.postgres_server() as server:
        for measure in (throughput, latency, failover, idle, views):
            if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
                measure(server)
