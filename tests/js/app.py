"""The agents that the JavaScript tests talk to. The user's text picks what happens."""

import os
import pathlib
import secrets
import signal

import trio

from cellkeep import Agent, Cell, MethodError, ModelError, ToolContext, tool
from cellkeep.testing import ScriptedModel, call


@tool
async def add(ctx: ToolContext, a: int, b: int) -> int:
    ctx.update_state(lambda state: {**state, "sum": a + b})
    ctx.emit("progress", 1)
    return a + b


@tool(approval=True)
async def pay(cents: int) -> str:
    return f"paid {cents}"


@tool
async def who(ctx: ToolContext) -> list:
    return [ctx.caller, ctx.claims]


@tool(client=True)
def locate() -> str: ...


def is_first(session_id):
    mark = pathlib.Path(f"{session_id}.seen")
    return not mark.exists() and not mark.touch()


async def until_go(request, reply):
    while not pathlib.Path(f"{request.session_id}.go").exists():
        await trio.sleep(0.02)


def opening(request, reply):
    said = request.messages[-1]
    if said.text in ("flaky", "crash") and is_first(request.session_id):
        die = ModelError("dropped", retryable=True) if said.text == "flaky" else crash
        return ["first try ", until_go, die]
    if said.text == "ponder" and is_first(request.session_id):
        dropped = ModelError("dropped", retryable=True)
        return [lambda *_: reply.reasoning("first thought"), until_go, dropped]
    if said.text == "overflow" and len(request.messages) > 1:
        return ModelError("Too long.", cause="context_length")
    return {
        "ponder": [lambda *_: reply.reasoning("second thought"), "so"],
        "draw": ["A fox.", lambda *_: reply.file(b"fox", "image/png")],
        "dice": secrets.token_hex(),
        "long": ["Half", lambda *_: reply.finish("length")],
        "paint": call("paint", offered=[spec.name for spec in request.tools]),
        "add": [lambda *_: reply.reasoning("Hmm."), "Adding. ", call("add", a=1, b=2)],
        "add and fail": call("add", a=1, b=2),
        "pay": call("pay", cents=5),
        "locate": call("locate"),
        "who": call("who"),
        "delegate": call("helper", input="pay"),
        "slow": ["one ", until_go, "two"],
        "fail": ModelError("No credit."),
    }.get(said.text, f"{said.text} {len(request.messages)}" + " file" * (len(said.parts) - 1))


def crash(request, reply):
    os.kill(os.getpid(), signal.SIGKILL)


def closing(request, reply):
    if request.messages[0].text == "add and fail" and is_first(request.session_id):
        return ModelError("The provider is down.")
    return f"{request.messages[-1].outcome}: {request.messages[-1].result}"


model = ScriptedModel(opening, closing, each_turn=True)
helper = Agent("helper", model, tools=[pay]).as_tool()
bot = Agent("bot", model, tools=[add, pay, locate, who, helper], client_tools=["paint"])

counter = Cell("counter", migrations=["CREATE TABLE hits (time)"])


@counter.method
def hit(ctx, then_crash: bool = False) -> int:
    ctx.sql("INSERT INTO hits VALUES (?)", ctx.now)
    if then_crash and is_first(ctx.session_id):
        crash(None, None)
    ctx.broadcast("hit", len(ctx.connections))
    return len(ctx.sql("SELECT * FROM hits"))


@counter.on_connect
def admit(ctx):
    if ctx.session_id == "closed":
        raise MethodError("We are closed.")


async def listen(ctx, input):
    return [await ctx.wait_for("go") for _ in range(2)]


listener = Agent("listener", run=listen)
