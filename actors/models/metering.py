"""Entering each model call in the accounts of the budgets that bind it."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

import attrs
import trio

from cellkeep.actors.prices import cost_of
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.ownership.forwarding import at_owner
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.rules.runs import ledger
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import CellkeepError, RunFailedError
from cellkeep.store_sqlite.values.records import NO_USAGE, Usage
from cellkeep.store_sqlite.values.spent import Price, Priced
from cellkeep.store_sqlite.values.stored import Account

Amounts = dict[str, list[tuple[Account, float]]]


@attrs.define(eq=False)
class Charge:
    """A call that has been entered. `usage` gives what it has spent so far."""

    call: ledger.Call
    model: Priced
    usage: Callable[[], Usage]


@attrs.frozen
class _Booking:
    kind: Literal["enter", "settle", "add"]
    amounts: list[tuple[Account, float]]
    call: ledger.Call | None = None

    def apply(self, tx: Transaction) -> Account | None:
        """Give an account that is too spent for a call to be entered."""
        if self.call is None:
            ledger.add(tx, self.amounts)
        elif self.kind == "settle":
            ledger.settle(tx, self.call, self.amounts)
        else:
            return ledger.enter(tx, self.call, self.amounts)
        return None


@at_owner(repeatable=True)
async def _book_in_ledger(kernel: Kernel, keeper: str, booking: _Booking) -> Account | None:
    return await kernel.ask(keeper, booking.apply, Lane.UNBOUNDED, is_urgent=True, is_small=True)


class Meter:
    """For one run, or for one input that middleware is looking at."""

    def __init__(
        self,
        kernel: Kernel,
        session_id: str,
        run_id: str | None,
        find_accounts: Callable[[], Awaitable[Sequence[Account]]],
        *,
        is_held: bool = False,
    ) -> None:
        """`is_held`: the session waits for this input, so its own accounts are written later."""
        self._held = session_id if is_held else None
        self._kernel, self._session_id, self._run_id = kernel, session_id, run_id
        self._find_accounts = find_accounts
        self._accounts: Sequence[Account] | None = None
        self._open: list[Charge] = []

    async def accounts(self) -> Sequence[Account]:
        if self._accounts is None:
            self._accounts = await self._find_accounts()
        return self._accounts

    def own_price(self, model: str) -> Price | None:
        """The first that a budget gives. Call `accounts` before it."""
        tables = (account.prices or {} for account in self._accounts or ())
        return next((table[model] for table in tables if model in table), None)

    async def begin(self, model: Priced, input_tokens: int, usage: Callable[[], Usage]) -> Charge:
        """Raises `RunFailedError` if a budget is spent, or is in money and the price is unknown."""
        await self.accounts()
        estimates = self._amounts(model, Usage(input_tokens))
        call = ledger.Call(self._kernel.platform.new_id(), self._session_id, self._run_id)
        self._open.append(charge := Charge(call, model, lambda: NO_USAGE))
        for keeper, amounts in estimates.items():
            if (spent := await self._book(keeper, _Booking("enter", amounts, call))) is not None:
                raise RunFailedError(f"The budget for this {spent.per} is spent.", cause="budget")
        charge.usage = usage
        return charge

    async def end(self, charge: Charge) -> None:
        for keeper, booking in self._settling(charge):
            await self._book(keeper, booking)
        with contextlib.suppress(ValueError):
            self._open.remove(charge)

    async def add(self, model: Priced, usage: Usage) -> None:
        await self.accounts()
        for keeper, amounts in self._amounts(model, usage).items():
            await self._book(keeper, _Booking("add", amounts))

    def close(self) -> None:
        """Settle the calls that were stopped or refused."""
        while self._open:
            for keeper, booking in self._settling(self._open.pop()):
                self._book_later(keeper, booking)

    def _settling(self, charge: Charge) -> list[tuple[str, _Booking]]:
        amounts = self._amounts(charge.model, charge.usage())
        return [(keeper, _Booking("settle", each, charge.call)) for keeper, each in amounts.items()]

    def _amounts(self, model: Priced, usage: Usage) -> Amounts:
        amounts: Amounts = {}
        for account in self._accounts or ():
            amount: float = usage.input_tokens + usage.output_tokens
            if account.prices is not None:
                amount = cost_of(model, usage, account.prices, self._kernel.platform.now())
            amounts.setdefault(account.keeper, []).append((account, amount))
        return amounts

    async def _book(self, keeper: str, booking: _Booking) -> Account | None:
        if keeper == self._held:
            self._book_later(keeper, booking)
            return None
        while True:
            try:
                return await _book_in_ledger(self._kernel, keeper, booking)
            except CellkeepError as error:
                if not error.retryable:
                    raise
            await trio.sleep(0.2)

    def _book_later(self, keeper: str, booking: _Booking) -> None:
        if (router := self._kernel.router) is None or router.owns(keeper):
            self._kernel.ask_later(keeper, booking.apply)
        else:
            self._kernel.later(lambda: _book_in_ledger(self._kernel, keeper, booking))
