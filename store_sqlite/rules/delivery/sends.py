"""One session's method calling another's, exactly once and in order.

A send is an envelope. The recipient remembers the number of the last one that it applied from each
sender, in the commit that applies it, so an envelope that arrives again is passed over.
"""

import logging
from typing import Any

import attrs
import msgspec

from cellkeep.store_sqlite.cells import failures, methods
from cellkeep.store_sqlite.cells.frames import Origin
from cellkeep.store_sqlite.rules.delivery import outbox, undelivered
from cellkeep.store_sqlite.rules.delivery.undelivered import Delivery
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import MethodError, NotFoundError
from cellkeep.store_sqlite.values.events import SendRefused
from cellkeep.store_sqlite.values.records import Failure, failure_of
from cellkeep.store_sqlite.values.stored import Envelope, Send


@attrs.frozen
class Received:
    """How many of the sends are done with. If there is a `refusal`, it is of the last of those.

    If there is a `failure`, it is of the next, which is to be tried again.
    """

    count: int
    refusal: Failure | None = None
    failure: Failure | None = None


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
    outbox.post(tx, Envelope(to=to, kind="send", body=attrs.asdict(send, recurse=False)))


def sends_in(batch: outbox.OutboxBatch) -> list[Send]:
    return [msgspec.convert(envelope.body, Send) for envelope in batch.values()]


def receive(tx: Transaction, sends: list[Send]) -> Received:
    """It stops at a refusal, which a later send's number would hide if they all came again."""
    for done, send in enumerate(sends):
        try:
            _apply(tx, send)
        except methods.REFUSALS as error:
            if error.retryable or failures.awaits_a_deploy(error):
                return Received(done)
            if not failures.is_a_refusal(error):
                return Received(done, failure=failure_of(error))
            return Received(done + 1, failure_of(failures.for_session_tokens(error)))
    return Received(len(sends))


def settle(tx: Transaction, batch: outbox.OutboxBatch, received: Received) -> None:
    numbers = list(batch)
    done, failure = numbers[: received.count], received.failure
    if received.refusal is not None:
        try:
            with tx.savepoint():
                _note_refusal(tx, batch[done[-1]], received.refusal)
        except methods.REFUSALS as error:
            if error.retryable or failures.awaits_a_deploy(error):
                raise
            # Its sender must yet hear of it. So it stays in the outbox, and is refused again later.
            done, failure = done[:-1], failure_of(error)
    for number in done:
        outbox.acknowledge(tx, number)
    if done:
        undelivered.remove(tx, f"send-{done[0]}")
    if failure is not None:
        envelope, id = batch[number := numbers[len(done)]], f"send-{number}"
        known = undelivered.find(tx, id) or Delivery(
            id=id, kind="send", name=envelope.body["method"], to=envelope.to
        )
        undelivered.put_off(tx, attrs.evolve(known, error=failure))
        _log(tx).warning("A send to %r will be tried again. %s", envelope.to, failure.message)


def hold_again(tx: Transaction, number: int) -> None:
    """One that has failed before must not slip out of the operator's reach while it waits."""
    if delivery := undelivered.find(tx, f"send-{number}"):
        undelivered.put_off(tx, delivery)


def drop(tx: Transaction, delivery: Delivery) -> None:
    envelope = outbox.find(tx, number := int(delivery.id.removeprefix("send-")))
    assert envelope is not None
    outbox.acknowledge(tx, number)
    try:
        _note_refusal(
            tx, envelope, failure_of(MethodError("An operator dropped it.", cause="dropped"))
        )
    except methods.REFUSALS as error:
        if error.retryable:
            raise
        _log(tx).error("%s", error)


def _note_refusal(tx: Transaction, envelope: Envelope, refusal: Failure) -> None:
    send = msgspec.convert(envelope.body, Send)
    shown = send.masked or send.arguments
    tx.emit(SendRefused(to=envelope.to, method=send.method, arguments=shown, error=refusal))
    cell = tx.env.cells.get(tx.head.cell or "")
    if cell is not None and cell.on_send_refused is not None and not tx.head.deleting:
        event: Any = tx.events[-1]
        given = attrs.evolve(event, arguments=send.arguments)
        methods.call(tx, cell.on_send_refused, {"given": given}, _origin(send))


def _log(tx: Transaction) -> logging.LoggerAdapter[logging.Logger]:
    return logging.LoggerAdapter(logging.getLogger("cellkeep"), {"session_id": tx.head.id})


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
