"""A caller's request for a method."""

from typing import Any

import attrs

from cellkeep.store_sqlite.cells import failures, methods
from cellkeep.store_sqlite.cells.frames import Origin
from cellkeep.store_sqlite.cells.receipts import LONG_SECONDS, Receipt
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.arguments import Name
from cellkeep.store_sqlite.values.cell_code import MethodCode
from cellkeep.store_sqlite.values.errors import ForbiddenError
from cellkeep.store_sqlite.values.user import user_values


@attrs.frozen
class Invoked:
    """The method's result. `replayed` says that it is the stored result of an earlier request."""

    result: Any
    replayed: bool


@attrs.frozen
class OnlyRead(Invoked):
    """How a run learns that the method wrote nothing."""


def invoke(
    tx: Transaction,
    method: Name,
    arguments: dict[str, Any] | None = None,
    *,
    request_id: Name | None = None,
    typed: bool = False,
) -> Invoked:
    """Call a cell's method, in one transaction. It starts no run and adds no message.

    method: the cell's name and the method's, as in "sensor.record".
    arguments: by name. They are checked against the method's type hints.
    request_id: if the method wrote, the same request with the same id gets the first result, for
        `limits.request_id_seconds`. After that it may be refused, and it never runs again. Clients
        make one up, and send again after a break.
    typed: set by a direct call of a method from Python. If the return hint does not rebuild the
        result from its JSON, the result then names its own types, in a form that only Python reads.

    Raises `MethodError` if the method fails, and then nothing has changed.
    """
    code, caller = _permitted(tx, method), tx.caller
    receipt = request_id and Receipt.of(tx, "request_id", request_id, method, arguments or {})
    if receipt and (known := receipt.find(tx)):
        return Invoked(*known, replayed=True)
    origin = Origin(
        subject=caller.subject,
        claims=caller.claims,
        traceparent=caller.traceparent,
        is_typed=typed,
        is_trusted=not caller.has_session_token,
        fails_its_rule=True,
    )
    with failures.as_seen_by(caller):
        returned, wrote = methods.call(tx, code, arguments or {}, origin)
    result = returned.json if returned.exact is None else {user_values.EXACT: returned.exact}
    if wrote and receipt:
        seconds = max(tx.env.limits.request_id_seconds, LONG_SECONDS * bool(caller.run_id))
        receipt.store(tx, result, seconds)
    return (OnlyRead if caller.may_run_again and not wrote else Invoked)(result, replayed=False)


def _permitted(tx: Transaction, name: str) -> MethodCode:
    if not tx.caller.has_session_token:
        return methods.find(tx, name)
    cell = tx.env.cells.get(tx.caller.cell or "")
    if cell is None or name not in cell.methods or not cell.methods[name].is_public:
        raise ForbiddenError(
            f"This token cannot call {name!r:.300}. It reaches only the public methods of the cell"
            " that it was made for.",
            cause="method",
        )
    return cell.methods[name]
