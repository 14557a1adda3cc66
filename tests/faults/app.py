"""The agents that the fault tests run in a real server."""

import os
import pathlib
import time

import trio

from cellkeep import Agent, ToolContext
from cellkeep.testing import ScriptedModel, call

if os.environ.get("JUMPY_CLOCK"):
    real_time = time.time
    time.time = lambda: real_time() + float(pathlib.Path("offset").read_text() or 0)


def pay(ctx: ToolContext) -> str:
    with open("effects", "a") as file:
        print(ctx.idempotency_key, file=file)
    return "paid"


async def unless_hurried(request, reply):
    while not os.path.exists("hurry"):
        await trio.sleep(1)
    await reply.text("a b c")


payer = Agent(
    "payer", ScriptedModel(call("pay"), "a b c", each_turn=True, delay=0.005), tools=[pay]
)
talker = Agent("talker", ScriptedModel("hi", each_turn=True))
loud = Agent("loud", ScriptedModel(("x" * 999 + " ") * 200, each_turn=True), history_messages=1)
endless = Agent("endless", ScriptedModel("word " * 10_000, delay=0.01))
slow = Agent("slow", ScriptedModel(unless_hurried))
