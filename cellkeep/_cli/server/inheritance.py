"""Running this same command again, as a worker or as the supervisor, with what it must inherit."""

import os
import signal
import subprocess
import sys
from typing import NoReturn

import msgspec

from cellkeep._cli import environment

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

_VARIABLE = "_CELLKEEP_INHERITANCE"


class Child(msgspec.Struct):
    number: int
    pid: int
    channel: int
    is_leaving: bool = False


class Inheritance(msgspec.Struct, kw_only=True):
    """The numbers are descriptors. A worker gets `worker`, and a supervisor the last two."""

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
    return subprocess.Popen(
        [sys.executable, *["-B"] * (not caches_bytecode), "-m", "cellkeep", *sys.argv[1:]],
        cwd=inheritance.working_folder,
        env=_environment_with(inheritance),
        pass_fds=inheritance.descriptors,
    )


def become_supervisor(inheritance: Inheritance) -> NoReturn:
    for descriptor in inheritance.descriptors:
        os.set_inheritable(descriptor, True)
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # They wait until it has its handlers.
    os.chdir(inheritance.working_folder)
    command = [sys.executable, "-m", "cellkeep", *sys.argv[1:]]
    os.execve(sys.executable, command, _environment_with(inheritance))


def _environment_with(inheritance: Inheritance) -> dict[str, str]:
    return environment.original | {_VARIABLE: msgspec.json.encode(inheritance).decode()}
