"""Middleware that redacts, withholds a tool, summarizes and counts, and is slow or fails."""

import contextvars

import trio

from cellkeep import Budget, Summarize
from tests.simulation.checker.loop import BUDGET, SECRET

RUN_ID = contextvars.ContextVar("run_id")


def build(cast):
    summarize = Summarize(Summarizer(cast), after_chars=100)
    return [Guard(cast), Budget(BUDGET), *[summarize] * cast.has_summaries]


class Guard:
    def __init__(self, cast):
        self.cast, self.dice = cast, cast.dice

    async def misbehave(self):
        if not self.cast.is_calm:
            await trio.sleep(self.dice.choice([0, 0, 0.5]))
            if self.dice.random() < 0.03:
                raise RuntimeError("Broken middleware.")

    async def on_input(self, ctx, messages):
        # Input that a method or a tool gives is screened from a thread, where no time can pass.
        if messages[0].text.startswith("run"):
            await self.misbehave()
        return [message.replace(text=message.text.removesuffix(SECRET)) for message in messages]

    async def around_model(self, ctx, request, call_next):
        await self.misbehave()
        RUN_ID.set(ctx.run_id)
        offered = [spec for spec in request.tools if spec.name != "withheld"]
        return await call_next(request.replace(tools=offered))

    async def around_tool(self, ctx, call, call_next):
        self.cast.checker.loop.context_read(ctx)
        await self.misbehave()
        result = await call_next(call)
        await self.misbehave()
        return result


class Summarizer:
    def __init__(self, cast):
        self.cast = cast

    async def generate(self, request, reply):
        notes = request.messages[0].text.split("\n")[1]
        self.cast.checker.loop.summary_asked(request.session_id, RUN_ID.get(), notes)
        await reply.usage(7, cached_tokens=7)
        self.cast.checker.spending.reported(request.session_id, RUN_ID.get(), 7)
        await trio.sleep(self.cast.dice.choice([0, 1]))
        await reply.text(f"summary {next(self.cast.numbers)}")
