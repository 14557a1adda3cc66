"""Making a forked child an ordinary process, which holds none of our locks or sockets.

A pool's worker may outlive the server, and must not keep its folder or its port.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


T = TypeVar("T", bound=HasDescriptor)

_held = weakref.WeakSet[HasDescriptor]()


def keep_from_children(file: T) -> T:
    """For a file or a socket, for as long as it is open."""
    in_each_child(_let_go)
    _held.add(file)
    return file


@functools.cache
def in_each_child(function: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=function)


def _let_go() -> None:
    """The numbers stay in use, since the objects that own them may yet close them."""
    if _held:
        nothing = os.open(os.devnull, os.O_RDWR)
        for file in list(_held):
            with contextlib.suppress(ValueError, OSError):  # It has been closed.
                os.dup2(nothing, file.fileno(), inheritable=False)
        os.close(nothing)
        _held.clear()
