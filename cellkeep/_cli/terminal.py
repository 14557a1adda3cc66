"""Text from users, models and tools, made safe for a terminal; and lines from the keyboard."""

import datetime
import os
import re
import sys

import trio

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
SHOWN_TIME = "%Y-%m-%d %H:%M:%S"


def printable(text: str) -> str:
    """Show control characters instead of obeying them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def when(time: float) -> str:
    return datetime.datetime.fromtimestamp(time).strftime(SHOWN_TIME)


class Keyboard:
    def __init__(self) -> None:
        self._unread = b""

    async def line(self) -> str | None:
        """The next line, or `None` at the end of input."""
        while b"\n" not in self._unread:
            # Not `input()`: a thread left inside it would hold a lock that exit needs.
            chunk = await trio.to_thread.run_sync(
                os.read, sys.stdin.fileno(), 65536, abandon_on_cancel=True
            )
            if not chunk and not self._unread:
                return None
            self._unread += chunk or b"\n"
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode("utf-8-sig", errors="replace").strip()
