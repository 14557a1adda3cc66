"""Running this same command as a child, and starting it again: for `--reload` and the demo."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

_MARK = "_CELLKEEP_SUPERVISOR"
_POLL_SECONDS = 0.1
_NOT_SOURCE = ("node_modules", "site-packages", "__pycache__", "sessions")

# The environment as it was before `.env` was read, so that a child reads that file afresh.
_ORIGINAL_ENVIRONMENT = dict(os.environ)


def is_supervised() -> bool:
    return os.environ.get(_MARK) == str(os.getppid())


def stop_with_supervisor() -> None:
    """A supervisor that is killed must not leave its child holding the port and the folder."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def supervise(
    should_restart: Callable[[int | None], bool], options: Sequence[str] = (), *, stays: bool = True
) -> int:
    """`should_restart` is asked again and again, with the child's exit code or `None`.

    Unless it `stays`, a child that exits and is not restarted ends the supervisor too.
    """
    stopping = threading.Event()
    port: list[str] = []
    child: subprocess.Popen[str] | None = None
    mourned: object = None

    def relay_output(child: subprocess.Popen[str]) -> None:
        for line in child.stdout or ():
            if not port and (found := re.match(r"Serving .* at \S+:(\d+)$", line)):
                port.extend(["--port", found[1]])
            print(line, end="", flush=True)

    def on_signal(number: int, frame: object) -> None:
        stopping.set()
        if child is not None:
            child.terminate()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    while not stopping.is_set():
        child = subprocess.Popen(
            [sys.executable, "-B", "-m", "cellkeep", *sys.argv[1:], *options, *port],
            env={**_ORIGINAL_ENVIRONMENT, _MARK: str(os.getpid())},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Out of the terminal's reach, so that one Ctrl-C is one signal.
            process_group=0,
        )
        threading.Thread(target=relay_output, args=[child], daemon=True).start()
        while not (stopping.is_set() or should_restart(code := child.poll())):
            if code is not None and not stays:
                return code
            if code is not None and child is not mourned:
                mourned = child
                print("The server has ended. Save a file to start it again.", file=sys.stderr)
            time.sleep(_POLL_SECONDS)
        if not stopping.is_set():
            child.terminate()
        child.wait()
    return 0


def on_change(folder: Path) -> Callable[[int | None], bool]:
    """Restart when a Python file under `folder`, or `.env`, changes; not merely after a failure."""

    def fingerprint() -> dict[str, int]:
        names = [".env"]
        for parent, folders, files in os.walk(folder):
            folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_SOURCE]
            names += [os.path.join(parent, name) for name in files if name.endswith(".py")]
        return {name: _modified(name) for name in names}

    seen = fingerprint()

    def changed(code: int | None) -> bool:
        nonlocal seen
        time.sleep(2 * _POLL_SECONDS)
        before, seen = seen, fingerprint()
        return before != seen

    return changed


def _modified(name: str) -> int:
    try:
        return os.stat(name).st_mtime_ns
    except OSError:
        return 0
