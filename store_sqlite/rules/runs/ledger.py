"""The accounts of budgets that are in money, or that span days or sessions.

A model call is entered before it is made, and settled when it ends. So one that a crash cuts off
stays in the account, and counts as the costliest call that the account has seen.
"""

import datetime
from collections.abc import Sequence

import msgspec

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.session_ids import LEDGER_PREFIX
from cellkeep.store_sqlite.values.stored import Account

# A call is lost if it is not settled by then, or before its session has another run.
_LONGEST_CALL_SECONDS = 600
_PERIODS = {"day": "%Y-%m-%d", "month": "%Y-%m"}
# The row whose call is '' has the sum of the settled calls, and the largest of them.
_SPENT = """WITH rows AS (SELECT * FROM _ck_spending WHERE account = ?1 AND period = ?2)
    SELECT total(iif(call = '', amount, max(amount, (SELECT total(largest) FROM rows))))
    FROM rows WHERE lost_at <= ?3"""
_ADD = """INSERT INTO _ck_spending VALUES (?1, ?2, '', ?3, ?3, NULL, NULL, 0)
    ON CONFLICT DO UPDATE SET amount = amount + ?3, largest = max(largest, ?3)"""


class Call(msgspec.Struct, frozen=True):
    id: str
    session_id: str
    # `None` before the input has a run.
    run_id: str | None


def enter(
    tx: Transaction, call: Call, estimates: Sequence[tuple[Account, float]]
) -> Account | None:
    """Or give an account that is spent. To raise would undo the marks on lost calls."""
    if call.run_id is not None:
        if _was_deleted(tx):
            return None
        earlier = "UPDATE _ck_spending SET lost_at = 0 WHERE session = ? AND run != ? AND lost_at"
        tx.write(earlier, call.session_id, call.run_id)
    for account, _ in estimates:
        name, period = account.name, _period(tx, account)
        tx.write("DELETE FROM _ck_spending WHERE account = ? AND period < ?", name, period)
        # Sums of prices are not exact.
        if round(tx.value(_SPENT, name, period, tx.now), 9) >= account.limit:
            return account
    for account, amount in estimates:
        row = account.name, _period(tx, account), call.id, amount, call.session_id, call.run_id
        lost_at = tx.now + _LONGEST_CALL_SECONDS
        tx.write("REPLACE INTO _ck_spending VALUES (?, ?, ?, ?, 0, ?, ?, ?)", *row, lost_at)
    return None


def settle(tx: Transaction, call: Call, amounts: Sequence[tuple[Account, float]]) -> None:
    """Doing it again changes nothing."""
    for account, amount in amounts:
        remove = "DELETE FROM _ck_spending WHERE account = ? AND call = ? RETURNING period"
        for period in tx.values(remove, account.name, call.id):
            tx.write(_ADD, account.name, period, amount)


def add(tx: Transaction, amounts: Sequence[tuple[Account, float]]) -> None:
    """For spending that is known only afterwards."""
    for account, amount in () if _was_deleted(tx) else amounts:
        tx.write(_ADD, account.name, _period(tx, account), amount)


def payers(tx: Transaction, key: str, new: str | None) -> list[str]:
    """Up to two of the accounts' keepers that a budget's key has named for this session."""
    known = tx.values("SELECT keeper FROM _ck_payers WHERE key = ?", key)
    if new is not None and new not in known and len(known) < 2 and not _was_deleted(tx):
        tx.write("INSERT INTO _ck_payers VALUES (?, ?)", key, new)
    return known


def _was_deleted(tx: Transaction) -> bool:
    """For a run's request, which may arrive late, and must not make its session anew."""
    return tx.run is None and not tx.head.id.startswith(LEDGER_PREFIX)


def _period(tx: Transaction, account: Account) -> str:
    now = datetime.datetime.fromtimestamp(tx.now, datetime.UTC)
    return now.strftime(_PERIODS[account.per]) if account.per in _PERIODS else ""
