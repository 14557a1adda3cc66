"""Running this same command again, as a worker or as the supervisor, with what it must inherit."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

import msgspec
import trio
from msgspec.structs import replace

from cellkeep._cli import environment

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

_VARIABLE = "_CELLKEEP_INHERITANCE"
_MOST_LISTENERS = 64


class Child(msgspec.Struct):
    number: int
    pid: int
    channel: int
    is_leaving: bool = False


class Inheritance(msgspec.Struct, kw_only=True):
    """The numbers are descriptors. A worker gets `worker`, and a supervisor the last two.

    In place of the `listeners`, a worker gets a socket for `take_listeners`.
    """

    data: str
    listeners: list[int]
    meeting_place: str
    # As the shell named it, since a deploy may point a link at a new folder.
    working_folder: str
    worker: Child | None = None
    locks: list[int] = []
    children: list[Child] = []

    @property
    def descriptors(self) -> list[int]:
        channels = [each.channel for each in (self.worker, *self.children) if each]
        return [*self.listeners, *self.locks, *channels]


def receive() -> Inheritance | None:
    """Only once. What tools start inherits none of it."""
    environment.original.pop(_VARIABLE, None)
    if (text := os.environ.pop(_VARIABLE, None)) is None:
        return None
    inheritance = msgspec.json.decode(text, type=Inheritance)
    for descriptor in inheritance.descriptors:
        os.set_inheritable(descriptor, False)
    return inheritance


def working_folder() -> str:
    named = os.environ.get("PWD", "")
    return named if os.path.isdir(named) and os.path.samefile(named, ".") else os.getcwd()


def start_worker(inheritance: Inheritance, *, caches_bytecode: bool) -> subprocess.Popen[bytes]:
    # Ctrl-C reaches it too, and must wait until it can end with no traceback.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return subprocess.Popen(
            _command(*["-B"] * (not caches_bytecode)),
            cwd=inheritance.working_folder,
            env=_environment_with(inheritance),
            pass_fds=inheritance.descriptors,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


async def give_listeners(giver: socket.socket, listeners: list[int]) -> None:
    with giver, contextlib.suppress(OSError):
        await trio.lowlevel.wait_readable(giver)
        socket.send_fds(giver, [b"."], listeners)


def take_listeners(inheritance: Inheritance) -> list[int]:
    """Once the app is loaded. Until then a worker could not let go of them, if it were orphaned."""
    listeners: list[int] = []
    with socket.socket(fileno=inheritance.listeners[0]) as taker, contextlib.suppress(OSError):
        taker.send(b".")
        _, listeners, _, _ = socket.recv_fds(taker, 1, _MOST_LISTENERS)
    for descriptor in listeners:
        os.set_inheritable(descriptor, False)
    return listeners


class Rebirth:
    """Dropping an app's code: this process ends as usual, and at last becomes a new supervisor.

    Make it before the app is loaded, so that the app's exit handlers come before its own.
    """

    def __init__(self) -> None:
        self._plan: Inheritance | None = None
        self._is_deploy_wanted = False
        atexit.register(self._carry_out)
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_is_deploy_wanted", True))

    @property
    def is_planned(self) -> bool:
        return self._plan is not None

    def plan(self, given: Inheritance, patience: float) -> None:
        """The app's threads and exit handlers get `patience` seconds."""
        self._process = os.getpid()
        self._plan = replace(
            given,
            listeners=list(map(os.dup, given.listeners)),
            locks=list(map(os.dup, given.locks)),
            children=[replace(each, channel=os.dup(each.channel)) for each in given.children],
        )
        timer = threading.Timer(patience, self._carry_out)
        timer.daemon = True
        timer.start()

    def _carry_out(self) -> None:
        if (plan := self._plan) is None or self._process != os.getpid():
            return
        for descriptor in plan.descriptors:
            os.set_inheritable(descriptor, True)
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # They wait until it has its handlers.
        if self._is_deploy_wanted:
            signal.raise_signal(signal.SIGHUP)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os.chdir(plan.working_folder)
        os.execve(sys.executable, _command(), _environment_with(plan))


def _command(*options: str) -> list[str]:
    """The working folder's files hide modules only if they did so for the first command."""
    safe_path = [] if sys.argv[0].endswith("__main__.py") and not sys.flags.safe_path else ["-P"]
    return [sys.executable, *options, *safe_path, "-m", "cellkeep", *sys.argv[1:]]


def _environment_with(inheritance: Inheritance) -> dict[str, str]:
    return environment.original | {_VARIABLE: msgspec.json.encode(inheritance).decode()}
