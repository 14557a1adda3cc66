"""An app with planted faults. The user's text picks what happens, and files let it go on."""

import pathlib
from typing import Literal

import trio

from cellkeep import Agent, Cell, MethodError, ModelError, ToolContext, tool
from cellkeep.testing import ScriptedModel, call

PRICES = {"tea": 3}
HUGE = 2**63 - 1


async def until(name):
    while not pathlib.Path(name).exists():
        await trio.sleep(0.02)


@tool
def price(item: str) -> int:
    """Look up a price."""
    return PRICES[item]


@tool(approval=True)
async def refund(order: int) -> str:
    return f"refunded {order}"


@tool(client=True)
def locate() -> str: ...


@tool
async def crunch(ctx: ToolContext) -> str:
    await until(f"{ctx.session_id}.go")
    return "crunched"


@tool
async def export() -> str:
    return "row\n" * 100_000


@tool
async def note(ctx: ToolContext) -> None:
    await ctx.board().add_fact("colour", "teal")
    await ctx.board().acquire_lock("printer", ttl=600)


failures = {}


async def flaky(request, reply):
    failures[request.session_id] = count = failures.get(request.session_id, 0) + 1
    if count <= 2:
        return ModelError(f"503 overloaded ({count})", retryable=True)
    await until(f"{request.session_id}.go")
    return "Recovered."


def opening(request, reply):
    said, go = request.messages[-1].text, f"{request.session_id}.go"
    if said.startswith("say "):
        return [lambda *_: reply.reasoning("Hmm."), said.removeprefix("say ")]
    return {
        "prices": ["Let me look. ", call("price", item="tea"), call("price", item="cake")],
        "refund": call("refund", order=HUGE),
        "refunds": [call("refund", order=1), call("refund", order=2)],
        "locate": call("locate"),
        "crunch": call("crunch"),
        "export": call("export"),
        "note": call("note"),
        "sell": call("sell", item="tea", count=-1),
        "delegate": call("helper", input="prices"),
        "flaky": flaky,
        "long": ["Once upon a", lambda *_: reply.finish("length")],
        "slow": [lambda *_: reply.reasoning("Hmm."), "one ", lambda *_: until(go), "two"],
        "fail": "Fine now." if pathlib.Path(go).exists() else ModelError("No credit."),
    }.get(said, f"heard {said}")


def closing(request, reply):
    last = max(n for n, message in enumerate(request.messages) if message.role == "assistant")
    return "; ".join(f"{m.outcome}: {m.result!s:.40}" for m in request.messages[last + 1 :])


shop = Cell("shop", migrations=["CREATE TABLE sales (item TEXT, count INTEGER, tag BLOB)"])


@shop.method(public=True)
def sell(ctx, item: str, count: int = 1, size: Literal["s", "l"] | None = None) -> int:
    """Record a sale."""
    if item == "air":
        raise MethodError("We do not sell air.")
    assert count > 0, "count must be positive"
    ctx.sql("INSERT INTO sales VALUES (?, ?, x'00ff')", item, count)
    return count


@shop.method
def sell_later(ctx) -> None:
    ctx.set_alarm("restock", sell, {"item": "tea"}, delay=999)


@shop.method
def fill(ctx, items: list[str], times: int) -> None:
    for number in range(times):
        ctx.sql("INSERT INTO sales VALUES (?, ?, NULL)", items[number % len(items)], number)


model = ScriptedModel(opening, closing, each_turn=True)
model.name = "scripted"
helper = Agent("helper", model, tools=[price]).as_tool()
tools = [price, refund, locate, crunch, export, note, helper, sell.as_tool()]
desk = Agent("desk", model, instructions="Be brief.", tools=tools)
forgetful = Agent("forgetful", model, history_messages=1)


async def reserve(session_id, item):
    await until(f"{session_id}.go")
    return {"reserved": item}


def charge(session_id, cents):
    if not pathlib.Path(f"{session_id}.paid").exists():
        raise ConnectionError("the card gateway is down")
    return cents


async def order(ctx, input):
    await ctx.step("reserve", reserve, ctx.session_id, input)
    await ctx.step("charge", charge, ctx.session_id, 250, retries=1, backoff=0.05)
    return f"shipped by {await ctx.wait_for('shipped', timeout=86400)}"


orders = Agent("orders", run=order)
