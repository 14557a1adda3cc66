"""Noticing that the code has changed, for `--reload`."""

import os
from collections.abc import Callable

import trio

_POLL_SECONDS = 0.3
_NOT_SOURCE = ("node_modules", "site-packages", "__pycache__", "sessions")


async def watch(folder: str, on_change: Callable[[], None]) -> None:
    """Of a Python file under `folder`, or of `.env`."""
    seen = _fingerprint(folder)
    while True:
        await trio.sleep(_POLL_SECONDS)
        if seen != (seen := await trio.to_thread.run_sync(_fingerprint, folder)):
            on_change()


def _fingerprint(folder: str) -> dict[str, int]:
    names = [".env"]
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_SOURCE]
        names += [os.path.join(parent, name) for name in files if name.endswith(".py")]
    return {name: _modified(name) for name in names}


def _modified(name: str) -> int:
    try:
        return os.stat(name).st_mtime_ns
    except OSError:
        return 0
