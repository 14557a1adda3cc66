"""A cap on tokens or dollars, which binds an agent, its sub-agents and those that it hands to.

A turn's or a session's tokens are summed from its runs. Any other budget has an account in a
ledger, which `models/metering.py` enters each call in.
"""

import functools
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal

import attrs

from cellkeep.actors import extras
from cellkeep.actors.middleware import payers
from cellkeep.actors.middleware.context import MiddlewareContext, spent_by
from cellkeep.actors.models.metering import Meter
from cellkeep.actors.models.model import ModelRequest
from cellkeep.actors.prices import checked_prices
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.rules.runs import spending
from cellkeep.store_sqlite.values.errors import InvalidRequestError, RunFailedError
from cellkeep.store_sqlite.values.records import Message, Usage
from cellkeep.store_sqlite.values.stored import Account, NewInput, StoredRun

# For the sub-agent of one that has no budget, but whose parent has.
_NONE_OF_ITS_OWN = 2**53


@attrs.frozen
class Budget:
    """Ask no model anything more once `tokens`, or `cost` in dollars, have been spent.

    Input and output count, and so do sub-agents. The run then fails with the cause "budget". The
    call that crosses the line is paid for, so its reply is kept.

    per: "turn", "session", or a "day" or "month" in UTC.
    key: for a day or a month, a plain or async function of a `ctx` that names who pays, such as a
        tenant. All sessions with that key share the budget. Without it, each has its own.
    prices: by a model's name, the dollars for a million tokens of input, of output and perhaps of
        cached input. Other models' prices come from genai-prices, or else they are refused.
    """

    tokens: int | None = None
    per: Literal["turn", "session", "day", "month"] = "turn"
    cost: float | None = attrs.field(default=None, kw_only=True)
    key: Callable[[Any], Any] | None = attrs.field(default=None, kw_only=True)
    prices: Mapping[str, Sequence[float]] | None = attrs.field(
        default=None, kw_only=True, hash=False
    )

    def __attrs_post_init__(self) -> None:
        if (self.tokens is None) == (self.cost is None):
            raise InvalidRequestError("A budget takes either tokens or a cost.")
        unit, limit = ("tokens", self.tokens) if self.cost is None else ("dollars", self.cost)
        if isinstance(limit, bool) or not (isinstance(limit, int | float | Decimal) and limit > 0):
            raise InvalidRequestError(f"A budget takes a positive number of {unit}, not {limit!r}.")
        if self.per not in ("turn", "session", "day", "month"):
            raise InvalidRequestError(
                f"A budget is per 'turn', 'session', 'day' or 'month', not {self.per!r}."
            )
        if self.key is not None and not (callable(self.key) and self.per in ("day", "month")):
            raise InvalidRequestError(
                "A budget's key is a function of ctx, and needs per='day' or per='month'."
            )
        if checked_prices(self.prices) is not None and self.cost is None:
            raise InvalidRequestError("Prices are for a budget that has a cost.")
        if self.cost is not None and self.prices is None:
            extras.require("genai_prices", "prices")

    async def around_model(
        self,
        ctx: MiddlewareContext,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[Message]],
    ) -> Message:
        """Check what has been spent, and then ask the model."""
        await self._check_tokens(ctx._port)
        return await call_next(request)

    @property
    def _has_an_account(self) -> bool:
        return self.cost is not None or self.per in ("day", "month")

    async def _check_tokens(self, port: Port) -> None:
        if self.tokens is None or self._has_an_account:
            return
        if (spent := _tokens(await spent_by(port, self.per))) >= self.tokens:
            raise RunFailedError(
                f"This {self.per} has spent {spent:,} tokens; its budget is {self.tokens:,.0f}.",
                cause="budget",
            )

    def _account(self, keeper: str, turn_id: str | None) -> Account:
        return Account(
            keeper=keeper,
            name=f"{self._name} {turn_id}" if self.per == "turn" else self._name,
            per=self.per,
            limit=min(float(self.cost or self.tokens or 0), _NONE_OF_ITS_OWN),
            prices=None if self.cost is None else checked_prices(self.prices) or {},
        )

    @property
    def _name(self) -> str:
        return f"{'tokens' if self.cost is None else 'dollars'} {self.per}"


def budgets_in(middleware: Iterable[object]) -> list[Budget]:
    return [each for each in middleware if isinstance(each, Budget)]


def meter_for(
    kernel: Kernel, session_id: str, asker: StoredRun | NewInput, middleware: Iterable[object]
) -> Meter | None:
    """`None` if no budget with an account binds the run, or the input."""
    run = asker if isinstance(asker, StoredRun) else None
    inherited = run.parent.accounts if run and run.parent else ()
    budgets = [b for b in budgets_in(middleware) if b._has_an_account and (run or b.per != "turn")]

    async def accounts() -> list[Account]:
        keepers = await payers.keepers(kernel, session_id, asker, [b.key for b in budgets])
        turn_id = run.turn_id if run else None
        own = [b._account(keeper, turn_id) for b, keeper in zip(budgets, keepers, strict=True)]
        # Budgets may share an account, and then the smallest binds.
        by_size = sorted([*inherited, *own], key=lambda account: -account.limit)
        return list({(each.keeper, each.name): each for each in by_size}.values())

    if not (budgets or inherited):
        return None
    is_held = isinstance(asker, NewInput) and asker.holds_its_session
    return Meter(kernel, session_id, run.id if run else None, accounts, is_held=is_held)


async def check_tokens(port: Port) -> None:
    """Before a framework's model call, which passes through no middleware."""
    await check_ancestors(port)
    for budget in budgets_in(port.middleware):
        await budget._check_tokens(port)


async def for_sub_agents(port: Port) -> int | None:
    """What this turn may have spent in all before its sub-agents must stop."""
    is_bound = port.run.parent is not None and port.run.parent.budget is not None
    most: list[float] = [_NONE_OF_ITS_OWN] * is_bound
    for budget in budgets_in(port.middleware):
        if budget.tokens is not None and not budget._has_an_account:
            before = _tokens(await spent_by(port, budget.per)) - _tokens(
                await spent_by(port, "turn")
            )
            most.append(min(budget.tokens - before, _NONE_OF_ITS_OWN))
    return math.ceil(min(most)) if most else None


async def check_ancestors(port: Port) -> None:
    """Before a model call: tell each turn above what has been spent, and stop if that is enough."""
    link, child = port.run.parent, port.session_id
    if link is None or link.budget is None:
        return
    total = await spent_by(port, "turn")
    while link is not None and link.budget is not None:
        rule = functools.partial(spending.turn_total, link=link, child=child, total=total)
        total, above = await port.ask_ancestor(link.session_id, rule)
        if _tokens(total) >= link.budget:
            raise RunFailedError(
                "The turn that this sub-agent works for has spent its budget.", cause="budget"
            )
        child, link = link.session_id, above


def _tokens(usage: Usage) -> int:
    return usage.input_tokens + usage.output_tokens
