"""A cap on tokens, which binds an agent and its sub-agents."""

import functools
import math
from collections.abc import Awaitable, Callable
from typing import Literal

import attrs

from cellkeep.actors.middleware.context import MiddlewareContext, spent_by
from cellkeep.actors.models.model import ModelRequest
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.rules.runs import spending
from cellkeep.store_sqlite.values.errors import InvalidRequestError, RunFailedError
from cellkeep.store_sqlite.values.records import Message, Usage

# For the sub-agent of one that has no budget, but whose parent has.
_NONE_OF_ITS_OWN = 2**53


@attrs.frozen
class Budget:
    """Ask the model nothing more once a turn, or the whole session, has spent `tokens`.

    Input and output tokens count, and so do those of sub-agents. The run then fails with the
    cause "budget". The call that crosses the line is paid for, so its reply is kept.
    """

    tokens: int
    per: Literal["turn", "session"] = "turn"

    def __attrs_post_init__(self) -> None:
        if isinstance(self.tokens, bool) or not (
            isinstance(self.tokens, int | float) and self.tokens > 0
        ):
            raise InvalidRequestError(
                f"A budget takes a positive number of tokens, not {self.tokens!r}."
            )
        if self.per not in ("turn", "session"):
            raise InvalidRequestError(f"A budget is per 'turn' or 'session', not {self.per!r}.")

    async def around_model(
        self,
        ctx: MiddlewareContext,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[Message]],
    ) -> Message:
        """Check what has been spent, and then ask the model."""
        if (spent := _tokens(await ctx.usage(self.per))) >= self.tokens:
            raise RunFailedError(
                f"This {self.per} has spent {spent:,} tokens; its budget is {self.tokens:,.0f}.",
                cause="budget",
            )
        return await call_next(request)


async def for_sub_agents(port: Port) -> int | None:
    """What this turn may have spent in all before its sub-agents must stop."""
    is_bound = port.run.parent is not None and port.run.parent.budget is not None
    most: list[float] = [_NONE_OF_ITS_OWN] * is_bound
    for budget in port.middleware:
        if isinstance(budget, Budget):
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
