"""The `cellkeep` command in a process of its own, forked from one that has done the imports.

Importing is most of what a short command or a server's start takes, and the tests run hundreds.
"""

import atexit
import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.reduction
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from cellkeep._cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["__main__", __name__, "sqlite_utils", *(f"cellkeep._cli.{name}" for name in main._MODULES)]
)
# An exit code can be read only once, and starting a process reads those of all the others.
_EXIT_CODES = threading.Lock()


class _Descriptor:
    """An open file that is pickled to a child."""

    def __init__(self, file):
        self._number = file.fileno()

    def __reduce__(self):
        return _detach, (multiprocessing.reduction.DupFd(self._number),)


def _detach(duplicate):
    return duplicate.detach()


def _be_the_command(arguments, cwd, env, descriptors):
    os.setsid()
    atexit._clear()
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.stdin, sys.argv = os.fdopen(0), ["cellkeep", *arguments]
    try:
        main.main()
    finally:
        atexit._run_exitfuncs()  # A deploy needs them, and multiprocessing leaves them out.


class Forked:
    """As much of `subprocess.Popen` as the tests use. `streams` are stdin, stdout and stderr."""

    def __init__(self, arguments, cwd, env, streams):
        given = arguments, cwd, env, list(map(_Descriptor, streams))
        self._process = _CONTEXT.Process(target=_be_the_command, args=given, daemon=True)
        with _EXIT_CODES:
            self._process.start()
        self.pid, self._arguments = self._process.pid, arguments

    def poll(self):
        with _EXIT_CODES:
            return self._process.exitcode

    def wait(self, timeout=None):
        if self.poll() is None:
            multiprocessing.connection.wait([self._process.sentinel], timeout)
        if (code := self.poll()) is None:
            self._process.kill()
            raise TimeoutError(f"cellkeep {self._arguments} did not end.")
        return code

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def cli(*arguments, cwd=None, input="", env=None, seconds=90):
    arguments, env = list(map(str, arguments)), {**os.environ, **(env or {})}
    with _holding(input) as stdin, _holding("") as stdout, _holding("") as stderr:
        code = Forked(arguments, cwd or os.getcwd(), env, (stdin, stdout, stderr)).wait(seconds)
        printed = (Path(stream.name).read_text() for stream in (stdout, stderr))
        return subprocess.CompletedProcess(arguments, code, *printed)


@contextlib.contextmanager
def _holding(text):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_text(text)
        yield file
