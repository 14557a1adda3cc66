"""Signals: named values that a workflow reads, each once and in order."""

from typing import Any

import attrs

from cellkeep.store_sqlite.cells.receipts import LONG_SECONDS, Receipt
from cellkeep.store_sqlite.rules.runs.continuing import continue_if_ready
from cellkeep.store_sqlite.rules.waits import wait_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Name
from cellkeep.store_sqlite.values.errors import NotFoundError, OverloadedError, TooLargeError
from cellkeep.store_sqlite.values.events import SignalReceived


@attrs.frozen
class Signalled:
    """`replayed` says that the session already had a signal with this id."""

    replayed: bool


def signal(
    tx: Transaction, name: Name, data: Any = None, *, signal_id: Name | None = None
) -> Signalled:
    """Store a signal, which the session's next `ctx.wait_for(name)` returns as `data`.

    signal_id: the same signal with the same id is stored once. Clients make one up,
        and send again after a break.

    Raises `NotFoundError` if the session does not exist, and `OverloadedError` if it has
    `limits.signals` that no run has read.
    """
    if tx.head.epoch is None and not tx.wrote:
        raise NotFoundError(
            f"There is no session {tx.head.id!r} to signal. Check its id, or start its turn first.",
            cause="unknown_session",
        )
    receipt = signal_id and Receipt.of(tx, "signal_id", signal_id, name, data)
    if receipt and receipt.find(tx):
        return Signalled(replayed=True)
    store(tx, name, data)
    if receipt:
        receipt.store(tx, None, LONG_SECONDS)
    return Signalled(replayed=False)


def store(tx: Transaction, name: str, data: Any) -> None:
    limits, text = tx.env.limits, codec.to_text(data)
    if (size := len(text.encode())) > limits.state_bytes:
        raise TooLargeError(
            f"The signal's data is {size} bytes; the limit is {limits.state_bytes}."
        )
    # Unread signals of other names must never keep out the one that the run waits for.
    is_full = tx.value("SELECT count(*) FROM _ck_signals") >= limits.signals
    if is_full and not wait_table.awaits_signal(tx, name):
        most = tx.value("SELECT name FROM _ck_signals GROUP BY name ORDER BY count(*) DESC")
        raise OverloadedError(
            f"The session has {limits.signals} signals that no run has read, the commonest being"
            f" {most!r}. This one was not stored. Send it again later, or raise the limit signals.",
            cause="too_many_signals",
        )
    tx.write("INSERT INTO _ck_signals VALUES (NULL, ?, ?, ?)", name, tx.now, text)
    tx.emit(SignalReceived(name=name))
    wait_table.offer_signal(tx, name)
    if wait_table.any_is_ready(tx):
        continue_if_ready(tx)
