"""The stall meter: the longest that a quiet neighbour waits while something heavy is done."""

import contextlib
import itertools
import multiprocessing
import os
import time

from cellkeep import connect_blocking
from tests.bench.rig import CONTENDERS, fill_with_sessions
from tests.support.processes import ServerProcess, cli, wait_for

APP = CONTENDERS / "heavy_app.py"
NEIGHBOURS = ["An awake session", "A new session"]


def stalls(rig, scale):
    with rig.folder() as folder:
        fill_with_sessions(folder / "data", scale(100_000, 20))
        os.sync()
        for limits, operations in (((), _everyday), (("keep_messages=20",), _retention)):
            options = [part for limit in limits for part in ("--limit", limit)]
            with _served(folder, *options) as (server, client):
                for name, operation in operations(server, client, scale):
                    with _neighbour(server.url) as worst:
                        operation()
                    for who, milliseconds in zip(NEIGHBOURS, worst, strict=True):
                        yield f"Worst wait in ms, beside / {name} / {who}", "cellkeep", milliseconds


def _everyday(server, client, scale):
    family, long = client.session("family"), client.session("long")
    children, messages = scale(800, 3), scale(20_000, 200)
    for first in range(0, messages, 200):
        long.execute([{"text": f"{number:100}"} for number in range(first, first + 200)]).result()

    def finish(session, input, agent):
        assert session.execute(str(input), agent=agent).result().text == "ok"

    def stop_a_fan_out():
        stopped = client.session("stopped")
        stopped.execute(str(children), agent="parent")
        wait_for(lambda: stopped.snapshot(0).message_count > children // 8)
        stopped.interrupt()

    def export():
        assert (
            cli("export", "long", server.folder / "long.zip", "--data", server.data).returncode == 0
        )

    yield "nothing else", lambda: time.sleep(scale(5, 0))
    yield "800 children", lambda: finish(family, children, "parent")
    yield "stopping 800 children", stop_a_fan_out
    yield "deleting 800 children", family.delete
    yield "an 11 MB result", lambda: finish(client.session("rows"), scale(200_000, 9), "lister")
    yield "exporting 20,000 messages", export
    yield "forking 20,000 messages", lambda: long.fork("fork")
    yield "searching 100,000 sessions", lambda: [client.sessions(search="é") for _ in range(5)]


def _retention(server, client, scale):
    yield "retention dropping 20,000 messages", lambda: client.session("long").execute("x").result()


@contextlib.contextmanager
def _served(folder, *options):
    server = ServerProcess(APP, folder, "--log-level", "warning", *options)
    server.start()
    try:
        with connect_blocking(server.url) as client:
            yield server, client
    finally:
        server.stop()


@contextlib.contextmanager
def _neighbour(url):
    """In a process of its own, so that it does not wait for this one's interpreter."""
    context = multiprocessing.get_context("spawn")
    worst, ready, done = context.Array("d", 2), context.Event(), context.Event()
    (process := context.Process(target=_keep_writing, args=(url, worst, ready, done))).start()
    assert ready.wait(60)
    try:
        yield worst
    finally:
        done.set()
        process.join()
    assert process.exitcode == 0


def _keep_writing(url, worst, ready, done):
    """Write to an awake session. Every fifth time, connect to a new one and write to that."""
    with connect_blocking(url) as client:
        for number in itertools.count():
            is_new = number % 5 == 4
            session = client.session(f"new {time.time()}" if is_new else "quiet")
            began = time.perf_counter()
            session.add_fact("count", number, author="neighbour")
            if ready.is_set():
                worst[is_new] = max(worst[is_new], 1000 * (time.perf_counter() - began))
            if is_new:
                session.delete()
            if number == 5:
                ready.set()
            if done.wait(0.005):
                return


def growth(rig, scale):
    for kind, label, usual in (
        ("steps", "steps of a model under keep_messages", scale(40, 2)),
        ("replay", "steps of a workflow, and their replay", scale(800, 2)),
        ("messages", "messages with ids", scale(1000, 10)),
        ("children", "children", scale(80, 1)),
    ):
        few, many = (rig.in_process("growth", kind, count) for count in (usual, usual * 10))
        row = f"Ten times the work / {usual:,} {label}"
        yield f"{row} / Times the CPU", "cellkeep", many["seconds"] / few["seconds"]
        yield f"{row} / MB added at first", "cellkeep", few["megabytes"]
        yield f"{row} / MB at ten times", "cellkeep", many["megabytes"]
