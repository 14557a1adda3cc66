import contextlib
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import trio

from tests.support.forked import Forked, cli

CELLKEEP = [sys.executable, "-m", "cellkeep"]
_READ_AT_START = {"LD_PRELOAD", "PYTHONPATH"}


def succeeds(*arguments, **settings):
    outcome = cli(*arguments, **settings)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


class ServerProcess:
    """A real `cellkeep serve`. `app` is a path, or source text. It keeps its port on restart.

    With `quick` it is forked, unless it must be set up before Python starts.
    """

    def __init__(self, app, folder, *options, env=None, preexec_fn=None, data="data", quick=False):
        if isinstance(app, str):
            (folder / "app.py").write_text(textwrap.dedent(app))
            app = folder / "app.py"
        self.folder = Path(folder)
        self.data = self.folder / data
        self.port = 0
        self.process = None
        self.preexec_fn = preexec_fn
        self._is_forked = quick and not (preexec_fn or _READ_AT_START.intersection(env or ()))
        self.env = {**os.environ, **(env or {})}
        verb = ["demo"] if app is None else ["serve", str(app)]
        if app is not None and "--workers" not in options:
            verb += ["--workers", os.environ.get("CELLKEEP_TEST_WORKERS", "1")]
        self._arguments = [*verb, "--data", str(self.data), *map(str, options)]

    def start(self):
        reading, writing = os.pipe()
        self.stdout = os.fdopen(reading)
        with open(self.folder / "server.log", "a") as log, os.fdopen(writing, "w") as stdout:
            self.process = self._spawn([*self._arguments, "--port", str(self.port)], stdout, log)
        self.announcement = self.stdout.readline()
        found = re.search(r"https?://\S+:(\d+)", self.announcement)
        assert found, self.log
        self.url, self.port = found[0], int(found[1])

    def _spawn(self, arguments, stdout, stderr):
        if self._is_forked:
            with open(os.devnull) as stdin:
                return Forked(arguments, self.folder, self.env, (stdin, stdout, stderr))
        return subprocess.Popen(
            [*CELLKEEP, *arguments],
            cwd=self.folder,
            env=self.env,
            stdout=stdout,
            stderr=stderr,
            preexec_fn=self.preexec_fn,
            start_new_session=True,
        )

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def workers(self):
        return children_of(self.process.pid)

    def deploy(self):
        """Return once the new code serves."""
        self.process.send_signal(signal.SIGHUP)
        assert "Serving" in self.stdout.readline(), self.log

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, 9)
        self.process.wait()
        self.stdout.close()

    def stop(self, signal=15):
        self.process.send_signal(signal)
        code = self.process.wait(30)
        self.stdout.close()
        return code

    async def crash_and_restart(self):
        self.kill()
        await trio.to_thread.run_sync(self.start)


@contextlib.contextmanager
def restarted_when_killed(server):
    done = threading.Event()

    def watch():
        while not done.wait(0.05):
            if server.process.poll() is not None:
                server.kill()
                server.start()

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _processes():
    """Each living process's id, with its parent's."""
    table = subprocess.run(["ps", "-A", "-o", "pid=,ppid=,stat="], capture_output=True, text=True)
    rows = map(str.split, table.stdout.splitlines())
    return {int(pid): int(parent) for pid, parent, state in rows if not state.startswith("Z")}


def children_of(pid):
    return sorted(child for child, parent in _processes().items() if parent == pid)


def still_alive(pids):
    return _processes().keys() & set(pids)


def free_port():
    """Below the range that outgoing connections draw on, so it stays free through a restart."""
    while True:
        port = 20_000 + secrets.randbelow(10_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def service(command, port, folder, **options):
    """Run a program until the block ends, from the moment that it listens on `port`."""
    log_path = Path(folder) / f"{Path(command[0]).name}.log"
    with open(log_path, "a") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
            **options,
        )
    try:
        if port is not None:
            wait_for(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None, log_path.read_text()
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()
