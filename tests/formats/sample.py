"""Writes the stored sample of the current format: `python -m tests.formats.sample`.

A sample is written once, when its format is new. It is never written again.
"""

import shutil
import tempfile
from pathlib import Path

import trio

from cellkeep import Agent, Cell, ToolContext, testing, tool
from cellkeep.store_sqlite.disk.schema import FORMAT_VERSION
from cellkeep.testing import ScriptedModel, call


@tool(approval=True)
async def refund(ctx: ToolContext, cents: int) -> int:
    ctx.update_state(lambda state: {**state, "refunded": cents})
    return cents


async def job(ctx, input):
    first = await ctx.step("first", lambda: ctx.run_id)
    await trio.sleep(1000)
    return {"first": first}


async def patient(ctx, input):
    await ctx.step("before", lambda: "recorded")
    await ctx.sleep(86400)
    said = [await ctx.wait_for("word"), await ctx.wait_for("word")]
    return [*said, await ctx.call(refund, cents=7)]


clerk = Agent("clerk", ScriptedModel(call("refund", cents=5), "refunded"), tools=[refund])
steps = ["hello", call("clerk", input="refund"), "done", "queued answer", "rang"]
AGENTS = [Agent("bot", ScriptedModel(*steps), tools=[clerk.as_tool()]), Agent("job", run=job)]
AGENTS += [Agent("patient", run=patient, tools=[refund])]

jar = Cell("jar", migrations=["CREATE TABLE events (coins INTEGER)"])


@jar.method
def add(ctx, coins: int, share_with: str | None = None) -> int:
    ctx.sql("INSERT INTO events VALUES (?)", coins)
    if share_with:
        ctx.send(share_with, add, coins=coins)
        ctx.set_alarm("interest", add, {"coins": 1}, delay=86400)
    return ctx.sql("SELECT sum(coins) FROM events")[0][0]


async def fill(path):
    async with testing.open_test_runtime(AGENTS, cells=[jar], path=path) as runtime:
        session = runtime.session("Zoë")
        await session.save_state({"plan": "basic"}, 0)
        file = {"data": "cG5n", "media_type": "image/png"}
        await (await session.execute([{"parts": [{"text": "hi"}, file]}], run_id="first")).result()
        await (
            await session.execute("refund me", run_id="paused", context={"plan": "pro"})
        ).result()
        await session.execute("later", run_id="queued", on_busy="enqueue")
        await session.abandon("abandoned")
        await session.set_labels({"owner": "ada"})
        await session.set_alarm("yearly", "ring", cron="0 0 2 1 *", timezone="UTC")
        await session.add_fact("colour", "blue", author="a")
        await session.add_work("item")
        await session.write_document("plan", [1], 0)
        await session.escalate("plan", [2], 0)
        await session.acquire_lock("printer", "a", 1000)
        await runtime.session("waits").execute("go", agent="patient", run_id="asleep")
        await runtime.session("waits").signal("word", "early", signal_id="first")
        await runtime.session("cut off").execute("go", agent="job", run_id="running")
        await trio.sleep(1)
        await runtime.restart()
        # The send is applied, and then the crash leaves it in the outbox too.
        await trio.sleep(1)
        arguments = {"coins": 5, "share_with": "other jar"}
        await runtime.session("jar").invoke("jar.add", arguments, request_id="first")
        runtime.crash_at(1)
        runtime._survivor.down_for = 1000
        await trio.sleep(1)


if __name__ == "__main__":
    target = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
    assert not target.with_suffix(".zip").exists(), "This format already has its sample."
    with tempfile.TemporaryDirectory() as folder:
        testing.run(fill, folder)
        shutil.make_archive(target, "zip", folder)
