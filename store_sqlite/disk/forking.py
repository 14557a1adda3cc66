"""Making a forked child an ordinary process, which holds none of our locks or sockets.

A pool's worker may outlive the server, and must not keep its folder or its port.
"""

import contextlib
import functools
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeVar


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


T = TypeVar("T", bound=HasDescriptor)
R = TypeVar("R")

_held = weakref.WeakSet[HasDescriptor]()


def keep_from_children(file: T) -> T:
    """For a file or a socket, for as long as it is open."""
    in_each_child(_let_go)
    _held.add(file)
    return file


@functools.cache
def in_each_child(function: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=function)


def unless_forked(function: Callable[..., R], *arguments: Any) -> R:
    """Call the user's code. A child that it forks ends when it comes back here."""
    process = os.getpid()
    try:
        result = function(*arguments)
    except BaseException as error:
        if os.getpid() != process:
            end_child(error)
        arguments = ()  # They may hold the error, whose traceback holds this frame.
        raise
    if os.getpid() != process:
        end_child(None)
    return result


def end_child(error: BaseException | None) -> NoReturn:
    """As Python ends a program, but for its cleaning up, which is the parent's."""
    code = error.code if isinstance(error, SystemExit) else error
    with contextlib.suppress(Exception):
        if code is None or isinstance(code, StopIteration):
            code = 0
        elif isinstance(code, BaseException):
            traceback.print_exception(code)
        elif not isinstance(code, int):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code if isinstance(code, int) else 1)


def _let_go() -> None:
    """The numbers stay in use, since the objects that own them may yet close them."""
    if _held:
        nothing = os.open(os.devnull, os.O_RDWR)
        for file in list(_held):
            with contextlib.suppress(ValueError, OSError):  # It has been closed.
                os.dup2(nothing, file.fileno(), inheritable=False)
        os.close(nothing)
        _held.clear()
