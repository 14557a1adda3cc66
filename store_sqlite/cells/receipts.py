"""The stored answers that make a request with an id safe to send again."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError

T = TypeVar("T")

# A run repeats a request when it recovers or is retried, and a webhook may do so for days.
LONG_SECONDS = 30 * 86400
# The id stays for good, so that a repeat is recognised however late it comes.
_DROP_SOME_RESULTS = """UPDATE _ck_receipts
    SET expires_at = 9e999, result = iif(result = 'null', result, '')
    WHERE id IN (SELECT id FROM _ck_receipts WHERE expires_at < ? LIMIT 100)"""


class Receipt(msgspec.Struct, frozen=True):
    argument: str
    id: str
    digest: str

    @classmethod
    def of(cls, tx: Transaction, argument: str, id: str, *request: Any) -> "Receipt":
        """Each caller has ids of its own, so that none can use up or read another's."""
        own = id if argument == "request_id" else [argument, id]
        return cls(argument, codec.digest(tx.caller.subject, own), codec.digest(*request)[:16])

    def find(self, tx: Transaction) -> tuple[Any] | None:
        """The first answer, if there was one."""
        query = "SELECT digest, result FROM _ck_receipts WHERE id = ?"
        if (row := tx.db.execute(query, (self.id,)).fetchone()) is None:
            return None
        if not row[0]:
            raise InvalidRequestError(
                f"That {self.argument} was applied before this session was deleted.",
                cause="already_applied",
            )
        if row[0] != self.digest:
            raise InvalidRequestError(
                f"That {self.argument} was used for a different request. Use a new one.",
                cause="idempotency_mismatch",
            )
        if not row[1]:
            raise InvalidRequestError(
                f"That {self.argument} was applied long ago, and its result is no longer kept.",
                cause="already_applied",
            )
        return (codec.decode(row[1]),)

    def store(self, tx: Transaction, result: Any, seconds: float) -> None:
        # A busy session drops results once a second, and about one time in sixteen besides.
        if int(tx.now) != int(tx.head.updated_at) or self.id.startswith("0"):
            tx.write(_DROP_SOME_RESULTS, tx.now)
        row = (self.id, tx.now + seconds, self.digest, codec.to_text(result))
        tx.write("REPLACE INTO _ck_receipts VALUES (?, ?, ?, ?)", *row)


def once(
    tx: Transaction,
    rule: Callable[[Transaction], T],
    kind: type[T],
    is_good: Callable[[Transaction, T], bool],
) -> T:
    """Apply a rule once for the caller's `write_id`. `kind` is the type of its answer."""
    receipt, changes = Receipt.of(tx, "write", tx.caller.write_id or ""), tx.changes
    if (known := receipt.find(tx)) and is_good(tx, answer := msgspec.convert(known[0], kind)):
        return answer
    answer = rule(tx)
    if tx.changes != changes:
        receipt.store(tx, answer, LONG_SECONDS)
    return answer
