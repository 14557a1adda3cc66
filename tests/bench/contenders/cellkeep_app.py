"""The benchmark's agents and cell, for `cellkeep serve` and for the runs in process."""

import os

from workload import DELTA, DELTAS, RESULT

import cellkeep
from cellkeep import Agent, OpenAIModel, tool


class Model:
    async def generate(self, request, reply):
        for _ in range(DELTAS):
            await reply.text(DELTA)
        if request.messages[-1].role == "user":
            await reply.tool_call("lookup")


@tool
async def lookup() -> str:
    return RESULT


async def burst(ctx, count):
    for _ in range(int(count)):
        await ctx.text(DELTA)


TABLE = "CREATE TABLE readings (id INTEGER PRIMARY KEY, time REAL, value REAL)"
sensor = cellkeep.Cell("sensor", [TABLE])


@sensor.method
def record(ctx, value: float) -> int:
    insert = "INSERT INTO readings VALUES (NULL, ?, ?) RETURNING id"
    return ctx.sql(insert, ctx.now, value)[0][0]


bench = Agent("bench", Model(), tools=[lookup], history_messages=1000)
fan_out = Agent("burst", run=burst)
live = Agent("live", OpenAIModel("live", base_url=os.environ.get("PROVIDER") or "http://unused"))
