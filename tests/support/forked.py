"""The `cellkeep` command in a process of its own, forked from one that has done the imports.

Importing is most of what a short command takes, and the tests run hundreds.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cellkeep._cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["__main__", __name__, "sqlite_utils", *(f"cellkeep._cli.{name}" for name in main._MODULES)]
)
_STREAMS = ("stdin", "stdout", "stderr")


def _be_the_command(arguments, cwd, env, folder):
    for number, name in enumerate(_STREAMS):
        os.dup2(os.open(folder / name, os.O_RDWR), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.stdin, sys.argv = os.fdopen(0), ["cellkeep", *arguments]
    main.main()


def cli(*arguments, cwd=None, input="", env=None):
    arguments, env = list(map(str, arguments)), {**os.environ, **(env or {})}
    with tempfile.TemporaryDirectory() as scratch:
        streams = [Path(scratch, name) for name in _STREAMS]
        for path, text in zip(streams, (input, "", ""), strict=True):
            path.write_text(text)
        given = arguments, cwd or os.getcwd(), env, Path(scratch)
        (process := _CONTEXT.Process(target=_be_the_command, args=given)).start()
        process.join(90)
        if process.exitcode is None:
            process.kill()
            raise TimeoutError(f"cellkeep {arguments} did not end.")
        printed = (path.read_text() for path in streams[1:])
        return subprocess.CompletedProcess(arguments, process.exitcode, *printed)
