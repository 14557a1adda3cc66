"""`call`: the one way that a method runs, for a caller, a tool, an alarm, a send or a socket."""

import contextlib
import logging
import time
from typing import Any

import msgspec

from cellkeep.store_sqlite import tracing
from cellkeep.store_sqlite.cells import failures, migrations
from cellkeep.store_sqlite.cells.frames import Frame, Origin
from cellkeep.store_sqlite.transaction import Caller, Transaction, TransactionLostError
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.activities import Activity
from cellkeep.store_sqlite.values.cell_code import MethodCode
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    MethodError,
    NotFoundError,
    OverloadedError,
)
from cellkeep.store_sqlite.values.user import user_values

# What a method's failure can be. Any other exception is a fault of the file, or a bug here.
REFUSALS = (MethodError, InvalidRequestError, NotFoundError, OverloadedError)


class Returned(msgspec.Struct, frozen=True):
    """`exact` is there for a typed caller, if the return hint does not rebuild the result."""

    json: Any
    exact: Any = None


class _OnlyReadError(Exception):
    """Takes back the migrations that ran only so that a method could read a new session."""


def find(tx: Transaction, name: str) -> MethodCode:
    cells = tx.env.cells
    if (cell := cells.get(name.partition(".")[0])) is None:
        raise NotFoundError(
            f"There is no cell for {name!r:.300}. A method's name is CELL.METHOD, and the cells"
            f" are: {', '.join(cells) or 'none'}. List each in cells=, or have it at the top"
            " level of the app.",
            cause="unknown_cell",
        )
    if name not in cell.methods:
        raise NotFoundError(
            f"There is no method {name!r:.300}. There are: {', '.join(cell.methods) or 'none'}.",
            cause="unknown_method",
        )
    return cell.methods[name]


def call(
    tx: Transaction, method: MethodCode, arguments: dict[str, Any], origin: Origin
) -> tuple[Returned, bool]:
    """Give the result, and whether the method wrote. A refusal leaves nothing behind."""
    tx.methods_called += 1
    this_call, caller = (tx.methods_called, method.name), tx.caller
    if this_call in tx.known_failures:
        raise tx.known_failures[this_call]
    if tx.head.cell not in (None, method.cell):
        raise InvalidRequestError(
            f"The session {tx.head.id!r} belongs to the cell {tx.head.cell!r}, so it cannot run"
            f" {method.name}. Use another session.",
            cause="wrong_cell",
        )
    try:
        checked = method.check(arguments)
    except REFUSALS:
        raise
    except Exception as error:  # From a validator of the app's own.
        raise failures.of_exception(
            tx, error, f"Checking the arguments of {method.name}"
        ) from error
    span, began, failure = tracing.begin(tx, origin.traceparent, tx.now), time.monotonic(), None
    # A token confines its bearer, and not the app's own code.
    tx.caller = Caller(origin.subject, claims=origin.claims, traceparent=span.id if span else None)
    try:
        return _migrate_and_run(tx, method, checked, origin)
    except CellkeepError as error:
        failure = error.code
        if tx.db.in_transaction:
            raise
        raise TransactionLostError(this_call, error) from None
    finally:
        tx.caller = caller
        if span is not None:
            ended_at = tx.now + time.monotonic() - began
            tracing.note(tx, Activity("method", method.name, span, ended_at, failure))


def _migrate_and_run(
    tx: Transaction, method: MethodCode, checked: dict[str, Any], origin: Origin
) -> tuple[Returned, bool]:
    if origin.fails_its_rule and tx.head.cell is not None:
        _migrate(tx, method)
        return _run(tx, method, checked, origin)
    with contextlib.suppress(_OnlyReadError), tx.savepoint():
        _migrate(tx, method)
        first_broadcast = len(tx.broadcasts)
        result, wrote = _run(tx, method, checked, origin)
        if wrote:
            tx.head.cell = method.cell
        if tx.head.cell is not None:
            return result, wrote
        broadcasts = tx.broadcasts[first_broadcast:]
        raise _OnlyReadError
    tx.broadcasts += broadcasts
    return result, False


def _run(
    tx: Transaction, method: MethodCode, checked: dict[str, Any], origin: Origin
) -> tuple[Returned, bool]:
    changes, frame = tx.changes, Frame(tx, method.cell, origin, tx.env.limits.method_seconds)
    value = failures.run(
        frame, lambda frame: method.run(frame, checked), f"The method {method.name}"
    )
    return _returned(tx, value, method, origin), tx.changes != changes


def _migrate(tx: Transaction, method: MethodCode) -> None:
    try:
        migrations.bring_up_to_date(tx, tx.env.cells[method.cell])
    except MethodError as error:
        logging.getLogger("cellkeep").error("%s", error, extra={"session_id": tx.head.id})
        raise


def _as_json(tx: Transaction, result: Any, name: str) -> Any:
    limits = tx.env.limits
    try:
        result = codec.checked(result, f"{name} returned what JSON cannot hold", limits.json_depth)
    except InvalidRequestError as error:
        raise MethodError(error.message, cause="bad_result") from None
    if (size := len(codec.encode(result))) > limits.request_bytes:
        raise MethodError(
            f"{name} returned {size} bytes; the limit is {limits.request_bytes}. Return a page.",
            cause="too_large",
        )
    return result


def _returned(tx: Transaction, value: Any, method: MethodCode, origin: Origin) -> Returned:
    plain = _as_json(tx, value, f"The method {method.name}")
    if not origin.is_typed:
        return Returned(plain)
    what, limits = f"The result of {method.name}", tx.env.limits
    try:
        exact = user_values.exact_result(
            value, plain, method.returns, what, limits, may_show_all=origin.is_trusted
        )
    except CellkeepError as error:
        raise MethodError(error.message, cause="bad_result") from None
    if exact is not None and not origin.is_trusted:
        raise MethodError(
            f"The return hint of {method.name} does not rebuild its result from JSON, and a session"
            " token gets nothing else. Mend the hint, or call it by name with invoke.",
            cause="bad_result",
        )
    return Returned(plain, exact)
