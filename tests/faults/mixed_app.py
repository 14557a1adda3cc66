"""The app that `tests.faults.kills` serves."""

import os
import secrets
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

import attrs
import trio

from cellkeep import Agent, Budget, ToolCallError, ToolContext, tool
from cellkeep.testing import ScriptedModel, call
from tests.actors.cells import bank
from tests.faults import app

if skew := float(os.environ.get("CLOCK_SKEW", 0)):
    time.time = lambda true_time=time.time: true_time() + skew


def note(file, text):
    with open(file, "a") as effects:
        print(text, file=effects)


@tool(approval=True)
def ship(ctx: ToolContext, name: str) -> str:
    note("shipped", name)
    return "ok"


async def run_errand(ctx, name):
    await ctx.step("order", lambda: note("ordered", ctx.idempotency_key))
    await ctx.sleep(0.01)
    number = await ctx.wait_for(name)
    await bank.deposit(ctx, 1, name)
    ctx.update_state(lambda state: {"errands": state.get("errands", 0) + 1})
    said = await ctx.call(talker, input=name)
    try:
        outcome = await ctx.call(ship, name=name)
    except ToolCallError as error:
        outcome = error.outcome
    return [number, ctx.context["number"], said, outcome]


async def plod() -> str:
    await trio.sleep(3)
    return "plodded"


def say_the_outcome(request, reply):
    return request.messages[-1].outcome


account, talker = bank.account, app.talker
payer = attrs.evolve(app.payer, middleware=[Budget(tokens=10**9, per="session")])
errand = Agent("errand", run=run_errand, tools=[ship, talker.as_tool()])
plodder = Agent(
    "plodder", ScriptedModel([call("plod")], say_the_outcome, each_turn=True), tools=[plod]
)

if os.environ.get("WITH_FRAMEWORKS"):
    import pydantic_ai
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    from cellkeep.frameworks import from_langgraph, from_pydantic_ai

    def pay(key: str) -> str:
        """Pay."""
        note("effects", key)
        return "paid"

    def node(state):
        if state["messages"][-1].type == "tool":
            return {"messages": [AIMessage("a b c")]}
        call = {"name": "pay", "args": {"key": (key := secrets.token_hex(8))}, "id": key}
        return {"messages": [AIMessage("", tool_calls=[call])]}

    async def stream(messages, info):
        if messages[-1].parts[-1].part_kind == "user-prompt":
            yield {0: DeltaToolCall("pay", f'{{"key": "{secrets.token_hex(8)}"}}')}
        else:
            yield "a b c"

    builder = StateGraph(MessagesState).add_node(node).add_node("tools", ToolNode([pay]))
    builder.add_edge(START, "node").add_edge("tools", "node")
    builder.add_conditional_edges("node", tools_condition)
    graph = from_langgraph(builder.compile(), name="graph")
    model = FunctionModel(stream_function=stream)
    typed = from_pydantic_ai(pydantic_ai.Agent(model, tools=[pay]), name="typed")
