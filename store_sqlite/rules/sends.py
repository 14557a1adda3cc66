"""One session's method calling another's, exactly once and in order.

A send is a letter. The recipient remembers the number of the last one that it applied from each
sender, in the commit that applies it, so a letter that arrives again is passed over.
"""

import logging
from typing import Any

import attrs
import msgspec

from cellkeep.store_sqlite.cells import failures, methods
from cellkeep.store_sqlite.cells.frames import Origin
from cellkeep.store_sqlite.rules import outbox
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import NotFoundError
from cellkeep.store_sqlite.values.events import SendRefused
from cellkeep.store_sqlite.values.records import Failure, failure_of
from cellkeep.store_sqlite.values.stored import Letter, Send


@attrs.frozen
class Received:
    """How many of the sends are done with. If there is a `refusal`, it is of the last of those."""

    count: int
    refusal: Failure | None = None


def post(
    tx: Transaction, to: str, method: str, arguments: dict[str, Any], masked: dict[str, Any] | None
) -> None:
    tx.head.epoch = tx.head.epoch or tx.env.new_id()
    # A sender that is restored from a backup must not use a number again, so they follow the clock.
    tx.head.last_letter = max(tx.head.last_letter, int(tx.now * 1e6))
    send = Send(
        epoch=tx.head.epoch,
        number=tx.head.last_letter + 1,
        method=method,
        arguments=arguments,
        caller=tx.caller.subject,
        claims=tx.caller.claims,
        masked=masked,
    )
    outbox.post(tx, Letter(to=to, kind="send", body=attrs.asdict(send, recurse=False)))


def sends_in(bundle: outbox.Bundle) -> list[Send]:
    return [msgspec.convert(letter.body, Send) for letter in bundle.values()]


def receive(tx: Transaction, sends: list[Send]) -> Received:
    """It stops at a refusal, which a later send's number would hide if they all came again."""
    for done, send in enumerate(sends):
        try:
            _apply(tx, send)
        except methods.REFUSALS as error:
            if error.retryable or failures.awaits_a_deploy(error):
                return Received(done)
            return Received(done + 1, failure_of(failures.for_session_tokens(error)))
    return Received(len(sends))


def note_refusal(tx: Transaction, letter: Letter, refusal: Failure) -> None:
    send = msgspec.convert(letter.body, Send)
    shown = send.masked or send.arguments
    tx.emit(SendRefused(to=letter.to, method=send.method, arguments=shown, error=refusal))
    cell = tx.env.cells.get(tx.head.cell or "")
    if cell is None or cell.on_send_refused is None or tx.head.deleting:
        return
    try:
        event: Any = tx.events[-1]
        given = attrs.evolve(event, arguments=send.arguments)
        methods.call(tx, cell.on_send_refused, {"given": given}, _origin(send))
    except methods.REFUSALS as error:
        if error.retryable or failures.awaits_a_deploy(error):
            raise  # The send stays in the outbox, and is refused again later.
        logging.getLogger("cellkeep").error("%s", error, extra={"session_id": tx.head.id})


def _apply(tx: Transaction, send: Send) -> None:
    if send.number <= (tx.value("SELECT number FROM _ck_senders WHERE epoch = ?", send.epoch) or 0):
        return
    if tx.head.deleting:
        # To wait would deadlock two sessions that owe each other sends as they are deleted.
        raise NotFoundError(f"The session {tx.head.id!r} was being deleted.", cause="deleting")
    method = methods.find(tx, send.method)
    methods.call(tx, method, send.arguments, _origin(send))
    tx.write("REPLACE INTO _ck_senders VALUES (?, ?)", send.epoch, send.number)


def _origin(send: Send) -> Origin:
    return Origin(subject=send.caller, claims=send.claims)
