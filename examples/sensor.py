"""A sensor that keeps its readings, and wakes an agent when one is too high."""

import os
import tempfile

import trio

from cellkeep import Agent, Cell, CellContext, open_runtime

sensor = Cell("sensor", ["CREATE TABLE readings (time REAL NOT NULL, value REAL NOT NULL)"])


@sensor.method(public=True)
def record(ctx: CellContext, value: float) -> str | None:
    """Store one reading. If that starts a turn, return the turn's id."""
    if not ctx.sql("SELECT 1 FROM readings LIMIT 1"):
        ctx.set_alarm("tidy", forget_old, cron="@daily")
    ctx.sql("INSERT INTO readings (time, value) VALUES (?, ?)", ctx.now, value)
    if value <= 80:
        return None
    return ctx.execute("The boiler is too hot. What is the mean?", agent="analyst")


@sensor.method
def mean(ctx: CellContext, seconds: float = 3600) -> float | None:
    """The mean of recent readings."""
    return ctx.sql("SELECT avg(value) FROM readings WHERE time > ?", ctx.now - seconds)[0][0]


@sensor.method
def forget_old(ctx: CellContext) -> None:
    ctx.sql("DELETE FROM readings WHERE time < ?", ctx.now - 30 * 86400)


analyst = Agent("analyst", os.environ.get("MODEL", "demo"), "Be brief.", tools=[mean.as_tool()])


async def main(folder: str) -> None:
    async with open_runtime(folder, agents=[analyst], cells=[sensor]) as runtime:
        boiler = runtime.session("boiler-1")
        for value in (60, 66, 90):
            print(f"Recording {value}.")
            if turn_id := await record(boiler, value):
                print("Analyst:", (await (await boiler.turn(turn_id)).result()).text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, folder)
