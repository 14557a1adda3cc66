"""A cap on tokens. It uses only what any middleware can."""

from collections.abc import Awaitable, Callable
from typing import Literal

import attrs

from cellkeep.actors.middleware.context import MiddlewareContext
from cellkeep.actors.models.model import ModelRequest
from cellkeep.store_sqlite.values.errors import InvalidRequestError, RunFailedError
from cellkeep.store_sqlite.values.records import Message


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
        usage = await ctx.usage(self.per)
        if (spent := usage.input_tokens + usage.output_tokens) >= self.tokens:
            raise RunFailedError(
                f"This {self.per} has spent {spent:,} tokens; its budget is {self.tokens:,.0f}.",
                cause="budget",
            )
        return await call_next(request)
