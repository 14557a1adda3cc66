"""Whatever goes wrong in users' code becomes a `MethodError`, unless the disk is to blame."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from cellkeep.store_sqlite.cells.frames import Frame, is_fault_of_the_file
from cellkeep.store_sqlite.transaction import Caller, Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    MethodError,
    NotFoundError,
    OverloadedError,
    describe,
)

T = TypeVar("T")

_LONGEST_MESSAGE = 10_000
_PASSING_CAUSES = ("queue_full", "too_many_signals")
_OF_MIGRATIONS = ("migration_failed", "migration_edited", "migration_unknown")
# The causes whose messages may quote the app's code or data.
_PRIVATE_CAUSES = ("exception", *_OF_MIGRATIONS)
_UNMEANT_CAUSES = (*_PRIVATE_CAUSES, "timeout", "too_large", "bad_result", "file_full")


def run(
    frame: Frame, function: Callable[[Frame], T], name: str, *, is_migration: bool = False
) -> T:
    tx, sandbox = frame.tx, frame.tx.sandbox
    assert sandbox is not None
    try:
        with sandbox.size_limited(with_headroom=is_migration):
            result = frame.run(function)
        sandbox.check_deferred_keys()
        return result
    except MethodError as error:
        message = codec.repair(error.message)[:_LONGEST_MESSAGE]
        if error is frame.doom:
            message = f"{name} failed: {message}"
        raise MethodError(message, cause=error.cause, **_as_json(error.details)) from error
    except Exception as error:
        if error is frame.doom and sandbox.hit_size_limit(error):
            raise MethodError(
                f"{name} failed: the cell's tables would pass {tx.env.limits.cell_bytes} bytes."
                " Delete rows, or raise the limit cell_bytes.",
                cause="file_full",
            ) from error
        is_busy = isinstance(error, OverloadedError) and error.cause in _PASSING_CAUSES
        if is_busy or (error is frame.doom and is_fault_of_the_file(error)):
            raise
        raise of_exception(tx, error, name) from error


def of_exception(tx: Transaction, error: Exception, name: str) -> MethodError:
    logging.getLogger("cellkeep").warning(
        "%s raised.", name, exc_info=error, extra={"session_id": tx.head.id}
    )
    message = codec.repair(f"{name} failed: {describe(error)}")[:_LONGEST_MESSAGE]
    return MethodError(message, cause="exception")


def awaits_a_deploy(error: CellkeepError) -> bool:
    """Whether the running code does not fit the session, so that other code may take the call."""
    if isinstance(error, NotFoundError):
        return error.cause == "unknown_cell"
    return error.cause in _OF_MIGRATIONS


def is_a_refusal(error: CellkeepError) -> bool:
    """Whether the recipient of a send means no. Any other failure may pass, as a bug does."""
    if isinstance(error, MethodError):
        return error.cause not in _UNMEANT_CAUSES
    return error.cause in ("wrong_cell", "deleting")


def for_session_tokens(error: CellkeepError) -> CellkeepError:
    """The error as anyone may see it, in an answer or in a stored event."""
    if isinstance(error, MethodError) and error.cause in _PRIVATE_CAUSES:
        return MethodError("The method failed. The server's log says why.", cause=error.cause)
    return error


@contextlib.contextmanager
def as_seen_by(caller: Caller) -> Iterator[None]:
    try:
        yield
    except MethodError as error:
        # What a run is told may end up in its messages, which session tokens read.
        if caller.has_session_token or caller.run_id:
            raise for_session_tokens(error) from None
        raise


def _as_json(details: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(codec.checked(details, "", 64))
    except CellkeepError:
        return {}
